//! Pins the threads of a pool from its thread-start hook.

use std::env;
use std::sync::{Arc, OnceLock};

use pinfold_backend::{Backend, BackendError, Place, Placement};
use pinfold_topo_model::{CpuId, CpuSet, Devices, Level};

/// The CPUs of a thread pool, and hooks that put its threads on them.
///
/// A hook cannot fail, so the CPUs are tried when this is made, and [`check`](Self::check) tells
/// if the kernel has changed its mind since.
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
    /// One thread of each core before the second of any.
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
        let fault = |problem| BackendError::Environment {
            variable: "PINFOLD_ROLE_*",
            problem,
        };
        let cpus = match env::var(format!("PINFOLD_ROLE_{}", role.to_ascii_uppercase())) {
            Ok(cpus) => cpus
                .parse()
                .map_err(|error| fault(format!("the role {role}: {error}")))?,
            Err(_) if role == pinfold_placement::JobSpec::MAIN_ROLE => {
                backend.topology(Devices::Skip)?.inherited_cpus().clone()
            }
            Err(_) => {
                return Err(fault(format!(
                    "the task has no role {role:?}; start it with `pinfold run --role {role}=1`"
                )));
            }
        };
        Self::new(backend, &cpus)
    }

    /// How many threads give each CPU one.
    pub fn count(&self) -> usize {
        self.0.order.len()
    }

    /// A hook that pins thread number `n` to a CPU of its own, whole cores first, starting over
    /// when they run out: rayon's `start_handler`.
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
    /// Why the first that was not, was not.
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
