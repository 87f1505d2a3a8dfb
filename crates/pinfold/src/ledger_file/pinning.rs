//! The grants of pinned processes, which a later pin of the same processes replaces.
//!
//! The earlier grant stays in the ledger until the new pin has succeeded, so a failed pin loses
//! nothing. The new pin is planned as if that grant were free.

use std::collections::BTreeSet;
use std::io::ErrorKind;

use pinfold_backend::Pid;
use pinfold_placement::{Grant, JobSpec, Task};
use pinfold_topo_model::{CpuSet, Level, Topology};

use super::directory::Directory;
use super::holder::{Holder, ProcessIdentity, pid_namespace};
use super::own_files::OwnFiles;
use super::record::{Id, Record, Resources, State};
use super::snapshot::{LiveEntry, Snapshot};
use super::{Lease, LedgerFile, LedgerFileError, ROOT, Result};

/// The running processes that a request is for.
#[derive(Clone, Debug)]
pub(crate) struct Pinning {
    /// By rank.
    pub(crate) tasks: Vec<Pid>,
    /// The tasks, and the descendants that move with them.
    pub(crate) moved: BTreeSet<Pid>,
    /// The pattern, if only some of their threads move.
    pub(crate) threads: Option<String>,
}

/// An earlier grant of some of the same processes.
struct EarlierGrant<'a> {
    live: &'a LiveEntry,
    /// Whether the grant stays in the ledger. It does if it covers all threads and this pin moves
    /// only some, since the other threads still need it.
    stays: bool,
    /// The part of the grant that stays with those of its processes that are not pinned again.
    remainder: Option<(Record, Grant)>,
}

impl Pinning {
    pub(super) fn holder(&self) -> Result<Holder> {
        let started =
            |&pid: &Pid| ProcessIdentity::of(pid).ok_or(LedgerFileError::NoSuchProcess(pid));
        Ok(Holder::Pinned {
            processes: self.tasks.iter().map(started).collect::<Result<_>>()?,
            namespace: pid_namespace().unwrap_or(0),
            threads: self.threads.clone(),
        })
    }

    /// What this pin does to `live`. `None` if it is not a grant of the same processes and threads,
    /// or the caller may not release it.
    fn earlier_grant<'a>(
        &self,
        directory: &Directory,
        live: &'a LiveEntry,
        topology: &Topology,
    ) -> Option<EarlierGrant<'a>> {
        let Holder::Pinned {
            processes,
            namespace,
            threads,
        } = &live.record.holder
        else {
            return None;
        };
        let moves =
            |process: &ProcessIdentity| self.moved.contains(&Pid(process.pid)) && process.lives();
        let other_threads = self.threads.is_some() && self.threads != *threads;
        if ![live.user, ROOT].contains(&directory.user)
            || *namespace != pid_namespace().unwrap_or(0)
            || other_threads && threads.is_some()
            || !processes.iter().any(moves)
        {
            return None;
        }
        let held = live.record.exclusive()?;
        let remains = |process: &ProcessIdentity| !moves(process) && process.lives();
        let remainder = processes.iter().any(remains).then(|| {
            // Root does not read another user's plan. It then cannot split the grant by task, so
            // the remaining processes keep all of it.
            let plan = directory.plan(&live.record);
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
                state: State::Granted(Resources::of(&grant)),
                ..live.record.clone()
            };
            (record, grant)
        });
        Some(EarlierGrant {
            live,
            stays: other_threads,
            remainder,
        })
    }

    /// The snapshot without the grants, or parts of grants, that these processes hold already.
    pub(super) fn without_earlier_grants(
        &self,
        directory: &Directory,
        snapshot: &Snapshot,
        topology: &Topology,
    ) -> Snapshot {
        let counted = |live: &LiveEntry| match self.earlier_grant(directory, live, topology) {
            None => Some(live.clone()),
            Some(earlier) => Some(LiveEntry {
                record: earlier.remainder?.0,
                ..live.clone()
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
        let is_earlier =
            |live: &LiveEntry| self.earlier_grant(&directory, live, topology).is_some();
        Ok(directory.scan()?.entries.iter().any(is_earlier))
    }

    /// Releases the grants that the processes had before `own`. Where other processes keep a part
    /// of such a grant, returns a lease for that part.
    pub(crate) fn replace(
        &self,
        file: &LedgerFile,
        topology: &Topology,
        own: Option<&Lease>,
    ) -> Result<Vec<Lease>> {
        let directory = Directory::of(file)?;
        let snapshot = directory.scan_after_repairs()?;
        let others = snapshot.entries.iter();
        let others = others.filter(|live| Some(&live.record.id) != own.and_then(Lease::id));
        let earlier = others.filter_map(|live| self.earlier_grant(&directory, live, topology));
        let mut remainders = Vec::new();
        for EarlierGrant {
            live, remainder, ..
        } in earlier.filter(|earlier| !earlier.stays)
        {
            // A confirmed entry must never change, so the remainder gets a new entry. It is written
            // before the old one is removed, so that its CPUs are never free.
            if let Some((record, grant)) = remainder {
                let id = Id::new();
                let mut files = OwnFiles::new(directory.clone(), Record { id, ..record });
                files.publish(Some(&grant.plan))?;
                files.persistent = true;
                remainders.push(Lease::new(
                    grant,
                    Some(files),
                    Snapshot::new(directory.user),
                ));
            }
            match directory.revoke(&live.record.id) {
                Err(error) if error.kind() != ErrorKind::NotFound => {
                    return Err(LedgerFileError::io(&directory.path, error));
                }
                _ => directory.wake(live),
            }
            directory.scan_and_wake();
        }
        Ok(remainders)
    }
}

/// The part of a grant for the tasks that are paired with `true`, including the unused hardware
/// threads of their cores.
fn part_of(
    held: &Resources,
    tasks: impl Iterator<Item = (Task, bool)>,
    topology: &Topology,
) -> Grant {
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
