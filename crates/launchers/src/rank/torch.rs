//! The variables of torchrun and DeepSpeed, which both set `LOCAL_RANK`.

use super::{RankError, number};
use crate::variables::Lookup;

/// Whether torchrun itself set `LOCAL_RANK`, and not a script or another launcher.
pub(super) fn is_torchrun(variable: Lookup) -> bool {
    variable("TORCHELASTIC_RUN_ID").is_some()
}

/// Whether `pinfold run --torch` set `LOCAL_RANK`.
pub(super) fn is_pinfold(variable: Lookup) -> bool {
    variable(crate::torch::PLACED).is_some() && !is_torchrun(variable)
}

pub(super) fn is_deepspeed(variable: Lookup) -> bool {
    let is_set = |name| variable(name).is_some();
    is_set("LOCAL_SIZE")
        && !is_torchrun(variable)
        && (is_set("CROSS_RANK") || !is_set("LOCAL_WORLD_SIZE"))
}

/// The local rank of a worker whose `LOCAL_RANK` is 0, as every worker's is with
/// `--virtual-local-rank`. No variable says whether that flag was given.
pub(super) fn real_local_rank(local_tasks: u32, variable: Lookup) -> Result<u32, RankError> {
    if local_tasks == 1 || !is_torchrun(variable) {
        return Ok(0);
    }
    // A worker's logs go to attempt_N/LOCAL_RANK/.
    if let Some(path) = variable("TORCHELASTIC_ERROR_FILE")
        && let [_, folder, attempt, ..] = Vec::from_iter(path.rsplit('/'))[..]
        && attempt.starts_with("attempt_")
        && let Ok(local_rank) = folder.parse()
    {
        return Ok(local_rank);
    }

    // A host's ranks are consecutive, so the local rank is `RANK` less the host's first rank.
    let (Some(rank), Some(tasks)) = (number(variable, "RANK")?, number(variable, "WORLD_SIZE")?)
    else {
        return Ok(0);
    };
    let (host, hosts) = (
        number(variable, "GROUP_RANK")?,
        number(variable, "GROUP_WORLD_SIZE")?,
    );
    let first = if host == Some(0) || tasks == local_tasks {
        Some(0)
    } else if host.is_some() && host == hosts.and_then(|hosts| hosts.checked_sub(1)) {
        tasks.checked_sub(local_tasks)
    } else if variable("CUDA_VISIBLE_DEVICES").is_none_or(|list| list.contains(',')) {
        // Under `--virtual-local-rank` a worker sees exactly one GPU, and this one is not limited
        // to one. So its local rank really is 0.
        Some(rank)
    } else {
        let is_even =
            tasks % local_tasks == 0 && host.is_none_or(|host| host == rank / local_tasks);
        is_even.then_some(rank - rank % local_tasks)
    };
    let local_rank = first.and_then(|first| rank.checked_sub(first));
    local_rank
        .filter(|&local| local < local_tasks)
        .ok_or(RankError::VirtualRank)
}
