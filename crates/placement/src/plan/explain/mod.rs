//! Explains a plan: the solver's decisions, and warnings about what usually slows a job down.
//!
//! The solver records its decisions as it makes them, and they are not serialized. So a plan that
//! was read from a file has only the warnings, which are computed from the plan itself.

mod choice;
mod warning;
mod warnings;

use pinfold_topo_model::{CpuSet, Level, Topology};

pub use self::choice::{Choice, CpuRule, GpuRule, TaskCount};
pub use self::warning::{Share, Warning};
use crate::{Overview, Pattern, Span};

/// The explanation of one [`Pattern`] of a plan. Tasks are named by their ranks on its first host.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Explanation {
    /// What the solver decided, in the order of its passes.
    pub choices: Vec<Choice>,
    /// What usually slows a job down, and where the plan departs from what was asked for.
    pub warnings: Vec<Warning>,
}

impl Overview<'_> {
    /// Explains one of the [`patterns`](Self::patterns).
    ///
    /// ```
    /// use pinfold::explain::Warning;
    /// use pinfold::{JobSpec, Topology, plan};
    ///
    /// let machine = Topology::from_synthetic("pack:2 numa:1 core:8 pu:1")?;
    /// let plan = plan(&machine, &JobSpec::tasks(3))?;
    /// let overview = plan.overview(&machine);
    ///
    /// let warnings = overview.explain(&overview.patterns[0]).warnings;
    /// assert!(matches!(warnings[..], [Warning::UnequalShares { .. }]));
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn explain(&self, pattern: &Pattern) -> Explanation {
        let [job, machine] = [&pattern.used_cpus(), pattern.topology.cpus()]
            .map(|cpus| Span::of(pattern.topology, cpus));
        let span = (machine.packages.max(machine.nodes).max(machine.l3s) > 1)
            .then_some(Choice::Span { job, machine });
        Explanation {
            choices: pattern.choices.iter().cloned().chain(span).collect(),
            warnings: warnings::of(self.job, pattern),
        }
    }
}

/// How many cores some CPUs touch. A CPU that belongs to no core counts as a core by itself.
fn count_cores(topology: &Topology, cpus: &CpuSet) -> usize {
    let loose = cpus
        .iter()
        .filter(|&cpu| topology.index_of(Level::Core, cpu).is_none());
    topology.indexes_in(Level::Core, cpus).len() + loose.count()
}
