//! Holding a grant from a ledger file, and the keeper's loop that maintains its entry.

use std::os::fd::BorrowedFd;
use std::time::Duration;

use pinfold_backend::Backend;
use pinfold_placement::Grant;
use pinfold_topo_model::{CpuSet, Devices, Topology};

use super::own_files::{OwnFiles, Wakeup};
use super::presence::PresenceLock;
use super::record::{Id, State};
use super::snapshot::{LiveEntry, Snapshot};
use super::{Damage, LedgerFileError, Move, ROOT, Result};

/// How often the keeper checks that its entry still exists.
const REPAIR_INTERVAL: Duration = Duration::from_millis(100);

/// A handle on a grant from a [`LedgerFile`](super::LedgerFile). Under
/// [`Lifetime::Lease`](super::Lifetime::Lease), dropping it releases the grant.
#[derive(Debug)]
#[must_use]
pub struct Lease {
    grant: Grant,
    files: Option<OwnFiles>,
    damaged: Vec<Damage>,
    /// Root's exclusive jobs at the last scan. A shared job of root's moves only when these change.
    root_jobs: Vec<Id>,
}

impl Lease {
    pub(super) fn new(grant: Grant, files: Option<OwnFiles>, snapshot: Snapshot) -> Self {
        let root_jobs = root_jobs(&snapshot);
        Self {
            grant,
            files,
            damaged: snapshot.damaged,
            root_jobs,
        }
    }

    pub(super) fn id(&self) -> Option<&Id> {
        Some(&self.files.as_ref()?.record.id)
    }

    /// The job's name in the ledger; `None` if it is not in it.
    pub fn name(&self) -> Option<&str> {
        Some(&self.files.as_ref()?.record.name)
    }

    /// The job's CPUs and its plan.
    pub fn grant(&self) -> &Grant {
        &self.grant
    }

    /// The damaged entries that were skipped when the job was planned. Show them to the user.
    pub fn damaged(&self) -> &[Damage] {
        &self.damaged
    }

    /// Ends the grant, whatever its lifetime.
    pub fn release(mut self) {
        self.files
            .iter_mut()
            .for_each(|files| files.persistent = false);
    }

    /// Lets every process that the caller starts from now on inherit the lease. If the caller is
    /// killed, the grant then lasts until those processes have ended or closed the descriptor.
    ///
    /// # Errors
    /// If the kernel refuses.
    pub fn make_inheritable(&mut self) -> Result<()> {
        self.files.iter_mut().try_for_each(|files| {
            (files.keep_across_exec())
                .map_err(|error| LedgerFileError::io(&files.directory.path, error))
        })
    }

    /// Maintains the job's entry. Blocks until `stop` is readable or closed, the job is released,
    /// or the process of [`Lifetime::Process`](super::Lifetime::Process) has ended.
    ///
    /// If the entry is deleted, this writes it again, and new jobs wait for that. Whenever a shared
    /// job must move, this calls `relocate`. It repeats each call once, for processes that were
    /// being forked during the first. If `relocate` returns false, the job is moved back and never
    /// moved again.
    pub fn keep(
        &mut self,
        backend: &dyn Backend,
        stop: Option<BorrowedFd>,
        mut relocate: impl FnMut(&Move) -> bool,
    ) {
        let (mut must_reshare, mut last, mut presence) = (false, None, None::<PresenceLock>);
        while let Some(files) = self.files.as_mut().filter(|files| !files.is_released()) {
            if presence
                .as_ref()
                .is_none_or(|presence| presence.id != files.record.id)
            {
                presence = Some(files.directory.lock_presence(&files.record.id));
            }
            match files.sleep(stop, REPAIR_INTERVAL) {
                Wakeup::Stop => return,
                wakeup => {
                    must_reshare |= wakeup == Wakeup::Notified && files.record.needs_wakeups()
                }
            }
            if files.record.holder.ended_process().is_some() {
                files.persistent = false;
                return;
            }
            last.take().inspect(|change| _ = relocate(change));
            // After an error `must_reshare` stays set, so the next round tries again.
            while must_reshare && let Ok(topology) = backend.topology(Devices::Skip) {
                match self.reshare(&topology, last.as_ref(), &mut relocate) {
                    // Scan again, since a new job may just have claimed the CPUs that this job
                    // moved to.
                    Ok(Some(change)) => last = Some(change),
                    Ok(None) => must_reshare = false,
                    Err(_) => break,
                }
            }
        }
    }

    /// Works out this shared job's CPUs beside the present jobs, and moves it if they have changed.
    /// `last` is the move just before this scan, if any.
    fn reshare(
        &mut self,
        topology: &Topology,
        last: Option<&Move>,
        mut relocate: impl FnMut(&Move) -> bool,
    ) -> Result<Option<Move>> {
        let Some(files) = &mut self.files else {
            return Ok(None);
        };
        let mut snapshot = files.directory.scan()?;
        files.choose_watcher(&snapshot);
        let State::Granted(mut resources) = files.record.state.clone() else {
            return Ok(None);
        };
        let Some(pool) = &resources.pool else {
            return Ok(None);
        };

        let is_inner = |other: &&LiveEntry| other.record.inside.contains(&files.record.id);
        let inner = snapshot.entries.iter().filter(is_inner);
        let inner_job_cpus: CpuSet = inner
            .filter_map(|other| Some(&other.record.exclusive()?.cpus))
            .collect();
        if snapshot.user == ROOT {
            let now = root_jobs(&snapshot);
            if std::mem::replace(&mut self.root_jobs, now) == self.root_jobs && last.is_none() {
                return Ok(None);
            }
            ignore_users_on(
                &last.map_or(resources.cpus.clone(), Move::kept),
                &mut snapshot,
            );
        }
        // Treat the other shared jobs as fixed, since their own launchers move them.
        for other in &mut snapshot.entries {
            other.record.forbid_moves();
        }
        let mut ledger = snapshot.ledger(topology, &files.record);
        ledger.rejoin("", pool.with(self.grant.clone()))?;
        if ledger.reshare(topology).is_empty() {
            return Ok(None);
        }
        let Some(to) = ledger.release("") else {
            return Ok(None);
        };

        let change = Move::new(&self.grant, &to, topology, inner_job_cpus.clone());
        if !relocate(&change) {
            relocate(&Move::new(&to, &self.grant, topology, inner_job_cpus));
            files.record.forbid_moves();
            return files.publish(Some(&self.grant.plan)).map(|()| None);
        }
        resources.cpus.clone_from(&to.cpus);
        (files.record.state, self.grant) = (State::Granted(resources), to);
        files.publish(Some(&self.grant.plan))?;
        snapshot.wake_waiters(&files.directory);
        Ok(Some(change))
    }
}

/// The ids of root's exclusive jobs.
fn root_jobs(snapshot: &Snapshot) -> Vec<Id> {
    let roots = snapshot.entries.iter().filter(|other| other.user == ROOT);
    let holders = roots.filter(|other| other.record.exclusive().is_some());
    holders.map(|other| other.record.id.clone()).collect()
}

/// Drops other users' exclusive jobs on `cpus`, so that they cannot push a job of root's off them.
fn ignore_users_on(cpus: &CpuSet, snapshot: &mut Snapshot) {
    snapshot.entries.retain(|other| {
        let held = other.record.exclusive();
        other.user == ROOT || held.is_none_or(|held| held.cpus.is_disjoint(cpus))
    });
}
