//! A process's rank, from the variables that its launcher set.

use std::fmt;
use std::num::NonZeroU16;

use pinfold_topo_model::{CpuId, CpuSet, ErrorKind, Level, Topology};

use crate::srun::CpuBind;
use crate::words::Value;

/// A program that starts ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Launcher {
    /// PyTorch's `torchrun`, or whatever else sets `LOCAL_RANK` and `LOCAL_WORLD_SIZE`.
    Torchrun,
    /// Open MPI's `mpirun`.
    OpenMpi,
    /// The `mpiexec` of MPICH and Intel MPI.
    Hydra,
    /// HPE Cray's `mpiexec`.
    Pals,
    /// `flux run`.
    Flux,
    /// `srun`.
    Slurm,
}

impl Launcher {
    /// Each can run under those after it.
    const INNERMOST_FIRST: [Self; 6] = [
        Self::Torchrun,
        Self::OpenMpi,
        Self::Hydra,
        Self::Pals,
        Self::Flux,
        Self::Slurm,
    ];

    /// The variable that holds a process's number on its host.
    pub fn local_rank_variable(self) -> &'static str {
        self.variables()[0]
    }

    /// What keeps it from binding each rank by itself.
    pub fn unbinding_flag(self) -> &'static str {
        match self {
            Self::Torchrun => "no --numa-binding",
            Self::OpenMpi => "--bind-to none",
            Self::Hydra => "-bind-to none (I_MPI_PIN=off with Intel MPI)",
            Self::Pals => "--cpu-bind none",
            Self::Flux => "-o cpu-affinity=off",
            Self::Slurm => "--cpu-bind=none",
        }
    }

    /// Those of the local rank, the local count, the rank and the job's size.
    fn variables(self) -> [&'static str; 4] {
        match self {
            Self::Torchrun => ["LOCAL_RANK", "LOCAL_WORLD_SIZE", "RANK", "WORLD_SIZE"],
            Self::OpenMpi => [
                "OMPI_COMM_WORLD_LOCAL_RANK",
                "OMPI_COMM_WORLD_LOCAL_SIZE",
                "OMPI_COMM_WORLD_RANK",
                "OMPI_COMM_WORLD_SIZE",
            ],
            Self::Hydra => ["MPI_LOCALRANKID", "MPI_LOCALNRANKS", "PMI_RANK", "PMI_SIZE"],
            Self::Pals => [
                "PALS_LOCAL_RANKID",
                "PALS_LOCAL_SIZE",
                "PALS_RANKID",
                "PMI_SIZE",
            ],
            Self::Flux => [
                "FLUX_TASK_LOCAL_ID",
                "FLUX_JOB_NNODES",
                "FLUX_TASK_RANK",
                "FLUX_JOB_SIZE",
            ],
            Self::Slurm => [
                "SLURM_LOCALID",
                "SLURM_STEP_TASKS_PER_NODE",
                "SLURM_PROCID",
                "SLURM_STEP_NUM_TASKS",
            ],
        }
    }
}

impl fmt::Display for Launcher {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Torchrun => "torchrun",
            Self::OpenMpi => "mpirun",
            Self::Hydra | Self::Pals => "mpiexec",
            Self::Flux => "flux",
            Self::Slurm => "srun",
        })
    }
}

/// Why the variables give no rank.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[expect(missing_docs, reason = "each message says what its fields are")]
pub enum RankError {
    /// A launcher's variables are incomplete.
    #[error("{present} is set and {missing} is not, so this rank's share cannot be told")]
    Missing {
        present: &'static str,
        missing: &'static str,
    },
    /// A variable has a value that makes no sense.
    #[error("{variable} is {value:?}, which is not {expected}")]
    BadValue {
        variable: &'static str,
        value: String,
        expected: &'static str,
    },
}

impl RankError {
    /// What a caller can do about it.
    pub fn kind(&self) -> ErrorKind {
        ErrorKind::InvalidInput
    }
}

/// One process of a launched job.
///
/// ```
/// use pinfold_launchers::{Launcher, Rank};
///
/// let variables = [("MPI_LOCALRANKID", "2"), ("MPI_LOCALNRANKS", "4")];
/// let ranks = Rank::from_variables(|name| Some(variables.iter().find(|(set, _)| *set == name)?.1.to_owned()))?;
/// assert_eq!((ranks[0].launcher, ranks[0].local_rank), (Launcher::Hydra, 2));
/// # Ok::<(), pinfold_launchers::RankError>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Rank {
    /// Who started it.
    pub launcher: Launcher,
    /// Its number on its host, below `local_tasks`.
    pub local_rank: u32,
    /// How many the host has. Flux does not say, so there it is the average, rounded up.
    pub local_tasks: NonZeroU16,
    /// Its number in the job, if the launcher says.
    pub rank: Option<u32>,
    /// How many the job has, if the launcher says.
    pub tasks: Option<u32>,
    /// Whether the launcher shows each rank other GPUs, so that ranks cannot share them out.
    pub sees_own_gpus: bool,
    binding: Binding,
}

/// What the variables say of how the launcher has bound the ranks.
#[derive(Clone, Debug, PartialEq, Eq)]
enum Binding {
    /// It binds none.
    Inherited,
    /// It may bind each within its own affinity.
    Unsaid,
    /// Slurm's `SLURM_CPU_BIND`.
    Slurm(String),
    /// Open MPI's `--cpu-set`: logical indexes at a level.
    CpuSet(Level, String),
}

/// Where a [`Rank`] finds the CPUs that all ranks of its host share out.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum CommonCpus {
    /// These.
    Known(CpuSet),
    /// The affinity of the launcher's process on this host: the nearest ancestor without this
    /// process's [`local_rank_variable`](Launcher::local_rank_variable).
    OfLauncher,
    /// Nowhere.
    Unknown,
}

type Lookup<'a> = &'a dyn Fn(&str) -> Option<String>;

impl Rank {
    /// A process's rank under each launcher that it runs under, innermost first. `variable` looks
    /// one up in its environment. A batch script is no rank.
    ///
    /// # Errors
    /// If the innermost launcher's variables are incomplete or malformed, or a launcher that is
    /// not known has started several ranks.
    pub fn from_variables(
        variable: impl Fn(&str) -> Option<String>,
    ) -> Result<Vec<Self>, RankError> {
        let variable = &|name: &str| variable(name).filter(|value| !value.trim().is_empty());
        let mut ranks = Vec::new();
        let mut failure = None;
        for launcher in Launcher::INNERMOST_FIRST {
            match Self::under(launcher, variable) {
                Ok(rank) => ranks.extend(rank),
                Err(error) if ranks.is_empty() => failure = failure.or(Some((launcher, error))),
                Err(_) => {}
            }
        }
        // Job scripts copy their launcher's numbers into torchrun's variables.
        let copied = |local_rank| {
            variable("TORCHELASTIC_RUN_ID").is_none()
                && number(variable, "LOCAL_RANK") == Ok(Some(local_rank))
        };
        match (failure, &ranks[..]) {
            (Some((Launcher::Torchrun, RankError::Missing { .. })), [outer, ..])
                if copied(outer.local_rank) => {}
            (Some((_, error)), _) => return Err(error),
            (None, [inner, outer, ..])
                if inner.launcher == Launcher::Torchrun
                    && inner.local_tasks == outer.local_tasks
                    && copied(outer.local_rank) =>
            {
                ranks.remove(0);
            }
            (None, []) if variable("PMI_SIZE").is_none_or(|size| size != "1") => {
                if let Some(present) = ["PMI_RANK", "PMIX_RANK"]
                    .into_iter()
                    .find(|name| variable(name).is_some())
                {
                    return Err(RankError::Missing {
                        present,
                        missing: "LOCAL_RANK",
                    });
                }
            }
            _ => {}
        }
        Ok(ranks)
    }

    fn under(launcher: Launcher, variable: Lookup) -> Result<Option<Self>, RankError> {
        let [local_name, count_name, rank_name, size_name] = launcher.variables();
        let is_step = || {
            [count_name, "SLURM_STEP_ID", "SLURM_STEPID"]
                .into_iter()
                .any(|name| variable(name).is_some())
        };
        let Some(local_rank) = number(variable, local_name)?
            .filter(|&local_rank| launcher != Launcher::Slurm || local_rank > 0 || is_step())
        else {
            return Ok(None);
        };
        let missing = |missing| RankError::Missing {
            present: local_name,
            missing,
        };
        let needed = |name| number(variable, name)?.ok_or(missing(name));
        let count = match launcher {
            Launcher::Slurm => {
                let (name, counts) = [count_name, "SLURM_TASKS_PER_NODE"]
                    .into_iter()
                    .find_map(|name| Some((name, variable(name)?)))
                    .ok_or(missing(count_name))?;
                let node = if counts.contains(',') {
                    needed("SLURM_NODEID")?
                } else {
                    0
                };
                tasks_on_node(&counts, node).ok_or_else(|| {
                    bad(variable, name, "a list such as 4(x3),2 that has this node")
                })?
            }
            Launcher::Flux => needed(size_name)?.div_ceil(needed(count_name)?.max(1)),
            _ => needed(count_name)?,
        };
        let local_tasks = u16::try_from(count)
            .ok()
            .and_then(NonZeroU16::new)
            .ok_or_else(|| {
                bad(
                    variable,
                    count_name,
                    "a count that gives this host from 1 to 65535 tasks",
                )
            })?;
        if local_rank >= count {
            return Err(bad(
                variable,
                local_name,
                "below the number of this host's tasks",
            ));
        }
        let gpu_bind = ["SLURM_GPU_BIND", "SLURM_TRES_BIND", "SLURM_GPUS_PER_TASK"]
            .into_iter()
            .find_map(variable);
        Ok(Some(Self {
            launcher,
            local_rank,
            local_tasks,
            rank: number(variable, rank_name)?,
            tasks: number(variable, size_name)?,
            sees_own_gpus: launcher == Launcher::Slurm
                && count > 1
                && gpu_bind.is_some_and(|bind| !bind.ends_with("none")),
            binding: Binding::of(launcher, variable),
        }))
    }

    /// The CPUs that every rank of this host finds, however the launcher has bound each.
    /// `topology` is the machine as this process sees it.
    pub fn common_cpus(&self, topology: &Topology) -> CommonCpus {
        let own = topology.inherited_cpus();
        let text = match &self.binding {
            Binding::Inherited => return CommonCpus::Known(own.clone()),
            Binding::Unsaid => return CommonCpus::OfLauncher,
            Binding::CpuSet(level, list) => {
                let cpus = by_index(topology, *level, list)
                    .filter(|cpus| own.is_subset(cpus) || !topology.is_bound(own));
                return cpus.map_or(CommonCpus::Unknown, CommonCpus::Known);
            }
            Binding::Slurm(text) => text,
        };
        let tasks = self.local_tasks.get().into();
        let list = match CpuBind::parse(Value {
            flag: "SLURM_CPU_BIND",
            text,
        }) {
            Ok(None | Some(CpuBind::None)) => return CommonCpus::Known(own.clone()),
            Ok(Some(bind)) => bind.list(topology, topology.allowed_cpus(), tasks),
            Err(_) => None,
        };
        let masks: Vec<CpuSet> = list
            .iter()
            .flatten()
            .cycle()
            .take(tasks)
            .map(|mask| mask & topology.allowed_cpus())
            .collect();
        // A list that does not describe this rank may not describe the others.
        if masks.get(self.local_rank as usize) == Some(own) {
            CommonCpus::Known(masks.iter().collect())
        } else {
            CommonCpus::Unknown
        }
    }
}

impl Binding {
    fn of(launcher: Launcher, variable: Lookup) -> Self {
        let hwloc = |name| variable(&format!("OMPI_MCA_hwloc_base_{name}"));
        match launcher {
            Launcher::Slurm => {
                let list = || variable("SLURM_CPU_BIND_LIST").unwrap_or_default();
                let in_parts = variable("SLURM_CPU_BIND_TYPE").map(|kind| kind + &list());
                in_parts
                    .or_else(|| variable("SLURM_CPU_BIND"))
                    .map_or(Self::Inherited, Self::Slurm)
            }
            // Other programs that set its variables are asked to bind nothing.
            Launcher::Torchrun if variable("TORCHELASTIC_RUN_ID").is_none() => Self::Inherited,
            Launcher::OpenMpi => {
                let threads =
                    hwloc("use_hwthreads_as_cpus").is_some_and(|on| on != "0" && on != "false");
                let level = if threads { Level::Thread } else { Level::Core };
                let list = hwloc("cpu_list").or_else(|| hwloc("cpu_set"));
                list.map_or(Self::Unsaid, |list| Self::CpuSet(level, list))
            }
            _ => Self::Unsaid,
        }
    }
}

/// The CPUs of the listed domains, of which only those that the cgroup permits are counted.
fn by_index(topology: &Topology, level: Level, list: &str) -> Option<CpuSet> {
    let permitted = topology
        .domains(level)
        .iter()
        .map(|domain| &domain.cpus & topology.allowed_cpus());
    let domains: Vec<CpuSet> = permitted.filter(|cpus| !cpus.is_empty()).collect();
    let indexes: CpuSet = list.parse().ok()?;
    indexes
        .iter()
        .map(|CpuId(index)| domains.get(index as usize))
        .collect()
}

fn number(variable: Lookup, name: &'static str) -> Result<Option<u32>, RankError> {
    variable(name)
        .map(|value| {
            value
                .trim()
                .parse()
                .map_err(|_| bad(variable, name, "a number"))
        })
        .transpose()
}

fn bad(variable: Lookup, name: &'static str, expected: &'static str) -> RankError {
    RankError::BadValue {
        variable: name,
        value: variable(name).unwrap_or_default(),
        expected,
    }
}

/// One entry of a list in which `4(x3),2` is 4, 4, 4, 2.
fn tasks_on_node(counts: &str, mut node: u32) -> Option<u32> {
    for entry in counts.split(',') {
        let (count, times) = entry
            .trim()
            .trim_end_matches(')')
            .split_once("(x")
            .unwrap_or((entry.trim(), "1"));
        match node.checked_sub(times.parse().ok()?) {
            Some(further) => node = further,
            None => return count.parse().ok(),
        }
    }
    None
}
