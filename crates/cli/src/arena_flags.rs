//! The flags that ask for arenas and payload banks.

use pinfold::job::{ArenaMemory, ArenaScope, Budget, HugePageChoice};
use pinfold::{ArenaSpec, ByteSize, JobSpec, Level};

use crate::error::{Error, Result};

#[derive(Clone, clap::Args)]
#[command(next_help_heading = "Arenas and banks")]
pub(crate) struct ArenaFlags {
    /// Lay out this much memory on each host as arenas: a size such as 8G, or a share such as 50%
    #[arg(long, value_name = "BUDGET")]
    arenas: Option<Budget>,
    /// Who shares an arena: node, task, a level such as l3, interleave or replica [default: node]
    #[arg(long, value_name = "WHO")]
    arena_per: Option<ArenaScope>,
    /// dram, hbm, cxl, persistent or gpu; hbm-first goes on in ordinary memory
    #[arg(long, value_name = "KIND")]
    arena_kind: Option<ArenaMemory>,
    /// transparent, or the size of reserved huge pages, such as 2M
    #[arg(long, value_name = "PAGES")]
    arena_huge_pages: Option<HugePageChoice>,
    /// An arena has a shard for each CPU, but no more than leaves each this much [default: 32M]
    #[arg(long, value_name = "SIZE")]
    arena_min_shard: Option<ByteSize>,
    /// Never spill to another node
    #[arg(long)]
    arena_strict: bool,
    /// Take every page when the pool is made
    #[arg(long)]
    arena_prefault: bool,
    /// Give each locality group a set of payload banks; any --bank flag implies it
    #[arg(long)]
    banks: bool,
    /// The level whose groups each get a set [default: numa]
    #[arg(long, value_name = "LEVEL")]
    bank_per: Option<Level>,
    /// Banks in a set, rounded up to a power of two [default: 2]
    #[arg(long, value_name = "N")]
    bank_count: Option<u32>,
    /// Buffers in a bank, rounded up to a power of two [default: 16]
    #[arg(long, value_name = "N")]
    bank_buffers: Option<u32>,
    /// The size of a buffer, rounded up to whole cache lines [default: 4K]
    #[arg(long, value_name = "SIZE")]
    bank_buffer_size: Option<ByteSize>,
}

impl ArenaFlags {
    /// Overrides what the job says, key by key.
    pub(crate) fn apply(&self, job: &mut JobSpec) -> Result<()> {
        self.apply_banks(job);
        if let Some(budget) = self.arenas {
            job.arenas.get_or_insert(ArenaSpec::new(budget)).budget = budget;
        }
        let Some(spec) = &mut job.arenas else {
            return self.first_arena_option().map_or(Ok(()), |option| {
                Err(Error::input(format!(
                    "--arena-{option} needs a budget, such as --arenas 8G"
                )))
            });
        };
        spec.per = self.arena_per.unwrap_or(spec.per);
        spec.kind = self.arena_kind.or(spec.kind);
        spec.huge_pages = self.arena_huge_pages.or(spec.huge_pages);
        spec.min_shard = self.arena_min_shard.or(spec.min_shard);
        spec.strict |= self.arena_strict;
        spec.prefault |= self.arena_prefault;
        Ok(())
    }

    fn apply_banks(&self, job: &mut JobSpec) {
        let shaped = self.bank_per.is_some()
            || self.bank_count.is_some()
            || self.bank_buffers.is_some()
            || self.bank_buffer_size.is_some();
        if self.banks || shaped {
            let spec = job.banks.get_or_insert_default();
            spec.per = self.bank_per.unwrap_or(spec.per);
            spec.count = self.bank_count.or(spec.count);
            spec.buffers = self.bank_buffers.or(spec.buffers);
            spec.buffer_size = self.bank_buffer_size.or(spec.buffer_size);
        }
    }

    fn first_arena_option(&self) -> Option<&'static str> {
        let options = [
            ("per", self.arena_per.is_some()),
            ("kind", self.arena_kind.is_some()),
            ("huge-pages", self.arena_huge_pages.is_some()),
            ("min-shard", self.arena_min_shard.is_some()),
            ("strict", self.arena_strict),
            ("prefault", self.arena_prefault),
        ];
        options
            .into_iter()
            .find_map(|(option, given)| given.then_some(option))
    }
}
