//! Keeping threads on their CPUs while their cpuset changes.
//!
//! Before 6.2, Linux resets each thread's affinity to the whole cpuset. Later releases remember the
//! affinity, so a thread that was bound to the whole cpuset would not grow with it.

use std::collections::{BTreeMap, BTreeSet};

use pinfold_topo_model::CpuSet;

use super::Repinned;
use crate::error::Result;
use crate::journal::{Journal, Undo};
use crate::kernel::{OsResult, unless_gone};
use crate::{Backend, Pid};

/// The most passes that look for threads that started while the others were being bound.
const MAX_PASSES: u32 = 16;

/// Maps `pin`, a subset of `old`, to a subset of `new`. CPUs that are in both sets stay, and the
/// n-th removed CPU becomes the n-th added one: from 0-3 to 2-5, a pin to 0 becomes 4. If that
/// leaves no CPU, the n-th CPU of `old` becomes the n-th of `new`, wrapping around: from 0-3 to
/// 0-1, a pin to 3 becomes 1.
pub(super) fn repin(pin: &CpuSet, old: &CpuSet, new: &CpuSet) -> CpuSet {
    let old = old | pin;
    let (going, coming) = (&old - new, new - &old);
    let pinned = |(from, to)| pin.contains(from).then_some(to);
    let mut cpus = pin & new;
    cpus.extend(going.iter().zip(coming.iter()).filter_map(pinned));
    if cpus.is_empty() {
        cpus.extend(old.iter().zip(new.iter().cycle()).filter_map(pinned));
    }
    cpus
}

/// The affinity of each thread of some processes.
pub(super) struct SavedAffinities(BTreeMap<Pid, Vec<(Pid, CpuSet)>>);

/// The affinities that one thread has had during a change.
struct History {
    process: Pid,
    before: CpuSet,
    /// The affinity that the kernel gave the thread when the cpuset changed.
    interim: CpuSet,
    after: CpuSet,
}

fn affinities(backend: &dyn Backend, process: Pid) -> OsResult<Vec<(Pid, CpuSet)>> {
    let mut threads = Vec::new();
    for thread in unless_gone(backend.threads(process))?.unwrap_or_default() {
        threads.extend(unless_gone(backend.affinity(thread))?.map(|cpus| (thread, cpus)));
    }
    Ok(threads)
}

impl SavedAffinities {
    /// Reads the affinities, and records them so that a failed transaction restores them.
    pub(super) fn save(journal: &mut Journal, processes: &[Pid]) -> OsResult<Self> {
        let mut saved = BTreeMap::new();
        for &process in processes.iter().filter(|process| process.0 != 0) {
            let threads = affinities(journal.backend, process)?;
            for (thread, cpus) in &threads {
                journal.record(Undo::Affinity(*thread, cpus.clone()));
            }
            saved.insert(process, threads);
        }
        Ok(Self(saved))
    }

    /// Each process, with the CPUs of all its threads.
    pub(super) fn processes(&self) -> impl Iterator<Item = (Pid, CpuSet)> {
        let all = |threads: &Vec<(Pid, CpuSet)>| threads.iter().map(|(_, cpus)| cpus).collect();
        (self.0.iter()).map(move |(&process, threads)| (process, all(threads)))
    }

    /// Binds each thread to the CPUs that `successor` gives for its process and its saved affinity.
    /// A thread that has started since the save follows the threads that it may have inherited
    /// from; `members` lists the processes to search for such threads. Returns the threads whose
    /// affinity has changed.
    pub(super) fn restore(
        &self,
        journal: &mut Journal,
        members: impl Fn() -> Result<Vec<Pid>>,
        successor: impl Fn(Pid, &CpuSet) -> CpuSet,
    ) -> Result<Vec<Repinned>> {
        let backend = journal.backend;
        let (mut histories, mut changed) = (Vec::new(), Vec::new());
        for (&process, threads) in &self.0 {
            for (thread, before) in threads {
                let after = successor(process, before);
                let now = unless_gone(backend.affinity(*thread))?;
                if let Some(interim) = now.filter(|_| !after.is_empty()) {
                    let history = History {
                        process,
                        before: before.clone(),
                        interim,
                        after,
                    };
                    changed.extend(history.apply(backend, *thread)?);
                    histories.push(history);
                }
            }
        }
        if (histories.iter()).any(|thread| thread.after != thread.interim) {
            changed.extend(self.bind_new_threads(journal, members, &histories)?);
        }
        Ok(changed)
    }

    /// Binds the threads that have started since the save, until a pass finds none to bind.
    fn bind_new_threads(
        &self,
        journal: &mut Journal,
        members: impl Fn() -> Result<Vec<Pid>>,
        histories: &[History],
    ) -> Result<Vec<Repinned>> {
        let backend = journal.backend;
        let saved = self.0.values().flatten().map(|(thread, _)| *thread);
        let (mut seen, mut changed) = (BTreeSet::from_iter(saved), Vec::new());
        for _ in 0..MAX_PASSES {
            let mut found = false;
            for process in members()?.into_iter().filter(|process| process.0 != 0) {
                for (thread, now) in affinities(backend, process)? {
                    if seen.insert(thread)
                        && let Some(history) = inherited(histories, process, now)
                    {
                        journal.record_first(Undo::Affinity(thread, history.before.clone()));
                        changed.extend(history.apply(backend, thread)?);
                        found = true;
                    }
                }
            }
            if !found {
                break;
            }
        }
        Ok(changed)
    }
}

impl History {
    /// Gives a thread its final affinity, and reports it if that differs from its first.
    fn apply(&self, backend: &dyn Backend, thread: Pid) -> OsResult<Option<Repinned>> {
        if self.after != self.interim {
            unless_gone(backend.set_affinity(thread, &self.after))?;
        }
        Ok((self.after != self.before).then(|| Repinned {
            process: self.process,
            thread,
            from: self.before.clone(),
            to: self.after.clone(),
        }))
    }
}

/// The history of a thread that started during the change, and so inherited an `interim` affinity.
/// It is the union of the histories of all threads that had the affinity `now`. `None` if there are
/// none, or `now` is already some such thread's final affinity.
fn inherited(histories: &[History], process: Pid, now: CpuSet) -> Option<History> {
    let is_new_process = histories.iter().all(|other| other.process != process);
    let relatives =
        || (histories.iter()).filter(|other| is_new_process || other.process == process);
    if relatives().any(|other| other.after == now) {
        return None;
    }
    let parents: Vec<_> = relatives().filter(|other| other.interim == now).collect();
    (!parents.is_empty()).then(|| History {
        process,
        before: parents.iter().map(|parent| &parent.before).collect(),
        after: parents.iter().map(|parent| &parent.after).collect(),
        interim: now,
    })
}
