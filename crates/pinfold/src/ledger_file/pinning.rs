//! The grants of pinned processes, which a later pin of the same processes replaces.
//!
//! The earlier grant stays in the ledger until the new pin has succeeded, so a pin that fails loses
//! nothing. It only does not count against the new one.

use std::collections::BTreeSet;
use std::io::ErrorKind;

use pinfold_backend::Pid;
use pinfold_placement::{Grant, JobSpec, Task};
use pinfold_topo_model::{CpuSet, Level, Topology};

use super::directory::Directory;
use super::holder::{Holder, Started, pid_namespace};
use super::post::Post;
use super::record::{Id, Record, Stake, State};
use super::snapshot::{Seen, Snapshot};
use super::{Lease, LedgerFile, LedgerFileError, ROOT, Result};

/// The running processes that a request is for.
#[derive(Clone, Debug)]
pub(crate) struct Pinning {
    /// By rank.
    pub(crate) tasks: Vec<Pid>,
    /// They and the descendants that move with them.
    pub(crate) moved: BTreeSet<Pid>,
    /// The pattern, if only some of their threads move.
    pub(crate) threads: Option<String>,
}

/// An earlier grant of some of the same processes.
struct Earlier<'a> {
    seen: &'a Seen,
    /// It is for all of their threads, and only some move, so the others still need it.
    stays: bool,
    /// What its other processes keep of it.
    rest: Option<(Record, Grant)>,
}

impl Pinning {
    pub(super) fn holder(&self) -> Result<Holder> {
        let started = |&pid: &Pid| Started::of(pid).ok_or(LedgerFileError::NoSuchProcess(pid));
        Ok(Holder::Pinned {
            processes: self.tasks.iter().map(started).collect::<Result<_>>()?,
            namespace: pid_namespace().unwrap_or(0),
            threads: self.threads.clone(),
        })
    }

    /// `None` also for a grant that the caller may not take back.
    fn earlier<'a>(
        &self,
        directory: &Directory,
        seen: &'a Seen,
        topology: &Topology,
    ) -> Option<Earlier<'a>> {
        let Holder::Pinned {
            processes,
            namespace,
            threads,
        } = &seen.record.holder
        else {
            return None;
        };
        let moves = |one: &Started| self.moved.contains(&Pid(one.pid)) && one.lives();
        let other_threads = self.threads.is_some() && self.threads != *threads;
        if ![seen.user, ROOT].contains(&directory.user)
            || *namespace != pid_namespace().unwrap_or(0)
            || other_threads && threads.is_some()
            || !processes.iter().any(moves)
        {
            return None;
        }
        let held = seen.record.held()?;
        let remains = |one: &Started| !moves(one) && one.lives();
        let rest = processes.iter().any(remains).then(|| {
            // Root reads no other user's plan, and then cannot tell the tasks apart.
            let plan = directory.plan(&seen.record);
            let grant = match plan.filter(|plan| plan.tasks.len() == processes.len()) {
                Some(plan) => {
                    let staying = processes.iter().map(remains);
                    part_of(held, plan.tasks.into_iter().zip(staying), topology)
                }
                None => held.clone().into_grant(),
            };
            let record = Record {
                holder: Holder::Pinned {
                    processes: processes.iter().copied().filter(remains).collect(),
                    namespace: *namespace,
                    threads: threads.clone(),
                },
                state: State::Has(Stake::of(&grant)),
                ..seen.record.clone()
            };
            (record, grant)
        });
        Some(Earlier {
            seen,
            stays: other_threads,
            rest,
        })
    }

    /// The ledger without what these processes hold.
    pub(super) fn discount(
        &self,
        directory: &Directory,
        snapshot: &Snapshot,
        topology: &Topology,
    ) -> Snapshot {
        let counted = |seen: &Seen| match self.earlier(directory, seen, topology) {
            None => Some(seen.clone()),
            Some(earlier) => Some(Seen {
                record: earlier.rest?.0,
                ..seen.clone()
            }),
        };
        Snapshot {
            entries: snapshot.entries.iter().filter_map(counted).collect(),
            ..Snapshot::new(snapshot.user)
        }
    }

    /// Whether any of the processes holds a grant that this pin would replace.
    pub(crate) fn replaces_any(&self, file: &LedgerFile, topology: &Topology) -> Result<bool> {
        let directory = Directory::of(file)?;
        let is_earlier = |seen: &Seen| self.earlier(&directory, seen, topology).is_some();
        Ok(directory.look()?.entries.iter().any(is_earlier))
    }

    /// Takes back the grants that the processes had before `own`. Gives a lease for the part of each
    /// that other processes keep.
    pub(crate) fn replace(
        &self,
        file: &LedgerFile,
        topology: &Topology,
        own: Option<&Lease>,
    ) -> Result<Vec<Lease>> {
        let directory = Directory::of(file)?;
        let snapshot = directory.look_for_all()?;
        let others = snapshot.entries.iter();
        let others = others.filter(|seen| Some(&seen.record.id) != own.and_then(Lease::id));
        let earlier = others.filter_map(|seen| self.earlier(&directory, seen, topology));
        let mut rests = Vec::new();
        for Earlier { seen, rest, .. } in earlier.filter(|earlier| !earlier.stays) {
            // What an entry holds never changes, so the rest is a new one, written first.
            if let Some((record, grant)) = rest {
                let id = Id::new();
                let mut post = Post::new(directory.clone(), Record { id, ..record });
                post.publish(Some(&grant.plan))?;
                post.lasting = true;
                rests.push(Lease::new(grant, Some(post), Snapshot::new(directory.user)));
            }
            match directory.revoke(&seen.record.id) {
                Err(error) if error.kind() != ErrorKind::NotFound => {
                    return Err(LedgerFileError::io(&directory.path, error));
                }
                _ => directory.ring(seen),
            }
            directory.announce();
        }
        Ok(rests)
    }
}

/// The part of a grant that is for the tasks marked as staying, with the idle threads of their cores.
fn part_of(held: &Stake, tasks: impl Iterator<Item = (Task, bool)>, topology: &Topology) -> Grant {
    let (mut staying, mut used, mut left) = (Vec::new(), CpuSet::new(), CpuSet::new());
    for (mut task, stays) in tasks {
        *(if stays { &mut used } else { &mut left }) |= task.cpus.as_ref().unwrap_or(&held.cpus);
        (task.rank, task.local_rank) = (staying.len() as u32, staying.len() as u32);
        staying.extend(stays.then_some(task));
    }
    let cores = topology.domains(Level::Core).iter().map(|core| &core.cpus);
    let cores: CpuSet = cores.filter(|core| !core.is_disjoint(&used)).collect();
    let mut job = JobSpec::tasks(staying.len() as u32);
    job.share_devices = held.share_devices;
    Grant::new(&held.cpus & &(&used | &(&cores - &left)), job, staying)
}
