//! Thread counts, and the variables that differ from task to task.

use std::collections::BTreeMap;

use pinfold_launchers::{
    OpenMp, Placeholders, SeeGpus, Template, TemplateError, openmp_pins, resource_variables,
    thread_count, thread_variables, torch_job, torch_variables,
};
use pinfold_placement::{JobSpec, plan};
use pinfold_topo_model::{CpuQuota, CpuSet, Level, Topology, Vendor};
use proptest::prelude::*;

use crate::support::{fixture, gpu_machine, machine, plan_job, variables};

type Environment = BTreeMap<String, String>;

fn under_quota(cpus: Option<u64>) -> Topology {
    let mut facts = machine().description();
    facts.cpu_quota = cpus.map(|cpus| CpuQuota {
        runtime_us: cpus * 1000,
        period_us: 1000.try_into().unwrap(),
    });
    Topology::new(facts).unwrap()
}

fn environment(variables: &str) -> Environment {
    let pairs = variables
        .split_whitespace()
        .filter_map(|pair| pair.split_once('='));
    pairs
        .map(|(name, value)| (name.into(), value.into()))
        .collect()
}

/// The last task's whole environment.
fn env_of_task(
    machine: &Topology,
    job: &str,
    openmp: OpenMp,
    mut inherited: Environment,
) -> Environment {
    let plan = plan_job(machine, job);
    let (task, lookup) = (plan.tasks.last().unwrap(), |name: &str| {
        inherited.get(name).cloned()
    });
    let variables = thread_variables(machine, &plan.job, task, &plan.tasks, openmp, lookup);
    inherited.extend(variables.set);
    inherited
}

#[test]
fn a_count_is_set_only_where_a_program_would_get_it_wrong() {
    for (quota, job, openmp, count) in [
        (None, "tasks = 2", OpenMp::AsNeeded, None),
        (Some(16), "tasks = 2", OpenMp::AsNeeded, None),
        (Some(4), "cores = 2", OpenMp::AsNeeded, None),
        (Some(12), "tasks = 2", OpenMp::AsNeeded, Some("4")),
        (Some(4), "tasks = 2", OpenMp::AsNeeded, Some("2")),
        (
            Some(3),
            "cpu_list = ['0', '2', '4-15']",
            OpenMp::AsNeeded,
            Some("1"),
        ),
        (Some(1), "tasks = 2", OpenMp::AsNeeded, Some("1")),
        (
            None,
            "tasks = 2; max_millicpus = 2500",
            OpenMp::AsNeeded,
            Some("2"),
        ),
        (None, "tasks = 2", OpenMp::Count, Some("4")),
        (None, "cpus = 4", OpenMp::Count, Some("4")),
        (
            None,
            "tasks = 2; roles = {io = 1}",
            OpenMp::Count,
            Some("3"),
        ),
        (None, "tasks = 4; bind = 'none'", OpenMp::Count, Some("2")),
        (
            None,
            "cores = 1; bind = 'package'",
            OpenMp::Count,
            Some("1"),
        ),
    ] {
        let got = env_of_task(&under_quota(quota), job, openmp, Environment::new());
        assert_eq!(
            got.get("OMP_NUM_THREADS").map(String::as_str),
            count,
            "{job} under {quota:?}"
        );
        assert!(!got.contains_key("OMP_PLACES") && !got.contains_key("OMP_PROC_BIND"));
    }
}

#[test]
fn the_users_value_wins_and_an_outer_jobs_does_not() {
    let machine = machine();
    let users = environment("OMP_NUM_THREADS=8 OMP_PROC_BIND=spread");
    let outer = env_of_task(&machine, "tasks = 1", OpenMp::Pin, users);
    let inner = env_of_task(&machine, "tasks = 4", OpenMp::AsNeeded, outer);
    let values = |got: &Environment| {
        ["OMP_NUM_THREADS", "OMP_PROC_BIND", "OMP_PLACES"].map(|name| got[name].clone())
    };
    assert_eq!(values(&inner), ["8", "spread", "{12,13},{14,15}"]);

    let mut outer = env_of_task(&machine, "tasks = 1", OpenMp::Count, Environment::new());
    let inner =
        |outer: &Environment| env_of_task(&machine, "tasks = 4", OpenMp::AsNeeded, outer.clone());
    assert_eq!(inner(&outer)["OMP_NUM_THREADS"], "2");
    outer.extend(environment("OMP_NUM_THREADS=3"));
    assert_eq!(inner(&outer)["OMP_NUM_THREADS"], "3");

    let pinned = env_of_task(
        &machine,
        "tasks = 1",
        OpenMp::Pin,
        environment("GOMP_CPU_AFFINITY=0-3"),
    );
    assert!(!pinned.contains_key("OMP_PLACES"));
}

#[test]
fn nested_jobs_divide_one_quota() {
    let machine = under_quota(Some(4));
    let outer = env_of_task(&machine, "tasks = 2", OpenMp::AsNeeded, Environment::new());
    let inner = env_of_task(
        &machine,
        "tasks = 2; within = '8-15'",
        OpenMp::AsNeeded,
        outer,
    );
    assert_eq!(inner["OMP_NUM_THREADS"], "1");
}

#[test]
fn only_some_settings_pin_threads() {
    for (variables, place) in [
        ("OMP_NUM_THREADS=4 KMP_AFFINITY=disabled", None),
        ("OMP_PROC_BIND=FALSE OMP_PLACES=cores", None),
        ("OMP_PROC_BIND=spread", Some(Some(Level::Core))),
        ("OMP_PLACES=sockets(2)", Some(Some(Level::Package))),
        ("OMP_PLACES={0:4}:2:4", Some(None)),
        ("KMP_AFFINITY=granularity=fine,compact", Some(None)),
    ] {
        let set = environment(variables);
        assert_eq!(
            openmp_pins(|name| set.get(name).cloned()),
            place,
            "{variables}"
        );
    }
}

#[test]
fn each_role_has_a_variable() {
    let host = fixture("gpu4-switched.json");
    let plan = plan_job(&host, "tasks=2; roles={comm=1, loader=2}");
    assert_eq!(
        variables(&host, &plan, 1),
        "PINFOLD_ROLE_COMM=13,29 PINFOLD_ROLE_LOADER=14-15,30-31 PINFOLD_ROLE_MAIN=8-12,24-28"
    );
}

#[test]
fn a_template_fills_in_its_placeholders_and_keeps_other_text() {
    let machine = gpu_machine();
    let plan = plan_job(&machine, "gpus = 2; cores = 1");
    let task = Placeholders::new(&machine, &plan.tasks[1], 4);
    let value = |text: &str| text.parse().map(|template: Template| template.value(&task));
    for (text, expected) in [
        (
            "A={rank} {local_rank}/{tasks} {cpus} {nodes} {gpus}",
            "1 1/4 8,40 1 2,3",
        ),
        ("A={rank+8000},{ 4294967295 + rank }", "8001,4294967296"),
        (
            r#"A={"a":{"id":{rank}}}=$(id) `id`"#,
            r#"{"a":{"id":1}}=$(id) `id`"#,
        ),
        ("A=${{HOME}} {0},{1} {} {", "${HOME} {0},{1} {} {"),
        ("A=", ""),
    ] {
        assert_eq!(value(text).as_deref(), Ok(expected));
    }
    for text in [
        "A={rnak}",
        "A={cpus+1}",
        "A={rank*2}",
        "A={RANK}",
        "A={rank:02}",
        "A={rank+1:02}",
    ] {
        assert!(
            matches!(value(text), Err(TemplateError::Unknown(_))),
            "{text}"
        );
    }
    for text in ["A", "=1", "A B=1", "{rank}=1"] {
        assert_eq!(value(text), Err(TemplateError::NoName));
    }
}

proptest! {
    #[test]
    fn threads_stay_within_their_cpus_and_the_quota_and_share_no_place(
        tasks in 1..5_u32,
        size in "|cores = [12]|cpus = [1-4]",
        bind in "core|package|none",
        quota in prop::option::of(1..20_u64),
    ) {
        let machine = under_quota(quota);
        let bind = if bind == "core" { String::new() } else { format!("bind = '{bind}'") };
        let plan = plan_job(&machine, &format!("tasks = {tasks}; {size}; {bind}"));
        let (mut busy, mut threads) = (CpuSet::new(), 0);
        for task in &plan.tasks {
            let count = thread_count(&machine, &plan.job, task, &plan.tasks);
            let env = thread_variables(&machine, &plan.job, task, &plan.tasks, OpenMp::Pin, |_| None).set;
            prop_assert_eq!(&env["OMP_NUM_THREADS"], &count.to_string());
            let places = env["OMP_PLACES"].trim_matches(['{', '}']).split("},{");
            for place in places.take(count as usize) {
                let place: CpuSet = place.parse().unwrap();
                prop_assert!(task.cpus.as_ref().is_none_or(|cpus| place.is_subset(cpus)));
                prop_assert!(place.is_disjoint(&busy), "{place} is taken");
                busy = &busy | &place;
            }
            threads += u64::from(count);
        }
        prop_assert!(threads >= tasks.into());
        prop_assert!(quota.is_none_or(|quota| threads <= quota.max(tasks.into())), "{threads}");
    }

    /// `see_gpus` stands in for the GPU runtime, and reads the variables back.
    #[test]
    fn under_torch_local_rank_is_the_index_of_the_tasks_gpu(
        vendor in prop::sample::select(vec![Vendor::NVIDIA, Vendor::AMD, Vendor::INTEL]),
        free in prop::sample::subsequence(Vec::from_iter(0..8), 1..=8),
    ) {
        let mut facts = gpu_machine().description();
        for gpu in facts.devices.iter_mut().flatten().filter(|device| device.computes()) {
            (gpu.vendor, gpu.kind) = (Some(vendor), pinfold_topo_model::DeviceKind::Gpu);
        }
        let machine = Topology::new(facts).unwrap();
        let all = Vec::from_iter(pinfold_placement::DeviceId::gpus(&machine).map(|(id, _)| id));
        let mut job = JobSpec::default().gpus(1);
        job.gpu_list = Some(free.iter().map(|&index: &usize| all[index]).collect());
        let plan = plan(&machine, &job).unwrap();
        for task in &plan.tasks {
            let mut env = resource_variables(&machine, &torch_job(&machine, &plan), task, &plan.tasks, |_| None);
            env.extend(torch_variables(&machine, &plan, task, "127.0.0.1:1".parse().unwrap()));
            let mut seen = JobSpec::default().gpus(1);
            seen.see_gpus(&machine, |name| env.set.get(name).cloned()).unwrap();
            let seen = seen.gpu_list.unwrap_or(all.clone());
            prop_assert_eq!(seen.len(), free.len());
            prop_assert_eq!(seen[env.set["LOCAL_RANK"].parse::<usize>().unwrap()], task.devices[0].id());
        }
    }
}
