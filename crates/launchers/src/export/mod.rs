//! A plan in the words of other tools.

mod container;
mod rankfile;
mod shell;
mod srun;
mod systemd;

use std::collections::HashMap;
use std::fmt;

use pinfold_placement::{AssignedDevice, DeviceClass, Memory, Overview, Task};
use pinfold_topo_model::{CpuSet, ErrorKind, Topology};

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
    /// A line of OpenMP's variables for each rank: its [`thread_count`](crate::thread_count), and a
    /// place for each thread.
    OpenMp,
    /// A line of flags for each rank, for `docker run` or `podman run`.
    Docker,
    /// A line for each rank, with the properties of a systemd service.
    Systemd,
}

/// What [`export`] gives. It prints in whole lines, one rank at a time, so that writing it out
/// takes no memory for them. Whatever is meant for a shell is quoted.
pub struct Exported<'a> {
    /// The parts of the plan that the tool has no words for. Show these to the user.
    pub left_out: Vec<&'static str>,
    /// Whether it works only if the hosts have their real names.
    pub names_hosts: bool,
    text: Text<'a>,
}

/// Writes one format, which is known to have words for the plan.
type Text<'a> = Box<dyn Fn(&mut fmt::Formatter) -> fmt::Result + 'a>;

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
    /// The task with this rank lies outside the hosts.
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

/// A rank with its machine and its CPUs, which for an unbound task are all that it inherits.
#[derive(Clone, Copy)]
struct Seat<'a> {
    rank: u32,
    host: u32,
    /// What the rank gets, perhaps with the numbers of an equal host.
    task: &'a Task,
    topology: &'a Topology,
    cpus: &'a CpuSet,
}

impl<'a> Seat<'a> {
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

    /// Every rank's, in order.
    fn all(overview: &'a Overview<'a>) -> impl Iterator<Item = Self> {
        overview
            .ranks()
            .filter_map(|rank| Self::new(overview, rank))
    }

    /// Those of each pattern's first host.
    fn distinct(overview: &'a Overview<'a>) -> impl Iterator<Item = Self> {
        let tasks = overview.patterns.iter().flat_map(|pattern| &pattern.tasks);
        tasks.filter_map(|task| Self::new(overview, (task.rank, task.host, task)))
    }

    /// All the tasks of its host, by local rank.
    fn host_tasks<'o>(&self, overview: &'o Overview) -> impl Iterator<Item = &'o Task> + use<'o> {
        let (host, patterns) = (self.host, overview.patterns.iter());
        let pattern = patterns.filter(move |pattern| pattern.hosts.binary_search(&host).is_ok());
        pattern.flat_map(|pattern| pattern.tasks.iter().copied())
    }

    /// A description that stands for several hosts has the UUIDs of one of them at most.
    fn has_own_description(&self, overview: &Overview) -> bool {
        let hosts = overview.hosts.list();
        let machine = hosts[self.host as usize].machine;
        hosts.iter().filter(|host| host.machine == machine).count() == 1
    }
}

/// Something for every rank, of which equal hosts keep one copy.
struct BySeat<T> {
    /// The first host of each host's pattern.
    first_hosts: HashMap<u32, u32>,
    /// By that host and the local rank.
    values: HashMap<(u32, u32), T>,
}

impl<T> BySeat<T> {
    fn of(&self, seat: &Seat) -> Result<&T, fmt::Error> {
        let first = self.first_hosts.get(&seat.host).ok_or(fmt::Error)?;
        self.values
            .get(&(*first, seat.task.local_rank))
            .ok_or(fmt::Error)
    }
}

fn by_seat<'a, T>(
    overview: &'a Overview,
    mut make: impl FnMut(&Seat<'a>) -> Result<T, ExportError>,
) -> Result<BySeat<T>, ExportError> {
    let patterns = overview
        .patterns
        .iter()
        .filter_map(|pattern| Some((pattern, pattern.tasks.first()?.host)));
    let first_hosts =
        patterns.flat_map(|(pattern, first)| pattern.hosts.iter().map(move |&host| (host, first)));
    let values =
        Seat::distinct(overview).map(|seat| Ok(((seat.host, seat.task.local_rank), make(&seat)?)));
    Ok(BySeat {
        first_hosts: first_hosts.collect(),
        values: values.collect::<Result<_, _>>()?,
    })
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

/// As [`export`], for tasks that inherit an environment in which `inherited` looks up a variable.
/// Choices of NICs that are made there stay.
///
/// # Errors
/// As for [`export`].
pub fn export_in<'a>(
    overview: &'a Overview,
    format: ExportFormat,
    inherited: &'a dyn Fn(&str) -> Option<String>,
) -> Result<Exported<'a>, ExportError> {
    use ExportFormat::{Docker, Numactl, Oci, OpenMp, Rankfile, Srun, Systemd, Taskset};

    let is_allowed = |seat: Seat| seat.cpus.is_subset(seat.topology.allowed_cpus());
    let mut ranks = overview.ranks();
    if let Some((rank, ..)) = ranks.find(|&rank| !Seat::new(overview, rank).is_some_and(is_allowed))
    {
        return Err(ExportError::OtherHosts(rank));
    }
    let names_hosts = format == Srun && srun::distribution(overview).is_none();
    let text = match format {
        Srun => srun::flags(overview)?,
        Rankfile => rankfile::lines(overview),
        Numactl => shell::tool_lines(overview, inherited, shell::numactl)?,
        Taskset => shell::tool_lines(overview, inherited, |seat| Ok(shell::taskset(seat)))?,
        Oci => container::oci_list(overview)?,
        OpenMp => shell::openmp_lines(overview)?,
        Docker => container::docker_lines(overview)?,
        Systemd => shell::systemd_lines(overview)?,
    };

    let any = |has: &dyn Fn(Seat) -> bool| Seat::distinct(overview).any(has);
    let loses_policy = |memory: &Memory| match format {
        Rankfile | Taskset => memory.policy != Default::default(),
        Oci | Docker => !container::holds(memory.policy),
        Srun | Numactl | OpenMp | Systemd => false,
    };
    let without_variables = matches!(format, Srun | Rankfile);
    let loses_device = |seat: Seat, class| {
        let is_lost = |device: &AssignedDevice| match format {
            Oci | Docker => !container::can_pass(seat.topology, device.id()),
            _ => without_variables,
        };
        (seat.task.devices.iter()).any(|device| device.class() == class && is_lost(device))
    };
    let parts = [
        (
            "the memory policy",
            any(&|seat| loses_policy(&seat.task.memory)),
        ),
        (
            "the GPUs",
            any(&|seat| loses_device(seat, DeviceClass::Gpu)),
        ),
        (
            "the NICs",
            any(&|seat| loses_device(seat, DeviceClass::Nic)),
        ),
        (
            "the roles",
            without_variables && any(&|seat| !seat.task.roles.is_empty()),
        ),
    ];
    let left_out = parts
        .into_iter()
        .filter_map(|(part, lost)| lost.then_some(part))
        .collect();
    Ok(Exported {
        left_out,
        names_hosts,
        text,
    })
}

/// One word of a shell's command line.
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
    let words: Vec<String> = words
        .into_iter()
        .map(|word| quoted(word.as_ref()))
        .collect();
    words.join(" ") + "\n"
}
