//! `pinfold man`: writes man pages from the help, the table of settings and the exit statuses.

use std::path::PathBuf;
use std::process::ExitCode;
use std::{fs, io};

use clap::Command;
use clap::builder::Resettable;
use clap_mangen::Man;
use clap_mangen::roff::{Roff, bold, roman};
use pinfold::audit::RANK_VARIABLES;
use pinfold::ledger_file::LedgerFile;
use pinfold::settings::{Setting, Settings};
use strum::{EnumMessage, VariantArray};

use crate::error::{Error, Result, Status, WRAPPERS};

/// A term and its meaning.
type Entry = (String, String);

/// Variables that are not settings: a flag of the commands that read them, their names, and why.
const OTHER_VARIABLES: [(&str, &str, &str); 3] = [
    (
        "gpus",
        "CUDA_VISIBLE_DEVICES, HIP_VISIBLE_DEVICES, ROCR_VISIBLE_DEVICES, ZE_AFFINITY_MASK",
        "A job gets only GPUs that these variables leave visible.",
    ),
    (
        "wait",
        "PINFOLD_JOB",
        "The job in the ledger that this command runs inside. The new job gets a part of that \
         job's grant. pinfold run sets it for its tasks.",
    ),
    (
        "explain",
        "NO_COLOR, CLICOLOR, CLICOLOR_FORCE",
        "Whether the output has colour. By default it does on a terminal.",
    ),
];

/// The variables that `run` and `exec` set.
const TASK_VARIABLES: [(&str, &str); 10] = [
    ("PINFOLD_RANK", "The task's number in the job, from 0."),
    ("PINFOLD_LOCAL_RANK", "The task's number on its host."),
    ("PINFOLD_TASKS", "The number of tasks in the job."),
    (
        "PINFOLD_TASK_CPUS",
        "The task's CPUs. It is empty if the task is unbound.",
    ),
    (
        "PINFOLD_TASK_NODES",
        "The NUMA nodes for the task's memory.",
    ),
    (
        "PINFOLD_GPUS, PINFOLD_NICS",
        "The PCI addresses of the task's devices. The variables of GPU runtimes and network \
         libraries, such as CUDA_VISIBLE_DEVICES, are set to match.",
    ),
    ("PINFOLD_ROLE_NAME", "The CPUs of the role NAME."),
    (
        "PINFOLD_LAYOUT, PINFOLD_SHARED",
        "The task's arenas and banks, for the library.",
    ),
    (
        "OMP_NUM_THREADS, OMP_PLACES, OMP_PROC_BIND",
        "Set by --openmp. The thread count alone is also set under torchrun or --torch, under a CPU \
         quota, and for a job with roles. A value that you have set is kept.",
    ),
    (
        "PINFOLD_OPENMP",
        "The OpenMP values that pinfold has set, so that an inner job can tell them from yours.",
    ),
];

/// The variables that only `run --torch` sets.
const TORCH_VARIABLES: (&str, &str) = (
    "RANK, LOCAL_RANK, WORLD_SIZE, LOCAL_WORLD_SIZE, MASTER_ADDR, MASTER_PORT, PINFOLD_TORCH",
    "Set by --torch, for torch.distributed. The last one tells pinfold that the task is placed.",
);

#[derive(clap::Args)]
#[command(after_help = "Examples:\n  pinfold man ~/.local/share/man/man1 && man pinfold-run")]
pub(crate) struct Args {
    /// Where to put pinfold.1 and a page for each command
    #[arg(value_name = "DIR")]
    directory: PathBuf,
}

impl Args {
    pub(crate) fn run(self, cli: Command) -> Result<ExitCode> {
        fs::create_dir_all(&self.directory).map_err(|error| Error::file(&self.directory, error))?;
        let mut cli = cli.disable_help_subcommand(true);
        cli.build();
        let mut commands = vec![&cli];
        while let Some(command) = commands.pop() {
            let path = self.directory.join(format!("{}.1", page_name(command)));
            fs::write(&path, page(command, &cli)?).map_err(|error| Error::file(&path, error))?;
            commands.extend(subcommands(command));
        }
        Ok(ExitCode::SUCCESS)
    }
}

/// Such as `pinfold-ledger-admit`.
fn page_name(command: &Command) -> &str {
    command.get_display_name().unwrap_or(command.get_name())
}

fn subcommands(command: &Command) -> impl Iterator<Item = &Command> {
    command.get_subcommands().filter(|sub| !sub.is_hide_set())
}

/// Whether the page is `pinfold.1`, which describes all commands.
fn is_main(command: &Command) -> bool {
    page_name(command) == "pinfold"
}

/// Whether the page should describe what goes with `--flag`.
fn covers(command: &Command, flag: &str) -> bool {
    let has_flag = (command.get_arguments()).any(|own| own.get_long() == Some(flag));
    has_flag || is_main(command) || subcommands(command).any(|sub| covers(sub, flag))
}

fn page(command: &Command, cli: &Command) -> io::Result<Vec<u8>> {
    // `Man` would list all 70 flags in the synopsis, and join the examples into one paragraph.
    let usage = command.clone().render_usage().to_string();
    let plain = (command.clone().after_help(Resettable::Reset))
        .override_usage(usage.trim_start_matches("Usage: ").to_owned());
    let mut text = Vec::new();
    Man::new(plain)
        .source(concat!("pinfold ", env!("CARGO_PKG_VERSION")))
        .manual("pinfold manual")
        .render(&mut text)?;

    let mut roff = Roff::new();
    // Hyphenation would break up the names of files, variables and pages.
    roff.control("nh", []).control("ad", ["l"]);
    list(roff.control("SH", ["EXIT STATUS"]), exit_statuses(command));
    environment(roff.control("SH", ["ENVIRONMENT"]), command);
    list(roff.control("SH", ["FILES"]), files(command));
    examples(roff.control("SH", ["EXAMPLES"]), command);
    see_also(roff.control("SH", ["SEE ALSO"]), command, cli);
    roff.to_writer(&mut text)?;
    Ok(text)
}

fn entry(term: &str, meaning: &str) -> Entry {
    (term.to_owned(), meaning.to_owned())
}

fn list(roff: &mut Roff, entries: impl IntoIterator<Item = Entry>) {
    for (term, meaning) in entries {
        (roff.control("TP", []).text([bold(term)])).text([roman(meaning)]);
    }
}

fn exit_statuses(command: &Command) -> Vec<Entry> {
    let is_wrapper = WRAPPERS.contains(&command.get_name());
    let mut entries = vec![entry("0", "Success.")];
    for &status in Status::VARIANTS {
        let of_wrappers = status.of_wrapper() == status;
        let meaning = status.get_documentation().unwrap_or_default().trim_end();
        if of_wrappers == is_wrapper {
            entries.push(entry(&(status as u8).to_string(), meaning));
        }
    }
    if is_wrapper {
        let meaning = "The status of the first task that failed, or 128 plus the number of the \
                       signal that killed it.";
        entries.push(entry("other", meaning));
    } else if is_main(command) {
        let meaning = "pinfold-run(1) and pinfold-exec(1) give the status of the program that they \
                       run, and use 125 to 127 for their own failures.";
        entries.push(entry("other", meaning));
    }
    entries
}

fn environment(roff: &mut Roff, command: &Command) {
    roff.text([roman(
        "Each setting has a variable. It overrides the settings files, and a job file or a flag \
         overrides it. pinfold-config(1) lists all of them.",
    )]);
    let settings = Settings::default().describe().into_iter();
    let applies = |setting: &Setting| match setting.name {
        "verbosity" => true,
        "backend" | "topology" => {
            covers(command, "topology") || matches!(command.get_name(), "audit" | "pin")
        }
        // The pin that `audit` suggests is planned with these.
        "ledger" | "reserve" | "bind" | "mem_policy" if command.get_name() == "audit" => true,
        name => covers(command, &name.replace('_', "-")),
    };
    list(roff, settings.filter(applies).map(setting_variable));
    let others = (OTHER_VARIABLES.iter()).filter(|(flag, ..)| covers(command, flag));
    list(roff, others.map(|(_, names, why)| entry(names, why)));
    let locations = "PINFOLD_SYSTEM_CONFIG, XDG_CONFIG_HOME";
    list(
        roff,
        [entry(locations, "Where the settings files are. See FILES.")],
    );

    if command.get_name() == "exec" {
        let meaning = "The task's local rank and the number of tasks on its host. Set them under \
                       a launcher that pinfold does not know. It reads the variables of Slurm, \
                       Open MPI, MPICH, MVAPICH, Intel MPI, PALS, Flux, torchrun and DeepSpeed.";
        list(roff, [entry("LOCAL_RANK, LOCAL_WORLD_SIZE", meaning)]);
    }
    if command.get_name() == "audit" {
        let meaning =
            "A process's rank is read from the first of these that any audited process has.";
        list(roff, [entry(&RANK_VARIABLES.join(", "), meaning)]);
    }
    if WRAPPERS.contains(&command.get_name()) {
        roff.control("SS", ["Variables that are set for each task"]);
        let of_torch = covers(command, "torch").then_some(TORCH_VARIABLES);
        let variables = TASK_VARIABLES.into_iter().chain(of_torch);
        list(roff, variables.map(|(names, what)| entry(names, what)));
    }
}

fn setting_variable(setting: Setting) -> Entry {
    let default = setting
        .default
        .map(|value| format!(" The default is {value}."));
    let (description, valid) = (setting.description, setting.valid);
    (
        format!("PINFOLD_{}", setting.name.to_ascii_uppercase()),
        format!(
            "{description}. It takes {valid}.{}",
            default.unwrap_or_default()
        ),
    )
}

fn files(command: &Command) -> Vec<Entry> {
    let mut entries = vec![
        entry(
            "/etc/pinfold/config.toml",
            "The system's settings, unless PINFOLD_SYSTEM_CONFIG names another file.",
        ),
        entry(
            "~/.config/pinfold/config.toml",
            "The user's settings, which override the system's. XDG_CONFIG_HOME replaces ~/.config.",
        ),
    ];
    if covers(command, "ledger") {
        entries.push(entry(
            &format!("{}.*", LedgerFile::machine().path().display()),
            "The machine's ledger, which records the CPUs, memory and devices of each job.",
        ));
    }
    entries
}

fn examples(roff: &mut Roff, command: &Command) {
    let help = command.get_after_help().unwrap_or_default().to_string();
    roff.control("nf", []);
    // The help has the heading, and then the examples up to the first empty line.
    for line in help.lines().skip(1).take_while(|line| !line.is_empty()) {
        roff.text([roman(line.trim_start())]);
    }
    roff.control("fi", []);
}

fn see_also(roff: &mut Roff, command: &Command, cli: &Command) {
    const SYSTEM_PAGES: [&str; 6] = [
        "taskset(1)",
        "sched_setaffinity(2)",
        "set_mempolicy(2)",
        "cpuset(7)",
        "numa(7)",
        "numactl(8)",
    ];
    let ours = std::iter::once(cli).chain(subcommands(cli)).map(page_name);
    let ours = ours.filter(|&name| name != page_name(command));
    let pages = ours.map(|name| format!("{name}(1)"));
    let pages = Vec::from_iter(pages.chain(SYSTEM_PAGES.map(String::from)));
    roff.text([roman(pages.join(", "))]);
}
