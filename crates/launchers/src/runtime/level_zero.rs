//! How Level Zero numbers GPUs. Discrete GPUs come first, by PCI address, and then integrated ones.
//! Under `ZE_ENABLE_PCI_ID_DEVICE_ORDER=1` all go by address. `ZE_AFFINITY_MASK` only filters: it
//! cannot reorder GPUs, and an entry that matches none is skipped.

use super::list::{entries, indexes};
use super::{Gpu, GpuGroup, VisibilityError};
use crate::variables::{Lookup, Variables, comma_list};

const MASK: &str = "ZE_AFFINITY_MASK";
const BY_ADDRESS: &str = "ZE_ENABLE_PCI_ID_DEVICE_ORDER";
const HIERARCHY: &str = "ZE_FLAT_DEVICE_HIERARCHY";
/// In this hierarchy an index names a card, and `CARD.TILE` names a tile. In the other hierarchies
/// an index names a tile.
const COMPOSITE: &str = "COMPOSITE";

pub(super) fn numbered<'a>(group: &GpuGroup<'a>, by_address: bool) -> Vec<Gpu<'a>> {
    let mut tiles = [&group.gpus[..], &group.integrated].concat();
    tiles.sort_by_key(|tile| (!by_address && tile.device.is_integrated(), tile.id));
    tiles
}

fn cards<'t, 'a>(tiles: &'t [Gpu<'a>]) -> impl Iterator<Item = &'t [Gpu<'a>]> {
    tiles.chunk_by(|a, b| a.id.pci == b.id.pci)
}

fn chosen_hierarchy(variable: Lookup) -> Option<String> {
    variable(HIERARCHY).filter(|name| ["FLAT", "COMBINED", COMPOSITE].contains(&name.as_str()))
}

/// Whether a program cannot select these `tiles` by index. That is so if they are only part of a
/// card and the hierarchy is `COMPOSITE`, in which an index names a whole card.
pub(super) fn lack_indexes(tiles: &[Gpu], variable: Lookup) -> bool {
    chosen_hierarchy(variable).is_some_and(|name| name == COMPOSITE)
        && cards(tiles).any(|card| card.len() < card[0].device.partitions.len())
}

pub(super) fn visible<'a>(
    group: &GpuGroup<'a>,
    variable: Lookup,
) -> Result<Vec<Gpu<'a>>, VisibilityError> {
    let by_address =
        variable(BY_ADDRESS).is_some_and(|flag| flag.parse().is_ok_and(|flag: i64| flag != 0));
    let tiles = numbered(group, by_address);
    let Some(mask) = variable(MASK).filter(|mask| !["", "default"].contains(&mask.as_str())) else {
        return Ok(tiles);
    };
    // Cards with several tiles are flat by default.
    let is_composite = chosen_hierarchy(variable).map_or_else(
        || tiles.iter().all(|tile| tile.id.partition.is_none()),
        |name| name == COMPOSITE,
    );
    let mut enabled = Vec::new();
    for entry in entries(&mask) {
        let path: Result<Vec<i64>, _> = entry.split('.').map(str::parse).collect();
        let path = path.map_err(|_| VisibilityError::Unknown {
            variable: MASK,
            entry: entry.to_owned(),
        })?;
        let path = path
            .into_iter()
            .map(|index| usize::try_from(index).unwrap_or(usize::MAX));
        match (&Vec::from_iter(path)[..], is_composite) {
            (&[tile], false) => enabled.extend(tiles.get(tile)),
            (&[card], true) => enabled.extend(cards(&tiles).nth(card).unwrap_or_default()),
            (&[card, tile], true) => {
                enabled.extend(cards(&tiles).nth(card).and_then(|card| card.get(tile)))
            }
            _ => {}
        }
    }
    Ok(tiles
        .iter()
        .filter(|tile| enabled.contains(tile))
        .copied()
        .collect())
}

pub(super) fn make_visible(
    group: &GpuGroup,
    wanted: &[Gpu],
    inherited: Lookup,
    out: &mut Variables,
) {
    // The runtime may or may not support an integrated GPU. If that is numbered last, the other
    // GPUs have the same indexes either way.
    let by_address = group.integrated.is_empty();
    let tiles = numbered(group, by_address);
    let hierarchy = chosen_hierarchy(inherited).unwrap_or_else(|| "FLAT".to_owned());
    let mask = if wanted.is_empty() {
        // An empty mask hides no GPU. To hide them all, name an index past the last one.
        tiles.len().to_string()
    } else if hierarchy == COMPOSITE {
        let of_card = |(card, tiles): (usize, &[Gpu])| match indexes(tiles, wanted) {
            all if all.len() == tiles.len() => vec![card.to_string()],
            some => some.iter().map(|tile| format!("{card}.{tile}")).collect(),
        };
        comma_list(cards(&tiles).enumerate().flat_map(of_card))
    } else {
        comma_list(indexes(&tiles, wanted))
    };
    out.set(MASK, mask);
    out.set(HIERARCHY, hierarchy);
    out.set(BY_ADDRESS, u8::from(by_address));
}
