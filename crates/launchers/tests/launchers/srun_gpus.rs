//! A step's GPUs beside other jobs and under visibility variables.

use pinfold_launchers::{SeeGpus, resource_variables};
use pinfold_placement::{DeviceId, Grant, JobSpec, Ledger, plan};
use pinfold_topo_model::Topology;
use proptest::prelude::*;

use crate::support::{gpu_machine, launch};

fn admit(ledger: &mut Ledger, machine: &Topology, flags: &str) -> Result<Grant, String> {
    let launch = launch(&format!("srun {flags}"), "").map_err(|error| error.to_string())?;
    let job = (launch.among_gpus(&ledger.free(machine).gpus))
        .job_beside(machine, ledger.held_cpus())
        .map_err(|error| error.to_string())?;
    let name = ledger.grants().len().to_string();
    Ok(ledger.admit(machine, &name, &job).unwrap().clone())
}

fn by_address(machine: &Topology) -> Vec<DeviceId> {
    let mut gpus = Vec::from_iter(DeviceId::gpus(machine).map(|(id, _)| id));
    gpus.sort_unstable();
    gpus
}

#[test]
fn a_step_holds_its_gpus_even_if_no_task_is_bound_to_them() {
    let (machine, mut ledger) = (gpu_machine(), Ledger::default());
    let all = by_address(&machine);
    let first = admit(
        &mut ledger,
        &machine,
        "-n2 -c2 --gpus=5 --gpu-bind=map_gpu:1",
    )
    .unwrap();
    for task in &first.plan.tasks {
        assert_eq!(
            Vec::from_iter(task.devices.iter().map(|gpu| gpu.id())),
            [all[1]]
        );
    }
    let second = admit(&mut ledger, &machine, "-n1 -c2 --gres=gpu:2").unwrap();
    assert_eq!(Vec::from_iter(second.devices()), all[5..7]);
    let third = admit(&mut ledger, &machine, "-n2 -c2 --gpus-per-task=1");
    assert!(
        third
            .unwrap_err()
            .contains("more GPUs than there are: 2, of 1")
    );

    // Its tasks share a GPU with each other, and with no other job.
    let sharing = JobSpec::parse("tasks=1\ncores=1\ngpus=2\nshare_devices=true").unwrap();
    assert!(!ledger.fits(&machine, &sharing));
    ledger.release("0");
    assert_eq!(ledger.free(&machine).gpus.len(), 6);
}

#[test]
fn a_step_keeps_to_the_visible_gpus_and_tells_each_task_its_own() {
    let machine = gpu_machine();
    let visible = |name: &str| (name == "CUDA_VISIBLE_DEVICES").then(|| "3,6".to_owned());
    let mut launch = launch("srun -n3 --gpus=2 --gpu-bind=mask_gpu:2,3,1", "").unwrap();
    let mut unaware = launch.job(&machine).unwrap();
    unaware.see_gpus(&machine, visible).unwrap();
    assert!(plan(&machine, &unaware).is_err());

    launch.see_gpus(&machine, visible).unwrap();
    let plan = plan(&machine, &launch.job(&machine).unwrap()).unwrap();
    let told = plan.tasks.iter().map(|task| {
        let mut variables = resource_variables(&machine, &plan.job, task, &plan.tasks, visible);
        variables.set.remove("CUDA_VISIBLE_DEVICES").unwrap()
    });
    assert_eq!(Vec::from_iter(told), ["6", "3,6", "3"]);
}

proptest! {
    #[test]
    fn no_two_steps_have_a_gpu_in_common(steps in prop::collection::vec(concat!(
        "-n[1-4]( -c[1-4]| --cpus-per-gpu=[1-4]) --(gpus|gpus-per-node|gpus-per-task|ntasks-per-gpu)=[1-3]",
        "( --gpu-bind=(closest|none|(single|per_task|map_gpu|mask_gpu):[1-3]))?",
    ), 1..8)) {
        let (machine, mut ledger, mut held) = (gpu_machine(), Ledger::default(), Vec::new());
        for flags in steps {
            let Ok(grant) = admit(&mut ledger, &machine, &flags) else { continue };
            prop_assert!(grant.plan.tasks.iter().all(|task| !task.devices.is_empty()));
            prop_assert!(grant.devices().all(|gpu| !held.contains(&gpu)));
            held.extend(grant.devices());
        }
        prop_assert!(ledger.free(&machine).gpus.iter().all(|gpu| !held.contains(gpu)));
    }
}
