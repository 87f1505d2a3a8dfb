//! A Slurm site's `slurm.conf` and `gres.conf`, in the forms that real sites use.

use std::io;
use std::sync::LazyLock;

use pinfold_launchers::{Launch, SlurmSite};
use pinfold_placement::{Cluster, Host, Task, check, plan};
use pinfold_topo_model::{DeviceId, Topology};

const SLURM_CONF: &str = include_str!("../../../../fixtures/slurm/slurm.conf");
const GRES_CONF: &str = include_str!("../../../../fixtures/slurm/gres.conf");
const STEP: &str = "-n2 -c7 --threads-per-core=1 --gpus-per-task=1";
/// What [`STEP`] gets where each L3 is a socket whose first core is specialised.
const BESIDE_GPUS: &str = "49-55+0 57-63+1";

/// Each rank's CPUs and GPUs, and srun's reasons. The first of `files` is slurm.conf.
fn outcome(
    files: &[(&str, &str)],
    hosts: &str,
    flags: &str,
) -> Result<(String, String), Box<dyn std::error::Error>> {
    static MACHINE: LazyLock<Topology> = LazyLock::new(|| {
        include_str!("../../../../fixtures/launchers/topologies/slurm-frontier.xml")
            .parse()
            .unwrap()
    });
    let machine = MACHINE.clone();
    let gpus = Vec::from_iter(DeviceId::gpus(&machine).map(|(id, _)| id));
    let cluster = Cluster::new(vec![machine], Host::parse_list(hosts)?)?;
    let read = |path: &str| {
        let file = files.iter().find(|(name, _)| *name == path);
        Ok(file.ok_or(io::ErrorKind::NotFound)?.1.to_owned())
    };
    let gres_conf = Some("gres.conf").filter(|path| read(path).is_ok());
    let site = SlurmSite::read(files.first().map(|file| file.0), gres_conf, read)?;
    let launch = Launch::srun_at(&site, flags, |_| None, read)?;
    let job = launch.job(&cluster)?;
    let plan = plan(&cluster, &job)?;
    assert_eq!(check(&cluster, &job, &plan), Ok(()));
    let place = |task: &Task| {
        let own = task
            .devices
            .iter()
            .map(|own| gpus.iter().position(|&gpu| gpu == own.id()));
        let own: String = own.map(|gpu| format!("+{}", gpu.unwrap())).collect();
        format!("{}{own}", task.cpus.as_ref().unwrap())
    };
    let places = Vec::from_iter(plan.tasks.iter().map(place));
    Ok((places.join(" "), launch.reasons(&cluster)?.join("\n")))
}

fn answer(files: &[(&str, &str)], hosts: &str, flags: &str) -> String {
    outcome(files, hosts, flags).map_or_else(|error| error.to_string(), |(places, _)| places)
}

fn at(slurm_conf: &str, hosts: &str, flags: &str) -> String {
    answer(
        &[("slurm.conf", slurm_conf), ("gres.conf", GRES_CONF)],
        hosts,
        flags,
    )
}

#[test]
fn every_way_of_writing_a_site_means_the_same() {
    let shown = "Configuration data as of 2026-06-01T09:00:00
MessageTimeout          = 10 sec
SchedulerParameters     = bf_continue,spec_cores_first
SelectTypeParameters    = CR_CORE_MEMORY
SlurmdParameters        = l3cache_as_socket
TaskPluginParam         = (null type)

Cgroup Support Configuration:
ConstrainCores          = yes

Slurmctld(primary) at admin1 is UP
NodeName=gpu001 Arch=x86_64 CoresPerSocket=8
   CPUAlloc=0 CPUEfctv=112 CPUTot=128 CPULoad=0.08
   Gres=gpu:8(S:0,1,2-7)
   OS=Linux 6.4.0 #1 SMP
   RealMemory=512000 Sockets=8 Boards=1
   CoreSpecCount=8 CPUSpecList=0-1,16-17,32-33,48-49,64-65,80-81,96-97,112-113
   AllocTRES=

PartitionName=batch
   AllocNodes=ALL Default=YES MaxCPUsPerNode=UNLIMITED
   Nodes=gpu001
   State=UP SelectTypeParameters=NONE
";
    let by_node = "SchedulerParameters = bf_continue, spec_cores_first
nodename=gpu001 Reason=\"Sockets=1 was wrong\" Features= CORESPECCOUNT=8 \\ # and
  Parameters=L3CACHE_AS_SOCKET Boards=2 SocketsPerBoard=4";
    for text in [
        SLURM_CONF,
        &SLURM_CONF.to_lowercase(),
        &format!("\u{feff}{}", SLURM_CONF.replace('\n', " \r\n")),
        &SLURM_CONF.replace('\n', "\n\t"),
        &format!("SlurmdParameters=numa_node_as_socket\n{SLURM_CONF}"),
        shown,
        &shown.replace("\n   ", " "),
        &shown.replace("   AllocTRES=", "   Reason=bad Sockets=3"),
        by_node,
    ] {
        for host in ["gpu001", "localhost"] {
            assert_eq!(at(text, host, STEP), BESIDE_GPUS, "{host} in {text}");
        }
    }
}

#[test]
fn included_files_are_found_beside_the_first() {
    let files = [
        ("etc/slurm.conf", "ClusterName=Big\nINCLUDE parts/%c.conf"),
        ("etc/parts/big.conf", "Include rest.conf"),
        ("etc/rest.conf", SLURM_CONF),
        ("gres.conf", "AutoDetect=off\ninclude /gpus.conf"),
        ("/gpus.conf", GRES_CONF),
    ];
    assert_eq!(answer(&files, "gpu001", STEP), BESIDE_GPUS);
    assert!(answer(&files[..2], "gpu001", STEP).starts_with("etc/rest.conf: "));
    let circle = [("a", "Include b"), ("b", "\nInclude a")];
    assert_eq!(answer(&circle, "n0", STEP), "b: line 2: a includes itself");
}

#[test]
fn each_host_gets_the_settings_of_its_node_and_partition() {
    let step = "-c2 --ntasks-per-node=1 --hint=nomultithread";
    assert_eq!(at(SLURM_CONF, "cpu01,gpu007", step), "0-1 1-2");
    assert_eq!(at(SLURM_CONF, "localhost", step), "1-2");
    assert_eq!(
        at(SLURM_CONF, "localhost", &format!("{step} -p serial")),
        "0-1"
    );
    assert_eq!(at(SLURM_CONF, "cpu01", "-n1"), "0,64");
    assert_eq!(at(SLURM_CONF, "gpu001", &format!("{step} -S0")), "0-1");
    let strict = SLURM_CONF.replace("Usage=YES", "Usage=NO");
    assert_eq!(at(&strict, "gpu001", &format!("{step} -S0")), "1-2");
    let by_set =
        SLURM_CONF.replace("Nodes=cpu[01-16]", "Nodes=plain") + "NodeSet=plain Nodes=cpu01";
    assert_eq!(at(&by_set, "cpu01", "-n1"), "0,64");
    let by_node = SLURM_CONF.replace("Features=nogpu", "CpuBind=thread");
    assert_eq!(at(&by_node, "cpu01", "-n1"), "0");

    assert!(at(SLURM_CONF, "cpu01", STEP).contains("more GPUs than there are: 2, of 0"));
    assert!(at(SLURM_CONF, "gpu001", "--gpus=a100:1").contains("type \"a100\""));
    assert!(at(SLURM_CONF, "gpu001", "-p debug").contains("no partition \"debug\""));
    let undecided = SLURM_CONF.replace("Default=YES", "");
    assert!(at(&undecided, "localhost", step).contains("whose settings differ"));
    assert_eq!(at(&undecided, "localhost", STEP), BESIDE_GPUS);
    let other = SLURM_CONF.replace("l3cache_as_socket", "");
    assert!(at(&other, "gpu001", step).contains("Sockets=8, and the machine has 1"));
}

#[test]
fn gres_conf_says_which_gpus_there_are_and_what_is_near_them() {
    let with = |gres_conf, flags| {
        answer(
            &[("slurm.conf", SLURM_CONF), ("gres.conf", gres_conf)],
            "gpu001",
            flags,
        )
    };
    let one = "-n1 -c1 --gpus=1";
    assert_eq!(with("Name=gpu File=/dev/nvidia[0-7]", one), "1,65+0");
    assert_eq!(
        with("AutoDetect=nvml\nName=gpu File=/dev/nvidia[0-7]", one),
        "49,113+0"
    );
    assert_eq!(with("AutoDetect=rsmi\nName=nvme Count=1T", one), "49,113+0");
    assert_eq!(
        with("Name=gpu File=/dev/nvidia[1,3-7] COREs=8,9", one),
        "9,73+1"
    );
    let typed = "Name=gpu Type=new File=/dev/dri/renderD[132-135] Cores=8-15
                 Name=gpu Type=old File=/dev/dri/renderD[128-131] Cores=16-23";
    assert_eq!(with(typed, one), "17,81+0");
    assert_eq!(with(typed, "-n1 -c1 --gres=gpu:NEW,scratch:1G"), "9,73+4");
    assert!(with("Name=gpu File=/dev/nvidia[0-8]", one).contains("9 GPUs, and the machine has 8"));
    assert!(with("Name=gpu File=/dev/nvidia0 Cores=64", one).contains("64 cores"));
    assert!(with(SLURM_CONF, one).starts_with("gres.conf: line 2: "));
}

#[test]
fn a_setting_that_is_not_modelled_is_named() {
    let line = |setting: &str| format!("{SLURM_CONF}{setting}");
    let node = |setting: &str| SLURM_CONF.replace("CoreSpecCount=8", setting);
    let partition = |setting: &str| SLURM_CONF.replace("MaxTime=12:00:00", setting);
    type Place<'a> = &'a dyn Fn(&str) -> String;
    let settings: [(Place, &str); 9] = [
        (&line, "SelectType=select/linear"),
        (&line, "SelectTypeParameters=CR_Socket_Memory"),
        (&line, "SelectTypeParameters=ENFORCE_BINDING_GRES"),
        (&line, "TaskPlugin=task/cgroup"),
        (&line, "TaskPluginParam=SlurmdSpecOverride"),
        (&node, "RestrictedCoresPerGPU=2"),
        (&node, "CPUs=64"),
        (&partition, "MaxCPUsPerNode=32"),
        (&partition, "SelectTypeParameters=CR_Socket"),
    ];
    for (place, setting) in settings {
        let error = at(&place(setting), "gpu001", STEP);
        assert!(
            error.contains(setting) && error.ends_with("is not supported"),
            "{error}"
        );
    }
    // An unsupported setting of another node is no error.
    assert_eq!(at(&node("RestrictedCoresPerGPU=2"), "cpu01", "-n1"), "0,64");
    assert!(at(&node("CoreSpecCount=many"), "gpu001", STEP).contains("line 15: CoreSpecCount"));
    assert_eq!(
        at("", "gpu001", STEP),
        "slurm.conf: the file has no setting"
    );
    assert!(at("<topology>", "gpu001", STEP).contains("is not KEY=VALUE"));
    assert!(
        at(
            GRES_CONF.replace("NodeName=gpu[001-128] ", "").as_str(),
            "n0",
            STEP
        )
        .contains("gres.conf")
    );
}

#[test]
fn the_reasons_name_what_took_effect_and_nothing_else() {
    let reasons = |files: &[_], flags| outcome(files, "gpu001", flags).unwrap().1;
    assert!(reasons(&[], "-n1").contains("task/affinity are assumed"));
    let site = [("slurm.conf", SLURM_CONF)];
    let line = "SLURM_THREADS_PER_CORE=1 SLURM_HINT=multithread SLURM_NTASKS=4 srun -n2";
    let text = reasons(&site, line);
    assert!(text.contains("effect: l3cache_as_socket, CoreSpecCount=8, spec_cores_first\n"));
    assert!(text.contains("SLURM_THREADS_PER_CORE acts as --threads-per-core=1"));
    for idle in ["SLURM_HINT", "SLURM_NTASKS", "defaults"] {
        assert!(!text.contains(idle), "{text}");
    }
    assert!(reasons(&site, "-n1 -S0").contains("effect: l3cache_as_socket\n"));
}

#[test]
fn a_key_missing_from_a_complete_file_has_slurms_default() {
    let step = "-n1 -c2 --hint=nomultithread -S0";
    let whole = SLURM_CONF.replace("AllowSpecResourcesUsage=YES", "");
    assert_eq!(at(&whole, "gpu001", step), "1-2");
    let unbound = whole.replace("TaskPlugin=", "#");
    assert!(at(&unbound, "gpu001", step).contains("without TaskPlugin"));
    let excerpt = unbound.replace("SlurmctldHost=", "#");
    assert_eq!(at(&excerpt, "gpu001", step), "0-1");
}

#[test]
fn features_choose_among_the_kinds_of_node() {
    let step = "-n1 -c2 --hint=nomultithread";
    for line in [
        "srun -C nogpu",
        "srun --constraint=big|nogpu",
        "SLURM_CONSTRAINT=nogpu srun",
    ] {
        assert_eq!(
            at(SLURM_CONF, "localhost", &format!("{line} {step}")),
            "0-1"
        );
    }
    assert_eq!(
        at(SLURM_CONF, "localhost", &format!("-C nvme {step}")),
        "1-2"
    );

    let by_feature = SLURM_CONF
        .replace("Default=YES", "")
        .replace("Nodes=cpu[01-16]", "Default=YES Nodes=plain")
        + "NodeSet=plain Feature=nogpu";
    assert_eq!(at(&by_feature, "cpu01", "-n1"), "0,64");
    assert_eq!(
        at(&by_feature, "gpu001", "-n1"),
        at(SLURM_CONF, "gpu001", "-n1")
    );

    // A misspelt partition would otherwise get the nodes of the default one.
    let unbound = SLURM_CONF.replace("CpuBind=core", "");
    assert!(at(&unbound, "localhost", "-p serail").contains("no partition \"serail\""));
}

#[test]
fn a_nodes_own_autodetect_holds_for_all_of_its_lines() {
    for (autodetect, expected) in [
        ("NodeName=gpu001 AutoDetect=nvml", "49,113+0"),
        ("NodeName=gpu002 AutoDetect=nvml", "1,65+0"),
        ("NodeName=gpu001 AutoDetect=off\nAutoDetect=nvml", "1,65+0"),
    ] {
        let gres_conf = format!("Name=gpu File=/dev/nvidia[0-7]\n{autodetect}");
        let files = [("slurm.conf", SLURM_CONF), ("gres.conf", &gres_conf)];
        assert_eq!(
            answer(&files, "gpu001", "-n1 -c1 -G1"),
            expected,
            "{autodetect}"
        );
    }
}

#[test]
fn a_task_without_a_gpu_is_refused_or_explained() {
    let counted = STEP.replace("-n2", "--gpus=2");
    assert_eq!(at(SLURM_CONF, "gpu001", &counted), BESIDE_GPUS);
    for flags in ["-N2 -n2 --gpus=1", "-N2 -n2 --ntasks-per-gpu=2"] {
        assert!(
            at(SLURM_CONF, "gpu[001-002]", flags).contains("without a GPU"),
            "{flags}"
        );
    }
    let (_, reasons) = outcome(&[], "gpu001", "-n2 --gpu-bind=closest").unwrap();
    assert!(reasons.contains("asks for no GPU"));
}

#[test]
fn gres_flags_that_move_tasks_are_refused_and_none_cancels_the_variable() {
    let on_a_gpu_node = |flags: &str| at(SLURM_CONF, "gpu001", flags);
    assert!(
        on_a_gpu_node(&format!("{STEP} --gres-flags=enforce-binding")).contains("enforce-binding")
    );
    assert_eq!(
        on_a_gpu_node(&format!("{STEP} --gres-flags=allow-task-sharing")),
        BESIDE_GPUS
    );
    assert_eq!(
        on_a_gpu_node("SLURM_GPUS_PER_NODE=8 srun -n2 --gres=none"),
        on_a_gpu_node("-n2")
    );
}
