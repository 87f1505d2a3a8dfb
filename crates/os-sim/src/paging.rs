//! The memory calls.

use std::collections::BTreeMap;
use std::ops::Range;

use pinfold_backend::Pid;
use pinfold_backend::kernel::{
    Call, Errno, NodeMemory, OsResult, PageSize, Paging, Region, Resident,
};
use pinfold_placement::{Memory, MemoryPolicy};
use pinfold_topo_model::{NodeId, NodeSet};

use crate::Sim;
use crate::allocator::NodeOrder;
use crate::kernel::Kernel;
use crate::state::memory::{PAGE, StoredPolicy};
use crate::state::space::Page;

/// The simulator stores an entry for each page, so one call takes at most this many: 64 GiB of
/// ordinary pages.
const MAX_PAGES: usize = 1 << 24;

fn addresses(region: Region) -> Result<Range<usize>, Errno> {
    let page = region.page_bytes(PAGE);
    let end = region
        .len
        .checked_next_multiple_of(page)
        .and_then(|len| region.address.checked_add(len));
    end.filter(|_| region.address.is_multiple_of(page))
        .map(|end| region.address..end)
        .ok_or(Errno::EINVAL)
}

fn each_page(region: Region) -> Result<impl Iterator<Item = usize>, Errno> {
    let pages = addresses(region)?.step_by(region.page_bytes(PAGE));
    if pages.len() > MAX_PAGES {
        Err(Errno::ENOMEM)
    } else {
        Ok(pages)
    }
}

/// The node order of the last policy, which the next page most likely has too.
#[derive(Default)]
struct NodeOrderCache(Option<(StoredPolicy, NodeOrder)>);

impl NodeOrderCache {
    fn nodes(
        &mut self,
        kernel: &Kernel,
        thread: Pid,
        address: usize,
        bytes: usize,
    ) -> Result<&[NodeId], Errno> {
        let policy = kernel
            .space
            .policy_at(address)
            .unwrap_or(&kernel.thread(thread)?.policy);
        let known = match self.0.take().filter(|(known, _)| known == policy) {
            Some(known) => known,
            None => (policy.clone(), kernel.node_order(thread, policy)?),
        };
        Ok(self.0.insert(known).1.nodes(address / bytes))
    }
}

impl Kernel {
    fn bind_range(
        &mut self,
        thread: Pid,
        region: Region,
        memory: &Memory,
        resident: Resident,
    ) -> Result<(), Errno> {
        self.require_policy_support(memory)?;
        let range = addresses(region)?;
        if range.is_empty() {
            return Ok(());
        }
        let stored = self.validate_policy(thread, memory)?;
        let mut misplaced = self.space.pages_in(range.clone());
        misplaced
            .retain(|(_, page)| !(memory.policy.takes_nodes() && memory.nodes.contains(page.node)));
        let strict = memory.policy != MemoryPolicy::FirstTouch
            && matches!(resident, Resident::Refuse | Resident::MoveOrFail);
        if strict && resident == Resident::Refuse && !misplaced.is_empty() {
            return Err(Errno::EIO);
        }
        self.space.set_policy(range.clone(), stored);
        let mut all_moved = true;
        if matches!(resident, Resident::Move | Resident::MoveOrFail) {
            let mut cache = NodeOrderCache::default();
            for (address, page) in misplaced {
                // A huge page moves whole, even if it starts before the range.
                let nodes = cache.nodes(self, thread, address.max(range.start), page.bytes)?;
                all_moved &= self.relocate(address, page, nodes);
            }
        }
        if strict && !all_moved {
            Err(Errno::EIO)
        } else {
            Ok(())
        }
    }

    fn populate(&mut self, thread: Pid, region: Region) -> Result<(), Errno> {
        let (bytes, pooled) = (
            region.page_bytes(PAGE),
            matches!(region.pages, PageSize::Huge(_)),
        );
        let mut cache = NodeOrderCache::default();
        for address in each_page(region)? {
            if self.space.page_at(address).is_none() {
                let nodes = cache.nodes(self, thread, address, bytes)?;
                let node = self.take_first(nodes, bytes, pooled).ok_or(if pooled {
                    Errno::EFAULT
                } else {
                    Errno::ENOMEM
                })?;
                self.space.pages.insert(
                    address,
                    Page {
                        node,
                        bytes,
                        pooled,
                    },
                );
            }
        }
        Ok(())
    }

    fn discard(&mut self, region: Region) -> Range<usize> {
        let range = addresses(Region {
            pages: PageSize::Base,
            ..region
        })
        .unwrap_or_default();
        for (address, page) in self.space.pages_in(range.clone()) {
            self.space.pages.remove(&address);
            self.give_back(page.node, page.bytes as u64, page.pooled);
        }
        range
    }
}

impl Paging for Sim {
    fn page_size(&self) -> usize {
        PAGE
    }

    fn allowed_nodes(&self) -> OsResult<NodeSet> {
        self.call(Call::Read, "allowed nodes", |kernel, caller| {
            Ok(kernel.process_of(caller)?.1.cpuset.nodes.clone())
        })
    }

    fn node_memory(&self, node: NodeId) -> OsResult<NodeMemory> {
        self.call(
            Call::Read,
            format_args!("memory of node {node}"),
            |kernel, _| {
                let state = kernel.node_states.get(&node).ok_or(Errno::ENOENT)?;
                Ok(NodeMemory {
                    available_bytes: if kernel.memory_nodes.contains(node) {
                        state.available
                    } else {
                        Some(0)
                    },
                    huge_pages: state.pools.clone(),
                })
            },
        )
    }

    fn policy(&self) -> OsResult<Memory> {
        self.call(Call::GetPolicy, "", |kernel, caller| kernel.policy(caller))
    }

    fn set_policy(&self, memory: &Memory) -> OsResult<()> {
        self.call(Call::SetPolicy, memory, |kernel, caller| {
            kernel.set_policy(caller, memory)
        })
    }

    fn range_policy(&self, address: usize) -> OsResult<Memory> {
        self.call(
            Call::GetPolicy,
            format_args!("{address:#x}"),
            |kernel, _| {
                let stored = kernel.space.policy_at(address);
                Ok(stored
                    .map(|stored| stored.memory.clone())
                    .unwrap_or_default())
            },
        )
    }

    fn bind_range(&self, region: Region, memory: &Memory, resident: Resident) -> OsResult<()> {
        let flags = match resident {
            Resident::Leave => "",
            Resident::Refuse => " STRICT",
            Resident::Move => " MOVE",
            Resident::MoveOrFail => " MOVE|STRICT",
        };
        self.call(
            Call::BindRange,
            format_args!("{region} {memory}{flags}"),
            |kernel, caller| kernel.bind_range(caller, region, memory, resident),
        )
    }

    fn populate(&self, region: Region) -> OsResult<()> {
        self.call(Call::Populate, region, |kernel, caller| {
            kernel.populate(caller, region)
        })
    }

    fn locate(&self, region: Region) -> OsResult<Vec<Option<NodeId>>> {
        self.call(Call::Locate, region, |kernel, _| {
            Ok(each_page(region)?
                .map(|address| Some(kernel.space.page_at(address)?.1.node))
                .collect())
        })
    }

    fn resident_bytes(&self, process: Pid) -> OsResult<BTreeMap<NodeId, u64>> {
        self.call(
            Call::Read,
            format_args!("pages of {process}"),
            |kernel, _| match kernel.process_of(process)? {
                (_, process) if process.foreign => Err(Errno::EACCES),
                (id, _) => Ok(kernel.resident(id)),
            },
        )
    }

    fn migrate_pages(&self, process: Pid, from: &NodeSet, to: &NodeSet) -> OsResult<()> {
        self.call(
            Call::MigratePages,
            format_args!("{process} {from} to {to}"),
            |kernel, caller| {
                let (id, process) = kernel.process_of(process)?;
                let to = to & &kernel.process_of(caller)?.1.cpuset.nodes;
                if process.foreign {
                    return Err(Errno::EPERM);
                }
                if to.is_empty() || process.exit.is_some() {
                    return Err(Errno::EINVAL);
                }
                kernel.migrate(id, from, &to);
                Ok(())
            },
        )
    }

    fn note_discarded(&self, region: Region) {
        self.kernel().discard(region);
    }

    fn note_unmapped(&self, region: Region) {
        let mut kernel = self.kernel();
        let range = kernel.discard(region);
        kernel.space.set_policy(range, StoredPolicy::default());
    }
}
