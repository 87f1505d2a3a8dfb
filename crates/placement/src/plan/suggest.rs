//! Finds the suggestions of a refusal, by planning similar jobs. Sizes and counts are bisected.

use pinfold_topo_model::CpuSet;

use crate::{
    ArenaSpec, Budget, ByteSize, DeviceClass, JobChange, JobSpec, KeyValue, Obstacle, Reason,
    Refusal, Suggestion, Unit,
};

/// The largest size that is suggested just so that a task can reach the memory of more nodes.
const MAX_NODES_PER_TASK: u32 = 8;

impl Refusal {
    /// Refuses `job`, and suggests the nearest jobs for which `fits` holds.
    pub(crate) fn new(reason: Reason, job: &JobSpec, fits: impl Fn(&JobSpec) -> bool) -> Self {
        let search = Search { job, fits: &fits };
        let suggestions = search.suggestions(&reason).into_iter().flatten().collect();
        Self {
            reason: Box::new(reason),
            suggestions,
        }
    }
}

#[derive(Clone, Copy)]
struct Search<'a> {
    job: &'a JobSpec,
    fits: &'a dyn Fn(&JobSpec) -> bool,
}

impl Search<'_> {
    fn suggestions(self, reason: &Reason) -> Vec<Option<Suggestion>> {
        let best_effort =
            || self.try_change(switch_on("best_effort"), |job| job.best_effort = true);
        match reason {
            Reason::Invalid(_) | Reason::NoSuchLocation { .. } | Reason::EmptyListEntry { .. } => {
                Vec::new()
            }
            Reason::OnHost { reason, .. } => self.suggestions(reason),
            Reason::Unknown { .. } | Reason::NoSuchHost { .. } | Reason::TooManyRanks { .. } => {
                Vec::new()
            }
            Reason::TooFewSlots { .. } => vec![
                self.fewer_tasks(),
                self.try_change(switch_on("oversubscribe"), |job| job.oversubscribe = true),
            ],
            Reason::Layout(_) => vec![self.smaller_arenas(), best_effort()],
            Reason::NoSuchDevice { .. } | Reason::DevicesUnknown | Reason::RolesTooLarge { .. } => {
                Vec::new()
            }
            Reason::TooFewDevices { class, .. } => {
                vec![
                    self.fewer_devices(*class),
                    self.fewer_tasks(),
                    self.try_change(switch_on("share_devices"), |job| job.share_devices = true),
                ]
            }
            Reason::NotLinked { .. } => {
                vec![self.fewer_devices(DeviceClass::Gpu), self.fewer_tasks()]
            }
            Reason::NotInOne { .. } => {
                vec![self.smaller_tasks(), self.fewer_tasks(), best_effort()]
            }
            Reason::TooManyTasks { .. } => vec![self.fewer_tasks()],
            Reason::TooFewCpus { unusable, .. } => {
                let shrunk = [self.smaller_tasks(), self.fewer_tasks()];
                let both = shrunk
                    .iter()
                    .all(Option::is_none)
                    .then(|| self.one_smaller_task())
                    .flatten();
                let oversubscribed =
                    self.try_change(switch_on("oversubscribe"), |job| job.oversubscribe = true);
                shrunk
                    .into_iter()
                    .chain([both, self.beyond_affinity(unusable), oversubscribed])
                    .collect()
            }
            Reason::TooFewMillicpus { .. } => vec![self.fewer_millicpus(), self.fewer_tasks()],
            Reason::UnusableCpus { unusable, .. } => {
                vec![self.beyond_affinity(unusable), best_effort()]
            }
            Reason::NoSuchLevel(_) | Reason::UnusableNodes { .. } => vec![best_effort()],
            Reason::TooLittleMemory { page_size, .. } => vec![
                self.less_memory(page_size.is_some()),
                self.larger_tasks(),
                self.fewer_tasks(),
                best_effort(),
            ],
            Reason::MemoryLimit { .. } => vec![self.less_memory(false), self.fewer_tasks()],
            Reason::SearchCutOff => vec![self.fewer_tasks()],
        }
    }

    fn try_change(
        self,
        description: JobChange,
        change: impl FnOnce(&mut JobSpec),
    ) -> Option<Suggestion> {
        let mut job = self.job.clone();
        change(&mut job);
        (self.fits)(&job).then(|| Suggestion {
            changes: vec![description],
            job,
        })
    }

    fn fewer_tasks(self) -> Option<Suggestion> {
        largest_below(self.job.tasks?, |count| {
            self.try_change(number("tasks", count), |job| job.tasks = Some(count))
        })
    }

    fn fewer_millicpus(self) -> Option<Suggestion> {
        largest_below(self.job.millicpus?, |count| {
            self.try_change(number("millicpus", count), |job| {
                job.millicpus = Some(count)
            })
        })
    }

    fn smaller_tasks(self) -> Option<Suggestion> {
        let (size, unit) = self.job.size()?;
        largest_below(size, |count| self.sized(count, unit))
    }

    /// Suggests larger tasks. A task can use only the memory of nodes on which it has a CPU, so
    /// more CPUs can reach more memory.
    fn larger_tasks(self) -> Option<Suggestion> {
        let (size, unit) = self.job.size()?;
        (size.saturating_add(1)..=MAX_NODES_PER_TASK).find_map(|count| self.sized(count, unit))
    }

    fn sized(self, count: u32, unit: Unit) -> Option<Suggestion> {
        match unit {
            Unit::Core => self.try_change(number("cores", count), |job| job.cores = Some(count)),
            Unit::Cpu => self.try_change(number("cpus", count), |job| job.cpus = Some(count)),
        }
    }

    fn fewer_devices(self, class: DeviceClass) -> Option<Suggestion> {
        largest_below(class.per_task(self.job)?, |count| match class {
            DeviceClass::Gpu => {
                self.try_change(number("gpus", count), |job| job.gpus = Some(count))
            }
            DeviceClass::Nic => {
                self.try_change(number("nics", count), |job| job.nics = Some(count))
            }
        })
    }

    fn one_smaller_task(self) -> Option<Suggestion> {
        let mut job = self.job.clone();
        job.tasks = Some(1);
        let mut suggestion = Search { job: &job, ..self }.smaller_tasks()?;
        suggestion.changes.insert(0, number("tasks", 1));
        Some(suggestion)
    }

    fn less_memory(self, huge: bool) -> Option<Suggestion> {
        let (key, size) = if huge {
            ("huge_memory", self.job.huge_memory?)
        } else {
            ("memory", self.job.memory?)
        };
        largest_below(
            u32::try_from(size.0.div_ceil(1 << 20)).unwrap_or(u32::MAX),
            |mib| {
                let size = ByteSize::mib(mib.into());
                self.try_change(JobChange::text(key, size), |job| {
                    *(if huge {
                        &mut job.huge_memory
                    } else {
                        &mut job.memory
                    }) = Some(size)
                })
            },
        )
    }

    fn smaller_arenas(self) -> Option<Suggestion> {
        let spec = self.job.arenas.as_ref()?;
        let Budget::Bytes(size) = spec.budget else {
            return None;
        };
        // A very small budget fails too, since each task needs a page. So halve the budget until it
        // fits, then bisect upwards.
        let attempt = |mib: u32| {
            let budget = Budget::Bytes(ByteSize::mib(mib.into()));
            self.try_change(JobChange::text("arenas.budget", budget), |job| {
                job.arenas = Some(ArenaSpec {
                    budget,
                    ..spec.clone()
                })
            })
        };
        let asked = u32::try_from(size.0.div_ceil(1 << 20)).unwrap_or(u32::MAX);
        let fits = (1..u32::BITS)
            .map(|halvings| asked >> halvings)
            .find(|&mib| attempt(mib).is_some())?;
        largest_below(asked - fits + 1, |more| attempt(fits + more - 1))
    }

    fn beyond_affinity(self, unusable: &[(Obstacle, CpuSet)]) -> Option<Suggestion> {
        unusable
            .iter()
            .find(|(obstacle, _)| *obstacle == Obstacle::Affinity)?;
        self.try_change(JobChange::text("within", "all"), |job| {
            job.within = "all".parse().ok()
        })
    }
}

fn switch_on(key: &'static str) -> JobChange {
    JobChange::new(key, KeyValue::Switch(true))
}

fn number(key: &'static str, count: u32) -> JobChange {
    JobChange::new(key, KeyValue::Count(count))
}

/// Bisects for the largest count from 1 to `limit - 1` that `attempt` accepts.
fn largest_below(limit: u32, attempt: impl Fn(u32) -> Option<Suggestion>) -> Option<Suggestion> {
    let (mut low, mut high) = (1, limit);
    let mut best = (limit > 1).then(|| attempt(1))??;
    while high - low > 1 {
        let middle = low.midpoint(high);
        match attempt(middle) {
            Some(found) => (low, best) = (middle, found),
            None => high = middle,
        }
    }
    Some(best)
}
