//! The lists of indexes and UUIDs that CUDA, ROCr and HIP take.

use super::{Gpu, VisibilityError};

/// What a runtime does when its list names a GPU for the second time.
#[derive(Clone, Copy)]
pub(super) enum OnRepeat {
    Fail,
    EndList,
    Skip,
}

pub(super) fn entries(list: &str) -> impl Iterator<Item = &str> {
    list.split(',')
        .map(str::trim)
        .filter(|entry| !entry.is_empty())
}

/// The GPUs that `list` names, by an index into `numbered` or by the start of a UUID of `all`.
///
/// The list ends at an index that is out of range, as it does in the runtimes. They also end it at
/// an unknown UUID. Here that is an error, because the topology may simply lack the UUIDs.
pub(super) fn select<'a>(
    (variable, list): (&'static str, &str),
    numbered: &[Gpu<'a>],
    all: &[Gpu<'a>],
    on_repeat: OnRepeat,
) -> Result<Vec<Gpu<'a>>, VisibilityError> {
    let mut selected = Vec::new();
    for entry in entries(list) {
        let unknown = || VisibilityError::Unknown {
            variable,
            entry: entry.to_owned(),
        };
        let gpu = match entry.parse::<i64>().map(usize::try_from) {
            Ok(Ok(index)) if index < numbered.len() => numbered[index],
            Ok(_) => break,
            Err(_) => by_uuid(all, entry).ok_or_else(unknown)?,
        };
        match selected.contains(&gpu).then_some(on_repeat) {
            None => selected.push(gpu),
            Some(OnRepeat::Fail) => return Err(unknown()),
            Some(OnRepeat::EndList) => break,
            Some(OnRepeat::Skip) => {}
        }
    }
    Ok(selected)
}

fn by_uuid<'a>(gpus: &[Gpu<'a>], start: &str) -> Option<Gpu<'a>> {
    let mut matches = gpus.iter().filter(|gpu| {
        let ours = gpu.uuid().and_then(|uuid| uuid.get(..start.len()));
        ours.is_some_and(|ours| ours.eq_ignore_ascii_case(start))
    });
    matches.next().filter(|_| matches.next().is_none()).copied()
}

/// Where each of `wanted` is in `numbered`.
pub(super) fn indexes(numbered: &[Gpu], wanted: &[Gpu]) -> Vec<usize> {
    let index = |gpu: &Gpu| numbered.iter().position(|other| other.id == gpu.id);
    wanted.iter().filter_map(index).collect()
}
