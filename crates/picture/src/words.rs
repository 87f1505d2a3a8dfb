//! Text helpers that the pictures share: counts, sizes, lists and line breaks.

use pinfold_placement::{ByteSize, DeviceId};
use pinfold_topo_model::{CpuSet, Level, Topology};

use crate::numbers::NumberList;

/// `text` with `?` for each character that is invisible or could control a terminal.
pub(crate) fn printable(text: &str) -> String {
    // Rust's own escaping knows the control, format and unassigned characters.
    let shows = |letter: char| letter.is_ascii_graphic() || letter.escape_debug().len() == 1;
    text.replace(|letter| !shows(letter), "?")
}

/// A name from an input file, printable and of bounded length.
pub(crate) fn name(text: &str) -> String {
    const MAX_CHARS: usize = 40;
    match text.char_indices().nth(MAX_CHARS) {
        Some((end, _)) => printable(&text[..end]) + "...",
        None => printable(text),
    }
}

/// Such as `1 core` or `2 cores`.
pub(crate) fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

pub(crate) fn size(bytes: u64) -> String {
    format!("{:#}", ByteSize(bytes))
}

/// Such as `rank 3` or `ranks 0-7`.
pub(crate) fn ranks(ranks: &NumberList) -> String {
    let plural = if ranks.as_slice().len() == 1 { "" } else { "s" };
    format!("rank{plural} {ranks:.24}")
}

/// The complete set: as a plain cpulist if that has at most 28 characters, or else with strides.
pub(crate) fn cpu_list(cpus: &CpuSet) -> String {
    Some(cpus.to_string())
        .filter(|plain| plain.len() <= 28)
        .unwrap_or_else(|| NumberList::from(cpus).to_string())
}

/// A device's address, without the leading `0000:` on a machine that has no other PCI domain.
pub(crate) fn address(topology: &Topology, id: DeviceId) -> String {
    let devices = topology.devices().unwrap_or_default();
    let full = id.to_string();
    match full.strip_prefix("0000:") {
        Some(short) if devices.last().is_some_and(|last| last.pci.domain == 0) => short.to_owned(),
        _ => full,
    }
}

/// Such as `2 packages, 4 nodes, 64 cores, 128 CPUs, 8 GPUs, 512GiB`.
pub(crate) fn totals(topology: &Topology) -> String {
    let devices = topology.devices().unwrap_or_default();
    let gpus = devices.iter().map(|device| device.partitions.len()).sum();
    let counts = [
        (topology.domains(Level::Package).len(), "package"),
        (topology.nodes().len(), "node"),
        (topology.domains(Level::Core).len(), "core"),
        (topology.cpus().len(), "CPU"),
        (gpus, "GPU"),
    ];
    let present = counts.into_iter().filter(|&(count, _)| count > 0);
    let mut parts: Vec<_> = present.map(|(count, noun)| counted(count, noun)).collect();
    let mut sizes = topology.nodes().iter().map(|node| node.bytes);
    let memory = sizes.try_fold(0_u64, |sum, bytes| sum.checked_add(bytes?));
    parts.extend(memory.map(size));
    parts.join(", ")
}

/// Joins up to three items. Of more, it shows the first two, `...` and the last.
pub(crate) fn join_abridged<T>(items: &[T], between: &str, show: impl Fn(&T) -> String) -> String {
    match items {
        [first, second, _, .., last] => {
            [show(first), show(second), "...".to_owned(), show(last)].join(between)
        }
        few => few.iter().map(show).collect::<Vec<_>>().join(between),
    }
}

/// Breaks text at spaces into lines of at most `width` characters. A word that is longer than a
/// line is broken after its commas, and if need be anywhere.
pub(crate) fn wrap(text: &str, width: usize) -> Vec<String> {
    let mut lines: Vec<Vec<char>> = Vec::new();
    for word in text.split(' ') {
        let breaks: &[char] = if word.chars().count() > width {
            &[',']
        } else {
            &[]
        };
        let mut space = Some(' ');
        for part in word.split_inclusive(breaks) {
            for piece in Vec::from_iter(part.chars()).chunks(width.max(1)) {
                let joined = Vec::from_iter(space.take().into_iter().chain(piece.iter().copied()));
                match lines.last_mut() {
                    Some(line) if line.len() + joined.len() <= width => line.extend(joined),
                    _ => lines.push(piece.to_vec()),
                }
            }
        }
    }
    lines.into_iter().map(String::from_iter).collect()
}
