//! The simulated kernel behind `pinfold.Simulator`.

use std::process::Command;

use pinfold::kernel::Threads;
use pinfold::{CpuId, Pid, Place, SimFault};
use pyo3::prelude::*;
use pyo3::types::PyFrozenSet;

use crate::error::{Result, guarded};
use crate::machine::Topology;
use crate::plan::Task;
use crate::values;

#[pyclass(frozen, module = "pinfold._native")]
pub(crate) struct Sim(pub(crate) pinfold::Sim);

impl Sim {
    fn thread(&self, id: Option<u32>) -> Pid {
        id.map_or_else(|| self.0.current_thread(), Pid)
    }
}

#[pymethods]
impl Sim {
    #[new]
    fn new(machine: &Topology) -> Result<Self> {
        guarded(|| Ok(Self(pinfold::Sim::new((*machine.0).clone()))))
    }

    fn take_calls(&self) -> Result<Vec<String>> {
        guarded(|| {
            let calls = self.0.take_calls().into_iter();
            let changes = calls.filter(|logged| logged.call.changes_state());
            Ok(changes.map(|logged| logged.to_string()).collect())
        })
    }

    fn affinity<'py>(&self, py: Python<'py>, id: Option<u32>) -> Result<Bound<'py, PyFrozenSet>> {
        guarded(|| Ok(values::cpus(py, &self.0.affinity(self.thread(id))?)?))
    }

    fn policy(&self, id: Option<u32>) -> Result<String> {
        guarded(|| Ok(self.0.policy_of(self.thread(id))?.to_string()))
    }

    fn start_thread(&self) -> Result<u32> {
        guarded(|| Ok(self.0.start_thread(self.thread(None))?.0))
    }

    fn spawn(&self, task: &Task) -> Result<u32> {
        guarded(|| {
            let (planned, mut command) = (&task.planned, Command::new("task"));
            pinfold::set_environment(&mut command, &planned.topology, &planned.plan, &task.task);
            Ok(self.0.spawn(&task.task, command)?.pid().0)
        })
    }

    fn set_online(&self, cpu: u32, online: bool) -> Result<()> {
        guarded(|| {
            self.0.inject(match online {
                true => SimFault::CpuOnline(CpuId(cpu)),
                false => SimFault::CpuOffline(CpuId(cpu)),
            });
            Ok(())
        })
    }

    fn deny_policies(&self, denied: bool) -> Result<()> {
        guarded(|| {
            match denied {
                true => self.0.inject(SimFault::Docker),
                false => self.0.heal(),
            }
            Ok(())
        })
    }
}
