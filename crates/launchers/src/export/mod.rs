//! A plan in the words of other tools.

mod oci;
mod rankfile;
mod shell;
mod srun;

use pinfold_placement::{Hosts, Memory, Plan, Task};
use pinfold_topo_model::{CpuSet, Topology};

pub use self::shell::openmp_variables;

/// The tool that a plan is [exported](export) for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ExportFormat {
    /// One line of `srun` flags, for a step that has whole hosts.
    Srun,
    /// An Open MPI rankfile, under a comment with the flags that it needs.
    Rankfile,
    /// A line for each rank, to put before its command.
    Numactl,
    /// As `Numactl`, without the memory policy.
    Taskset,
    /// A JSON list with each rank's `linux.resources`, for an OCI runtime.
    Oci,
    /// A line of [OpenMP's variables](openmp_variables) for each rank.
    OpenMp,
}

/// What [`export`] gives.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Exported {
    /// The text, in whole lines. Whatever is meant for a shell is quoted.
    pub text: String,
    /// The parts of the plan that the tool has no words for. Show these to the user.
    pub left_out: Vec<&'static str>,
}

/// Why a plan cannot be exported.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum ExportError {
    /// The task with this rank lies outside the hosts.
    #[error("the plan is not for these hosts: they have no place for rank {0}")]
    OtherHosts(u32),
    /// Two tasks with one local rank are placed differently.
    #[error(
        "srun applies one list of masks on every host, and ranks {0} and {1} need different ones: run `pinfold exec` under srun instead"
    )]
    HostsDiffer(u32, u32),
    /// The tool has no such memory policy.
    #[error("{tool} cannot set the memory policy {memory}: run `pinfold exec` instead")]
    Policy {
        /// The tool.
        tool: &'static str,
        /// The policy.
        memory: Memory,
    },
}

/// A task with its machine and its CPUs, which for an unbound task are all that it inherits.
#[derive(Clone, Copy)]
struct Seat<'a> {
    task: &'a Task,
    topology: &'a Topology,
    cpus: &'a CpuSet,
}

/// Writes a plan for these hosts so that another tool can carry it out.
///
/// ```
/// use pinfold_launchers::{ExportFormat, export};
/// use pinfold_placement::{JobSpec, plan};
/// use pinfold_topo_model::Topology;
///
/// let machine = Topology::from_synthetic("pack:2 core:4 pu:1")?;
/// let exported = export(&machine, &plan(&machine, &JobSpec::tasks(2))?, ExportFormat::Taskset)?;
/// assert_eq!(exported.text, "taskset --cpu-list 0-3\ntaskset --cpu-list 4-7\n");
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
///
/// # Errors
/// If the tool would place the tasks otherwise than the plan does.
pub fn export<'a>(
    hosts: impl Into<Hosts<'a>>,
    plan: &Plan,
    format: ExportFormat,
) -> Result<Exported, ExportError> {
    use ExportFormat::{Numactl, Oci, OpenMp, Rankfile, Srun, Taskset};

    let hosts = hosts.into();
    let seats = plan.tasks.iter().map(|task| {
        let seat = hosts.topology(task.host).map(|topology| Seat {
            task,
            topology,
            cpus: task.cpus.as_ref().unwrap_or(topology.inherited_cpus()),
        });
        seat.filter(|seat| seat.cpus.is_subset(seat.topology.allowed_cpus()))
            .ok_or(ExportError::OtherHosts(task.rank))
    });
    let seats = seats.collect::<Result<Vec<Seat>, _>>()?;
    let text = match format {
        Srun => srun::flags(hosts, &seats)?,
        Rankfile => rankfile::lines(hosts, &seats),
        Numactl => shell::lines(&plan.job, &seats, shell::numactl)?,
        Taskset => shell::lines(&plan.job, &seats, |seat| Ok(shell::taskset(seat)))?,
        Oci => oci::resources(&plan.job, &seats),
        OpenMp => shell::openmp_lines(&plan.job, &seats),
    };

    let any = |has: &dyn Fn(&Task) -> bool| plan.tasks.iter().any(has);
    let loses_policy = |memory: &Memory| match format {
        Rankfile | Taskset => memory.policy != Default::default(),
        Oci => !oci::holds(memory.policy),
        Srun | Numactl | OpenMp => false,
    };
    let without_variables = matches!(format, Srun | Rankfile | Oci);
    let parts = [
        ("the memory policy", any(&|task| loses_policy(&task.memory))),
        (
            "the devices",
            without_variables && any(&|task| !task.devices.is_empty()),
        ),
        (
            "the roles",
            without_variables && any(&|task| !task.roles.is_empty()),
        ),
    ];
    let left_out = parts
        .into_iter()
        .filter_map(|(part, lost)| lost.then_some(part))
        .collect();
    Ok(Exported { text, left_out })
}

/// One word of a shell's command line.
fn quoted(word: &str) -> String {
    // `shlex` would also quote the commas and equals signs that nearly every word here has.
    let is_plain = |letter: char| letter.is_ascii_alphanumeric() || "-_.,:=/+@".contains(letter);
    if !word.is_empty() && word.chars().all(is_plain) {
        word.to_owned()
    } else {
        format!("'{}'", word.replace('\'', r"'\''"))
    }
}

fn command_line(words: impl IntoIterator<Item: AsRef<str>>) -> String {
    let words: Vec<String> = words
        .into_iter()
        .map(|word| quoted(word.as_ref()))
        .collect();
    words.join(" ") + "\n"
}
