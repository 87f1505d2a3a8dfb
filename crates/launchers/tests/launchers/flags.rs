//! Flags as people type them, and the forms that have no recorded case.

use pinfold_placement::Task;

use crate::support::{cluster, gpu_machine, machine, places, planned};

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
        ("srun --gpu-bind=map_gpu:0,1", "not supported"),
        ("srun --gres=mps:50", "not supported"),
        ("srun --frobnicate", "not a flag"),
        ("srun --ntasks-per=2", "could be"),
        ("SLURM_CPU_BIND=cores srun -n2", "not supported"),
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

/// Each rank's CPUs and the buses of its GPUs.
fn gpus(hosts: u32, flags: &str) -> String {
    let place = |task: &Task| {
        let buses: Vec<String> = task
            .devices
            .iter()
            .map(|device| device.pci.to_string()[5..7].to_owned())
            .collect();
        format!("{}={}", task.cpus.as_ref().unwrap(), buses.join("+"))
    };
    planned(&cluster(gpu_machine(), hosts), &format!("srun {flags}"), "").map_or_else(
        |error| error,
        |plan| plan.tasks.iter().map(place).collect::<Vec<_>>().join(" "),
    )
}

#[test]
fn gpus_follow_the_cpus_and_never_move_them() {
    assert_eq!(
        gpus(1, "-n3 --cpu-bind=map_cpu:0,8,24 --gpus-per-task=a100:1"),
        "0=81 8=51 24=21"
    );
    assert_eq!(
        gpus(1, "-n2 -c2 --gpus-per-task=1 --gpu-bind=verbose,closest"),
        "0,32=81 1,33=82"
    );
    assert_eq!(gpus(1, "-n2 --cpu-bind=map_cpu:0,8 --gres=gpu:8"), "0= 8=");
    assert_eq!(
        gpus(
            1,
            "-n2 --cpu-bind=map_cpu:0,8 --gpus-per-task=1 --gpu-bind=none"
        ),
        "0= 8="
    );
    assert!(gpus(1, "-n9 --gpus-per-task=1").contains("room for 8"));
    assert!(gpus(1, "--gpus-per-node=9").contains("9 GPUs"));
}

#[test]
fn closest_shares_the_gpus_of_a_node() {
    assert_eq!(
        gpus(
            2,
            "-n5 --cpu-bind=map_cpu:0,1,8 --gpus-per-node=8 --gpu-bind=closest"
        ),
        "0=81+82 1=81+82 8=51+52 0=81+82 1=81+82"
    );
    assert!(
        gpus(1, "-n2 --cpu-bind=mask_cpu:0x1,0x180 --gpu-bind=closest").contains("not supported")
    );
}

#[test]
fn a_word_that_is_no_flag_hides_no_flags() {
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
