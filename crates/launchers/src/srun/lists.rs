//! Reads the maps and masks of srun's bindings.

use std::iter;

use pinfold_placement::JobSpec;
use pinfold_topo_model::{Id, IdSet};

use crate::FlagError;
use crate::command_line::Value;

/// Splits `verbose,map_cpu:0,1,quiet` into words, each with its list.
pub(super) fn options(mut text: &str) -> impl Iterator<Item = (&str, &str)> {
    let is_entry = |piece: &str| {
        piece
            .chars()
            .all(|letter| letter.is_ascii_hexdigit() || "x* ".contains(letter))
    };
    iter::from_fn(move || {
        let mut pieces = text.split(',');
        let first = pieces.next().filter(|_| !text.is_empty())?;
        let entries = pieces.take_while(|piece| first.contains([':', '=']) && is_entry(piece));
        let (option, rest) =
            text.split_at(first.len() + entries.map(|piece| piece.len() + 1).sum::<usize>());
        text = rest.strip_prefix(',').unwrap_or(rest);
        Some(option.split_once([':', '=']).unwrap_or((option, "")))
    })
}

/// Parses each entry of a list in which `x*3` stands for `x,x,x`.
pub(super) fn entries<T: Clone>(
    list: Value,
    entry: fn(Value) -> Result<T, FlagError>,
) -> Result<Vec<T>, FlagError> {
    let mut entries = Vec::new();
    for piece in list.text.trim_end_matches(',').split(',') {
        let (item, times) = piece.split_once('*').unwrap_or((piece, "1"));
        let times = list.part(times).positive()? as usize;
        if entries.len() + times > JobSpec::MAX_PER_HOST as usize {
            return Err(list.part(piece).is_not("within the limit of 65536 entries"));
        }
        entries.extend(iter::repeat_n(entry(list.part(item.trim()))?, times));
    }
    Ok(entries)
}

pub(super) fn id<I: Id>(value: Value) -> Result<IdSet<I>, FlagError> {
    let number = match value.text.strip_prefix("0x") {
        Some(digits) => u32::from_str_radix(digits, 16),
        None => value.text.parse(),
    };
    let id = number
        .ok()
        .filter(|&number| number < I::LIMIT)
        .ok_or_else(|| value.is_not("the number of a CPU, node or GPU"))?;
    Ok(I::new(id).into())
}

pub(super) fn mask<I: Id>(value: Value) -> Result<IdSet<I>, FlagError> {
    let set = IdSet::from_mask(value.text)
        .ok()
        .filter(|set| !set.is_empty());
    set.ok_or_else(|| value.is_not("a hexadecimal mask with a bit set"))
}
