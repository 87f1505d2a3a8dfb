//! Memory that the processes of a job share: payload banks, and a read-only copy for each node.
//!
//! Each is a `memfd`, which has no name in any file system and ends with its last
//! descriptor or mapping. The launcher makes them and touches none of their pages, so that those
//! count against the job's own cgroup. Tasks inherit descriptors, and a variable that lists them.

mod bank;
mod file;
mod inheritance;
mod replica;
mod slots;

use std::env;
use std::fs::File;
use std::process::Command;
use std::sync::Arc;

use pinfold_backend::Backend;
use pinfold_placement::{ArenaScope, Layout, Plan, Task};
use pinfold_topo_model::Devices;

pub use self::bank::{BufferHandle, SharedBank, SharedBuffer};
use self::inheritance::{Inheritance, Membership, VARIABLE, not_inherited};
pub use self::replica::SharedReplica;
use crate::{PoolError, backing, sync};

/// The launcher's side of what a job's tasks on one host share: a [`SharedBank`] for each set of
/// banks and, if the job's arenas are replicas, a [`SharedReplica`] for each of them.
///
/// It may be dropped once every task has started.
#[derive(Debug)]
pub struct SharedMemory {
    layout: Layout,
    /// One for each of the layout's sets.
    banks: Vec<File>,
    /// One for each of the layout's arenas, or none.
    replicas: Vec<File>,
}

impl SharedMemory {
    /// Creates the shared memory of the host of `plan` with this index. Most jobs have none.
    ///
    /// # Errors
    /// If a node is too small for its banks, or the kernel will not bind them and the job is not
    /// best-effort.
    pub fn new(backend: Arc<dyn Backend>, plan: &Plan, host: u32) -> Result<Self, PoolError> {
        let layout = plan.layout(host).cloned().unwrap_or_default();
        let mut banks = Vec::new();
        if !layout.banks.is_empty() {
            let topology = backend.topology(Devices::Skip)?;
            backing::require_room(&*backend, &topology, &crate::bank::memory_of(&layout))?;
            let make = |set| bank::create(&backend, &topology, set, layout.best_effort);
            banks = layout.banks.iter().map(make).collect::<Result<_, _>>()?;
        }
        let replicates =
            (plan.job.arenas.as_ref()).is_some_and(|spec| spec.per == ArenaScope::Replica);
        let replicas = layout.arenas.iter().filter(|_| replicates);
        let replicas = replicas
            .map(|_| replica::create(&*backend, &layout))
            .collect::<Result<_, _>>()?;
        Ok(Self {
            layout,
            banks,
            replicas,
        })
    }

    /// Lets the command of one of the host's tasks inherit that task's part, and no other's.
    ///
    /// The task is a member of its group's bank until the command has been dropped, and it and all
    /// of its descendants have ended. It may then be started again.
    ///
    /// # Errors
    /// If there are no descriptors left, or `/proc` is not mounted.
    pub fn pass_to(&self, command: &mut Command, task: &Task) -> Result<(), PoolError> {
        let (layout, mut inheritance) = (&self.layout, Inheritance::default());
        for (set, file) in layout.banks.iter().zip(&self.banks) {
            if let Some((_, member_index)) = set
                .tasks
                .iter()
                .zip(0..=u16::MAX)
                .find(|&(&rank, _)| rank == task.local_rank)
            {
                inheritance.bank = Some(Membership {
                    descriptor: file::keep_open_in(
                        command,
                        &bank::admit(file, set, member_index)?,
                    )?,
                    set: set.clone(),
                    member_index,
                    best_effort: layout.best_effort,
                });
            }
        }
        for (arena, file) in layout.arenas.iter().zip(&self.replicas) {
            if arena.tasks.contains(&task.local_rank) {
                let (mut memory, mut arena) = (Layout::default(), arena.clone());
                arena.cpus &= task.cpus.as_ref().unwrap_or(&arena.cpus.clone());
                (memory.huge_pages, memory.strict) = (layout.huge_pages, layout.strict);
                (memory.arenas, memory.prefault, memory.best_effort) =
                    (vec![arena], true, layout.best_effort);
                inheritance
                    .replicas
                    .push((file::keep_open_in(command, file)?, memory));
            }
        }
        if inheritance.bank.is_some() || !inheritance.replicas.is_empty() {
            let text = serde_json::to_string(&inheritance).map_err(not_inherited)?;
            command.env(VARIABLE, text);
        } else if env::var_os(VARIABLE).is_some() {
            command.env_remove(VARIABLE);
        }
        Ok(())
    }
}
