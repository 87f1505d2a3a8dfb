//! Pins the threads of a pool from its thread-start hook.

use std::env;
use std::sync::{Arc, OnceLock};

use pinfold_backend::{Backend, BackendError, Place, Placement};
use pinfold_topo_model::{CpuId, CpuSet, Devices, Level};

/// The CPUs of a thread pool, and hooks that put its threads on them.
///
/// A hook cannot return an error. So [`new`](Self::new) tries the CPUs once, and
/// [`check`](Self::check) reports any later failure.
///
/// ```
/// # let machine = pinfold::backend()?.topology(pinfold::Devices::Skip)?;
/// let workers = pinfold::Workers::new(pinfold::backend()?, machine.inherited_cpus())?;
/// let on_start = workers.pin_each();
/// std::thread::spawn(move || on_start(0)).join().unwrap();
/// workers.check()?;
/// # Ok::<(), pinfold::BackendError>(())
/// ```
#[derive(Clone, Debug)]
pub struct Workers(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    backend: Arc<dyn Backend>,
    /// The CPUs, with the first hardware thread of every core before the second of any.
    order: Vec<CpuId>,
    failure: OnceLock<BackendError>,
}

impl Workers {
    /// Workers on these CPUs.
    ///
    /// # Errors
    /// If the kernel does not grant them all.
    pub fn new(backend: Arc<dyn Backend>, cpus: &CpuSet) -> Result<Self, BackendError> {
        backend
            .place_thread(Placement::new().cpus(cpus.clone()))?
            .undo()?;
        let topology = backend.topology(Devices::Skip)?;
        let earlier_siblings = |cpu: CpuId| {
            let core = topology.domain_of(Level::Core, cpu);
            core.map_or(0, |core| {
                core.cpus
                    .iter()
                    .filter(|&other| other < cpu && cpus.contains(other))
                    .count()
            })
        };
        let mut order: Vec<CpuId> = cpus.iter().collect();
        order.sort_by_cached_key(|&cpu| (earlier_siblings(cpu), topology.position(cpu)));
        Ok(Self(Arc::new(Shared {
            backend,
            order,
            failure: OnceLock::new(),
        })))
    }

    /// Workers on the CPUs that this task's launcher gave a role, with [`backend`](crate::backend()).
    /// In a job without roles, `main` has all of the task's CPUs.
    ///
    /// # Errors
    /// If the job has no such role, or the kernel does not grant its CPUs.
    pub fn of_role(role: &str) -> Result<Self, BackendError> {
        let backend = crate::backend()?;
        let invalid = |problem| BackendError::Environment {
            variable: "PINFOLD_ROLE_*",
            problem,
        };
        let cpus = match env::var(format!("PINFOLD_ROLE_{}", role.to_ascii_uppercase())) {
            Ok(cpus) => cpus
                .parse()
                .map_err(|error| invalid(format!("the role {role}: {error}")))?,
            Err(_) if role == pinfold_placement::JobSpec::MAIN_ROLE => {
                backend.topology(Devices::Skip)?.inherited_cpus().clone()
            }
            Err(_) => {
                return Err(invalid(format!(
                    "the task has no role {role:?}; start it with `pinfold run --role {role}=1`"
                )));
            }
        };
        Self::new(backend, &cpus)
    }

    /// The number of CPUs, which is how many threads the pool should have.
    pub fn count(&self) -> usize {
        self.0.order.len()
    }

    /// A hook for rayon's `start_handler` that pins thread `n` to one CPU. Every core gets a thread
    /// before any core gets two, and with more threads than CPUs the order repeats.
    pub fn pin_each(&self) -> impl Fn(usize) + Send + Sync + use<> {
        let shared = self.0.clone();
        move |thread| shared.pin(shared.order[thread % shared.order.len()].into())
    }

    /// A hook that lets a thread run on any of the CPUs, for pools whose threads come and go:
    /// tokio's `on_thread_start`.
    pub fn pin_together(&self) -> impl Fn() + Send + Sync + use<> {
        let shared = self.0.clone();
        move || shared.pin(shared.order.iter().copied().collect())
    }

    /// Whether every thread that has started so far was pinned.
    ///
    /// # Errors
    /// The error of the first thread that could not be pinned.
    pub fn check(&self) -> Result<(), BackendError> {
        self.0.failure.get().cloned().map_or(Ok(()), Err)
    }
}

impl Shared {
    fn pin(&self, cpus: CpuSet) {
        if let Err(error) = self.backend.place_thread(Placement::new().cpus(cpus)) {
            self.failure.get_or_init(|| error);
        }
    }
}
