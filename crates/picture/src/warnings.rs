//! The sentences that warn of placements which usually cost speed.

use pinfold_placement::explain::{Share, Warning};

use crate::numbers::NumberList;
use crate::words::counted;

/// A warning as a sentence without a full stop.
pub fn warning_text(warning: &Warning) -> String {
    let have = |ranks| subject(ranks, "has", "have");
    match warning {
        Warning::AcrossNodes(ranks) => format!(
            "{} across nodes, where threads wait longer for memory that another node holds",
            subject(ranks, "runs", "run")
        ),
        Warning::AcrossPackages(ranks) => format!(
            "{} across packages, where threads wait longer for each other's data",
            subject(ranks, "runs", "run")
        ),
        Warning::RemoteMemory { ranks, nodes } => format!(
            "{} remote memory, on node {:.32}",
            have(ranks),
            NumberList::from(nodes)
        ),
        Warning::Oversubscribed { tasks, cpus } => {
            format!("{tasks} tasks take turns on {}", counted(*cpus, "CPU"))
        }
        Warning::SharedCpus(ranks) => format!(
            "{} CPUs in common, so the kernel may run two of them on the same CPU",
            have(ranks)
        ),
        Warning::SharedCores(ranks) => format!(
            "{} a core with another rank, and so its caches and execution units",
            subject(ranks, "shares", "share")
        ),
        Warning::UnequalShares { least, most } => {
            let size = |share: &Share| match least.cores == most.cores {
                true => counted(share.cpus, "CPU"),
                false => counted(share.cores, "core"),
            };
            format!(
                "shares are unequal: {} {} and {} {}; ranks in lockstep wait for the slowest",
                have(&least.ranks),
                size(least),
                have(&most.ranks),
                size(most)
            )
        }
        Warning::SlowCores(ranks) => format!(
            "{} cores that are slower than the fastest that the job may use",
            have(ranks)
        ),
        Warning::IdleCores {
            idle,
            permitted,
            cpus,
        } => format!(
            "{idle} of the {permitted} cores that the job may use {} idle: {} {:.32}",
            if *idle == 1 { "is" } else { "are" },
            if cpus.len() == 1 { "CPU" } else { "CPUs" },
            NumberList::from(cpus)
        ),
        Warning::FarDevices {
            ranks,
            class,
            device,
            near,
        } => format!(
            "{} CPUs far from a {class}, which slows transfers: rank {}'s {device} is local to CPUs {:.32}",
            have(ranks),
            ranks.first().unwrap_or(&0),
            NumberList::from(near)
        ),
        Warning::SharedDevices { ranks, class } => {
            format!("{} {class}s in common", have(ranks))
        }
        Warning::Throttled { cpus } => format!(
            "the cgroup's CPU quota is less than the job's {}, so busy tasks are throttled",
            counted(*cpus, "CPU")
        ),
        Warning::Noted(note) => note.to_string(),
        other => format!("{other:?}"),
    }
}

/// The subject of a sentence and its verb, such as `rank 3 has` or `ranks 0-2 have`.
fn subject(ranks: &[u32], singular: &str, plural: &str) -> String {
    match ranks {
        [rank] => format!("rank {rank} {singular}"),
        _ => format!(
            "ranks {:.32} {plural}",
            NumberList::from_iter(ranks.iter().copied())
        ),
    }
}
