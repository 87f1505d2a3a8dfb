//! The table and the map.

use std::process::Stdio;

use pinfold::picture::{ColourMode, explanation_text, machine_text, plan_text};
use pinfold::{Cluster, Host, JobSpec, Outline, Topology};

use super::{fixtures, jobs, machine_with_an_odd_name, plan, transcript};
use crate::support::Finish;

#[test]
fn few_tasks_are_listed() {
    insta::assert_snapshot!(transcript(
        &[
            (
                "epyc-nps4.txt",
                "-n 6 -c 8 --distribute spread --reserve core:0"
            ),
            ("laptop-hybrid.json", "-n 14"),
            ("container.json", "-n 2 --memory 1G --mem-policy bind"),
            ("xeon-snc2.txt", "-n 6 --bind numa"),
            ("flat-vm.txt", "-n 2 --bind none"),
            (
                "gpu4-switched.json",
                "--gpus 1 --nics 1 --memory 20G --role io=1"
            ),
            ("gpu8-crossed.json", "-n 1 --gpus 8"),
            ("xeon-snc2.txt", "--hosts 3 -n 5 -c 4"),
        ],
        |output| output
    ));
}

#[test]
fn many_tasks_fold_into_their_pattern() {
    insta::assert_snapshot!(transcript(
        &[
            ("epyc-nps4.txt", "-n 120 -c 1 --distribute numa=cyclic"),
            ("big-2048.txt", "-n 1024"),
            ("flat-vm.txt", "-n 6000 --oversubscribe"),
            ("xeon-2s.txt", "--hosts 10000 -n 319999 -c 1"),
            ("gpu4-switched.json", "--hosts 512 --gpus 1"),
        ],
        |output| output
    ));
}

#[test]
fn every_fixture_keeps_to_80_columns_and_colour_adds_no_letter() {
    for machine in fixtures() {
        let plans = jobs()
            .into_iter()
            .filter_map(|job| pinfold::plan(&machine, &job).ok());
        let plans = Vec::from_iter(plans);
        assert!(plans.len() >= 4);
        for plan in plans {
            let overview = plan.overview(&machine);
            let text = |colour_mode| {
                plan_text(&overview, colour_mode) + &explanation_text(&overview, colour_mode)
            };
            let plain = text(ColourMode::Plain);
            assert!(
                plain
                    .lines()
                    .all(|line| line.len() <= 80 && line == line.trim_end()),
                "{plain}"
            );
            assert_eq!(
                anstream::adapter::strip_str(&text(ColourMode::Ansi)).to_string(),
                plain
            );
        }
    }
}

#[test]
fn colour_follows_the_environment() {
    let coloured = |variables: &[(&str, &str)]| {
        let output = plan("xeon-2s.txt", "-n 2 --explain")
            .envs(variables.iter().copied())
            .succeeds();
        output.contains('\x1b')
    };
    assert!(!coloured(&[("TERM", "xterm")]), "in a pipe");
    assert!(coloured(&[("CLICOLOR_FORCE", "1")]));
    assert!(!coloured(&[("CLICOLOR_FORCE", "1"), ("NO_COLOR", "1")]));
}

#[test]
fn a_closed_pipe_is_no_error() {
    for format in ["table", "svg"] {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        let mut command = plan("xeon-2s.txt", &format!("-n 8 --format {format}"));
        let outcome = command.stdout(Stdio::from(writer)).outcome();
        assert_eq!((outcome.status, outcome.stderr.as_str()), (Some(0), ""));
    }
}

#[test]
fn names_cannot_send_terminal_escapes_or_break_the_table() {
    let machine = machine_with_an_odd_name();
    assert!(machine_text(&machine).contains(r#"<b>&"?[2J????é"#));

    let hosts = vec![Host::new("\x1b]0;title\x07"), Host::new("long".repeat(60))];
    let cluster = Cluster::new(vec![machine], hosts).unwrap();
    let job = JobSpec::parse("tasks = 2\nnics = 1").unwrap();
    let plan = pinfold::plan(&cluster, &job).unwrap();
    let overview = plan.overview(&cluster);
    let text =
        plan_text(&overview, ColourMode::Plain) + &explanation_text(&overview, ColourMode::Plain);
    assert!(text.contains("?]0;title?"), "{text}");
    let is_clean = |line: &str| line.chars().count() <= 80 && !line.contains(char::is_control);
    assert!(text.split('\n').all(is_clean), "{text}");
}

#[test]
fn hosts_are_named_in_slurms_notation_and_an_outline_shows_as_its_plan() {
    let machines = ["pack:2 core:4 pu:1", "pack:1 core:8 pu:2"];
    let machines = machines.map(|text| Topology::from_synthetic(text).unwrap());
    let hosts = Host::parse_file("gpu[08-12,20]\nn[9-11] machine=1\nspare slots=0").unwrap();
    let cluster = Cluster::new(machines.to_vec(), hosts).unwrap();
    let job = JobSpec::parse("tasks = 72\ncores = 1\nhost_order = 'plane=2'").unwrap();

    let outline = Outline::new(&cluster, &job).unwrap();
    let text = plan_text(&outline.overview(), ColourMode::Plain);
    assert_eq!(
        plan_text(&outline.into_plan().overview(&cluster), ColourMode::Plain),
        text
    );
    insta::assert_snapshot!(text);
}
