//! A plan as parts of OCI runtime configurations.

use pinfold_placement::{JobSpec, MemoryPolicy};
use serde_json::{Value, json};

use super::Seat;

/// A cpuset's nodes are a binding, and it has no other policy.
pub(super) fn holds(policy: MemoryPolicy) -> bool {
    matches!(policy, MemoryPolicy::FirstTouch | MemoryPolicy::Bind)
}

pub(super) fn resources(job: &JobSpec, seats: &[Seat]) -> String {
    let entry = |&Seat { task, cpus, .. }: &Seat| {
        let mut resources = json!({"cpu": {"cpus": cpus}});
        if task.memory.policy == MemoryPolicy::Bind {
            resources["cpu"]["mems"] = json!(task.memory.nodes);
        }
        if let Some(size) = job.memory {
            resources["memory"] = json!({"limit": size.0});
        }
        json!({"rank": task.rank, "host": task.host, "linux": {"resources": resources}})
    };
    format!("{:#}\n", seats.iter().map(entry).collect::<Value>())
}
