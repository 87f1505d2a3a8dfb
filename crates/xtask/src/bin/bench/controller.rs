//! What a controller asks: gangs over 2,000 partly used hosts, and a ledger's cheap questions.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use pinfold::{ByteSize, Fleet, Host, JobSpec, Ledger, Topology};

use crate::measure::{OURS, Report, Subject};
use crate::solver::{job, machine};

const HOSTS: u64 = 2000;
const HOSTS_IN_A_RACK: u64 = 40;

pub(crate) fn run(report: &mut Report) -> Result<()> {
    let machine = machine(
        "pack:2 numa:1(memory=512GiB) l3:4 core:16 pu:2",
        4,
        0,
        |_, _| 0,
    )?;
    let mut fleet = fleet(&machine);
    for keys in [
        "tasks_per_host='4*64'; gpus=1; cores=8; memory='32G'",
        "tasks=256; tasks_per_host='4'; gpus=1; cores=8; memory='32G'",
        "tasks=512; gpus=1; cores=8; memory='32G'",
        "tasks=64; tasks_per_host='1'; cores=16; memory='64G'",
        "tasks=1500; cores=4; memory='8G'",
        "tasks_per_host='1,4*63'; gpus=1; cores=8; memory='32G'",
    ] {
        let job = job(keys)?;
        let hosts = fleet.fit(&job)?.grants.len();
        let admit = || (fleet.admit("gang", &job), fleet.release("gang"));
        report.compare(
            &format!("admit and release on {hosts} of {HOSTS} hosts: {keys}"),
            [Subject::new(OURS, admit)],
        );
    }
    let large = job("tasks_per_host='8*1000'; gpus=1; cores=8; memory='32G'")?;
    ensure!(fleet.fit(&large).is_err_and(|refusal| refusal.is_busy()));
    report.compare(
        "refuse 1,000 hosts as busy",
        [Subject::new(OURS, || fleet.fit(&large))],
    );
    questions(report, &machine)
}

/// Each host has a copy of the machine of its own, and up to eight jobs of random sizes.
fn fleet(machine: &Topology) -> Fleet {
    let mut state = 1_u64;
    let mut below = |limit: u32| {
        state = state
            .wrapping_mul(6_364_136_223_846_793_005)
            .wrapping_add(1);
        (state >> 33) as u32 % limit
    };
    let mut fleet = Fleet::default();
    for index in 0..HOSTS {
        let (mut host, mut ledger) = (Host::new(format!("n{index}")), Ledger::default());
        host.labels
            .insert("rack".into(), format!("r{}", index / HOSTS_IN_A_RACK));
        for name in 0..below(9) {
            let job = JobSpec::tasks(1).memory(ByteSize::gib(1 + u64::from(below(160))));
            let job = match below(6) {
                0 => job.millicpus(100 + below(8000)),
                1 => job.cpus(1 + below(32)),
                2 => job.cores(1 + below(32)),
                _ => job.cores(1 + below(24)).gpus(1 + below(2)),
            };
            if ledger.fits(machine, &job) {
                _ = ledger.admit(machine, &name.to_string(), &job);
            }
        }
        fleet.insert(host, Arc::new(machine.clone()), ledger);
    }
    fleet
}

/// On a host where 14 jobs of 8 cores each leave 16 cores free.
fn questions(report: &mut Report, machine: &Topology) -> Result<()> {
    let (mut ledger, small) = (Ledger::default(), job("cores=8; memory='32G'")?);
    let names = Vec::from_iter((0..14).map(|name| name.to_string()));
    for name in &names {
        ledger.admit(machine, name, &small)?;
    }
    let large = job("tasks=4; cores=12; memory='32G'")?;
    let victims = ledger
        .victims(machine, &large, &names)
        .context("no victims")?;
    report.compare(
        "what is free",
        [Subject::new(OURS, || ledger.free(machine))],
    );
    for (case, job) in [
        ("a job that fits", &small),
        ("a job that does not fit", &large),
    ] {
        let subjects = [
            Subject::new(OURS, || ledger.fits(machine, job)),
            Subject::new("availability", || ledger.availability(machine, job)),
            Subject::new("fit", || ledger.fit(machine, job)),
        ];
        report.compare(&format!("fits, of {case}"), subjects);
    }
    report.compare(
        &format!("{} victims of {}", victims.len(), names.len()),
        [Subject::new(OURS, || {
            ledger.victims(machine, &large, &names)
        })],
    );
    Ok(())
}
