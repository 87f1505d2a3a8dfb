//! Plans exported for other tools. The guest tests run the exports with the real tools.

use pinfold_launchers::{ExportError, ExportFormat, Groups, export};
use pinfold_placement::{Cluster, Host, JobSpec, Outline, Overview, Plan, plan};
use pinfold_topo_model::{DeviceKind, Topology, Vendor};
use proptest::prelude::*;

use crate::support::{cluster, gpu_machine, machine, places, planned};

fn exported(cluster: &Cluster, job: &str, format: ExportFormat) -> Result<String, ExportError> {
    let plan = plan(cluster, &JobSpec::parse(&job.replace(';', "\n")).unwrap()).unwrap();
    export(&plan.overview(cluster), format).map(|exported| exported.to_string())
}

#[test]
fn each_format_uses_its_tools_syntax() {
    let text = |format| {
        exported(
            &cluster(machine(), 1),
            "tasks = 2; cores = 2; distribute = 'spread'; mem_policy = 'bind'; memory = '1G'",
            format,
        )
        .unwrap()
    };
    assert_eq!(
        text(ExportFormat::Srun),
        "--nodes=1 --ntasks=2 --distribution=block --cpu-bind=mask_cpu:0xf,0xf00 --mem-bind=mask_mem:0x1,0x2\n"
    );
    assert_eq!(
        text(ExportFormat::Rankfile),
        "# mpirun -n 2 --rankfile FILE\nrank 0=+n0 slot=0-1\nrank 1=+n0 slot=4-5\n"
    );
    assert_eq!(
        text(ExportFormat::Numactl),
        "numactl --physcpubind=0-3 --membind=0\nnumactl --physcpubind=8-11 --membind=1\n"
    );
    assert_eq!(
        text(ExportFormat::OpenMp).lines().last(),
        Some("OMP_NUM_THREADS=2 OMP_PLACES='{8,9},{10,11}' OMP_PROC_BIND=close")
    );
    assert_eq!(
        text(ExportFormat::Docker).lines().last(),
        Some("--cpuset-cpus=8-11 --cpuset-mems=1 --memory=1073741824")
    );
    assert_eq!(
        text(ExportFormat::Systemd).lines().last(),
        Some(
            "AllowedCPUs=8-11 CPUAffinity=8-11 AllowedMemoryNodes=1 NUMAPolicy=bind NUMAMask=1 MemoryMax=1073741824"
        )
    );
    let oci: serde_json::Value = serde_json::from_str(&text(ExportFormat::Oci)).unwrap();
    assert_eq!(
        oci[1]["linux"]["resources"],
        serde_json::json!({"cpu": {"cpus": "8-11", "mems": "1"}, "memory": {"limit": 1 << 30}})
    );
}

#[test]
fn a_rankfile_counts_logically_and_a_line_names_its_gpu() {
    let cluster = cluster(gpu_machine(), 1);
    assert!(
        exported(&cluster, "cpu_list = ['32', '1']", ExportFormat::Rankfile)
            .unwrap()
            .ends_with(
                "--use-hwthread-cpus --rankfile FILE\nrank 0=+n0 slot=1\nrank 1=+n0 slot=2\n"
            )
    );
    let line = exported(
        &cluster,
        "cpu_list = ['8']; gpus = 1",
        ExportFormat::Taskset,
    )
    .unwrap();
    assert!(
        line.starts_with("env -u ROCR_VISIBLE_DEVICES CUDA_")
            && line.ends_with(
                " HIP_VISIBLE_DEVICES=2 PINFOLD_GPUS=0000:51:00.0 taskset --cpu-list 8\n"
            ),
        "{line}"
    );
}

#[test]
fn a_container_gets_its_gpus_by_their_vendors_names() {
    let of_vendor = |vendor, hosts| {
        let mut facts = gpu_machine().description();
        let gpus = facts
            .devices
            .iter_mut()
            .flatten()
            .filter(|device| device.computes());
        for (index, gpu) in gpus.enumerate() {
            (gpu.vendor, gpu.kind) = (Some(vendor), DeviceKind::Gpu);
            gpu.names = vec![format!("renderD{}", 128 + index)];
            gpu.partitions[0].uuid = Some(format!("GPU-{index}f"));
        }
        cluster(Topology::new(facts).unwrap(), hosts)
    };
    let job = "cpu_list = ['8']; gpus = 1";
    for (vendor, hosts, device, runtime) in [
        (
            Vendor::NVIDIA,
            1,
            "nvidia.com/gpu=GPU-2f",
            "NVIDIA_VISIBLE_DEVICES=GPU-2f",
        ),
        (
            Vendor::NVIDIA,
            2,
            "nvidia.com/gpu=2",
            "NVIDIA_VISIBLE_DEVICES=2",
        ),
        (Vendor::AMD, 1, "amd.com/gpu=2", "AMD_VISIBLE_DEVICES=2"),
        (
            Vendor::INTEL,
            1,
            "/dev/dri/renderD130",
            "PINFOLD_GPUS=0000:51:00.0",
        ),
    ] {
        let text = |format| exported(&of_vendor(vendor, hosts), job, format).unwrap();
        let flags = format!("--cpuset-cpus=8 --device={device} --env=PINFOLD_GPUS=0000:51:00.0");
        assert_eq!(text(ExportFormat::Docker).lines().last(), Some(&*flags));
        let oci: serde_json::Value = serde_json::from_str(&text(ExportFormat::Oci)).unwrap();
        let (cdi, node) = (
            &oci[0]["annotations"]["cdi.k8s.io/pinfold"],
            &oci[0]["linux"]["devices"][0]["path"],
        );
        assert_eq!(cdi.as_str().xor(node.as_str()), Some(device));
        assert_eq!(oci[0]["process"]["env"][0], runtime);
    }
    let all = exported(
        &of_vendor(Vendor::AMD, 1),
        "tasks = 1; gpus = 1; gpu_visibility = 'all'",
        ExportFormat::Docker,
    );
    assert_eq!(all.unwrap().matches("--device=").count(), 8);
}

#[test]
fn a_containers_quota_limits_its_threads_too() {
    let job = "millicpus = 500; max_millicpus = 2500";
    assert_eq!(
        exported(&cluster(machine(), 1), job, ExportFormat::Docker).unwrap(),
        "--cpuset-cpus=0-15 --cpu-shares=512 --cpu-period=100000 --cpu-quota=250000 --env=OMP_NUM_THREADS=2\n"
    );
}

#[test]
fn a_plan_that_srun_cannot_express_is_refused() {
    let cluster = cluster(machine(), 2);
    assert_eq!(
        exported(&cluster, "tasks = 3", ExportFormat::Srun),
        Err(ExportError::HostsDiffer(0, 2))
    );
    assert!(matches!(
        exported(&cluster, "mem_policy = 'interleave'", ExportFormat::Srun),
        Err(ExportError::Policy { .. })
    ));
}

proptest! {
    #[test]
    fn an_outline_exports_the_same_as_its_plan(
        tasks in 1..20_u32,
        order in "block|cyclic|plane=[23]|3,0,0,1,4",
        slots in prop::collection::vec(4..8_u32, 5),
    ) {
        let line = |(host, slots)| format!("n{host} slots={slots} machine={} rack=r{}\n", host % 2, host % 3);
        let hosts = Host::parse_file(&String::from_iter(slots.iter().enumerate().map(line))).unwrap();
        let cluster = Cluster::new(vec![machine(), gpu_machine()], hosts).unwrap();
        let job = JobSpec::parse(&format!("tasks = {tasks}\ncores = 1\nhost_order = '{order}'")).unwrap();
        let (outline, plan) = (Outline::new(&cluster, &job).unwrap(), plan(&cluster, &job).unwrap());

        let json = serde_json::to_string(&outline).unwrap();
        prop_assert_eq!(&json, &serde_json::to_string(&plan).unwrap());
        prop_assert_eq!(&Plan::from_json(&json).unwrap(), &plan);

        let everything = |overview: Overview| {
            use ExportFormat::{Docker, Numactl, Oci, OpenMp, Rankfile, Srun, Systemd, Taskset};
            let text = |format| export(&overview, format).map(|exported| exported.to_string());
            let texts = [Srun, Rankfile, Numactl, Taskset, Oci, OpenMp, Docker, Systemd].map(text);
            let firsts = overview.patterns.iter().flat_map(|pattern| &pattern.tasks);
            let firsts = Vec::from_iter(firsts.copied().cloned());
            let ranks = Vec::from_iter(overview.ranks_on([1, 3, 4].into_iter()));
            let groups = Groups::from(overview);
            (texts, firsts, ranks, Vec::from_iter(groups.all()), groups.tree(2.try_into().unwrap()))
        };
        prop_assert_eq!(everything(outline.overview()), everything(plan.overview(&cluster)));
    }

    #[test]
    fn a_launchers_export_reads_back_as_the_plan(
        tasks in 1..9_u32,
        size in "(cores|cpus) = [12]",
        order in "block|cyclic|plane=2|1,0,0,1",
        distribute in "pack|spread",
        bind in "thread|core|package",
    ) {
        let cluster = cluster(machine(), 2);
        let job = JobSpec::parse(&format!("tasks = {tasks}\n{size}\nhost_order = '{order}'\ndistribute = '{distribute}'\nbind = '{bind}'")).unwrap();
        let plan = plan(&cluster, &job).unwrap();

        let overview = plan.overview(&cluster);
        let rankfile = export(&overview, ExportFormat::Rankfile).unwrap().to_string();
        let line = &rankfile.lines().next().unwrap()[2..];
        prop_assert_eq!(places(&planned(&cluster, line, &rankfile).unwrap()), places(&plan));
        match export(&overview, ExportFormat::Srun) {
            Ok(flags) => prop_assert_eq!(places(&planned(&cluster, &format!("srun {flags}"), "").unwrap()), places(&plan)),
            Err(error) => prop_assert!(matches!(error, ExportError::HostsDiffer(..)), "{error}"),
        }
    }
}

#[test]
fn a_key_changes_an_export_or_is_reported_as_left_out() {
    use ExportFormat::{Docker, Numactl, Oci, OpenMp, Rankfile, Srun, Systemd, Taskset};

    let cluster = cluster(machine(), 1);
    let outcome = |key: &str, format| {
        let job = JobSpec::parse(&format!("tasks = 2\ncores = 2\n{key}")).unwrap();
        let plan = plan(&cluster, &job).unwrap();
        let overview = plan.overview(&cluster);
        let exported = export(&overview, format).unwrap();
        (exported.to_string(), exported.left_out)
    };
    for format in [
        Srun, Rankfile, Numactl, Taskset, Oci, OpenMp, Docker, Systemd,
    ] {
        for key in [
            "mem_policy = 'bind'",
            "max_millicpus = 4000",
            "roles = { io = 1 }",
            "arenas = { budget = '1G' }",
            "banks = {}",
        ] {
            assert_ne!(
                outcome(key, format),
                outcome("", format),
                "{format:?} {key}"
            );
        }
    }
}
