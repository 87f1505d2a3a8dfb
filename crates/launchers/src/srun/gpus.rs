//! The GPUs that a step gets on each host, and those that each of its tasks is bound to.

use pinfold_topo_model::{CpuId, CpuSet, DeviceId};

use super::lists::{entries, id, mask};
use super::site::Gpu;
use crate::command_line::Value;
use crate::{FlagError, LaunchRefusal};

#[derive(Clone, Debug, Default)]
pub(super) struct GpuFlags {
    /// `--gpus`: the count for the whole step.
    pub(super) total: Option<u32>,
    per_node: Option<u32>,
    gres: Option<u32>,
    per_task: Option<u32>,
    pub(super) tasks_per_gpu: Option<u32>,
    pub(super) cpus_per_gpu: Option<u32>,
    /// The type, as in `a100:2`.
    pub(super) kind: Option<String>,
    bind: Option<GpuBind>,
}

#[derive(Clone, Debug)]
pub(super) enum GpuBind {
    None,
    Closest,
    PerTask(u32),
    Single(u32),
    /// Each entry is a set of indexes into the step's GPUs. The `CpuSet` is only a set of numbers
    /// here.
    List(Vec<CpuSet>),
}

impl GpuFlags {
    pub(super) fn read(&mut self, name: &str, value: Value) -> Result<(), FlagError> {
        let keyword = value.keyword();
        match name {
            "gpus" => self.total = self.count(value, &keyword)?,
            "gpus-per-node" => self.per_node = self.count(value, &keyword)?,
            "gpus-per-task" => self.per_task = self.count(value, &keyword)?,
            "ntasks-per-gpu" => self.tasks_per_gpu = Some(value.positive()?),
            "cpus-per-gpu" => self.cpus_per_gpu = Some(value.positive()?),
            "gres" => self.read_gres(value, &keyword)?,
            // The other values choose cores, or GPUs among sockets, by rules that are not modelled.
            "gres-flags" if keyword.split(',').all(|flag| flag.ends_with("-sharing")) => {}
            "gpu-bind" => self.bind = GpuBind::parse(value, &keyword)?,
            _ => return Err(value.unsupported()),
        }
        Ok(())
    }

    /// Reads `2` or `a100:2`.
    fn count(&mut self, value: Value, text: &str) -> Result<Option<u32>, FlagError> {
        let (kind, count) = text.rsplit_once(':').unwrap_or(("", text));
        let is_second_kind = self.kind.as_ref().is_some_and(|first| first != kind);
        if text.contains(',') || (is_second_kind && !kind.is_empty()) {
            return Err(value.unsupported());
        } else if !kind.is_empty() {
            self.kind = Some(kind.to_owned());
        }
        Ok(Some(value.part(count).number()?).filter(|&count| count > 0))
    }

    fn read_gres(&mut self, value: Value, list: &str) -> Result<(), FlagError> {
        self.gres = None;
        for entry in list.split(',') {
            let entry = entry
                .trim_start_matches("gres/")
                .trim_start_matches("gres:");
            match entry.split_once([':', '=']).unwrap_or((entry, "1")) {
                ("gpu", _) if self.gres.is_some() => return Err(value.unsupported()),
                ("gpu", kind) if !kind.contains(':') && kind.starts_with(char::is_alphabetic) => {
                    self.gres = self.count(value, &format!("{kind}:1"))?;
                }
                ("gpu", count) => self.gres = self.count(value, count)?,
                // Slurm also binds tasks to these resources. It only counts others, such as a
                // scratch disk, so those are ignored.
                ("mps" | "shard" | "nic", _) => return Err(value.unsupported()),
                _ => {}
            }
        }
        Ok(())
    }

    /// The first pair of flags that srun does not take together.
    pub(super) fn conflict(
        &self,
        tasks: Option<u32>,
        has_tasks_per_node: bool,
        has_cpus_per_task: bool,
    ) -> Option<&'static str> {
        let per_gpu = self.tasks_per_gpu.is_some();
        let is_uneven =
            (tasks.zip(self.tasks_per_gpu)).is_some_and(|(tasks, each)| tasks % each > 0);
        Some(if has_cpus_per_task && self.cpus_per_gpu.is_some() {
            "--cpus-per-task and --cpus-per-gpu cannot be combined"
        } else if self.gres.is_some() && self.per_node.is_some() {
            "--gres=gpu and --gpus-per-node cannot be combined"
        } else if per_gpu && self.per_task.is_some() {
            "--ntasks-per-gpu and --gpus-per-task cannot be combined"
        } else if per_gpu && has_tasks_per_node {
            "--ntasks-per-gpu and --ntasks-per-node cannot be combined"
        } else if is_uneven {
            "--ntasks must be a multiple of --ntasks-per-gpu"
        } else if per_gpu && tasks.or(self.total).or(self.on_each_host()).is_none() {
            "--ntasks-per-gpu needs --ntasks or a count of GPUs"
        } else {
            return None;
        })
    }

    fn on_each_host(&self) -> Option<u32> {
        self.per_node.or(self.gres)
    }

    pub(super) fn are_asked_for(&self) -> bool {
        let counts = self.on_each_host().or(self.total).or(self.per_task);
        counts
            .or(self.tasks_per_gpu)
            .or(self.cpus_per_gpu)
            .is_some()
    }

    /// The count of tasks that `--ntasks-per-gpu` and a count of GPUs imply together; 0 without
    /// either.
    pub(super) fn implied_tasks(&self, hosts: usize) -> u64 {
        let by_host = self
            .on_each_host()
            .map(|each| u64::from(each) * hosts as u64);
        let gpus = by_host.or(self.total.map(u64::from)).unwrap_or(0);
        gpus.saturating_mul(self.tasks_per_gpu.unwrap_or(0).into())
    }

    /// The count of tasks that `--gpus` and `--gpus-per-task` state together.
    pub(super) fn stated_tasks(&self) -> Option<u32> {
        Some(self.total?.div_ceil(self.per_task?))
    }

    /// How many GPUs the step gets on each host. `tasks` is each host's count of tasks, and
    /// `gpus_of(host)` its count of GPUs.
    pub(super) fn counts(
        &self,
        tasks: &[u32],
        gpus_of: impl Fn(usize) -> usize,
    ) -> Result<Vec<usize>, LaunchRefusal> {
        let total = self
            .total
            .filter(|_| self.on_each_host().or(self.per_task).is_none());
        let mut left = u64::from(total.unwrap_or(0));
        let mut later_hosts = tasks.iter().filter(|&&tasks| tasks > 0).count() as u64;
        let mut counts = vec![0; tasks.len()];
        for (host, &tasks) in tasks.iter().enumerate().filter(|&(_, &tasks)| tasks > 0) {
            let available = gpus_of(host) as u64;
            later_hosts -= 1;
            let asked = if let Some(count) = self.on_each_host() {
                count.into()
            } else if let Some(each) = self.per_task {
                u64::from(tasks) * u64::from(each)
            } else if total.is_some() {
                // A host takes as many as it can, but leaves one for each later host.
                let share = left
                    .saturating_sub(later_hosts)
                    .max(1)
                    .min(left)
                    .min(available);
                left -= share;
                share
            } else if let Some(each) = self.tasks_per_gpu {
                (tasks / each).into()
            } else {
                // `--cpus-per-gpu` without a count of GPUs takes all of the host's GPUs.
                self.cpus_per_gpu.map_or(0, |_| available.max(1))
            };
            if asked > available {
                return Err(LaunchRefusal::TooFewGpus { asked, available });
            }
            if asked == 0 && available > 0 && self.are_asked_for() {
                return Err(LaunchRefusal::Conflict(
                    "the flags leave a host of the step without a GPU: ask for more GPUs or fewer hosts",
                ));
            }
            counts[host] = asked as usize;
        }
        match total.map(u64::from) {
            Some(asked) if left > 0 => Err(LaunchRefusal::TooFewGpus {
                asked,
                available: asked - left,
            }),
            _ => Ok(counts),
        }
    }

    /// Whether the flags bind tasks to GPUs without asking for any.
    pub(super) fn binds_without_gpus(&self) -> bool {
        self.bind.is_some() && !self.are_asked_for()
    }

    /// The binding that the flags name or imply.
    pub(super) fn binding(&self) -> GpuBind {
        let implied =
            (self.per_task.map(GpuBind::PerTask)).or(self.tasks_per_gpu.map(GpuBind::Single));
        self.bind.clone().or(implied).unwrap_or(GpuBind::None)
    }
}

impl GpuBind {
    /// `None` where the value names no binding, as `verbose` alone does.
    fn parse(value: Value, text: &str) -> Result<Option<Self>, FlagError> {
        let text = text.trim_start_matches("verbose").trim_start_matches(',');
        let (word, argument) = text.split_once(':').unwrap_or((text, ""));
        let argument = value.part(argument);
        Ok(Some(match word {
            "" => return Ok(None),
            "none" => Self::None,
            "closest" => Self::Closest,
            "per_task" => Self::PerTask(argument.positive()?),
            "single" => Self::Single(argument.positive()?),
            "map" | "map_gpu" => Self::List(entries(argument, id)?),
            "mask" | "mask_gpu" => Self::List(entries(argument, mask)?),
            _ => {
                return Err(value
                    .is_not("none, closest, per_task:N, single:N, map_gpu:LIST or mask_gpu:LIST"));
            }
        }))
    }

    /// Chooses each task's GPUs among the step's `gpus`. `tasks` has each task's CPUs. The result
    /// is empty if the step has no GPU.
    pub(super) fn apply(&self, gpus: &[Gpu], tasks: &[CpuSet]) -> Vec<Vec<DeviceId>> {
        let Some(first) = gpus.first() else {
            return Vec::new();
        };
        let mut tasks_on_gpu = vec![0; gpus.len()];
        let bind = |(local_rank, cpus): (usize, &CpuSet)| {
            let all = 0..gpus.len();
            let is_near = |&gpu: &usize| !gpus[gpu].near.is_disjoint(cpus);
            let (near, far): (Vec<usize>, Vec<usize>) = all.clone().partition(is_near);
            let mut nearest_first = near.iter().chain(&far).copied();
            let mut own: Vec<usize> = match *self {
                Self::None => all.collect(),
                Self::Closest => near,
                Self::PerTask(each) => {
                    let unused = nearest_first.filter(|&gpu| tasks_on_gpu[gpu] == 0);
                    unused.take(each as usize).collect()
                }
                Self::Single(most) => {
                    let with_room = nearest_first.find(|&gpu| tasks_on_gpu[gpu] < most);
                    vec![with_room.unwrap_or(local_rank % gpus.len())]
                }
                Self::List(ref list) => {
                    let entry = &list[local_rank % list.len()];
                    all.filter(|&gpu| entry.contains(CpuId(gpu as u32)))
                        .collect()
                }
            };
            own.iter().for_each(|&gpu| tasks_on_gpu[gpu] += 1);
            own.sort_unstable();
            let own = own.iter().map(|&gpu| gpus[gpu].id);
            let fallback = (own.len() == 0).then_some(first.id);
            own.chain(fallback).collect()
        };
        tasks.iter().enumerate().map(bind).collect()
    }
}
