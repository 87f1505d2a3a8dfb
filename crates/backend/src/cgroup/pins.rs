//! Keeping threads on their CPUs while their cpuset changes. Linux before 6.2 would reset each to
//! the whole set; later versions would keep a thread that had the whole set from growing with it.

use std::collections::{BTreeMap, BTreeSet};

use pinfold_topo_model::CpuSet;

use super::Repinned;
use crate::journal::{Journal, Undo};
use crate::kernel::{Errno, OsError, OsResult};
use crate::{Backend, Pid};

/// How often to look for threads that started while the others were bound.
const MOST_PASSES: u32 = 16;

/// `None` for a process or a thread that has ended meanwhile.
pub(super) fn if_alive<T>(result: OsResult<T>) -> OsResult<Option<T>> {
    match result {
        Err(error) if error.errno == Errno::ESRCH => Ok(None),
        result => result.map(Some),
    }
}

/// What becomes of a part of `old` when that changes to `new`. It keeps the CPUs that stay, and for
/// the n-th CPU that goes it gets the n-th that comes. If that leaves nothing, it gets the CPUs of
/// `new` that are at its positions in `old`, wrapping around.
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
pub(super) struct Pins(BTreeMap<Pid, Vec<(Pid, CpuSet)>>);

/// The affinities that one thread has had during a change.
struct History {
    process: Pid,
    before: CpuSet,
    /// What the kernel made of it when the cpuset changed.
    meanwhile: CpuSet,
    after: CpuSet,
}

fn affinities(backend: &dyn Backend, process: Pid) -> OsResult<Vec<(Pid, CpuSet)>> {
    let mut threads = Vec::new();
    for thread in if_alive(backend.threads(process))?.unwrap_or_default() {
        threads.extend(if_alive(backend.affinity(thread))?.map(|cpus| (thread, cpus)));
    }
    Ok(threads)
}

impl Pins {
    /// Reads them, and has them restored should the transaction fail.
    pub(super) fn save(journal: &mut Journal, processes: &[Pid]) -> OsResult<Self> {
        let mut pins = BTreeMap::new();
        for &process in processes.iter().filter(|process| process.0 != 0) {
            let threads = affinities(journal.backend, process)?;
            for (thread, cpus) in &threads {
                journal.record(Undo::Affinity(*thread, cpus.clone()));
            }
            pins.insert(process, threads);
        }
        Ok(Self(pins))
    }

    /// Each process, with the CPUs of all its threads.
    pub(super) fn processes(&self) -> impl Iterator<Item = (Pid, CpuSet)> {
        let all = |threads: &Vec<(Pid, CpuSet)>| threads.iter().map(|(_, cpus)| cpus).collect();
        (self.0.iter()).map(move |(&process, threads)| (process, all(threads)))
    }

    /// Binds each thread to what `successor` makes of its process and its saved affinity. A thread
    /// that has started since then follows the threads that it may have inherited from; `members`
    /// lists the processes to look in. Returns the threads whose affinity is not what it was.
    pub(super) fn restore<E: From<OsError>>(
        &self,
        journal: &mut Journal,
        members: impl Fn() -> Result<Vec<Pid>, E>,
        successor: impl Fn(Pid, &CpuSet) -> CpuSet,
    ) -> Result<Vec<Repinned>, E> {
        let backend = journal.backend;
        let (mut histories, mut seen, mut changed) = (Vec::new(), BTreeSet::new(), Vec::new());
        let mut bind = |thread, history: &History| -> OsResult<()> {
            if history.after != history.meanwhile {
                if_alive(backend.set_affinity(thread, &history.after))?;
            }
            if history.after != history.before {
                changed.push(Repinned {
                    process: history.process,
                    thread,
                    from: history.before.clone(),
                    to: history.after.clone(),
                });
            }
            Ok(())
        };
        for (&process, threads) in &self.0 {
            for (thread, before) in threads {
                seen.insert(*thread);
                let after = successor(process, before);
                let now = if_alive(backend.affinity(*thread))?;
                if let Some(meanwhile) = now.filter(|_| !after.is_empty()) {
                    let before = before.clone();
                    let history = History {
                        process,
                        before,
                        meanwhile,
                        after,
                    };
                    bind(*thread, &history)?;
                    histories.push(history);
                }
            }
        }
        let mut unsettled = histories
            .iter()
            .any(|thread| thread.after != thread.meanwhile);
        for _ in 0..MOST_PASSES {
            if !std::mem::take(&mut unsettled) {
                break;
            }
            for process in members()?.into_iter().filter(|process| process.0 != 0) {
                for (thread, now) in affinities(backend, process)? {
                    if seen.insert(thread)
                        && let Some(history) = inherited(&histories, process, now)
                    {
                        journal.record_first(Undo::Affinity(thread, history.before.clone()));
                        bind(thread, &history)?;
                        unsettled = true;
                    }
                }
            }
        }
        Ok(changed)
    }
}

/// The history of a new thread that has an affinity which others had only in passing.
fn inherited(histories: &[History], process: Pid, now: CpuSet) -> Option<History> {
    let is_new_process = histories.iter().all(|other| other.process != process);
    let kin = || (histories.iter()).filter(|other| is_new_process || other.process == process);
    if kin().any(|other| other.after == now) {
        return None;
    }
    let parents: Vec<_> = kin().filter(|other| other.meanwhile == now).collect();
    (!parents.is_empty()).then(|| History {
        process,
        before: parents.iter().map(|parent| &parent.before).collect(),
        after: parents.iter().map(|parent| &parent.after).collect(),
        meanwhile: now,
    })
}
