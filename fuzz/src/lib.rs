//! The checks that the fuzz targets run on each input that a parser accepts.

use std::sync::LazyLock;

use pinfold::launchers::ExportFormat;
use pinfold::{Cluster, Host, JobSpec, Launch, Level, Plan, Topology, check, plan};

/// Larger machines and jobs are legal, but would take all of the fuzzer's time.
const MAX_CPUS: u32 = 1024;

/// Machines with GPUs, core kinds, odd memory and a cgroup's limits.
pub static MACHINES: LazyLock<[Topology; 4]> = LazyLock::new(|| {
    [
        include_str!("../../fixtures/machines/gpu4-switched.json"),
        include_str!("../../fixtures/machines/laptop-hybrid.json"),
        include_str!("../../fixtures/machines/xeon-hbm.json"),
        include_str!("../../fixtures/machines/container.json"),
    ]
    .map(|json| json.parse().unwrap())
});

/// A machine can be saved, read again and planned on.
pub fn exercise_machine(machine: &Topology) {
    if machine.cpus().last().is_some_and(|cpu| cpu.0 >= MAX_CPUS) {
        return;
    }
    assert_eq!(
        Topology::from_json(&machine.to_json()).map(|read| read.description()),
        Ok(machine.description())
    );
    let exported = Topology::from_xml(&machine.to_xml()).unwrap();
    assert_eq!(exported.cpus(), machine.cpus());
    assert!(!pinfold::picture::machine_text(machine).is_empty());
    for level in [Level::Core, Level::L3, Level::Package] {
        assert_eq!(exported.domains(level).len(), machine.domains(level).len());
    }
    for cpu in machine.cpus().iter().take(8) {
        if let Some((package, core)) = machine.package_and_core(cpu) {
            let cpus = &machine.domains(Level::Package)[package.0].cpus;
            let cores = machine.indexes_in(Level::Core, cpus);
            assert_eq!(Some(cores[core]), machine.index_of(Level::Core, cpu));
        }
    }
    exercise_job(machine, &JobSpec::tasks(3));
    exercise_job(machine, &JobSpec::tasks(2).cores(1).gpus(1));
}

/// A launcher's flags are refused, or give a plan that passes the checker, on hosts that differ.
pub fn exercise_launch(launch: &Launch) {
    static CLUSTER: LazyLock<Cluster> = LazyLock::new(|| {
        let hosts = Host::parse_file("n0\nn1\nn2 machine=1").unwrap();
        Cluster::new(MACHINES[..2].to_vec(), hosts).unwrap()
    });
    if launch.tasks().is_some_and(|tasks| tasks > MAX_CPUS) {
        return;
    }
    if let Ok(job) = launch.job(&*CLUSTER)
        && let Ok(plan) = plan(&*CLUSTER, &job)
    {
        check(&*CLUSTER, &job, &plan).unwrap();
        for format in [ExportFormat::Srun, ExportFormat::Rankfile] {
            drop(
                pinfold::launchers::export(&plan.overview(&*CLUSTER), format)
                    .map(|text| text.to_string()),
            );
        }
    }
}

/// A job is refused, or its plan passes the checker and can be saved.
pub fn exercise_job(machine: &Topology, job: &JobSpec) {
    let mut counts = job
        .tasks
        .into_iter()
        .chain(job.tasks_per_host.iter().take(1));
    if counts.any(|count| count > MAX_CPUS) {
        return;
    }
    match plan(machine, job) {
        Ok(plan) => {
            check(machine, job, &plan).unwrap();
            let json = serde_json::to_string(&plan).unwrap();
            assert_eq!(Plan::from_json(&json).unwrap().tasks, plan.tasks);
        }
        Err(refusal) => assert!(!refusal.to_string().is_empty()),
    }
}
