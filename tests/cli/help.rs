//! `-h`, `--help` and the man pages.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;

use pinfold::settings::Settings;

use crate::support::{Finish, pinfold};
use crate::usage::subcommands;

const JOB_COMMANDS: [&str; 6] = [
    "plan",
    "run",
    "exec",
    "pin",
    "ledger admit",
    "ledger replay",
];

fn help(command: &str, flag: &str) -> String {
    pinfold(command.split(' ')).arg(flag).succeeds()
}

/// The long flags that a help text lists.
fn flags(help: &str) -> BTreeSet<&str> {
    let entries = help
        .lines()
        .filter_map(|line| line.get(6..)?.strip_prefix("--"));
    entries
        .filter_map(|entry| entry.split(' ').next())
        .collect()
}

#[test]
fn short_help_has_about_a_dozen_flags_and_long_help_has_all() {
    for command in JOB_COMMANDS {
        let (short, long) = (help(command, "-h"), help(command, "--help"));
        let own = &flags(&short) - &BTreeSet::from(["help", "quiet", "verbose"]);
        assert!(
            (6..=13).contains(&own.len()) && own.contains("within"),
            "{short}"
        );
        assert!(short.lines().count() <= 45, "{short}");
        assert!(short.contains("--help lists them all"), "{short}");
        assert!(short.contains("\nExamples:\n  "), "{short}");
        assert_eq!(help(command, "-qh"), short);
        assert_eq!(help(command, "-hq"), short);

        assert!(own.is_subset(&flags(&long)), "{long}");
        for flag in ["smt", "no-whole-cores", "bank-buffer-size", "slurm-conf"] {
            assert!(
                flags(&long).contains(flag) && !own.contains(flag),
                "{command}: {flag}"
            );
        }
        for heading in ["Tasks", "Placement", "Memory", "Devices"] {
            assert!(long.contains(&format!("\n{heading}:\n")), "{long}");
        }
    }
}

#[test]
fn a_programs_own_h_is_passed_on() {
    let words = ["exec", "--smt", "9", "sh", "-c", "echo $0", "-h"];
    assert_eq!(pinfold(words).succeeds(), "-h\n");
}

/// Each page by name, without roff's escapes for hyphens and fonts.
fn man_pages() -> BTreeMap<String, String> {
    let directory = tempfile::tempdir().unwrap();
    let man1 = directory.path().join("man/man1");
    pinfold(["man"]).arg(&man1).succeeds();
    let page = |file: fs::DirEntry| {
        let name = file.file_name().into_string().unwrap();
        let text = fs::read_to_string(file.path()).unwrap().replace(r"\-", "-");
        let text = text.replace(r"\fB", "").replace(r"\fR", "");
        (name.strip_suffix(".1").unwrap().to_owned(), text)
    };
    let files = fs::read_dir(man1).unwrap();
    files.map(Result::unwrap).map(page).collect()
}

#[track_caller]
fn section<'a>(page: &'a str, title: &str) -> &'a str {
    let mut sections = page.split("\n.SH ");
    let found = sections.find_map(|text| text.trim_start_matches('"').strip_prefix(title));
    found.unwrap_or_else(|| panic!("no {title} in {page}"))
}

/// The terms of a section's list.
fn terms(section: &str) -> Vec<&str> {
    let entries = section.split("\n.TP\n").skip(1);
    let lines = entries.filter_map(|entry| entry.lines().next());
    lines.flat_map(|line| line.split(", ")).collect()
}

#[test]
fn each_command_has_a_whole_man_page_and_every_reference_resolves() {
    let pages = man_pages();
    for name in subcommands() {
        assert!(pages["pinfold"].contains(&format!("pinfold-{name}(1)")));
    }
    assert!(!pages.contains_key("pinfold-watchdog"));
    for (name, page) in &pages {
        assert!(section(page, "EXAMPLES").contains("pinfold "), "{name}");
        assert!(terms(section(page, "EXIT STATUS")).contains(&"0"), "{name}");
        assert!(terms(section(page, "FILES")).contains(&"/etc/pinfold/config.toml"));
        assert!(section(page, "SEE ALSO").contains("pinfold-"), "{name}");
        let references = page
            .split([' ', '\n'])
            .filter_map(|word| word.split_once("(1)"));
        for (other, _) in references.filter(|(other, _)| other.starts_with("pinfold")) {
            assert!(pages.contains_key(other), "{name} refers to {other}");
        }
    }
    for command in JOB_COMMANDS {
        let page = &pages[&format!("pinfold-{}", command.replace(' ', "-"))];
        assert!(page.contains("--smt") && page.contains("Use at most N hardware threads"));
    }
    assert!(section(&pages["pinfold-run"], "FILES").contains("/dev/shm/pinfold"));
}

#[test]
fn man_pages_list_the_statuses_that_commands_give() {
    let pages = man_pages();
    let statuses = |page: &str| terms(section(&pages[page], "EXIT STATUS"));
    assert_eq!(statuses("pinfold-plan"), ["0", "1", "2"]);
    pinfold(["plan", "-c", "60000"]).fails(1);
    pinfold(["plan", "-c", "0"]).fails(2);
    for command in ["run", "exec"] {
        let listed = statuses(&format!("pinfold-{command}"));
        assert_eq!(listed, ["0", "125", "126", "127", "other"]);
        pinfold([command, "-c", "0", "true"]).fails(125);
        pinfold([command, "/"]).fails(126);
        pinfold([command, "./no-such-program"]).fails(127);
    }
}

#[test]
fn man_pages_list_every_setting_and_the_variables_that_a_task_gets() {
    let pages = man_pages();
    let variables = |page: &str| terms(section(&pages[page], "ENVIRONMENT"));
    for setting in Settings::default().describe() {
        let name = format!("PINFOLD_{}", setting.name.to_uppercase());
        for page in ["pinfold", "pinfold-config", "pinfold-run"] {
            assert!(variables(page).contains(&&*name), "{page}: {name}");
        }
    }
    assert!(!variables("pinfold-topo").contains(&"PINFOLD_RESERVE"));
    assert!(variables("pinfold-audit").contains(&"SLURM_PROCID"));
    for (command, flags) in [("run", "--torch --openmp"), ("exec", "--openmp")] {
        let words = format!("{command} {flags} --cpus 1 env -0");
        let environment = pinfold(words.split(' '))
            .env_remove("PINFOLD_SYSTEM_CONFIG")
            .succeeds();
        let names = (environment.split('\0')).filter_map(|pair| Some(pair.split_once('=')?.0));
        // The test sets `PINFOLD_LEDGER`, and `exec` has no use for it.
        let is_new = |name: &&str| std::env::var_os(name).is_none() && *name != "PINFOLD_LEDGER";
        for name in names.filter(is_new) {
            let listed = variables(&format!("pinfold-{command}"));
            assert!(listed.contains(&name), "{command}: {name}");
        }
    }
}
