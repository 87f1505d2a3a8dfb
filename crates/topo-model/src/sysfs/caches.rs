//! Data and unified caches, which make up most of the files that describe a machine.

use std::collections::BTreeMap;

use super::cpus::DIRECTORY;
use super::files::{Files, SetFile};
use crate::{CpuId, CpuSet, Description, Domain, Level};

/// More `indexN` directories than any CPU has.
const SLOTS: usize = 32;

/// What has been seen in the directories with one name, such as `index2`.
#[derive(Default)]
struct Slot {
    /// The CPUs whose cache here has been read, from themselves or from a sibling.
    covered: CpuSet,
    last: Option<Shape>,
}

#[derive(Clone, Copy)]
struct Shape {
    /// `None` for an instruction cache, or one beyond the third level.
    level: Option<Level>,
    bytes: Option<u64>,
    cpus: usize,
}

/// Reads each cache once. `cores` holds every online CPU.
pub(super) fn describe(files: &Files<'_>, cores: &[CpuSet], facts: &mut Description) {
    let mut reader = Reader {
        files,
        shared: SetFile::new(&["shared_cpu_map", "shared_cpu_list"]),
        slots: Vec::new(),
        covered: BTreeMap::new(),
        facts,
    };
    for core in cores {
        for cpu in core {
            reader.read_cpu(cpu, core);
        }
    }
}

struct Reader<'a> {
    files: &'a Files<'a>,
    shared: SetFile,
    slots: Vec<Slot>,
    /// Siblings can keep one cache under different names, so levels are tracked too.
    covered: BTreeMap<Level, CpuSet>,
    facts: &'a mut Description,
}

impl Reader<'_> {
    fn read_cpu(&mut self, cpu: CpuId, core: &CpuSet) {
        let first_thread = core.first() == Some(cpu);
        if first_thread && self.slots.is_empty() {
            let indexes: Option<CpuSet> = self
                .files
                .numbered(&format!("{DIRECTORY}/cpu{cpu}/cache"), "index");
            let count = indexes
                .and_then(|indexes| indexes.last())
                .map_or(0, |last| last.0 as usize + 1);
            self.slots.resize_with(count.min(SLOTS), Slot::default);
        }
        let mut familiar = !first_thread;
        for index in 0..self.slots.len() {
            let slot = &self.slots[index];
            // After a first-level cache just like the last one comes its instruction twin again.
            let twin =
                familiar && index == 1 && slot.last.is_some_and(|shape| shape.level.is_none());
            if !twin && !slot.covered.contains(cpu) {
                familiar = self.read_cache(cpu, core, index) == Some(Seen::Before);
            }
        }
        // This core may have more caches than any before it.
        while first_thread && (1..SLOTS).contains(&self.slots.len()) {
            if self.read_cache(cpu, core, self.slots.len()).is_none() {
                break;
            }
        }
    }

    fn read_cache(&mut self, cpu: CpuId, core: &CpuSet, index: usize) -> Option<Seen> {
        let directory = format!("{DIRECTORY}/cpu{cpu}/cache/index{index}");
        let mut cpus = self.shared.read(self.files, &directory)?;
        cpus &= &self.facts.cpus;
        if !cpus.contains(cpu) {
            // Firmware that lists no sharers describes the core's own cache.
            cpus = core.clone();
        }
        let bytes = self
            .files
            .text(&format!("{directory}/size"))
            .and_then(|size| parse_size(&size));
        if index == self.slots.len() {
            self.slots.push(Slot::default());
        }
        // The same name, size and number of sharers as before mean the same level and type.
        let slot = &mut self.slots[index];
        let same = slot
            .last
            .filter(|last| bytes.is_some() && (last.bytes, last.cpus) == (bytes, cpus.len()));
        let level = same.map_or_else(|| read_level(self.files, &directory), |same| same.level);
        slot.covered |= &cpus;
        slot.last = Some(Shape {
            level,
            bytes,
            cpus: cpus.len(),
        });

        if let Some(level) = level {
            let covered = self.covered.entry(level).or_default();
            if !covered.contains(cpu) {
                *covered |= &cpus;
                self.facts.add(
                    level,
                    Domain {
                        bytes,
                        ..Domain::new(cpus)
                    },
                );
            }
        }
        Some(if same.is_some() {
            Seen::Before
        } else {
            Seen::Never
        })
    }
}

/// Whether a cache has the shape of the last one in its slot.
#[derive(PartialEq)]
enum Seen {
    Before,
    Never,
}

fn read_level(files: &Files<'_>, directory: &str) -> Option<Level> {
    if files
        .text(&format!("{directory}/type"))
        .is_some_and(|kind| kind == "Instruction")
    {
        return None;
    }
    match files.number(&format!("{directory}/level"))? {
        1 => Some(Level::L1),
        2 => Some(Level::L2),
        3 => Some(Level::L3),
        _ => None,
    }
}

fn parse_size(size: &str) -> Option<u64> {
    let kibibytes: u64 = size.strip_suffix('K')?.parse().ok()?;
    kibibytes.checked_mul(1024).filter(|&bytes| bytes > 0)
}
