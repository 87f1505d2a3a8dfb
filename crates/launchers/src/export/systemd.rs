//! A plan as the properties of a systemd service for each rank.

use pinfold_placement::{JobSpec, MemoryPolicy};

use super::{ExportError, PlacedRank};
use crate::variables::{Variables, assignments};

pub(super) fn properties(
    job: &JobSpec,
    placed: &PlacedRank,
    variables: Variables,
) -> Result<Vec<String>, ExportError> {
    // A user's services seldom have the cpuset controller, without which `AllowedCPUs` does
    // nothing. So `CPUAffinity` is set too.
    let mut words = vec![
        format!("AllowedCPUs={}", placed.cpus),
        format!("CPUAffinity={}", placed.cpus),
    ];
    let memory = &placed.task.memory;
    let policy = match memory.policy {
        MemoryPolicy::FirstTouch => None,
        MemoryPolicy::Local => Some("local"),
        MemoryPolicy::Bind => Some("bind"),
        MemoryPolicy::Prefer if memory.nodes.len() == 1 => Some("preferred"),
        MemoryPolicy::Interleave => Some("interleave"),
        _ => {
            return Err(ExportError::Policy {
                tool: "systemd",
                memory: memory.clone(),
            });
        }
    };
    if memory.policy == MemoryPolicy::Bind {
        words.push(format!("AllowedMemoryNodes={}", memory.nodes));
    }
    words.extend(policy.map(|policy| format!("NUMAPolicy={policy}")));
    if memory.policy.takes_nodes() {
        words.push(format!("NUMAMask={}", memory.nodes));
    }
    words.extend(job.memory.map(|size| format!("MemoryMax={}", size.0)));
    words.extend(
        (job.millicpus).map(|count| format!("CPUWeight={}", (count / 10).clamp(1, 10_000))),
    );
    words.extend((job.max_millicpus).map(|count| format!("CPUQuota={}%", count.div_ceil(10))));
    words.extend(assignments(&variables.set).map(|variable| format!("Environment={variable}")));
    let removed = variables.removed.keys();
    words.extend(removed.map(|name| format!("UnsetEnvironment={name}")));
    Ok(words)
}
