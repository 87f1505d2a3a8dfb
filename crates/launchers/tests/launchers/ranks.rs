//! Ranks from launchers' variables.

use pinfold_launchers::{CommonCpus, Launcher, Rank, RankError};
use pinfold_topo_model::Topology;

use crate::support::machine;

pub(crate) fn ranks(variables: &str) -> Result<Vec<Rank>, RankError> {
    Rank::from_variables(|name| {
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
fn a_batch_script_is_no_rank_and_a_copy_is_no_launcher() {
    assert_eq!(
        innermost("SLURM_LOCALID=0 SLURM_PROCID=0 SLURM_NTASKS=8 SLURM_TASKS_PER_NODE=8"),
        None
    );
    for copy in ["LOCAL_RANK=1", "LOCAL_RANK=1 LOCAL_WORLD_SIZE=3"] {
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
fn doubtful_variables_are_errors() {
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
fn mpiruns_cpu_set_and_torchruns_own_affinity_bound_what_is_shared_out() {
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
