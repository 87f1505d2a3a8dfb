//! Ranks from launchers' variables.

use pinfold_launchers::{CommonCpus, FluxJob, Launcher, Rank, RankError, TaskMap};
use pinfold_topo_model::Topology;
use proptest::prelude::*;

use crate::support::machine;

pub(crate) fn ranks(variables: &str) -> Result<Vec<Rank>, RankError> {
    in_flux_job(&FluxJob::default(), variables)
}

fn in_flux_job(flux: &FluxJob, variables: &str) -> Result<Vec<Rank>, RankError> {
    Rank::from_variables_with_flux(flux, |name| {
        variables
            .split_whitespace()
            .find_map(|variable| variable.strip_prefix(name)?.strip_prefix('='))
            .map(str::to_owned)
    })
}

fn innermost(variables: &str) -> Option<(Launcher, u32, u16)> {
    ranks(variables)
        .unwrap()
        .first()
        .map(|rank| (rank.launcher, rank.local_rank, rank.local_tasks.get()))
}

const SLURM: &str =
    "SLURM_LOCALID=1 SLURM_NODEID=3 SLURM_STEP_TASKS_PER_NODE=4(x2),1,3,2 SLURM_TASKS_PER_NODE=9";

#[test]
fn each_launcher_is_read_and_wins_over_slurm() {
    assert_eq!(innermost(SLURM), Some((Launcher::Slurm, 1, 3)));
    for (launcher, variables) in [
        (
            Launcher::OpenMpi,
            "OMPI_COMM_WORLD_LOCAL_RANK=2 OMPI_COMM_WORLD_LOCAL_SIZE=4",
        ),
        (Launcher::Hydra, "MPI_LOCALRANKID=2 MPI_LOCALNRANKS=4"),
        (Launcher::DeepSpeed, "LOCAL_RANK=2 LOCAL_SIZE=4"),
        (
            Launcher::DeepSpeed,
            "LOCAL_RANK=2 LOCAL_SIZE=4 CROSS_RANK=0 LOCAL_WORLD_SIZE=8",
        ),
        (
            Launcher::Mvapich,
            "MV2_COMM_WORLD_LOCAL_RANK=2 MV2_COMM_WORLD_LOCAL_SIZE=4",
        ),
        (
            Launcher::Mvapich,
            "MVP_COMM_WORLD_LOCAL_RANK=2 MVP_COMM_WORLD_LOCAL_SIZE=4",
        ),
        (Launcher::Pals, "PALS_LOCAL_RANKID=2 PALS_LOCAL_SIZE=4"),
        (
            Launcher::Flux,
            "FLUX_TASK_LOCAL_ID=2 FLUX_JOB_SIZE=7 FLUX_JOB_NNODES=2",
        ),
        (
            Launcher::Torchrun,
            "LOCAL_RANK=2 LOCAL_WORLD_SIZE=4 OMPI_COMM_WORLD_LOCAL_RANK=0 OMPI_COMM_WORLD_LOCAL_SIZE=1",
        ),
    ] {
        assert_eq!(innermost(variables), Some((launcher, 2, 4)));
        assert_eq!(
            innermost(&format!("{variables} {SLURM}")),
            Some((launcher, 2, 4))
        );
    }
}

#[test]
fn batch_scripts_and_copied_variables_add_no_rank() {
    assert_eq!(
        innermost("SLURM_LOCALID=0 SLURM_PROCID=0 SLURM_NTASKS=8 SLURM_TASKS_PER_NODE=8"),
        None
    );
    for copy in [
        "LOCAL_RANK=1",
        "LOCAL_RANK=1 LOCAL_WORLD_SIZE=3",
        "LOCAL_RANK=1 LOCAL_SIZE=3 MV2_COMM_WORLD_LOCAL_RANK=1",
    ] {
        assert_eq!(
            innermost(&format!("{copy} {SLURM}")),
            Some((Launcher::Slurm, 1, 3))
        );
    }
    assert_eq!(
        innermost(&format!(
            "LOCAL_RANK=1 LOCAL_WORLD_SIZE=3 TORCHELASTIC_RUN_ID=x {SLURM}"
        )),
        Some((Launcher::Torchrun, 1, 3))
    );
}

#[test]
fn incomplete_or_malformed_variables_are_errors() {
    for (variables, cause) in [
        ("LOCAL_RANK=1", "LOCAL_WORLD_SIZE is not"),
        (&format!("LOCAL_RANK=2 {SLURM}"), "LOCAL_WORLD_SIZE is not"),
        ("LOCAL_RANK=2 LOCAL_WORLD_SIZE=2", "below"),
        ("LOCAL_RANK=x LOCAL_WORLD_SIZE=2", "a number"),
        ("MPI_LOCALRANKID=0 MPI_LOCALNRANKS=0", "from 1 to"),
        (
            "SLURM_LOCALID=0 SLURM_NODEID=2 SLURM_STEP_TASKS_PER_NODE=2,1",
            "this node",
        ),
        ("PMI_RANK=1 PMI_SIZE=2", "LOCAL_RANK is not"),
    ] {
        let error = ranks(variables).unwrap_err().to_string();
        assert!(error.contains(cause), "{variables}: {error}");
    }
}

#[test]
fn slurms_ranks_find_the_same_cpus_however_they_are_bound() {
    let common = |own: &str, bind: &str| {
        let mut description = machine().description();
        description.inherited_cpus = Some(own.parse().unwrap());
        ranks(&format!("{SLURM} {bind}")).unwrap()[0]
            .common_cpus(&Topology::new(description).unwrap())
    };
    let known = |cpus: &str| CommonCpus::Known(cpus.parse().unwrap());
    let masks = "SLURM_CPU_BIND_TYPE=mask_cpu: SLURM_CPU_BIND_LIST=0x0003,0x0300,0x000C,0x0C00";
    assert_eq!(common("8-9", masks), known("0-3,8-9"));
    assert_eq!(common("8", masks), CommonCpus::Unknown);
    assert_eq!(
        common("5", "SLURM_CPU_BIND=quiet,map_cpu:1,5"),
        known("1,5")
    );
    assert_eq!(
        common("8-15", "SLURM_CPU_BIND_TYPE=rank_ldom"),
        known("0-15")
    );
    assert_eq!(
        common("2-3", "SLURM_CPU_BIND_TYPE=cores"),
        CommonCpus::Unknown
    );
    assert_eq!(common("0-7", "SLURM_CPU_BIND_TYPE=none"), known("0-7"));
}

#[test]
fn common_cpus_follow_mpiruns_cpu_set_and_torchruns_affinity() {
    let common = |variables: &str, own: &str| {
        let mut facts = machine().description();
        facts.inherited_cpus = Some(own.parse().unwrap());
        ranks(variables).unwrap()[0].common_cpus(&Topology::new(facts).unwrap())
    };
    let mpirun =
        "OMPI_COMM_WORLD_LOCAL_RANK=0 OMPI_COMM_WORLD_LOCAL_SIZE=2 OMPI_MCA_hwloc_base_cpu_set=2-3";
    let by_thread = format!("{mpirun} OMPI_MCA_hwloc_base_use_hwthreads_as_cpus=1");
    assert_eq!(
        common(mpirun, "4-5"),
        CommonCpus::Known("4-7".parse().unwrap())
    );
    assert_eq!(
        common(&by_thread, "2"),
        CommonCpus::Known("2-3".parse().unwrap())
    );
    assert_eq!(common(mpirun, "0-1"), CommonCpus::Unknown);
    let torchrun = "LOCAL_RANK=0 LOCAL_WORLD_SIZE=2 TORCHELASTIC_RUN_ID=none";
    assert_eq!(common(torchrun, "0-7"), CommonCpus::OfLauncher);
}

#[test]
fn flux_and_mpiexec_can_each_start_the_other() {
    let both = "FLUX_TASK_LOCAL_ID=2 FLUX_TASK_RANK=2 FLUX_JOB_SIZE=4 FLUX_JOB_NNODES=1 MPI_LOCALRANKID=0 MPI_LOCALNRANKS=2";
    for (pmi, under_mpi, inner) in [
        ("PMI_RANK=2 PMI_SIZE=4", None, Launcher::Flux),
        ("PMI_RANK=0 PMI_SIZE=2", None, Launcher::Hydra),
        ("", Some(true), Launcher::Flux),
        ("PMI_RANK=2 PMI_SIZE=4", Some(false), Launcher::Hydra),
    ] {
        let flux = FluxJob {
            under_mpi,
            task_map: None,
        };
        let ranks = in_flux_job(&flux, &format!("{both} {pmi}")).unwrap();
        assert_eq!((ranks[0].launcher, ranks.len()), (inner, 2), "{pmi}");
    }
}

proptest! {
    #[test]
    fn a_task_maps_counts_match_a_list_of_every_rank(
        blocks in prop::collection::vec([0..4_u32, 0..4_u32, 0..4_u32, 0..3_u32], 0..5),
        is_wrapped: bool,
    ) {
        let mut hosts = Vec::new();
        for &[first, count, each, rounds] in &blocks {
            for _ in 0..rounds {
                (first..first + count).for_each(|host| hosts.extend(vec![host; each as usize]));
            }
        }
        let text = if is_wrapped { format!(r#"{{"version":1,"map":{blocks:?}}}"#) } else { format!("{blocks:?}\n") };
        let map = TaskMap::parse(&text).unwrap();
        for rank in 0..=hosts.len() {
            let beside = hosts.get(rank).map(|own| hosts.iter().filter(|&host| host == own).count() as u32);
            prop_assert_eq!(map.tasks_on_host_of(rank as u32), beside);
        }
    }

    #[test]
    fn a_torchrun_worker_finds_its_real_local_rank_or_refuses(
        sizes in prop::collection::vec(1..4_u32, 1..5),
        is_virtual: bool,
        has_logs: bool,
    ) {
        let (tasks, hosts) = (sizes.iter().sum::<u32>(), sizes.len());
        let mut next = 0..;
        for (host, &size) in sizes.iter().enumerate() {
            let mut found = Vec::new();
            for (local, rank) in (0..size).zip(&mut next) {
                let shown = if is_virtual { format!("0 CUDA_VISIBLE_DEVICES={local}") } else { local.to_string() };
                let log = if has_logs { format!("/tmp/run/attempt_0/{local}/error.json") } else { String::new() };
                found.push(ranks(&format!(
                    "TORCHELASTIC_RUN_ID=none TORCHELASTIC_ERROR_FILE={log} LOCAL_RANK={shown} LOCAL_WORLD_SIZE={size} \
                     RANK={rank} WORLD_SIZE={tasks} GROUP_RANK={host} GROUP_WORLD_SIZE={hosts}"
                )).map(|ranks| ranks[0].local_rank));
            }
            let may_refuse = is_virtual && !has_logs && hosts > 2 && sizes.iter().any(|&other| other != size);
            if !(may_refuse && found.contains(&Err(RankError::VirtualRank))) {
                prop_assert_eq!(found, Vec::from_iter((0..size).map(Ok)));
            }
        }
    }
}
