//! Flags as people type them, and the forms that have no recorded case.

use crate::support::{cluster, machine, places, planned};

fn answer(line: &str, file: &str) -> String {
    planned(&cluster(machine(), 2), line, file).map_or_else(|error| error, |plan| places(&plan))
}

#[track_caller]
fn all_mean(expected: &str, lines: &[&str]) {
    lines
        .iter()
        .for_each(|line| assert_eq!(answer(line, ""), expected, "{line}"));
}

#[test]
fn sruns_spellings_mean_the_same() {
    all_mean(
        "0:0-1 0:8-9 1:0-1 1:8-9",
        &[
            "srun -n4 --cpu-bind=cores",
            "srun -n 4 --cpu_bind VERBOSE,Cores ./solver -n 9",
            "time /usr/bin/srun --ntasks=4 \\\r\n  --time 1:00 -p debug -lu --cpu-b=v,core -- ./solver",
            "SLURM_CPU_BIND=cores SLURM_NPROCS=4 srun",
            "srun --ntasks-per-node 2 --export=ALL --mpi=pmix --cpu-bind=mask_cpu:0x3,300",
        ],
    );
}

#[test]
fn mpiruns_spellings_mean_the_same() {
    all_mean(
        "0:0-1 0:8-9 1:0-1 1:8-9",
        &[
            "mpirun -n 4 --map-by ppr:1:package --bind-to core",
            "mpiexec -np 4 -x PATH --mca btl self --map-by PPR:1:Socket --bind-to-core ./solver -n 9",
            "mpirun --npersocket 1 -bind-to=core --report-bindings",
            "mpirun -n4 --map-by socket:span --rank-by fill --bind-to core:if-supported",
        ],
    );
    all_mean(
        "0:0-1 0:2-3 1:0-1 1:2-3",
        &[
            "mpirun -npernode 2 --bind-to core",
            "mpirun -N 2 --bind-to core",
        ],
    );
    all_mean("0:0 0:1 0:2", &["mpirun -n 3 --use-hwthread-cpus"]);
    all_mean(
        "0:unbound 0:unbound",
        &["mpirun -n 2 --bind-to l3cache:if-supported"],
    );
}

#[test]
fn hosts_can_be_chosen() {
    all_mean(
        "1:0-1 1:8-9",
        &[
            "srun -n2 -w n1 --cpu-bind=cores",
            "srun -N1 -n2 -x n0 --cpu-bind=cores",
            "srun -n2 -r1 --cpu-bind=cores",
        ],
    );
    assert_eq!(
        answer(
            "mpirun --hostfile h --bind-to core",
            "n1 slots=2\r\nn0 slots=1\r\n"
        ),
        "1:0-1 1:2-3 0:0-1"
    );
    assert_eq!(
        answer("mpirun --map-by seq:file=h", "n1\nn0\nn1\n"),
        "1:0-1 0:0-1 1:2-3"
    );
    assert_eq!(
        answer(
            "mpirun -rf r",
            "\u{feff}# ranks\r\n\r\nRANK 1 = n0 SLOT = 1:*\r\nrank 0=+n1 slot=0,2\r\n"
        ),
        "1:0-1,4-5 0:8-15"
    );
}

#[test]
fn what_affects_placement_is_never_ignored() {
    for (line, cause) in [
        ("srun -n2 -B 2:2:1", "not supported"),
        ("srun --multi-prog tasks.conf", "not supported"),
        ("srun -n1 a : -n2 b", "not supported"),
        ("srun --het-group=0,1", "not supported"),
        ("srun --tres-bind=gres/nic:closest", "not supported"),
        ("srun --gpus-per-node=a100:1,v100:1", "not supported"),
        ("srun --gres=mps:50", "not supported"),
        ("srun --frobnicate", "not a flag"),
        ("srun --ntasks-per=2", "could be"),
        (
            "OMPI_MCA_rmaps_base_mapping_policy=node mpirun -n 2",
            "not supported",
        ),
        ("srun \u{2013}n 2", "plain hyphens"),
        ("srun -n $N", "not a number"),
        (
            "mpirun --mca rmaps_base_mapping_policy node",
            "not supported",
        ),
        ("mpirun -n 1 a : -n 2 b", "not supported"),
        ("mpirun --map-by core:NOLOCAL", "not supported"),
    ] {
        assert!(
            answer(line, "").contains(cause),
            "{line}: {}",
            answer(line, "")
        );
    }
}

#[test]
fn a_variable_acts_as_its_flag_unless_the_flags_override_it() {
    for (with_variables, flags) in [
        ("SLURM_NTASKS=3 SLURM_NPROCS=5 srun", "-n3"),
        ("SLURM_NTASKS=3 srun -n5", "-n5"),
        ("SLURM_NNODES=1 srun -n4", "-N1 -n4"),
        ("SLURM_EXACT= srun -n2", "-n2 --exact"),
        ("SLURM_EXACT=0 SLURM_HINT= srun -n2", "-n2"),
        ("SLURM_OVERCOMMIT=1 srun -n40", "-n40 -O"),
        ("SLURM_TRES_PER_TASK=cpu=4 srun -n2", "-n2 -c4"),
        ("SLURM_TRES_PER_TASK=cpu=4 srun -n2 -c2", "-n2 -c2"),
        (
            "SLURM_DISTRIBUTION=plane SLURM_DIST_PLANESIZE=3 srun -n5",
            "-n5 -m plane=3",
        ),
        ("SLURM_CPU_BIND=cores srun -n6 --cpu-bind=verbose", "-n6"),
        (
            "SLURM_CPU_BIND=verbose SLURM_HINT=nomultithread srun -n6",
            "-n6 --hint=nomultithread",
        ),
        (
            "SLURM_CPU_BIND=sockets srun -n6 --hint=nomultithread",
            "-n6 --hint=nomultithread",
        ),
        (
            "SLURM_THREADS_PER_CORE=1 srun -n4 -c2 --hint=multithread --cpu-bind=threads",
            "-n4 -c2 --threads-per-core=1",
        ),
    ] {
        let expected = answer(&format!("srun {flags}"), "");
        assert!(expected.starts_with("0:"), "{flags}: {expected}");
        assert_eq!(answer(with_variables, ""), expected, "{with_variables}");
    }
    assert!(answer("SLURM_CPU_BIND=corse srun", "").starts_with("SLURM_CPU_BIND: \"corse\""));
}

#[test]
fn a_stray_word_does_not_hide_later_flags() {
    assert_eq!(
        answer("srun -n2 \\ -c2", ""),
        answer("srun -n2 -c2 $HOME/solver -c4", "")
    );
    for line in [
        "srun -n 2 $FLAGS -c 4 ./a",
        "mpirun -np 2 ${FLAGS} --map-by socket",
    ] {
        assert!(answer(line, "").contains("could hold flags"), "{line}");
    }
    let launch = |flags| pinfold_launchers::Launch::srun(flags, |_| unreachable!());
    assert!(launch("aprun -n 4 -d 2").is_err() && launch("n 4").is_err());
    assert_eq!(launch("-N3 -n4").unwrap().hosts().len(), 3);
}

#[test]
fn sruns_variables_for_hosts_are_followed_or_refused() {
    let hosts = "n1\nn0\nn1\n";
    for flags in ["", "-m arbitrary", "-m cyclic"] {
        let line = format!("SLURM_HOSTFILE=hosts srun --cpu-bind=cores {flags}");
        assert_eq!(answer(&line, hosts), "1:0-1 0:0-1 1:8-9", "{line}");
    }
    assert_eq!(
        answer("SLURM_HOSTFILE=hosts srun -w n0", hosts),
        answer("srun -w n0", "")
    );
    for name in ["SLURM_SPREAD_JOB", "SLURM_USE_MIN_NODES"] {
        assert!(answer(&format!("{name}=1 srun"), "").starts_with(name));
        assert_eq!(answer(&format!("{name}=0 srun"), ""), answer("srun", ""));
    }
}
