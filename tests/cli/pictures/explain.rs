//! `--explain`.

use std::collections::BTreeSet;

use pinfold::explain::{Choice, CpuRule, Warning};
use pinfold::{CpuSet, Level, Plan, Task, Topology};

use super::{fixtures, jobs, plan, transcript};
use crate::support::Finish;

fn reasons(output: String) -> String {
    output[output.find("why:").unwrap()..].to_owned()
}

#[test]
fn each_choice_has_its_reason() {
    insta::assert_snapshot!(transcript(
        &[
            ("xeon-2s.txt", "--explain -n 4"),
            (
                "xeon-2s.txt",
                "--explain -n 32 -c 1 --smt 1 --distribute spread"
            ),
            (
                "xeon-snc2.txt",
                "--explain -n 4 -c 4 --distribute package=cyclic --mem-policy interleave:all"
            ),
            (
                "xeon-hbm.json",
                "--explain -n 2 --mem-policy prefer:hbm --memory 1G"
            ),
            (
                "epyc-nps4.txt",
                "--explain -n 2 --require-one l3 --role io=1"
            ),
            ("flat-vm.txt", "--explain --cpu-list 0-2/3-5"),
            (
                "gpu4-switched.json",
                "--explain --gpus 1 --nics 1 --mem-policy bind"
            ),
            ("xeon-2s.txt", "--explain --hosts 3 -n 11"),
        ],
        reasons
    ));
}

#[test]
fn what_costs_speed_is_warned_of() {
    let warnings = |output: String| output[output.find("warning:").unwrap()..].to_owned();
    insta::assert_snapshot!(transcript(
        &[
            ("xeon-2s.txt", "--explain -n 3 -c 10"),
            ("xeon-2s.txt", "--explain -n 3"),
            ("xeon-2s.txt", "--explain -n 64"),
            ("xeon-2s.txt", "--explain -n 4 --bind numa"),
            ("xeon-2s.txt", "--explain -n 2 --mem-policy bind:1"),
            ("xeon-2s.txt", "--explain -n 2 -c 16 --prefer-one numa"),
            ("flat-vm.txt", "--explain -n 12 --oversubscribe"),
            ("laptop-hybrid.json", "--explain -n 3"),
            ("container.json", "--explain -n 2"),
            (
                "gpu4-switched.json",
                "--explain --gpus 1 --within package:0"
            ),
            (
                "gpu4-switched.json",
                "--explain -n 8 --gpus 1 --share-devices"
            ),
        ],
        warnings
    ));
}

#[test]
fn a_good_plan_has_no_warning() {
    for (machine, flags) in [
        ("epyc-nps4.txt", "-n 16"),
        ("gpu8-crossed.json", "--gpus 1"),
    ] {
        let output = plan(machine, flags).arg("--explain").succeeds();
        assert!(
            output.contains("why:") && !output.contains("warning:"),
            "{output}"
        );
    }
}

#[test]
fn reasons_leave_other_formats_readable() {
    let outcome = plan("xeon-2s.txt", "-n 3 --explain --format json").outcome();
    assert_eq!(Plan::from_json(&outcome.stdout).unwrap().tasks.len(), 3);
    assert!(outcome.stderr.contains("warning: shares are unequal"));
}

/// Checks the claims by comparing every pair of tasks, which is not how the explanation finds them.
#[test]
fn what_is_said_is_true_on_every_fixture() {
    let mut seen = BTreeSet::new();
    for machine in fixtures() {
        for plan in jobs()
            .iter()
            .filter_map(|job| pinfold::plan(&machine, job).ok())
        {
            let overview = plan.overview(&machine);
            let explanation = overview.explain(&overview.patterns[0]);
            let cpus = |task: &Task| {
                task.cpus
                    .clone()
                    .unwrap_or(machine.inherited_cpus().clone())
            };
            let ranks = |test: &dyn Fn(&Task) -> bool| {
                Vec::from_iter(
                    plan.tasks
                        .iter()
                        .filter(|task| test(task))
                        .map(|task| task.rank),
                )
            };
            let meets = |task: &Task, reach: &CpuSet| {
                let mut others = plan.tasks.iter().filter(|other| other.rank != task.rank);
                others.any(|other| !cpus(other).is_disjoint(reach))
            };
            let across = ranks(&|task| machine.indexes_in(Level::Numa, &cpus(task)).len() > 1);
            let in_one_core = ranks(&|task| {
                !meets(task, &cpus(task)) && meets(task, &whole_cores(&machine, &cpus(task)))
            });

            let mut said = (&[][..], &[][..]);
            for warning in &explanation.warnings {
                match warning {
                    Warning::AcrossNodes(ranks) => said.0 = ranks.as_slice(),
                    Warning::SharedCores(ranks) => said.1 = ranks.as_slice(),
                    Warning::SharedCpus(said) => {
                        assert_eq!(said.as_slice(), ranks(&|task| meets(task, &cpus(task))))
                    }
                    Warning::IdleCores { cpus: idle, .. } => {
                        assert_eq!(
                            ranks(&|task| !cpus(task).is_disjoint(&whole_cores(&machine, idle))),
                            [0_u32; 0]
                        );
                    }
                    _ => continue,
                }
                seen.insert(format!("{:?}", std::mem::discriminant(warning)));
            }
            assert_eq!(said, (&across[..], &in_one_core[..]));
            let whole = Choice::Cpus {
                size: None,
                rule: CpuRule::WholeCores,
            };
            if plan.job.bind.is_none() && explanation.choices.contains(&whole) {
                assert_eq!((across, in_one_core), (vec![], vec![]));
            }
        }
    }
    assert_eq!(seen.len(), 4);
}

fn whole_cores(machine: &Topology, cpus: &CpuSet) -> CpuSet {
    let cores = cpus
        .iter()
        .filter_map(|cpu| machine.domain_of(Level::Core, cpu));
    cores.map(|core| &core.cpus).chain([cpus]).collect()
}
