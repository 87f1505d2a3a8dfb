//! Launchers' flags on a machine where other jobs hold CPUs.

use pinfold_placement::{Grant, Ledger};
use pinfold_topo_model::{CpuId, CpuSet, Topology};
use proptest::prelude::*;

use crate::support::{launch, machine, places};

/// Admits the same flags until they no longer fit.
fn fill(machine: &Topology, line: &str) -> Vec<Grant> {
    let (launch, mut ledger, mut grants) =
        (launch(line, "").unwrap(), Ledger::default(), Vec::new());
    while let Ok(job) = launch.job_beside(machine, ledger.held_cpus()) {
        let name = grants.len().to_string();
        grants.push(ledger.admit(machine, &name, &job).unwrap().clone());
    }
    grants
}

#[test]
fn each_job_takes_the_free_cores_as_its_allocation() {
    let all = |line| {
        Vec::from_iter(
            fill(&machine(), line)
                .iter()
                .map(|grant| places(&grant.plan)),
        )
    };
    assert_eq!(all("srun -n2 -c4"), ["0:0-3 0:8-11", "0:4-7 0:12-15"]);
    assert_eq!(all("srun -n2"), ["0:0-7 0:8-15"]);
    assert_eq!(
        all("mpirun -n 3"),
        ["0:0-1 0:2-3 0:4-5", "0:6-7 0:8-9 0:10-11"]
    );
    assert_eq!(all("mpirun -n 1 --map-by package"), ["0:0-7", "0:8-15"]);
}

#[test]
fn threads_that_srun_is_told_to_leave_idle_are_held_too() {
    let first = &fill(&machine(), "srun -n2 -c2 --hint=nomultithread")[0];
    assert_eq!(places(&first.plan), "0:0,2 0:8,10");
    assert_eq!(first.cpus.to_string(), "0-3,8-11");
}

proptest! {
    #[test]
    fn held_cores_count_as_outside_the_allocation(
        held in prop::collection::vec(0..16_u32, 0..12),
        line in concat!(
            "srun -n[1-4]( -c[1-3])?( -m block:(block|fcyclic))?( --cpu-bind=(cores|sockets|threads|ldoms|none))?( --hint=nomultithread)?( -O)?",
            "|mpirun( -n [1-4])?( --map-by (slot|core|package|ppr:1:numa)(:PE=2)?)?( --bind-to (core|package|none))?( --oversubscribe)?",
        ),
    ) {
        let (machine, Ok(launch)) = (machine(), launch(&line, "")) else { return Ok(()) };
        let job = launch.job_beside(&machine, &held.iter().copied().map(CpuId).collect());

        let free: CpuSet = (0..16).filter(|cpu| !held.contains(cpu) && !held.contains(&(cpu ^ 1))).map(CpuId).collect();
        if free.is_empty() {
            prop_assert!(job.is_err());
            return Ok(());
        }
        let mut allocation = machine.description();
        allocation.inherited_cpus = Some(free.clone());
        prop_assert_eq!(&job, &launch.job(&Topology::new(allocation).unwrap()));

        if let Ok(job) = job && !job.cpu_list.is_empty() {
            let grant = Ledger::default().fit(&machine, &job).unwrap().grant;
            let used: CpuSet = grant.plan.tasks.iter().flat_map(|task| &task.cpus).collect();
            prop_assert!(used.is_subset(&grant.cpus) && grant.cpus.is_subset(&free));
        }
    }
}
