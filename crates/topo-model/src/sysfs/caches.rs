//! Data and unified caches, which make up most of the files that describe a machine.

use std::collections::BTreeMap;

use super::cpus::DIRECTORY;
use super::files::{Files, SetFile};
use crate::{CpuId, CpuSet, Description, Domain, Level};

/// More `indexN` directories than any CPU has.
const MAX_CACHES: usize = 32;

/// Reads each cache once. `cores` holds every online CPU.
///
/// `indexN` is nearly always the same kind of cache on every core. So each CPU is first assumed to
/// have the previous CPU's layout, which saves most reads. After a mismatch, all files are read.
pub(super) fn describe(files: &Files<'_>, cores: &[CpuSet], facts: &mut Description) {
    let mut reader = Reader {
        files,
        shared: SetFile::new(&["shared_cpu_map", "shared_cpu_list"]),
        covered: BTreeMap::new(),
        facts,
    };
    let mut layout = Vec::new();
    for core in cores {
        for cpu in core {
            if !reader.read_with_layout(&layout, cpu, core) {
                layout = reader.read_all(cpu, core);
            }
        }
    }
}

/// What one `cache/indexN` directory of a CPU describes.
#[derive(Clone, Copy)]
enum Slot {
    Absent,
    /// An instruction cache, or one beyond the third level.
    Ignored,
    Cache {
        level: Level,
        bytes: Option<u64>,
        sharers: usize,
    },
}

struct Reader<'a> {
    files: &'a Files<'a>,
    shared: SetFile,
    /// For each level, the CPUs whose cache has been added already.
    covered: BTreeMap<Level, CpuSet>,
    facts: &'a mut Description,
}

impl Reader<'_> {
    /// Reads a CPU's caches on the assumption that it has `layout`. Returns false if it does not.
    fn read_with_layout(&mut self, layout: &[Slot], cpu: CpuId, core: &CpuSet) -> bool {
        let first_thread = core.first() == Some(cpu);
        if layout.is_empty() {
            return !first_thread;
        }
        let has = |wanted| {
            layout
                .iter()
                .any(|slot| matches!(*slot, Slot::Cache { level, .. } if level == wanted))
        };
        let may_have_more = first_thread && ![Level::L1, Level::L2, Level::L3].into_iter().all(has);
        // On a machine with one kind of core, cores with equal L2s have equal L1s. So an L1 that is
        // private to its core is copied from `layout` without a read.
        let (uniform, mut own_l1) = (self.facts.cpu_kinds.len() < 2 && has(Level::L2), None);
        for (index, &slot) in layout.iter().chain([&Slot::Absent]).enumerate() {
            match slot {
                Slot::Cache {
                    level: Level::L1,
                    bytes,
                    sharers,
                } if uniform && sharers == core.len() => {
                    own_l1 = Some(Domain {
                        bytes,
                        ..Domain::new(core.clone())
                    });
                }
                Slot::Absent
                    if may_have_more && self.shared.is_in(self.files, &directory(cpu, index)) =>
                {
                    return false;
                }
                Slot::Cache {
                    level,
                    bytes,
                    sharers,
                } if !self.is_covered(level, cpu) => {
                    let directory = directory(cpu, index);
                    let matches_layout = |cache: &Domain| {
                        (cache.bytes, cache.cpus.len()) == (bytes, sharers)
                            && (bytes.is_some()
                                || read_level(self.files, &directory) == Some(level))
                    };
                    match self.read(&directory, cpu, core).filter(matches_layout) {
                        Some(cache) => self.add(level, cache),
                        None => return false,
                    }
                }
                _ => {}
            }
        }
        if let Some(cache) = own_l1.filter(|_| !self.is_covered(Level::L1, cpu)) {
            self.add(Level::L1, cache);
        }
        true
    }

    /// Reads every cache of a CPU, and returns its layout.
    fn read_all(&mut self, cpu: CpuId, core: &CpuSet) -> Vec<Slot> {
        let indexes: Option<CpuSet> = self
            .files
            .numbered(&format!("{DIRECTORY}/cpu{cpu}/cache"), "index");
        let count = indexes
            .and_then(|indexes| indexes.last())
            .map_or(0, |last| last.0 as usize + 1);
        let slot = |index| {
            let directory = directory(cpu, index);
            let Some(level) = read_level(self.files, &directory) else {
                let present = self.shared.is_in(self.files, &directory);
                return if present { Slot::Ignored } else { Slot::Absent };
            };
            let Some(cache) = self.read(&directory, cpu, core) else {
                return Slot::Absent;
            };
            let slot = Slot::Cache {
                level,
                bytes: cache.bytes,
                sharers: cache.cpus.len(),
            };
            if !self.is_covered(level, cpu) {
                self.add(level, cache);
            }
            slot
        };
        (0..count.min(MAX_CACHES)).map(slot).collect()
    }

    fn read(&self, directory: &str, cpu: CpuId, core: &CpuSet) -> Option<Domain> {
        let mut cpus = self.shared.read(self.files, directory)?;
        cpus &= &self.facts.cpus;
        if !cpus.contains(cpu) {
            // Some firmware lists no CPUs for a cache. It is then the core's private cache.
            cpus = core.clone();
        }
        let size = self.files.text(&[directory, "size"].join("/"));
        Some(Domain {
            bytes: size.and_then(|size| parse_size(&size)),
            ..Domain::new(cpus)
        })
    }

    fn is_covered(&self, level: Level, cpu: CpuId) -> bool {
        self.covered
            .get(&level)
            .is_some_and(|cpus| cpus.contains(cpu))
    }

    fn add(&mut self, level: Level, cache: Domain) {
        *self.covered.entry(level).or_default() |= &cache.cpus;
        self.facts.add(level, cache);
    }
}

fn directory(cpu: CpuId, index: usize) -> String {
    format!("{DIRECTORY}/cpu{cpu}/cache/index{index}")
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
