//! Writes a plan as the flags, files and variables of other tools.

mod container;
mod rankfile;
mod shell;
mod srun;
mod systemd;

use std::collections::HashMap;
use std::fmt;

use pinfold_placement::{AssignedDevice, DeviceClass, Memory, Overview, Task};
use pinfold_topo_model::{CpuSet, ErrorKind, Topology};

use crate::threads::{NUM_THREADS, thread_count};
use crate::variables::Variables;

/// The tool that a plan is [exported](export) for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ExportFormat {
    /// One line of `srun` flags, for a step that has whole hosts.
    Srun,
    /// An Open MPI rankfile, under a comment with the flags that it needs.
    Rankfile,
    /// A line for each rank, to put before its command.
    Numactl,
    /// As `Numactl`, without the memory policy.
    Taskset,
    /// A JSON list with each rank's part of an OCI runtime's configuration.
    Oci,
    /// A line of OpenMP's variables for each rank: its [`thread_count`], and a
    /// place for each thread.
    OpenMp,
    /// A line of flags for each rank, for `docker run` or `podman run`.
    Docker,
    /// A line for each rank, with the properties of a systemd service.
    Systemd,
}

/// The result of [`export`]. `Display` writes it one rank at a time, so even a large job is never
/// held in memory as text. Words that are meant for a shell are quoted.
pub struct Exported<'a> {
    /// The parts of the plan that the format cannot express, such as "the GPUs". Show these to the
    /// user.
    pub left_out: Vec<&'static str>,
    /// Whether the text lists hosts by name, and so works only if the plan has their real names.
    pub names_hosts: bool,
    text: Printer<'a>,
}

/// Writes the export. All checks against the plan have passed by the time that it is made.
type Printer<'a> = Box<dyn Fn(&mut fmt::Formatter) -> fmt::Result + 'a>;

impl fmt::Display for Exported<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (self.text)(f)
    }
}

impl fmt::Debug for Exported<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Exported")
            .field("left_out", &self.left_out)
            .finish_non_exhaustive()
    }
}

/// Why a plan cannot be exported.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum ExportError {
    /// The task with this rank is on a host or on CPUs that these hosts do not have.
    #[error("the plan is not for these hosts: they have no place for rank {0}")]
    OtherHosts(u32),
    /// Two tasks with one local rank are placed differently.
    #[error(
        "srun applies one list of masks on every host, and ranks {0} and {1} need different ones: run `pinfold exec` under srun instead"
    )]
    HostsDiffer(u32, u32),
    /// A rank's GPUs have no index, and their UUIDs are unknown or those of another host.
    #[error(
        "under MIG, rank {0}'s GPUs can be named only by their own host's UUIDs: run `pinfold exec` there instead"
    )]
    UnknownUuids(u32),
    /// The tool has no such memory policy.
    #[error("{tool} cannot set the memory policy {memory}: run `pinfold exec` instead")]
    Policy {
        /// The tool.
        tool: &'static str,
        /// The policy.
        memory: Memory,
    },
}

impl ExportError {
    /// What a caller can do about it.
    pub fn kind(&self) -> ErrorKind {
        match self {
            Self::OtherHosts(_) => ErrorKind::InvalidInput,
            _ => ErrorKind::Unsupported,
        }
    }
}

/// One rank of the plan, with its host's topology and its CPUs. An unbound rank has all of the
/// inherited CPUs.
#[derive(Clone, Copy)]
struct PlacedRank<'a> {
    rank: u32,
    host: u32,
    /// The rank's placement. It may be stored for an equal host, so use `rank` and `host` above and
    /// not the task's own.
    task: &'a Task,
    topology: &'a Topology,
    cpus: &'a CpuSet,
}

impl<'a> PlacedRank<'a> {
    fn new(overview: &Overview<'a>, (rank, host, task): (u32, u32, &'a Task)) -> Option<Self> {
        let topology = overview.hosts.topology(host)?;
        let cpus = task.cpus.as_ref().unwrap_or(topology.inherited_cpus());
        Some(Self {
            rank,
            host,
            task,
            topology,
            cpus,
        })
    }

    /// Every rank, in ascending order.
    fn all(overview: &'a Overview<'a>) -> impl Iterator<Item = Self> {
        overview
            .ranks()
            .filter_map(|rank| Self::new(overview, rank))
    }

    /// The ranks of each pattern's first host. The other hosts of a pattern repeat them.
    fn of_first_hosts(overview: &'a Overview<'a>) -> impl Iterator<Item = Self> {
        let tasks = overview.patterns.iter().flat_map(|pattern| &pattern.tasks);
        tasks.filter_map(|task| Self::new(overview, (task.rank, task.host, task)))
    }

    /// All the tasks of its host, by local rank.
    fn host_tasks<'o>(&self, overview: &'o Overview) -> impl Iterator<Item = &'o Task> + use<'o> {
        let (host, patterns) = (self.host, overview.patterns.iter());
        let pattern = patterns.filter(move |pattern| pattern.hosts.binary_search(&host).is_ok());
        pattern.flat_map(|pattern| pattern.tasks.iter().copied())
    }

    /// Sets `OMP_NUM_THREADS` if the job has a CPU quota, which an OpenMP runtime would not notice.
    fn limit_threads(&self, overview: &Overview, out: &mut Variables) {
        let (job, host_tasks) = (overview.job, self.host_tasks(overview));
        if job.max_millicpus.is_some() {
            let threads = thread_count(self.topology, job, self.task, host_tasks);
            out.set(NUM_THREADS, threads);
        }
    }

    /// Whether no other host shares this host's topology. A shared topology has the GPU UUIDs of
    /// one host at most, so they cannot be exported.
    fn has_own_topology(&self, overview: &Overview) -> bool {
        let hosts = overview.hosts.list();
        let machine = hosts[self.host as usize].machine;
        hosts.iter().filter(|host| host.machine == machine).count() == 1
    }
}

/// A value for every rank. Hosts of one pattern share their values.
struct PerRank<T> {
    /// The first host of each host's pattern.
    first_hosts: HashMap<u32, u32>,
    /// Keyed by that first host and the local rank.
    values: HashMap<(u32, u32), T>,
}

impl<T> PerRank<T> {
    fn new<'a>(
        overview: &'a Overview,
        mut make: impl FnMut(&PlacedRank<'a>) -> Result<T, ExportError>,
    ) -> Result<Self, ExportError> {
        let (mut first_hosts, mut values) = (HashMap::new(), HashMap::new());
        for pattern in &overview.patterns {
            if let Some(first) = pattern.tasks.first() {
                first_hosts.extend(pattern.hosts.iter().map(|&host| (host, first.host)));
            }
        }
        for placed in PlacedRank::of_first_hosts(overview) {
            values.insert((placed.host, placed.task.local_rank), make(&placed)?);
        }
        Ok(Self {
            first_hosts,
            values,
        })
    }

    fn of(&self, placed: &PlacedRank) -> Result<&T, fmt::Error> {
        let first = self.first_hosts.get(&placed.host).ok_or(fmt::Error)?;
        let value = self.values.get(&(*first, placed.task.local_rank));
        value.ok_or(fmt::Error)
    }
}

/// Writes a plan so that another tool can carry it out.
///
/// ```
/// use pinfold::launchers::{ExportFormat, export};
/// use pinfold::{JobSpec, Topology, plan};
///
/// let machine = Topology::from_synthetic("pack:2 core:4 pu:1")?;
/// let plan = plan(&machine, &JobSpec::tasks(2))?;
/// let text = export(&plan.overview(&machine), ExportFormat::Taskset)?.to_string();
/// assert_eq!(text, "taskset --cpu-list 0-3\ntaskset --cpu-list 4-7\n");
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
///
/// # Errors
/// If the tool would place the tasks otherwise than the plan does.
pub fn export<'a>(
    overview: &'a Overview,
    format: ExportFormat,
) -> Result<Exported<'a>, ExportError> {
    export_in(overview, format, &|_| None)
}

/// As [`export`], for tasks that inherit an environment. `inherited` looks up one of its variables.
/// A choice of NICs that the user has made there, such as `NCCL_IB_HCA`, is kept.
///
/// # Errors
/// As for [`export`].
pub fn export_in<'a>(
    overview: &'a Overview,
    format: ExportFormat,
    inherited: &'a dyn Fn(&str) -> Option<String>,
) -> Result<Exported<'a>, ExportError> {
    use ExportFormat::{Docker, Numactl, Oci, OpenMp, Rankfile, Srun, Systemd, Taskset};

    let is_allowed = |placed: PlacedRank| placed.cpus.is_subset(placed.topology.allowed_cpus());
    let mut ranks = overview.ranks();
    if let Some((rank, ..)) =
        ranks.find(|&rank| !PlacedRank::new(overview, rank).is_some_and(is_allowed))
    {
        return Err(ExportError::OtherHosts(rank));
    }
    let names_hosts = format == Srun && srun::distribution(overview).is_none();
    let text = match format {
        Srun => srun::flags(overview)?,
        Rankfile => rankfile::lines(overview),
        Numactl => shell::tool_lines(overview, inherited, shell::numactl)?,
        Taskset => shell::tool_lines(overview, inherited, |placed| Ok(shell::taskset(placed)))?,
        Oci => container::oci_list(overview)?,
        OpenMp => shell::openmp_lines(overview)?,
        Docker => container::docker_lines(overview)?,
        Systemd => shell::systemd_lines(overview)?,
    };
    Ok(Exported {
        left_out: left_out(overview, format),
        names_hosts,
        text,
    })
}

/// Names the parts of the plan that a format cannot express.
fn left_out(overview: &Overview, format: ExportFormat) -> Vec<&'static str> {
    use ExportFormat::{Docker, Numactl, Oci, OpenMp, Rankfile, Srun, Systemd, Taskset};

    let ranks = || PlacedRank::of_first_hosts(overview);
    let loses_policy = ranks().any(|placed| match format {
        Rankfile | Taskset | OpenMp => placed.task.memory.policy != Default::default(),
        Oci | Docker => !container::supports_policy(placed.task.memory.policy),
        Srun | Numactl | Systemd => false,
    });
    let without_variables = matches!(format, Srun | Rankfile | OpenMp);
    let loses_device = |placed: PlacedRank, class| {
        let is_lost = |device: &AssignedDevice| match format {
            Oci | Docker => !container::can_pass(placed.topology, device.id()),
            _ => without_variables,
        };
        (placed.task.devices.iter()).any(|device| device.class() == class && is_lost(device))
    };
    let loses = |class| ranks().any(|placed| loses_device(placed, class));
    let loses_roles = without_variables && ranks().any(|placed| !placed.task.roles.is_empty());
    let job = overview.job;
    let loses_quota = job.max_millicpus.is_some() && !matches!(format, Oci | Docker | Systemd);
    let parts = [
        loses_policy.then_some("the memory policy"),
        loses(DeviceClass::Gpu).then_some("the GPUs"),
        loses(DeviceClass::Nic).then_some("the NICs"),
        loses_roles.then_some("the roles"),
        loses_quota.then_some("the CPU quota"),
        job.arenas.is_some().then_some("the arenas"),
        job.banks.is_some().then_some("the banks"),
    ];
    parts.into_iter().flatten().collect()
}

/// Quotes a word for the shell, if it needs that.
fn quoted(word: &str) -> String {
    // `shlex` would also quote the commas and equals signs that nearly every word here has.
    let is_plain = |letter: char| letter.is_ascii_alphanumeric() || "-_.,:=/+@%".contains(letter);
    if !word.is_empty() && word.chars().all(is_plain) {
        word.to_owned()
    } else {
        format!("'{}'", word.replace('\'', r"'\''"))
    }
}

fn command_line(words: impl IntoIterator<Item: AsRef<str>>) -> String {
    let words = words.into_iter().map(|word| quoted(word.as_ref()));
    Vec::from_iter(words).join(" ") + "\n"
}
