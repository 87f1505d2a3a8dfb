//! All the ranks of a host, through the library: their shares must not overlap, or they refuse.

use pinfold::machine::DeviceId;
use pinfold::rank::{Error, Share, share_in};
use pinfold::{CpuSet, Devices, JobSpec, Sim, Topology};

fn machine() -> Topology {
    pinfold::load("fixtures/machines/gpu8-crossed.json", Devices::Read).unwrap()
}

fn share(machine: Topology, job: &str, variables: &str) -> Result<Share, Error> {
    let job = JobSpec::parse(&job.replace(';', "\n")).unwrap();
    share_in(&Sim::new(machine), &job, |name| {
        let mut set = variables.split_whitespace();
        set.find_map(|pair| Some(pair.strip_prefix(name)?.strip_prefix('=')?.to_owned()))
    })
}

fn gpus(machine: &Topology) -> Vec<(DeviceId, CpuSet)> {
    DeviceId::gpus(machine)
        .map(|(id, device)| (id, device.cpus.clone()))
        .collect()
}

fn listed(numbers: impl IntoIterator<Item = usize>) -> String {
    Vec::from_iter(numbers.into_iter().map(|number| number.to_string())).join(",")
}

/// The machine as a process sees it whose cgroup has only these GPUs.
fn confined(own: &[usize]) -> Topology {
    let (all, mut facts) = (gpus(&machine()), machine().description());
    for gpu in facts
        .devices
        .iter_mut()
        .flatten()
        .filter(|device| device.computes())
    {
        gpu.hidden = own.iter().all(|&index| all[index].0.pci != gpu.pci);
    }
    Topology::new(facts).unwrap()
}

/// Each share must lie beside its own GPUs, keep them, and be apart from the others.
#[track_caller]
fn assert_apart(shares: &[Share], own: &[&[usize]]) {
    let (all, mut taken) = (gpus(&machine()), CpuSet::new());
    for (local_rank, (share, own)) in shares.iter().zip(own).enumerate() {
        let cpus = share.task.cpus.as_ref().unwrap();
        let near: CpuSet = own.iter().map(|&index| &all[index].1).collect();
        assert!(
            cpus.is_subset(&near) && cpus.is_disjoint(&taken),
            "{cpus} for {own:?}"
        );
        taken = &taken | cpus;
        let ids = Vec::from_iter(own.iter().map(|&index| all[index].0.to_string()));
        let told = share.variables().set;
        assert_eq!(told["PINFOLD_GPUS"], ids.join(","));
        assert_eq!(told["PINFOLD_LOCAL_RANK"], local_rank.to_string());
    }
}

#[test]
fn slurms_ranks_keep_their_gpus_whichever_they_are() {
    let mut random = fastrand::Rng::with_seed(1);
    for case in 0..48 {
        let (each, is_confined) = (1 + case % 2, case % 4 < 2);
        let size = ["", "cores = 2", "memory = '1G'"][case / 16];
        let mut step = random.choose_multiple(0..8, each * (2 + case % 3));
        step.sort_unstable();
        let mut own = Vec::from_iter(step.chunks(each));
        random.shuffle(&mut own);
        let rank = |(local_rank, mine): (usize, &&[usize])| {
            let (seen, list) = match is_confined {
                true => (confined(mine), listed(0..each)),
                false => (machine(), listed(mine.iter().copied())),
            };
            let variables = format!(
                "SLURM_LOCALID={local_rank} SLURM_STEP_TASKS_PER_NODE={} SLURM_GPUS_PER_TASK={each} SLURM_STEP_GPUS={} ROCR_VISIBLE_DEVICES={list}",
                own.len(),
                listed(step.iter().copied())
            );
            let share = share(seen, &format!("gpus = {each}; {size}"), &variables).unwrap();
            assert_eq!(share.variables().set["ROCR_VISIBLE_DEVICES"], list);
            share
        };
        assert_apart(&Vec::from_iter(own.iter().enumerate().map(rank)), &own);
    }
}

#[test]
fn slurms_ranks_refuse_gpus_that_others_may_have_too() {
    for variables in [
        "SLURM_GPU_BIND=closest",
        "SLURM_GPUS_PER_TASK=1 SLURM_TRES_BIND=gres/gpu:single:2",
        "SLURM_NTASKS_PER_GPU=2",
        "SLURM_GPUS_PER_TASK=1 SLURM_STEP_GPUS=0",
        "SLURM_GPUS_PER_TASK=1 SLURM_STEP_GPUS=4,5",
        "SLURM_GPUS_PER_TASK=1 SLURM_STEP_GPUS=0,8",
    ] {
        let step = format!(
            "SLURM_LOCALID=1 SLURM_STEP_TASKS_PER_NODE=2 ROCR_VISIBLE_DEVICES=0 {variables}"
        );
        let refusal = share(machine(), "gpus = 1", &step).map(drop);
        assert!(
            matches!(refusal, Err(Error::UnknownGpus(_))),
            "{variables}: {refusal:?}"
        );
    }
}

#[test]
fn workers_with_a_virtual_local_rank_keep_their_gpus() {
    let worker = |rank| {
        let variables = format!(
            "TORCHELASTIC_RUN_ID=none LOCAL_RANK=0 LOCAL_WORLD_SIZE=3 RANK={rank} WORLD_SIZE=3 CUDA_VISIBLE_DEVICES={rank}"
        );
        let share = share(machine(), "gpus = 1", &variables).unwrap();
        assert_eq!(
            share.variables().set["CUDA_VISIBLE_DEVICES"],
            format!("{rank}")
        );
        share
    };
    assert_apart(&[0, 1, 2].map(worker), &[&[0], &[1], &[2]]);
}

#[test]
fn a_running_process_learns_its_thread_count() {
    let threads = |more: &str| {
        let variables = format!("MPI_LOCALRANKID=0 MPI_LOCALNRANKS=8 {more}");
        share(machine(), "tasks = 8", &variables).unwrap().threads()
    };
    assert_eq!(
        ["", "OMP_NUM_THREADS=6,2", "OMP_NUM_THREADS=all"].map(threads),
        [4, 6, 4]
    );
}

#[test]
fn a_step_with_a_part_of_the_host_uses_all_of_its_cpus() {
    for size in ["", "cores = 4"] {
        let rank = |(local_rank, gpu): (usize, usize)| {
            let mut facts = confined(&[gpu]).description();
            facts.inherited_cpus = Some("0-7".parse().unwrap());
            let variables = format!(
                "SLURM_LOCALID={local_rank} SLURM_STEP_TASKS_PER_NODE=2 SLURM_GPUS_PER_TASK=1 SLURM_GPUS_ON_NODE=2 SLURM_STEP_GPUS={gpu} ROCR_VISIBLE_DEVICES=0"
            );
            let job = format!("gpus = 1; {size}");
            let share = share(Topology::new(facts).unwrap(), &job, &variables).unwrap();
            let told = share.variables().set;
            assert_eq!(told["PINFOLD_GPUS"], gpus(&machine())[gpu].0.to_string());
            told["PINFOLD_TASK_CPUS"].clone()
        };
        assert_eq!([(0, 1), (1, 4)].map(rank), ["0-3", "4-7"], "{size}");
    }
}
