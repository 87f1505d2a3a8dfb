//! Jobs that combine every option, as the keys of a job file for [`job`].

use std::collections::BTreeSet;

use pinfold_placement::JobSpec;
use proptest::option::weighted;
use proptest::prelude::*;
use proptest::sample::select;

use crate::support::job;

/// The probability that a job has one of these choices, and the choices. None names a CPU by its
/// number.
type Choices = (f64, &'static [&'static str]);

#[rustfmt::skip]
const ON_A_HOST: &[Choices] = &[
    (0.7, &[
        "cores=1", "cores=1", "cores=2", "cores=2", "cores=3", "cores=5",
        "cpus=1", "cpus=1", "cpus=2", "cpus=3", "cpus=4", "cpus=7",
        "cpu_list=['core:0', 'core:1', 'thread:4']", "cpu_list=['package:0']",
        "cpu_list=['core:0', 'core:1']; task_gpus=[['0000:fe:00.0'], ['0000:fe:00.0', '0000:ff:00.0']]",
        "millicpus=300", "millicpus=1500; max_millicpus=2000",
    ]),
    (0.15, &["whole_cores=true"]),
    (0.15, &["smt=1", "smt=2"]),
    (0.5, &[
        "distribute='spread'", "distribute='spread'", "distribute='spread'",
        "distribute='numa=cyclic'", "distribute='package=cyclic'", "distribute='l3=cyclic'",
        "distribute='numa=block'", "distribute='package=block,l3=cyclic'",
        "distribute='package=cyclic,numa=cyclic'", "distribute='l3=cyclic,core=cyclic'",
        "distribute='package=fcyclic'", "distribute='package=cyclic,l3=fcyclic'",
        "distribute='numa=block,core=fcyclic'", "distribute='l2=cyclic'",
    ]),
    (0.25, &[
        "bind='none'", "bind='thread'", "bind='core'", "bind='l3'", "bind='numa'",
        "bind='package'", "bind='board'",
    ]),
    (0.15, &[
        "within='all'", "within='package:0'", "within='core:0-3'", "within='all isolated'",
        "within='kind:performance'",
    ]),
    (0.15, &["reserve='core:0'", "reserve='thread:0'", "reserve='thread:1'", "reserve='core:1'"]),
    (0.1, &["require_one='numa'", "require_one='l3'", "require_one='package'"]),
    (0.1, &["prefer_one='numa'", "prefer_one='l3'", "prefer_one='package'"]),
    (0.3, &["memory='1G'", "memory='2G'", "memory='3G'", "memory='5G'", "memory='9G'"]),
    (0.1, &["huge_memory='512M'", "huge_memory='1G'", "huge_memory='511M'; huge_page_size='2M'"]),
    (0.3, &[
        "mem_policy='first-touch'", "mem_policy='local'", "mem_policy='bind'", "mem_policy='bind'",
        "mem_policy='prefer'", "mem_policy='prefer'", "mem_policy='interleave'",
        "mem_policy='weighted'", "mem_policy='interleave:all'", "mem_policy='bind:0'",
        "mem_policy='prefer:0-1'", "mem_policy='bind:hbm'", "mem_policy='prefer:dram'",
        "mem_policy='bind'; node_list=['1', '0']", "mem_policy='interleave'; node_list=['0-1', '0']",
    ]),
    (0.25, &[
        "gpus=1", "gpus=1", "gpus=1", "gpus=2", "gpus=2", "gpus=1; gpu_visibility='own'",
        "gpus=1; gpu_visibility='all'", "gpus=2; gpu_visibility='all'",
        "gpus=1; require_linked=true", "gpus=2; require_linked=true",
        "gpus=1; gpu_list=['0000:fc:00.0', '0000:fe:00.0', '0000:ff:00.0']",
        "gpus=1; gpu_list=['0000:fe:00.0', '0000:fc:00.0', '0000:ff:00.0']",
        "gpus=1; device_near={'0000:fe:00.0'='package:0'}",
    ]),
    (0.12, &["nics=1", "nics=1", "nics=2", "nics=1; device_near={'0000:7f:00.0'='all'}"]),
    (0.12, &["share_devices=true"]),
    (0.1, &["roles={comm=1}", "roles={comm=1}", "roles={comm=1, io=2}"]),
    (0.15, &["oversubscribe=true"]),
    (0.12, &["best_effort=true"]),
    (0.12, &[
        "arenas={budget='1G'}", "arenas={budget='6G'}", "arenas={budget='50%'}",
        "arenas={budget='1G', per='task', min_shard='64M'}", "arenas={budget='2G', per='l3', prefault=true}",
        "arenas={budget='2G', per='interleave'}", "arenas={budget='2G', per='replica'}",
        "arenas={budget='1G', kind='hbm'}", "arenas={budget='3G', kind='hbm-first'}",
        "arenas={budget='512M', huge_pages='2M'}", "arenas={budget='1G', huge_pages='thp', strict=true}",
    ]),
    (0.08, &["banks={}", "banks={per='l3', count=3}", "banks={per='package', buffers=5, buffer_size=1000}"]),
];

/// For a cluster of at least two hosts.
#[rustfmt::skip]
const ACROSS_HOSTS: &[Choices] = &[
    (0.4, &["tasks_per_host='2'", "tasks_per_host='1,3'", "tasks_per_host='4*2,0'"]),
    (0.5, &["host_order='cyclic'", "host_order='plane=2'", "host_order='1,0,0'"]),
    (0.3, &[
        "host_lists=[{hosts='1', cpu_list=['core:0', 'thread:1']}]",
        "host_lists=[{hosts='0', node_list=['0']}]",
        "host_lists=[{hosts='0-1', gpu_list=['0000:ff:00.0']}]",
    ]),
];

fn combine(odds_of_a_count: f64, tables: &[&[Choices]]) -> impl Strategy<Value = String> + use<> {
    let count = (
        proptest::bool::weighted(odds_of_a_count),
        prop_oneof![4 => 1..=4_u32, 1 => 5..=24_u32],
    );
    let options = tables.concat().into_iter();
    let options: Vec<_> = options
        .map(|(odds, choices)| weighted(odds, select(choices)))
        .collect();
    (count, options).prop_map(|((counted, count), options)| {
        let mut keys = vec![format!("tasks={count}"); usize::from(counted)];
        // An option that contradicts an earlier one is left out.
        for option in options.into_iter().flatten() {
            keys.push(option.to_owned());
            let parsed = JobSpec::parse(&keys.join(";").replace(';', "\n"));
            if !parsed.is_ok_and(|job| job.validate().is_ok()) {
                keys.pop();
            }
        }
        if keys.is_empty() {
            "version=1".to_owned()
        } else {
            keys.join("; ")
        }
    })
}

/// Valid jobs for one host, of which about half fit a machine of [`shapes`](super::shapes).
pub(crate) fn jobs() -> impl Strategy<Value = String> {
    combine(0.85, &[ON_A_HOST])
}

/// As [`jobs`], but always with `tasks`, so that their size does not depend on what is free.
pub(crate) fn jobs_with_a_count() -> impl Strategy<Value = String> {
    combine(1.0, &[ON_A_HOST])
}

pub(crate) fn cluster_jobs() -> impl Strategy<Value = String> {
    combine(0.7, &[ACROSS_HOSTS, ON_A_HOST])
}

#[test]
fn every_choice_is_valid_and_every_key_of_the_schema_is_among_them() {
    let mut generated = BTreeSet::from(["tasks".to_owned()]);
    for choice in [ON_A_HOST, ACROSS_HOSTS]
        .concat()
        .into_iter()
        .flat_map(|(_, choices)| choices)
    {
        let job = job(choice);
        // A host's `node_list` needs a policy, which another choice brings.
        assert!(
            job.validate().is_ok() || !job.host_lists.is_empty(),
            "{choice}"
        );
        generated.extend(
            serde_json::to_value(job)
                .unwrap()
                .as_object()
                .unwrap()
                .keys()
                .cloned(),
        );
    }
    let schema = concat!(env!("CARGO_MANIFEST_DIR"), "/../../schemas/job.json");
    let schema: serde_json::Value = std::fs::read_to_string(schema).unwrap().parse().unwrap();
    let keys = schema["properties"].as_object().unwrap().keys();
    assert_eq!(generated, keys.map(|key| key.replace('-', "_")).collect());
}
