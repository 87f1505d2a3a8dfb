//! Sharing out a machine, beside `hwloc_distrib`. Both sides build and free every task's set.

use std::hint::black_box;

use anyhow::{Result, ensure};

use crate::hwloc;
use crate::measure::{Report, Subject};

const CASES: [(u32, &str); 2] = [
    (128, "pack:2 numa:4 l3:2 core:8 pu:2"),
    (4096, "pack:16 numa:4 l3:8 core:8 pu:2"),
];

pub(crate) fn run(report: &mut Report) -> Result<()> {
    for (tasks, machine) in CASES {
        let peer = hwloc::Topology::synthetic(machine)?;
        let distribute = || black_box(&peer).distribute(tasks);
        ensure!(
            distribute().iter().all(|set| set.weight() == 2),
            "hwloc gives no whole cores"
        );
        let case = format!("plan {tasks} tasks on {} CPUs", 2 * tasks);
        report.compare(&case, [Subject::new("hwloc", distribute)]);
    }
    Ok(())
}
