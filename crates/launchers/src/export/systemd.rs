//! A plan as the properties of a systemd service for each rank.

use pinfold_placement::{JobSpec, MemoryPolicy};

use super::{ExportError, Seat};
use crate::variables::Variables;

pub(super) fn properties(
    job: &JobSpec,
    seat: &Seat,
    variables: Variables,
) -> Result<Vec<String>, ExportError> {
    // A user's own services seldom have the cpuset controller, and `AllowedCPUs` then does nothing.
    let mut words = vec![
        format!("AllowedCPUs={}", seat.cpus),
        format!("CPUAffinity={}", seat.cpus),
    ];
    let memory = &seat.task.memory;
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
    words.extend(
        variables
            .set
            .iter()
            .map(|(name, value)| format!("Environment={name}={value}")),
    );
    words.extend(
        variables
            .removed
            .keys()
            .map(|name| format!("UnsetEnvironment={name}")),
    );
    Ok(words)
}
