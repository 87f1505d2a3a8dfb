//! Sharing out a machine, beside `hwloc_distrib`. Both sides build and free every task's set.

use std::hint::black_box;

use anyhow::{Result, ensure};
use pinfold::{CpuSet, JobSpec, Topology};

use crate::hwloc;
use crate::measure::{OURS, Report, Subject};

const CASES: [(u32, &str); 2] = [
    (128, "pack:2 numa:4 l3:2 core:8 pu:2"),
    (4096, "pack:16 numa:4 l3:8 core:8 pu:2"),
];

pub(crate) fn run(report: &mut Report) -> Result<()> {
    for (tasks, machine) in CASES {
        let (topology, job) = (Topology::from_synthetic(machine)?, JobSpec::tasks(tasks));
        let plan = || pinfold::plan(black_box(&topology), black_box(&job));
        let peer = hwloc::Topology::synthetic(machine)?;
        let distribute = || black_box(&peer).distribute(tasks);

        let ours: Vec<_> = plan()?
            .tasks
            .iter()
            .flat_map(|task| &task.cpus)
            .map(CpuSet::len)
            .collect();
        let theirs: Vec<_> = distribute().iter().map(hwloc::Bitmap::weight).collect();
        ensure!(ours == theirs, "the two sides give different shares");

        let case = format!("plan {tasks} tasks on {} CPUs", topology.cpus().len());
        report.compare(
            &case,
            [Subject::new(OURS, plan), Subject::new("hwloc", distribute)],
        );
    }
    Ok(())
}
