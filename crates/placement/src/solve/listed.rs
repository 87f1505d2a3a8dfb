//! Gives tasks the CPUs that the job lists for them.

use pinfold_topo_model::CpuSet;

use super::scope::{Scope, resolve, without_isolated};
use super::{Context, Log};
use crate::{Note, Reason};

/// `None` for a job without a list.
pub(super) fn give(
    context: Context,
    scope: &Scope,
    count: usize,
    log: &mut Log,
) -> Result<Option<Vec<CpuSet>>, Reason> {
    if context.job.cpu_list.is_empty() {
        return Ok(None);
    }
    let mut shares = Vec::with_capacity(count);
    let mut dropped = CpuSet::new();
    for (entry, local_rank) in context.job.cpu_list.iter().take(count).zip(0..) {
        let named = without_isolated(
            context,
            resolve(context, "cpu_list", entry)?,
            context.job.within.iter().chain([entry]),
        );
        if named.is_empty() {
            return Err(Reason::EmptyListEntry { local_rank });
        }
        let usable = &named & &scope.usable;
        if usable != named {
            if usable.is_empty() || !context.job.best_effort {
                return Err(Reason::UnusableCpus {
                    local_rank,
                    unusable: scope.obstacles(context, &named),
                });
            }
            dropped |= &(&named - &usable);
        }
        shares.push(usable);
    }
    if !dropped.is_empty() {
        log.note(Note::DroppedCpus { cpus: dropped });
    }
    while shares.len() < count {
        shares.extend_from_within(..shares.len().min(count - shares.len()));
    }
    Ok(Some(shares))
}
