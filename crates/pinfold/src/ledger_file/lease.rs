//! A grant from a ledger file, held for as long as its tenure says.

use std::os::fd::BorrowedFd;
use std::time::Duration;

use pinfold_backend::Backend;
use pinfold_placement::Grant;
use pinfold_topo_model::{CpuSet, Devices, Topology};

use super::mark::Mark;
use super::post::{Heard, Post};
use super::record::{Id, State};
use super::snapshot::{Seen, Snapshot};
use super::{Damage, LedgerFileError, Move, ROOT, Result};

/// How soon an entry that has been removed is written again.
const WATCH: Duration = Duration::from_millis(100);

/// What a [`LedgerFile`](super::LedgerFile) granted. Under
/// [`Tenure::Lease`](super::Tenure::Lease), dropping it releases the grant.
#[derive(Debug)]
#[must_use]
pub struct Lease {
    grant: Grant,
    post: Option<Post>,
    damaged: Vec<Damage>,
    /// The jobs that a shared job last made way for.
    heeded: Vec<Id>,
}

impl Lease {
    pub(super) fn new(grant: Grant, post: Option<Post>, snapshot: Snapshot) -> Self {
        let heeded = heeded(&snapshot);
        Self {
            grant,
            post,
            damaged: snapshot.damaged,
            heeded,
        }
    }

    pub(super) fn id(&self) -> Option<&Id> {
        Some(&self.post.as_ref()?.record.id)
    }

    /// The job's name in the ledger; `None` if it is not in it.
    pub fn name(&self) -> Option<&str> {
        Some(&self.post.as_ref()?.record.name)
    }

    /// The job's CPUs and its plan.
    pub fn grant(&self) -> &Grant {
        &self.grant
    }

    /// The entries that the job was planned without. Show them to the user.
    pub fn damaged(&self) -> &[Damage] {
        &self.damaged
    }

    /// Ends the grant, whatever its tenure.
    pub fn release(mut self) {
        self.post.iter_mut().for_each(|post| post.lasting = false);
    }

    /// Lets every process that the caller starts from now on inherit the lease, so that if the
    /// caller is killed the grant lasts until they too have ended or closed it.
    ///
    /// # Errors
    /// If the kernel refuses.
    pub fn bequeath(&mut self) -> Result<()> {
        self.post.iter_mut().try_for_each(|post| {
            (post.keep_across_exec())
                .map_err(|error| LedgerFileError::io(&post.directory.path, error))
        })
    }

    /// Looks after the grant, and blocks until `stop` is readable or closed, the job is released, or
    /// the process of [`Tenure::Process`](super::Tenure::Process) has ended.
    ///
    /// It writes the entry again if that is removed, which newcomers wait for. It calls `relocate`
    /// whenever a shared job must move. Each move comes twice, the second time for processes that
    /// were just being forked.
    /// If `relocate` says that it failed, the job is moved back and stays there for good.
    pub fn keep(
        &mut self,
        backend: &dyn Backend,
        stop: Option<BorrowedFd>,
        mut relocate: impl FnMut(&Move) -> bool,
    ) {
        let (mut due, mut last, mut mark) = (false, None, None::<Mark>);
        while let Some(post) = self.post.as_mut().filter(|post| !post.is_released()) {
            if mark.as_ref().is_none_or(|mark| mark.id != post.record.id) {
                mark = Some(post.directory.mark(&post.record.id));
            }
            match post.listen(stop, WATCH) {
                Heard::Stop => return,
                heard => due |= heard == Heard::Bell && post.record.listens(),
            }
            if post.record.holder.ended_process().is_some() {
                post.lasting = false;
                return;
            }
            last.take().inspect(|step| _ = relocate(step));
            // What fails is tried again next time.
            while due && let Ok(topology) = backend.topology(Devices::Skip) {
                match self.share_anew(&topology, last.as_ref(), &mut relocate) {
                    // It looks again, since a newcomer may just have taken what the job moved to.
                    Ok(Some(step)) => last = Some(step),
                    Ok(None) => due = false,
                    Err(_) => break,
                }
            }
        }
    }

    fn share_anew(
        &mut self,
        topology: &Topology,
        last: Option<&Move>,
        mut relocate: impl FnMut(&Move) -> bool,
    ) -> Result<Option<Move>> {
        let Some(post) = &mut self.post else {
            return Ok(None);
        };
        let mut snapshot = post.directory.look()?;
        post.follow(&snapshot);
        let State::Has(mut stake) = post.record.state.clone() else {
            return Ok(None);
        };
        let Some(pool) = &stake.pool else {
            return Ok(None);
        };

        let is_inner = |other: &&Seen| other.record.inside.contains(&post.record.id);
        let inner = snapshot.entries.iter().filter(is_inner);
        let spared: CpuSet = inner
            .filter_map(|other| Some(&other.record.held()?.cpus))
            .collect();
        if snapshot.user == ROOT {
            let heeded = heeded(&snapshot);
            let own = last.map_or(stake.cpus.clone(), Move::kept);
            let trespasses = |other: &Seen| {
                let held = other.record.held();
                other.user != ROOT && held.is_some_and(|held| !held.cpus.is_disjoint(&own))
            };
            snapshot.entries.retain(|other| !trespasses(other));
            if std::mem::replace(&mut self.heeded, heeded) == self.heeded && last.is_none() {
                return Ok(None);
            }
        }
        // Where other shared jobs go is for their own launchers to work out.
        let pools = snapshot
            .entries
            .iter_mut()
            .filter_map(|other| other.record.pool_mut());
        pools.for_each(|pool| pool.movable = false);
        let mut ledger = snapshot.ledger(topology, &post.record);
        ledger.rejoin("", pool.with(self.grant.clone()))?;
        if ledger.reshare(topology).is_empty() {
            return Ok(None);
        }
        let Some(to) = ledger.release("") else {
            return Ok(None);
        };

        let step = Move::new(&self.grant, &to, topology, spared.clone());
        if !relocate(&step) {
            relocate(&Move::new(&to, &self.grant, topology, spared));
            post.record
                .pool_mut()
                .into_iter()
                .for_each(|pool| pool.movable = false);
            return post.publish(Some(&self.grant.plan)).map(|()| None);
        }
        stake.cpus.clone_from(&to.cpus);
        (post.record.state, self.grant) = (State::Has(stake), to);
        post.publish(Some(&self.grant.plan))?;
        snapshot.ring_waiters(&post.directory);
        Ok(Some(step))
    }
}

/// Only root's own jobs move a job of root's.
fn heeded(snapshot: &Snapshot) -> Vec<Id> {
    let roots = snapshot.entries.iter().filter(|other| other.user == ROOT);
    let holders = roots.filter(|other| other.record.held().is_some());
    holders.map(|other| other.record.id.clone()).collect()
}
