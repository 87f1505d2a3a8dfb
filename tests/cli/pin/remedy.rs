//! The `pinfold pin` command that an audit suggests fixes the findings that it claims to, and
//! causes no new ones.

use std::process::Command;

use pinfold::audit::{Audit, Finding, Remedy, audit};
use pinfold::kernel::Threads;
use pinfold::ledger_file::LedgerFile;
use pinfold::pin::{Options, pin, remedy};
use pinfold::{Backend, CpuId, CpuSet, Devices, JobSpec, Pid, Place, Placement, Plan, Sim};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::simulated::MIB;

#[derive(Clone, Debug)]
struct Program {
    /// Where it touched 8 MiB, before it was bound.
    touched_on: Option<u32>,
    /// Its first CPU and how many; `None` if it is unbound.
    cpus: Option<(u32, u32)>,
    busy: usize,
    /// Its busy threads have pinned themselves to its first CPU.
    stacked: bool,
    /// Whether each of its children is busy.
    children: Vec<bool>,
}

fn programs(most_busy: usize) -> impl Strategy<Value = Vec<Program>> {
    let cpus = prop::option::weighted(0.9, (0..16_u32, 1..8_u32));
    let children = prop::collection::vec(any::<bool>(), 0..3);
    let parts = (
        prop::option::of(0..16_u32),
        cpus,
        0..=most_busy,
        any::<bool>(),
        children,
    );
    let program = parts.prop_map(|(touched_on, cpus, busy, stacked, children)| Program {
        touched_on,
        cpus,
        busy,
        stacked,
        children,
    });
    prop::collection::vec(program, 1..5)
}

fn start_all(programs: &[Program]) -> (Sim, Vec<Pid>) {
    let sim = Sim::new("pack:2 numa:2 core:4 pu:1".parse().unwrap());
    let start = |(rank, program): (usize, &Program)| {
        let mut command = Command::new("solver");
        command.env("RANK", rank.to_string());
        let pid = sim.spawn(Placement::new(), command).unwrap().pid();
        if let Some(cpu) = program.touched_on {
            sim.set_affinity(pid, &CpuId(cpu).into()).unwrap();
            sim.touch(pid, 8 * MIB).unwrap();
        }
        let (first, count) = program.cpus.unwrap_or((0, 16));
        let cpus: CpuSet = (first..16.min(first + count)).map(CpuId).collect();
        sim.set_affinity(pid, &cpus).unwrap();
        for _ in 0..program.busy {
            let thread = sim.start_thread(pid).unwrap();
            sim.set_busy(thread, true).unwrap();
            if program.stacked {
                sim.set_affinity(thread, &CpuId(first).into()).unwrap();
            }
        }
        for &busy in &program.children {
            sim.set_busy(sim.fork(pid).unwrap(), busy).unwrap();
        }
        pid
    };
    let pids = programs.iter().enumerate().map(start).collect();
    (sim, pids)
}

fn audit_with_remedy(sim: &Sim, named: &[Pid], plan: Option<&Plan>) -> (Audit, Option<Remedy>) {
    let audit = audit(sim, named, plan, drop).unwrap();
    let remedy = remedy(sim, &audit, plan, &LedgerFile::machine(), |_| {});
    (audit, remedy)
}

/// Runs a `pinfold pin` line through the library, since the binary cannot reach this simulator.
fn run(sim: &Sim, line: &str) {
    let (mut pids, mut job, mut options) = (Vec::new(), JobSpec::default(), Options::default());
    let mut words = line.strip_prefix("pinfold pin ").unwrap().split(' ');
    while let Some(word) = words.next() {
        let mut sets = || {
            words
                .next()
                .unwrap()
                .split('/')
                .map(|set| set.parse().unwrap())
        };
        match word {
            "--within" => job.within = sets().next(),
            "--reserve" => job.reserve = sets().next(),
            "--cpu-list" => job.cpu_list = sets().collect(),
            "--descendants" => options.descendants = true,
            "--move-pages" => options.move_pages = true,
            pid => pids.push(Pid(pid.parse().unwrap())),
        }
    }
    pin(sim, &pids, job, &options).unwrap();
}

/// Runs the remedy, and gives the findings that are left.
fn fix(sim: &Sim, named: &[Pid], plan: Option<&Plan>) -> Vec<Finding> {
    let (before, Some(remedy)) = audit_with_remedy(sim, named, plan) else {
        return audit_with_remedy(sim, named, plan).0.findings;
    };
    run(sim, &remedy.to_string());
    let after = audit_with_remedy(sim, named, plan).0.findings;
    let kind = std::mem::discriminant::<Finding>;
    let unfixed = before.findings.iter().enumerate();
    let unfixed: Vec<_> = unfixed
        .filter(|(at, _)| !remedy.fixes.contains(at))
        .collect();
    for finding in &after {
        assert!(
            unfixed.iter().any(|(_, old)| kind(old) == kind(finding))
                && remedy
                    .fixes
                    .iter()
                    .all(|&at| before.findings[at] != *finding),
            "`{remedy}` for {:#?} left {finding}",
            before.findings
        );
    }
    after
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 100,
        rng_seed: RngSeed::Fixed(15),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn the_remedy_fixes_what_it_claims_on_a_crowded_machine(programs in programs(9), by_id: bool) {
        let (sim, pids) = start_all(&programs);
        fix(&sim, if by_id { &pids } else { &[] }, None);
    }

    #[test]
    fn with_a_cpu_for_each_busy_thread_it_fixes_everything(programs in programs(2), by_id: bool) {
        let (sim, pids) = start_all(&programs);
        prop_assert_eq!(fix(&sim, if by_id { &pids } else { &[] }, None), []);
    }

    #[test]
    fn it_brings_ranks_back_to_their_plan(programs in programs(2)) {
        let (sim, pids) = start_all(&programs);
        let job = JobSpec::tasks(pids.len() as u32);
        let plan = pinfold::plan(&sim.topology(Devices::Skip).unwrap(), &job).unwrap();
        prop_assert_eq!(fix(&sim, &pids, Some(&plan)), []);
    }
}

#[test]
fn the_remedy_moves_as_little_as_it_can() {
    let program = |touched_on, cpus, busy| Program {
        touched_on,
        cpus: Some(cpus),
        busy,
        stacked: false,
        children: Vec::new(),
    };
    let line = |programs: &[Program]| {
        audit_with_remedy(&start_all(programs).0, &[], None)
            .1
            .map(|it| it.to_string())
    };
    assert_eq!(
        line(&[program(Some(12), (0, 4), 1)]).unwrap(),
        "pinfold pin 101 --within 0-3 --move-pages"
    );
    assert_eq!(
        line(&[
            program(None, (0, 1), 0),
            program(None, (0, 1), 0),
            program(None, (4, 4), 0)
        ])
        .unwrap(),
        "pinfold pin 101 102 --reserve 4-7"
    );
    assert_eq!(line(&[program(None, (0, 4), 1)]), None);
    assert_eq!(line(&[program(None, (0, 16), 17)]), None);
}
