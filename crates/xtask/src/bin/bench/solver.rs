//! The solver where needs meet: memory with GPUs, links, and refusals on machines of two sizes.

use std::hint::black_box;

use anyhow::{Result, ensure};
use pinfold::machine::{Device, DeviceKind, Link};
use pinfold::{JobSpec, Ledger, Topology};

use crate::measure::{OURS, Report, Subject};

pub(crate) fn run(report: &mut Report) -> Result<()> {
    admissions(report)?;
    links(report)?;
    refusals(report)
}

pub(crate) fn job(keys: &str) -> Result<JobSpec> {
    Ok(JobSpec::parse(&keys.replace(';', "\n"))?)
}

/// A synthetic machine with so many GPUs and NICs on each node, and links between GPUs by index.
pub(crate) fn machine(
    shape: &str,
    gpus: usize,
    nics: usize,
    mb_per_s: impl Fn(usize, usize) -> u64,
) -> Result<Topology> {
    let mut facts = Topology::from_synthetic(shape)?.description();
    let mut devices = Vec::new();
    for (kind, count) in [(DeviceKind::Gpu, gpus), (DeviceKind::Nic, nics)] {
        for node in facts.nodes.iter().flat_map(|node| vec![node; count]) {
            let pci = format!(
                "{:04x}:{:02x}:00.0",
                devices.len() / 256,
                devices.len() % 256
            );
            devices.push(Device::new(pci.parse()?, kind, node.cpus.clone()));
        }
    }
    let ids: Vec<_> = devices
        .iter()
        .filter(|device| device.computes())
        .flat_map(Device::ids)
        .collect();
    let pairs = (0..ids.len()).flat_map(|b| (0..b).map(move |a| (a, b)));
    let link = |(a, b): (usize, usize)| Link {
        between: [ids[a], ids[b]],
        mb_per_s: mb_per_s(a, b),
    };
    facts.links = pairs.map(link).filter(|link| link.mb_per_s > 0).collect();
    facts.devices = Some(devices);
    Ok(Topology::new(facts)?)
}

/// Beside jobs that hold three of eight GPUs, and CPUs and memory on four of eight nodes.
fn admissions(report: &mut Report) -> Result<()> {
    let machine = machine(
        "pack:2 numa:4(memory=96GiB) l3:2 core:8 pu:2",
        1,
        1,
        |_, _| 0,
    )?;
    let mut ledger = Ledger::default();
    ledger.admit(
        &machine,
        "a",
        &job("tasks=3; gpus=1; cores=6; memory='40G'")?,
    )?;
    ledger.admit(&machine, "b", &job("cores=5; memory='70G'")?)?;
    for keys in [
        "tasks=1; gpus=1; cores=4; memory='32G'",
        "tasks=4; gpus=1; nics=1; cores=8; memory='64G'",
        "tasks=1; gpus=2; cores=12; memory='100G'",
        "tasks=2; gpus=2; cores=12; memory='100G'",
    ] {
        let job = job(keys)?;
        ledger.fit(&machine, &job)?;
        let admit = || {
            black_box(ledger.admit(&machine, "c", &job).is_ok());
            ledger.release("c")
        };
        report.compare(
            &format!("admit and release on 8 nodes: {keys}"),
            [Subject::new(OURS, admit)],
        );
    }
    Ok(())
}

fn links(report: &mut Report) -> Result<()> {
    // A hypercube with double links in one dimension, and islands of eight behind switches.
    let cube = |a: usize, b: usize| {
        25_000 * (u64::from((a ^ b).is_power_of_two()) + u64::from(a ^ b == 2))
    };
    let islands = |a: usize, b: usize| 50_000 * u64::from(a % 9 == b % 9);
    let shape = "pack:2 numa:2 core:36 pu:1";
    let machines = [
        ("8 GPUs in a cube", machine(shape, 2, 0, cube)?),
        ("16 GPUs in a hypercube", machine(shape, 4, 0, cube)?),
        ("72 GPUs in islands", machine(shape, 18, 0, islands)?),
        (
            "72 GPUs behind a switch",
            machine(shape, 18, 0, |_, _| 50_000)?,
        ),
    ];
    for (name, machine) in &machines {
        for keys in [
            "tasks=1; gpus=2",
            "tasks=1; gpus=8",
            "tasks=2; gpus=4",
            "gpus=4",
        ] {
            let job = job(keys)?;
            pinfold::plan(machine, &job)?;
            report.compare(
                &format!("{name}: {keys}"),
                [Subject::new(OURS, || pinfold::plan(machine, &job))],
            );
        }
    }
    Ok(())
}

/// Each beside the same request on half the machine, so a ratio of 2 is linear growth.
fn refusals(report: &mut Report) -> Result<()> {
    let shape = |packages| format!("pack:{packages} numa:4(memory=64GiB) l3:4 core:16 pu:2");
    let [whole, half] = [32, 16].map(|packages| machine(&shape(packages), 8, 4, |_, _| 0));
    let (whole, half) = (whole?, half?);
    for (case, [large, small]) in [
        (
            "refuse 8,192 tasks of 2 GiB",
            [8192, 4096].map(|tasks| job(&format!("tasks={tasks}; cores=1; memory='2G'"))),
        ),
        (
            "refuse a NIC each for 1,024 GPUs",
            [(); 2].map(|()| job("gpus=1; nics=1")),
        ),
    ] {
        let (large, small) = (large?, small?);
        ensure!(pinfold::plan(&whole, &large).is_err() && pinfold::plan(&half, &small).is_err());
        report.compare(
            case,
            [
                Subject::new(OURS, || pinfold::plan(&whole, &large)),
                Subject::new("half the size", || pinfold::plan(&half, &small)),
            ],
        );
    }
    Ok(())
}
