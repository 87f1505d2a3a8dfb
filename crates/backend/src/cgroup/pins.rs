//! Keeping threads on their CPUs while their cpuset changes. Linux before 6.2 would reset each to
//! the whole set; later versions would keep a thread that had the whole set from growing with it.

use pinfold_topo_model::CpuSet;

use crate::journal::{Journal, Undo};
use crate::kernel::{Errno, OsResult};
use crate::{Backend, Pid};

/// `None` for a process or a thread that has ended meanwhile.
pub(super) fn if_alive<T>(result: OsResult<T>) -> OsResult<Option<T>> {
    match result {
        Err(error) if error.errno == Errno::ESRCH => Ok(None),
        result => result.map(Some),
    }
}

/// The affinity of each thread of some processes.
pub(super) struct Pins(Vec<(Pid, CpuSet)>);

impl Pins {
    /// Reads them, and has them restored should the transaction fail.
    pub(super) fn save(journal: &mut Journal, processes: &[Pid]) -> OsResult<Self> {
        let backend = journal.backend;
        let mut pins = Vec::new();
        for &process in processes.iter().filter(|process| process.0 != 0) {
            for thread in if_alive(backend.threads(process))?.unwrap_or_default() {
                if let Some(cpus) = if_alive(backend.affinity(thread))? {
                    journal.record(Undo::Affinity(thread, cpus.clone()));
                    pins.push((thread, cpus));
                }
            }
        }
        Ok(Self(pins))
    }

    /// Binds each thread to what `successor` makes of its saved affinity.
    pub(super) fn restore(
        &self,
        backend: &dyn Backend,
        successor: impl Fn(&CpuSet) -> CpuSet,
    ) -> OsResult<()> {
        for (thread, before) in &self.0 {
            let cpus = successor(before);
            if !cpus.is_empty()
                && if_alive(backend.affinity(*thread))?.is_some_and(|now| now != cpus)
            {
                if_alive(backend.set_affinity(*thread, &cpus))?;
            }
        }
        Ok(())
    }
}
