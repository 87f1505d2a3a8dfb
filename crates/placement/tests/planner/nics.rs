//! Which NICs tasks get, and how they share them.

use std::collections::BTreeMap;

use pinfold_placement::{DeviceClass, Ledger, check};
use pinfold_topo_model::{Device, DeviceKind, Topology};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;

use crate::support::{Tally, buses, changed, job, machine, planned, refused};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Port {
    Fabric,
    Plain,
    Down,
}

/// Four nodes with two GPUs each, on buses 80 and up, and NICs on buses 0 and up in the given
/// nodes.
fn with_nics(nics: &[(usize, Port)]) -> Topology {
    changed(&machine("pack:2 numa:2 core:16 pu:1"), |facts| {
        let device = |bus: usize, kind, node: usize| {
            Device::new(
                format!("0000:{bus:02x}:00.0").parse().unwrap(),
                kind,
                facts.nodes[node].cpus.clone(),
            )
        };
        let nic = |(bus, &(node, port)): (usize, &(usize, Port))| {
            let mut nic = device(bus, DeviceKind::Nic, node);
            nic.class = Some(if port == Port::Plain { 0x0200 } else { 0x0207 });
            nic.down = port == Port::Down;
            nic
        };
        let gpus = (0..8).map(|gpu| device(0x80 + gpu, DeviceKind::Gpu, gpu / 2));
        facts.devices = Some(nics.iter().enumerate().map(nic).chain(gpus).collect());
    })
}

#[test]
fn tasks_and_jobs_share_the_fabric_evenly_and_take_nothing_else() {
    let ports = select(&[Port::Fabric, Port::Fabric, Port::Plain, Port::Down][..]);
    let jobs = vec(
        (
            1..=5_u32,
            1..=2_usize,
            select(&["cores=1", "cores=1; gpus=1"][..]),
        ),
        1..5,
    );
    let tally = Tally::of(
        600,
        (vec((0..4_usize, ports), 1..7), jobs),
        |(nics, jobs), tally| {
            let (machine, mut ledger) = (with_nics(&nics), Ledger::default());
            let fabric = (0..nics.len()).filter(|&bus| nics[bus].1 == Port::Fabric);
            let mut users: BTreeMap<usize, u32> = fabric.map(|bus| (bus, 0)).collect();
            let mut gpus = 8;
            for (name, (tasks, each, keys)) in jobs.into_iter().enumerate() {
                let job = job(&format!("tasks={tasks}; nics={each}; {keys}"));
                if each > users.len() || job.gpus.is_some_and(|_| tasks > gpus) {
                    continue;
                }
                gpus -= tasks * job.gpus.unwrap_or(0);
                let plan = &ledger.admit(&machine, &name.to_string(), &job)?.plan;
                prop_assert_eq!(check(&machine, &job, plan), Ok(()));
                let devices = plan.tasks.iter().flat_map(|task| &task.devices);
                for nic in devices.filter(|device| device.class() == DeviceClass::Nic) {
                    *users
                        .get_mut(&nic.pci.bus.into())
                        .expect("only the fabric is used") += 1;
                }
                let (least, most) = (users.values().min().unwrap(), users.values().max().unwrap());
                prop_assert!(most - least <= 1, "{users:?}");
                tally.add_if(*least > 1 && users.len() > 1, "shared");
            }
            prop_assert_eq!(Ledger::from_json(&serde_json::to_string(&ledger)?)?, ledger);
            Ok(())
        },
    );
    tally.assert_has(&["shared"]);
}

#[test]
fn tasks_that_share_have_the_nic_of_their_own_node() {
    let host = with_nics(&[0, 1, 2, 3].map(|node| (node, Port::Fabric)));
    assert_eq!(
        buses(&planned(&host, "gpus=1; nics=1")),
        "80+00 81+00 82+01 83+01 84+02 85+02 86+03 87+03"
    );
}

#[test]
fn a_task_goes_to_the_fabric_and_not_to_a_nearer_plain_port() {
    let host = with_nics(&[(0, Port::Plain), (0, Port::Down), (3, Port::Fabric)]);
    assert_eq!(buses(&planned(&host, "tasks=1; gpus=1; nics=1")), "86+02");
    assert_eq!(
        buses(&planned(
            &host,
            "tasks=1; gpus=1; nics=1; gpu_visibility='all'"
        )),
        "80+02"
    );
}

#[test]
fn plain_ports_make_up_a_number_and_are_shared_only_when_asked() {
    let host = with_nics(&[
        (0, Port::Plain),
        (1, Port::Plain),
        (0, Port::Fabric),
        (0, Port::Down),
    ]);
    assert_eq!(
        buses(&planned(&host, "tasks=2; cores=16; nics=2")),
        "02+00 02+01"
    );
    let refusal = refused(&host, "tasks=3; cores=16; nics=2");
    assert!(
        refusal
            .to_string()
            .ends_with("or with `share_devices = true`"),
        "{refusal}"
    );
}
