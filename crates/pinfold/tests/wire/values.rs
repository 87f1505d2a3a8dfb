//! Generated jobs and what comes of them, and what a simulated node reports.

use std::process::Command;
use std::sync::Arc;

use pinfold::audit::audit;
use pinfold::cgroup::{Hierarchy, Limits, Resized, ResourceUsage};
use pinfold::kernel::{Call, Errno};
use pinfold::ledger::{Fit, LedgerError, Repair};
use pinfold::place::Capabilities;
use pinfold::plan::{Faults, Hosts};
use pinfold::{
    Cluster, ErrorKind, Exit, Fleet, Host, JobSpec, Ledger, MemoryPolicy, Outline, Pid, Place,
    Placement, Plan, Refusal, Report, Signal, Sim, SimFault, Topology, check, plan,
};
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::formats::{Flattened, Format, assert_survives};
use crate::generate::{cluster_jobs, jobs, others, shapes};
use crate::support::{Tally, changed, job, machine, set};

const SMALL: [usize; 4] = [2, 2, 2, 3];

/// One type for all, since each type that goes through the formats takes long to compile.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
struct Message {
    machine: Option<Topology>,
    cluster: Option<Cluster>,
    job: Option<JobSpec>,
    plan: Option<Plan>,
    refusal: Option<Refusal>,
    faults: Option<Faults>,
    ledger: Option<Ledger>,
    fit: Option<Fit>,
    errors: Vec<LedgerError>,
    repairs: Vec<Repair>,
    // In a binary format these are each on their own, and not inside the text of a larger value.
    within: Option<pinfold::Location>,
    memory: Option<pinfold::ByteSize>,
    policy: Option<MemoryPolicy>,
    kinds: Vec<ErrorKind>,
    tasks: Vec<pinfold::Task>,
    notes: Vec<pinfold::plan::Note>,
}

impl Message {
    fn of(job: &JobSpec, outcome: Result<Plan, Refusal>, tally: &Tally) -> Self {
        let (plan, refusal) = (outcome.clone().ok(), outcome.err());
        let notes = plan.as_ref().map(|plan| plan.notes.clone());
        tally.add_if(plan.is_some(), "plan");
        tally.add_if(notes.iter().flatten().count() > 0, "note");
        tally.add_if(
            refusal
                .iter()
                .any(|refusal| !refusal.suggestions.is_empty()),
            "suggestion",
        );
        Self {
            job: Some(job.clone()),
            within: job.within.clone(),
            memory: job.memory,
            policy: job.mem_policy.as_ref().map(|request| request.policy),
            kinds: ErrorKind::ALL.to_vec(),
            tasks: plan
                .iter()
                .flat_map(|plan| plan.tasks.first().cloned())
                .collect(),
            notes: notes.unwrap_or_default(),
            plan,
            refusal,
            ..Self::default()
        }
    }
}

#[test]
fn jobs_plans_ledgers_and_refusals_survive() {
    let cases = (shapes(SMALL), others(), jobs());
    let tally = Tally::of(60, cases, |(shape, others, keys), tally| {
        let (machine, job) = (shape.dense(), job(&keys));
        let mut message = Message::of(&job, plan(&machine, &job), tally);
        let mut ledger = others.ledger(&machine);
        message.fit = ledger.fit(&machine, &job).ok();
        for name in ["job \"1\"", "0"] {
            message
                .errors
                .extend(ledger.admit(&machine, name, &job).err());
        }
        let shared = ledger.join(&machine, "shared", &JobSpec::tasks(1));
        tally.add_if(shared.is_ok(), "shared job");

        let smaller = changed(&machine, |facts| {
            let half = machine.order().iter().step_by(2).copied().collect();
            (facts.allowed_cpus, facts.inherited_cpus) = (Some(half), None);
        });
        message.repairs = ledger.repairs(&smaller);
        message.faults = (message.plan.as_ref()).and_then(|plan| check(&smaller, &job, plan).err());
        for repair in &message.repairs {
            tally.add(if repair.offer.is_ok() {
                "offer"
            } else {
                "no offer"
            });
        }
        tally.add_if(message.faults.is_some(), "faults");
        tally.add_if(message.fit.is_some(), "fit");
        (message.machine, message.ledger) = (Some(machine), Some(ledger));
        assert_survives(&message);
        Ok(())
    });
    tally.assert_has(&[
        "plan",
        "suggestion",
        "shared job",
        "offer",
        "no offer",
        "faults",
        "fit",
    ]);
}

#[test]
fn clusters_and_their_plans_survive() {
    let tally = Tally::of(
        60,
        (shapes(SMALL), cluster_jobs()),
        |(shape, keys), tally| {
            let mut hosts = Host::numbered(3)?;
            hosts[1].slots = Some(8);
            hosts[2].labels.insert("rack".into(), "7".into());
            let (cluster, job) = (Cluster::new(vec![shape.dense()], hosts)?, job(&keys));
            let mut message = Message::of(&job, plan(&cluster, &job), tally);

            // These two are read back as the types that own their parts.
            let outline = bincode::serialize(&Outline::new(&cluster, &job).ok())?;
            assert_eq!(
                bincode::deserialize::<Option<Plan>>(&outline)?,
                message.plan
            );
            let view = bincode::serialize(&Hosts::from(&cluster))?;
            assert_eq!(bincode::deserialize::<Cluster>(&view)?, cluster);

            message.cluster = Some(cluster);
            assert_survives(&message);
            Ok(())
        },
    );
    tally.assert_has(&["plan", "suggestion", "note"]);
}

#[test]
fn fleets_gangs_and_what_is_free_survive() {
    let tally = Tally::of(
        30,
        (shapes(SMALL), cluster_jobs()),
        |(shape, keys), tally| {
            let cluster = Cluster::new(vec![shape.dense()], Host::numbered(3)?)?;
            let (mut fleet, job) = (Fleet::from(&cluster), job(&keys));
            match fleet.admit("gang", &job) {
                Ok(gang) => (assert_survives(&gang), tally.add("gang")),
                Err(error) => (assert_survives(&error), tally.add("refusal")),
            };
            let (machine, ledger) = fleet.get("n0").unwrap();
            assert_survives(&(ledger.free(machine), ledger.availability(machine, &job)));
            assert_survives(&fleet);
            Ok(())
        },
    );
    tally.assert_has(&["gang", "refusal"]);
}

/// Compares by what `Debug` shows, for the types that have no `PartialEq`.
#[derive(Clone, Debug, Serialize, Deserialize)]
struct Node {
    placements: Vec<Placement>,
    reports: Vec<Report>,
    capabilities: Vec<Capabilities>,
    audit: pinfold::audit::Audit,
    limits: Limits,
    usage: ResourceUsage,
    resized: Resized,
    exits: Vec<Exit>,
    pid: Pid,
    signal: Signal,
}

impl PartialEq for Node {
    fn eq(&self, other: &Self) -> bool {
        // An audit keeps its processes' parents' CPUs to itself.
        let shown = |node: &Self| {
            let parts = (
                &node.placements,
                &node.reports,
                &node.capabilities,
                &node.limits,
            );
            let audit = serde_json::to_string(&node.audit).unwrap();
            format!(
                "{parts:?} {:?} {audit}",
                (
                    &node.usage,
                    &node.resized,
                    &node.exits,
                    node.pid,
                    node.signal
                )
            )
        };
        shown(self) == shown(other)
    }
}

#[test]
fn what_a_node_reports_survives() -> Result<(), Box<dyn std::error::Error>> {
    let sim = Sim::new(machine("pack:2 numa:1 core:4 pu:1"));
    let on = |cpus, nodes: &str| {
        let placement = Placement::new().cpus(set(cpus)).best_effort(true);
        placement.memory(MemoryPolicy::Bind, nodes.parse().unwrap())
    };
    let placements = vec![
        on("0", "1"),
        on("0,9", "0-2"),
        Placement::new().die_with_parent(true),
    ];
    let (mut reports, mut pids, mut capabilities) = (Vec::new(), Vec::new(), Vec::new());
    let faults = [
        None,
        Some(SimFault::FailEvery(Call::GetPolicy, Errno::Other(95))),
        Some(SimFault::Docker),
    ];
    for fault in faults {
        fault.into_iter().for_each(|fault| sim.inject(fault));
        capabilities.push(sim.capabilities()?);
        for placement in &placements {
            let child = sim.spawn(placement.clone(), Command::new("solver"))?;
            sim.touch(child.pid(), 1 << 30)?;
            reports.push(child.report().clone());
            pids.push(child.pid());
        }
    }
    let usage = json!({"cpu_time": {"secs": 3, "nanos": 5}, "oom_kills": 1});
    let repinned = json!([{"process": 7, "thread": 8, "from": "1", "to": "2-3"}]);
    let node = Node {
        usage: serde_json::from_value(usage)?,
        resized: serde_json::from_value(json!({"repinned": repinned, "migrated": []}))?,
        audit: audit(&sim, &pids, None, drop)?,
        limits: Limits::new(set("0-3"), "0".parse()?).with_memory(1 << 30),
        exits: vec![Exit::Code(3), Exit::Signal(Signal::KILL)],
        pid: pids[0],
        signal: Signal::TERMINATE,
        placements,
        reports,
        capabilities,
    };
    assert!(node.audit.findings.len() > 1);
    assert!(node.reports.iter().flat_map(Report::warnings).count() > 3);
    assert!(node.capabilities[0].bind.is_ok() && node.capabilities[2].bind.is_err());
    assert_survives(&node);
    Ok(())
}

#[test]
fn a_placement_is_not_sent_without_its_cgroup() -> Result<(), Box<dyn std::error::Error>> {
    let sim = Arc::new(Sim::new(machine("core:4 pu:1")));
    let limits = Limits::new(set("0-1"), "0".parse()?);
    let job = Hierarchy::find(sim)?.start_job("user", "job", &limits)?;
    let step = job.start_step("step", &limits)?;
    let error = serde_json::to_string(&Placement::new().cgroup(&step)).unwrap_err();
    assert!(
        error.to_string().contains("cgroup cannot be sent"),
        "{error}"
    );
    Ok(())
}

#[test]
fn a_job_merged_into_a_users_own_keys_is_never_read_as_another() {
    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    #[serde(tag = "type")]
    enum Order {
        Admit(JobSpec),
    }

    let job = job("tasks=2; cores=4; memory='1G'; arenas={budget='1G'}; within='core:0'");
    for format in [Format::Json, Format::Cbor, Format::NamedMessagePack] {
        format.assert_keeps(&Flattened {
            before: 7,
            rest: job.clone(),
        });
        format.assert_keeps(&Order::Admit(job.clone()));
    }
    let compact = Format::CompactMessagePack;
    compact.assert_keeps(&Flattened {
        before: 7,
        rest: job,
    });
    // Serde hides the format from a value that it adds a tag to, so the fields go by position.
    assert!(
        compact
            .pass(&Order::Admit(JobSpec::tasks(2).cores(4)))
            .is_err()
    );
}
