//! A process's rank, from the variables that its launcher set.

mod binding;
mod flux;
mod gpus;
mod launcher;
mod torch;

use std::num::NonZeroU16;

use pinfold_topo_model::ErrorKind;

use self::binding::Binding;
pub use self::binding::CommonCpus;
pub use self::flux::{FluxJob, TaskMap};
pub use self::gpus::GpuBinding;
pub use self::launcher::Launcher;
use crate::variables::Lookup;

/// Why a process's rank cannot be read from its environment.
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
    /// `LOCAL_RANK` is 0, which under torchrun's `--virtual-local-rank` it is for every worker, and
    /// no other variable gives the real local rank.
    #[error(
        "torchrun's --virtual-local-rank may hide this worker's number on its host: leave that flag out, or give a --log-dir other than /dev/null"
    )]
    VirtualRank,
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
/// use pinfold::launchers::Launcher;
/// use pinfold_launchers::Rank;
///
/// let ranks = Rank::from_variables(|name| match name {
///     "MPI_LOCALRANKID" => Some("2".to_owned()),
///     "MPI_LOCALNRANKS" => Some("4".to_owned()),
///     _ => None,
/// })?;
/// assert_eq!((ranks[0].launcher, ranks[0].local_rank), (Launcher::Hydra, 2));
/// # Ok::<(), pinfold::launchers::RankError>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Rank {
    /// The launcher that started the process.
    pub launcher: Launcher,
    /// Its number on its host, below `local_tasks`.
    pub local_rank: u32,
    /// How many ranks the host has. Under Flux without a task map, this is the average, rounded up.
    pub local_tasks: NonZeroU16,
    /// Its number in the job, if the launcher says.
    pub rank: Option<u32>,
    /// How many ranks the job has, if the launcher says.
    pub tasks: Option<u32>,
    /// Which GPUs the launcher shows it.
    pub gpus: GpuBinding,
    /// Whether the variables say that the job's ranks run several programs.
    pub has_several_programs: bool,
    /// Whether `pinfold run --torch` started the process, and so has placed it already.
    pub is_placed: bool,
    binding: Binding,
}

impl Rank {
    /// The process's rank under each launcher that it runs under, innermost first. `variable` looks
    /// up an environment variable. The list is empty without a launcher, and in a Slurm batch
    /// script.
    ///
    /// # Errors
    /// If the innermost launcher's variables are incomplete or malformed, or a launcher that is
    /// not known has started several ranks.
    pub fn from_variables(
        variable: impl Fn(&str) -> Option<String>,
    ) -> Result<Vec<Self>, RankError> {
        Self::from_variables_with_flux(&FluxJob::default(), variable)
    }

    /// As [`from_variables`](Self::from_variables), with the facts that Flux's variables do not
    /// give.
    ///
    /// # Errors
    /// As for [`from_variables`](Self::from_variables), or if the task map lacks this rank.
    pub fn from_variables_with_flux(
        flux: &FluxJob,
        variable: impl Fn(&str) -> Option<String>,
    ) -> Result<Vec<Self>, RankError> {
        let variable = &|name: &str| variable(name).filter(|value| !value.trim().is_empty());
        let mut order = Launcher::INNERMOST_FIRST;
        if flux.runs_under_mpi(variable) {
            order.sort_by_key(|launcher| {
                Launcher::MPI.contains(launcher) || *launcher == Launcher::Slurm
            });
        }

        let (mut ranks, mut failure) = (Vec::<Self>::new(), None);
        for launcher in order.into_iter().rev() {
            let found = Self::of_launcher(launcher, flux, variable);
            if (ranks.first()).is_some_and(|outer| outer.is_copied_to(launcher, &found, variable)) {
                continue;
            }
            match found {
                Ok(None) => {}
                Ok(Some(rank)) => {
                    ranks.insert(0, rank);
                    failure = None;
                }
                Err(error) => failure = Some(error),
            }
        }
        if ranks.is_empty() {
            failure = failure.or_else(|| unknown_launcher(variable));
        }
        failure.map_or(Ok(ranks), Err)
    }

    /// Whether the launcher `inner` is not running, and a script has only copied this rank's
    /// numbers into its variables, as in `LOCAL_RANK=$SLURM_LOCALID`. `found` is the rank that
    /// those variables give.
    fn is_copied_to(
        &self,
        inner: Launcher,
        found: &Result<Option<Self>, RankError>,
        variable: Lookup,
    ) -> bool {
        let local_rank = number(variable, inner.variables()[0]);
        // Where each rank sees one GPU, scripts set LOCAL_RANK=0 for all of them.
        let may_be_fixed_at_zero = inner == Launcher::Torchrun && local_rank == Ok(Some(0));
        let adds_nothing = match found {
            Ok(Some(rank)) => {
                (rank.local_rank, rank.local_tasks) == (self.local_rank, self.local_tasks)
                    || rank.local_tasks.get() == 1
            }
            _ => matches!(found, Err(RankError::Missing { .. })),
        };
        adds_nothing
            && may_be_copied(inner, variable)
            && (may_be_fixed_at_zero || local_rank == Ok(Some(self.local_rank)))
    }

    /// The rank that one launcher's variables give, or `None` if that launcher has not set them.
    fn of_launcher(
        launcher: Launcher,
        flux: &FluxJob,
        variable: Lookup,
    ) -> Result<Option<Self>, RankError> {
        // From version 3 on, MVAPICH's names start with MVP.
        let renamed = |name: &str| variable(&format!("MVP{}", name.strip_prefix("MV2")?));
        let variable = &|name: &str| variable(name).or_else(|| renamed(name));
        let [local_name, count_name, rank_name, size_name] = launcher.variables();
        let Some(mut local_rank) = number(variable, local_name)? else {
            return Ok(None);
        };
        let is_present = match launcher {
            Launcher::Torchrun => !torch::is_deepspeed(variable),
            Launcher::DeepSpeed => torch::is_deepspeed(variable),
            Launcher::Slurm => {
                // A batch script has `SLURM_LOCALID=0` too, but none of a step's variables.
                let of_steps = [count_name, "SLURM_STEP_ID", "SLURM_STEPID"];
                local_rank > 0 || of_steps.into_iter().any(|name| variable(name).is_some())
            }
            _ => true,
        };
        if !is_present {
            return Ok(None);
        }

        let count = local_count(launcher, flux, variable)?;
        let expected = "a count that gives this host from 1 to 65535 tasks";
        let local_tasks = u16::try_from(count).ok().and_then(NonZeroU16::new);
        let local_tasks = local_tasks.ok_or_else(|| bad_value(variable, count_name, expected))?;
        if launcher == Launcher::Torchrun && local_rank == 0 {
            local_rank = torch::real_local_rank(count, variable)?;
        }
        if local_rank >= count {
            let expected = "below the number of this host's tasks";
            return Err(bad_value(variable, local_name, expected));
        }
        let programs = || number(variable, "OMPI_NUM_APP_CTX");
        Ok(Some(Self {
            launcher,
            local_rank,
            local_tasks,
            rank: number(variable, rank_name)?,
            tasks: number(variable, size_name)?,
            gpus: GpuBinding::of(launcher, count, variable),
            has_several_programs: launcher == Launcher::OpenMpi && programs()? > Some(1),
            is_placed: launcher == Launcher::Torchrun && torch::is_pinfold(variable),
            binding: Binding::of(launcher, variable),
        }))
    }
}

/// An error if PMI's variables show a job of several ranks that no known launcher has started.
fn unknown_launcher(variable: Lookup) -> Option<RankError> {
    let mut names = ["PMI_RANK", "PMIX_RANK", "PMI_ID"].into_iter();
    let present = names.find(|name| variable(name).is_some())?;
    let has_others = variable("PMI_SIZE").is_none_or(|size| size != "1");
    let missing = "LOCAL_RANK";
    has_others.then_some(RankError::Missing { present, missing })
}

/// Whether a job script may have set this launcher's variables. Scripts often copy srun's numbers
/// into the variables that a library reads, as in `LOCAL_RANK=$SLURM_LOCALID`.
fn may_be_copied(launcher: Launcher, variable: Lookup) -> bool {
    match launcher {
        Launcher::Torchrun => !torch::is_torchrun(variable) && !torch::is_pinfold(variable),
        Launcher::DeepSpeed | Launcher::Mvapich => true,
        _ => false,
    }
}

/// How many ranks this host has.
fn local_count(launcher: Launcher, flux: &FluxJob, variable: Lookup) -> Result<u32, RankError> {
    let [present, count_name, rank_name, size_name] = launcher.variables();
    let missing = |missing| RankError::Missing { present, missing };
    let needed = |name| number(variable, name)?.ok_or(missing(name));
    match (launcher, &flux.task_map) {
        (Launcher::Slurm, _) => {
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
                bad_value(variable, name, "a list such as 4(x3),2 that has this node")
            })
        }
        (Launcher::Flux, Some(map)) => map
            .tasks_on_host_of(needed(rank_name)?)
            .ok_or_else(|| bad_value(variable, rank_name, "a rank of the job's task map")),
        (Launcher::Flux, None) => Ok(needed(size_name)?.div_ceil(needed(count_name)?.max(1))),
        _ => needed(count_name),
    }
}

fn number(variable: Lookup, name: &'static str) -> Result<Option<u32>, RankError> {
    let number = variable(name).map(|value| value.trim().parse()).transpose();
    number.map_err(|_| bad_value(variable, name, "a number"))
}

fn bad_value(variable: Lookup, name: &'static str, expected: &'static str) -> RankError {
    RankError::BadValue {
        variable: name,
        value: variable(name).unwrap_or_default(),
        expected,
    }
}

/// The count for this node in one of Slurm's lists, where `4(x3),2` stands for 4, 4, 4, 2.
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
