//! The flags that describe a job.

use std::collections::BTreeSet;
use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use pinfold::job::{Binding, Distribution, GpuVisibility, HostOrder, MemoryRequest, Runs};
use pinfold::launchers::SlurmSite;
use pinfold::machine::PciAddress;
use pinfold::plan::Reason;
use pinfold::settings::Verbosity;
use pinfold::{
    ByteSize, JobSpec, Launch, Level, Location, NodeSet, Plan, Refusal, SeeGpus, Task, Topology,
};

use crate::arena_flags::ArenaFlags;
use crate::counts;
use crate::error::{Error, Result, note};
use crate::request::{Request, read_named};

/// The flags that would move tasks from where a launcher's flags put them.
const MOVING: [&str; 20] = [
    "job",
    "tasks",
    "tasks_per_host",
    "host_order",
    "cores",
    "cpus",
    "millicpus",
    "whole_cores",
    "smt",
    "distribute",
    "bind",
    "within",
    "reserve",
    "cpu_list",
    "gpus",
    "require_linked",
    "nics",
    "require_one",
    "prefer_one",
    "oversubscribe",
];

#[derive(Clone, clap::Args)]
#[command(next_help_heading = "Job")]
pub(crate) struct JobArgs {
    /// Read the job from a TOML or JSON file; flags override it
    #[arg(long, value_name = "FILE")]
    job: Option<PathBuf>,
    /// Place the job as Slurm's srun would with these flags
    #[arg(long, value_name = "FLAGS", allow_hyphen_values = true, conflicts_with = "mpirun", conflicts_with_all = MOVING)]
    srun: Option<String>,
    /// The site's slurm.conf, or the output of scontrol show config [default: Slurm's defaults]
    #[arg(long, value_name = "FILE", requires = "srun")]
    slurm_conf: Option<PathBuf>,
    /// The site's gres.conf, which says which cores are near each GPU [default: as the machine says]
    #[arg(long, value_name = "FILE", requires = "srun")]
    gres_conf: Option<PathBuf>,
    /// Place the job as Open MPI's mpirun would with these flags
    #[arg(long, value_name = "FLAGS", allow_hyphen_values = true, conflicts_with_all = MOVING)]
    mpirun: Option<String>,
    /// Ranks in all
    #[arg(short = 'n', long, value_name = "N")]
    tasks: Option<u32>,
    /// Each host's tasks, such as 8 or 4*3,2; with -n, the most that each takes
    #[arg(long, value_name = "N,...")]
    tasks_per_host: Option<Runs>,
    /// The order in which hosts get ranks: block, cyclic, plane=N or each rank's host [default: block]
    #[arg(long, value_name = "ORDER")]
    host_order: Option<HostOrder>,
    /// Whole cores per task [default: share out the machine]
    #[arg(short = 'c', long, value_name = "N", conflicts_with = "cpus", value_parser = counts::cpus)]
    cores: Option<u32>,
    /// Hardware threads per task
    #[arg(long, value_name = "N", value_parser = counts::cpus)]
    cpus: Option<u32>,
    /// Thousandths of a CPU per task, on the CPUs that no job holds
    #[arg(long, value_name = "N", conflicts_with_all = ["cores", "cpus", "cpu_list"])]
    millicpus: Option<u32>,
    /// A quota on each task's CPU time, in thousandths of a CPU; needs --cgroup
    #[arg(long, value_name = "N")]
    max_millicpus: Option<u32>,
    /// Never share a core; threads that --cpus leaves over stay idle
    #[arg(long)]
    whole_cores: bool,
    /// Use at most N threads of a core
    #[arg(long, value_name = "N")]
    smt: Option<u32>,
    /// pack, spread, or LEVEL=block|cyclic|fcyclic,... [default: pack]
    #[arg(long, value_name = "HOW")]
    distribute: Option<Distribution>,
    /// Widen each task to this level: none, thread, core, l2, l3, numa, package or board
    #[arg(long, value_name = "LEVEL")]
    bind: Option<Binding>,
    /// Use only these CPUs: a cpulist or a location such as package:1
    #[arg(long, value_name = "SET")]
    within: Option<Location>,
    /// Never use these CPUs
    #[arg(long, value_name = "SET")]
    reserve: Option<Location>,
    /// Each task's CPUs by local rank, such as 0-3/8,10/core:7
    #[arg(long, value_name = "SET/...", value_delimiter = '/')]
    cpu_list: Vec<Location>,
    /// Memory per task, counted against its nodes, such as 4G
    #[arg(long, value_name = "SIZE")]
    memory: Option<ByteSize>,
    /// Memory in huge pages per task, counted against its nodes' pools
    #[arg(long, value_name = "SIZE")]
    huge_memory: Option<ByteSize>,
    /// The size of those pages [default: 2M]
    #[arg(long, value_name = "SIZE")]
    huge_page_size: Option<ByteSize>,
    /// first-touch, local, bind, prefer, interleave or weighted; NODES is a list, all, or a kind
    /// such as hbm [default: first-touch, and the task's own nodes]
    #[arg(long, value_name = "POLICY[:NODES]")]
    mem_policy: Option<MemoryRequest>,
    /// The policy's nodes by local rank, such as 0/1/2-3
    #[arg(long, value_name = "NODES/...", value_delimiter = '/')]
    node_list: Vec<NodeSet>,
    /// GPUs per task, which gets the CPUs and memory nearest to them [without -n: a task per GPU]
    #[arg(long, value_name = "N", value_parser = counts::gpus)]
    gpus: Option<u32>,
    /// Refuse the job unless its GPUs are linked, as by NVLink or xGMI
    #[arg(long)]
    require_linked: bool,
    /// NICs per task, the nearest to its GPUs
    #[arg(long, value_name = "N")]
    nics: Option<u32>,
    /// own: a task sees only its GPUs; all: it sees every one, and rank r sits beside GPU r
    /// [default: own, or all under torchrun]
    #[arg(long, value_name = "own|all")]
    gpu_visibility: Option<GpuVisibility>,
    /// Say which CPUs a device is local to, where the firmware does not
    #[arg(long, value_name = "PCI=SET", value_parser = assignment::<PciAddress, Location>)]
    device_near: Vec<(PciAddress, Location)>,
    /// Let tasks share devices when there are too few
    #[arg(long)]
    share_devices: bool,
    /// Carve N cores, or CPUs with --cpus, out of each task's share and name them
    #[arg(long, value_name = "NAME=N", value_parser = assignment::<String, u32>)]
    role: Vec<(String, u32)>,
    /// Keep the job in one domain of this level, such as numa or l3, or refuse it
    #[arg(long, value_name = "LEVEL")]
    require_one: Option<Level>,
    /// Keep the job in one domain of this level if one has room
    #[arg(long, value_name = "LEVEL")]
    prefer_one: Option<Level>,
    /// Let tasks share CPUs when there are too few
    #[arg(long)]
    oversubscribe: bool,
    /// Go on without what cannot be had, and say what was dropped
    #[arg(long)]
    best_effort: bool,
    #[command(flatten)]
    arenas: ArenaFlags,
}

impl JobArgs {
    /// A launcher's flags or a job file, if there is either, under our own flags.
    pub(crate) fn request(self) -> Result<Request> {
        self.request_in(|name| std::env::var(name).ok())
    }

    /// The same where `variable` looks up srun's variables.
    pub(crate) fn request_in(self, variable: impl Fn(&str) -> Option<String>) -> Result<Request> {
        let launch = match (&self.srun, &self.mpirun, &self.job) {
            (Some(flags), ..) => Launch::srun_at(&self.site()?, flags, variable, read_named),
            (_, Some(flags), _) => Launch::mpirun(flags, read_named),
            (.., Some(path)) => {
                let job = JobSpec::parse(&read_text(path, MAX_JOB_FILE)?)
                    .map_err(|error| Error::file(path, error))?;
                return self.own(job);
            }
            _ => return self.own(JobSpec::default()),
        };
        Ok(Request::Launch(
            launch.map_err(Error::input)?.into(),
            self.into(),
        ))
    }

    fn site(&self) -> Result<SlurmSite> {
        let settings = crate::settings::get();
        let slurm_conf = self.slurm_conf.as_ref().or(settings.slurm_conf.as_ref());
        let gres_conf = self.gres_conf.as_ref().or(settings.gres_conf.as_ref());
        let [slurm_conf, gres_conf] =
            [slurm_conf, gres_conf].map(|path| Some(path?.to_string_lossy()));
        SlurmSite::read(slurm_conf.as_deref(), gres_conf.as_deref(), read_named)
            .map_err(Error::input)
    }

    /// Settings give defaults to our own jobs only: a launcher has its own.
    fn own(self, job: JobSpec) -> Result<Request> {
        let mut job = self.over(job)?;
        crate::settings::get().fill_in(&mut job);
        job.validate().map_err(Error::input)?;
        Ok(Request::Own(job.into()))
    }

    /// `job` as the flags change it.
    pub(crate) fn over(self, mut job: JobSpec) -> Result<JobSpec> {
        // A flag that sizes the tasks replaces whichever way the file did.
        if self.cores.or(self.cpus).or(self.millicpus).is_some() || !self.cpu_list.is_empty() {
            (job.cores, job.cpus, job.cpu_list) = (self.cores, self.cpus, self.cpu_list);
            job.millicpus = self.millicpus;
        }
        job.max_millicpus = self.max_millicpus.or(job.max_millicpus);
        job.tasks = self.tasks.or(job.tasks);
        job.tasks_per_host = self.tasks_per_host.unwrap_or(job.tasks_per_host);
        job.host_order = self.host_order.unwrap_or(job.host_order);
        job.whole_cores |= self.whole_cores;
        job.smt = self.smt.or(job.smt);
        job.distribute = self.distribute.unwrap_or(job.distribute);
        job.bind = self.bind.or(job.bind);
        job.within = self.within.or(job.within);
        job.reserve = self.reserve.or(job.reserve);
        job.memory = self.memory.or(job.memory);
        job.huge_memory = self.huge_memory.or(job.huge_memory);
        job.huge_page_size = self.huge_page_size.or(job.huge_page_size);
        if self.mem_policy.is_some() {
            (job.mem_policy, job.node_list) = (self.mem_policy, Vec::new());
        }
        if !self.node_list.is_empty() {
            job.node_list = self.node_list;
        }
        job.gpus = self.gpus.or(job.gpus);
        job.require_linked |= self.require_linked;
        job.nics = self.nics.or(job.nics);
        job.gpu_visibility = self.gpu_visibility.or(job.gpu_visibility);
        job.device_near.extend(self.device_near);
        job.share_devices |= self.share_devices;
        let mut named = BTreeSet::new();
        if let Some((role, _)) = self.role.iter().find(|(role, _)| !named.insert(role)) {
            return Err(Error::input(format!("--role names {role:?} twice")));
        }
        job.roles.extend(self.role);
        job.require_one = self.require_one.or(job.require_one);
        job.prefer_one = self.prefer_one.or(job.prefer_one);
        job.oversubscribe |= self.oversubscribe;
        job.best_effort |= self.best_effort;
        self.arenas.apply(&mut job)?;
        job.validate().map_err(Error::input)?;
        Ok(job)
    }
}

fn assignment<K, V>(text: &str) -> Result<(K, V), String>
where
    K: FromStr<Err: Display>,
    V: FromStr<Err: Display>,
{
    let (key, value) = text.split_once('=').ok_or("it needs an equals sign")?;
    let key = key.trim().parse().map_err(|error| format!("{error}"))?;
    Ok((
        key,
        value.trim().parse().map_err(|error| format!("{error}"))?,
    ))
}

/// Limits a job to the GPUs that this process's environment leaves visible.
pub(crate) fn see_gpus(job: &mut JobSpec, topology: &Topology) -> Result<()> {
    job.see_gpus(topology, |name| std::env::var(name).ok())
        .map_err(Error::input)
}

pub(crate) const MAX_JOB_FILE: ByteSize = ByteSize::mib(16);

/// Reads a text file of at most `limit`, which may be a pipe.
pub(crate) fn read_text(path: &Path, limit: ByteSize) -> Result<String> {
    pinfold::read_text(path, limit).map_err(|error| Error::file(path, error))
}

/// Tells the user where a plan departs from its job.
pub(crate) fn show_notes(plan: &Plan) {
    plan.notes.iter().for_each(note);
}

/// Tells the user how many tasks there are, if only the machine's GPUs decided that.
pub(crate) fn show_task_count(plan: &Plan) {
    let job = &plan.job;
    let is_counted =
        job.tasks.is_some() || job.tasks_per_host != Runs::default() || !job.cpu_list.is_empty();
    if let (Some(gpus), false) = (job.gpus, is_counted) {
        let tasks = plan.tasks.len();
        let [s, gs] = [tasks, gpus as usize].map(|count| if count == 1 { "" } else { "s" });
        crate::settings::tell(
            Verbosity::Normal,
            format_args!(
                "starting {tasks} task{s} with {gpus} GPU{gs} each; -n sets the number of tasks"
            ),
        );
    }
}

/// Tells a user who asked for it where a task is.
pub(crate) fn show_place(task: &Task) {
    let cpus = task
        .cpus
        .as_ref()
        .map_or_else(|| "unbound".to_owned(), |cpus| format!("CPUs {cpus}"));
    let devices: String = task
        .devices
        .iter()
        .map(|device| format!(", {}", device.id()))
        .collect();
    crate::settings::tell(
        Verbosity::Verbose,
        format_args!(
            "rank {}: {cpus}, memory {}{devices}",
            task.rank, task.memory
        ),
    );
}

impl From<Refusal> for Error {
    fn from(refusal: Refusal) -> Self {
        match *refusal.reason {
            Reason::Invalid(_) | Reason::NoSuchLocation { .. } => Self::input(refusal),
            _ => Self::refused(refusal),
        }
    }
}
