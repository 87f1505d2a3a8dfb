//! How many threads a task should compute on, and the variables that say so.
//!
//! OpenBLAS, MKL and BLIS all fall back on `OMP_NUM_THREADS`, so their own variables are not set.
//! Those would override an `OMP_NUM_THREADS` that the user sets later.

use std::collections::{BTreeMap, HashMap};

use pinfold_placement::{JobSpec, Task};
use pinfold_topo_model::{CpuId, CpuSet, Level, Topology};

use crate::variables::{Lookup, Variables, assignments, comma_list};

pub(crate) const NUM_THREADS: &str = "OMP_NUM_THREADS";
const PLACES: &str = "OMP_PLACES";
const PROC_BIND: &str = "OMP_PROC_BIND";
const GNU_PLACES: &str = "GOMP_CPU_AFFINITY";
const INTEL_PLACES: &str = "KMP_AFFINITY";
/// Lists what pinfold has set, as in `OMP_NUM_THREADS=4`, so that a nested job can tell those
/// values from the user's.
const SET_BY_PINFOLD: &str = "PINFOLD_OPENMP";

/// Which of OpenMP's variables a task gets. A variable that the user has set is never changed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum OpenMp {
    /// The thread count, but only under a CPU quota or with roles, where a program would count
    /// wrongly by itself. It is not always set, because a task that is a launcher would pass its
    /// whole count on to each of its ranks.
    #[default]
    AsNeeded,
    /// The thread count.
    Count,
    /// The count, and a place for each thread. A runtime then pins the main thread to the first
    /// place, and every thread and process that the program starts later inherits that.
    Pin,
}

impl OpenMp {
    /// Every variable that [`thread_variables`] and [`openmp_pins`] look up.
    pub const VARIABLES: [&str; 6] = [
        NUM_THREADS,
        PLACES,
        PROC_BIND,
        GNU_PLACES,
        INTEL_PLACES,
        SET_BY_PINFOLD,
    ];
}

/// How many threads `task` should compute on. `host_tasks` are all the job's tasks on its host.
///
/// The count is one thread for each of the task's cores, or for each CPU if the job is sized in
/// CPUs. Cores that belong to roles do not count. Tasks that are bound to the same CPUs divide
/// them. A host's tasks together stay within the cgroup's CPU quota, and each stays within the
/// job's `max_millicpus`. The count is never 0.
///
/// ```
/// use pinfold::launchers::thread_count;
/// use pinfold::{JobSpec, Topology, plan};
///
/// let machine = Topology::from_synthetic("pack:2 core:4 pu:2")?;
/// let plan = plan(&machine, &JobSpec::tasks(2))?;
/// assert_eq!(thread_count(&machine, &plan.job, &plan.tasks[0], &plan.tasks), 4);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub fn thread_count<'a>(
    topology: &'a Topology,
    job: &JobSpec,
    task: &'a Task,
    host_tasks: impl IntoIterator<Item = &'a Task>,
) -> u32 {
    Team::of(topology, job, task, host_tasks, None).threads
}

/// The variables of OpenMP that `task` gets, by the rule of [`thread_count`].
///
/// `inherited` looks up a variable of the environment that the task would otherwise have. A value
/// that an outer pinfold job has set there is computed again for this task.
pub fn thread_variables<'a>(
    topology: &'a Topology,
    job: &JobSpec,
    task: &'a Task,
    host_tasks: impl IntoIterator<Item = &'a Task>,
    openmp: OpenMp,
    inherited: impl Fn(&str) -> Option<String>,
) -> Variables {
    let inherited = &|name: &str| inherited(name).filter(|value| !value.trim().is_empty());
    let outer = |name| of_outer_job(name, inherited);
    let openmp = openmp.max(
        match (outer(NUM_THREADS), outer(PLACES).or(outer(PROC_BIND))) {
            (_, Some(_)) => OpenMp::Pin,
            (Some(_), None) => OpenMp::Count,
            (None, None) => OpenMp::AsNeeded,
        },
    );
    // With roles, always set the count. A program would otherwise start threads for the roles'
    // cores too.
    let openmp = match task.roles.is_empty() {
        true => openmp,
        false => openmp.max(OpenMp::Count),
    };
    let mut out = Variables::default();
    if openmp == OpenMp::AsNeeded && topology.cpu_quota().is_none() && job.max_millicpus.is_none() {
        return out;
    }

    let outer_threads = outer(NUM_THREADS).and_then(|count| count.parse().ok());
    let team = Team::of(topology, job, task, host_tasks, outer_threads);
    let has_places = inherited(GNU_PLACES).or(inherited(INTEL_PLACES)).is_some();
    out.set = team.variables(topology, job);
    out.set.retain(|name, _| {
        let is_wanted = match name.as_str() {
            NUM_THREADS => openmp > OpenMp::AsNeeded || team.is_throttled,
            _ => openmp == OpenMp::Pin && !has_places,
        };
        is_wanted && (inherited(name).is_none() || of_outer_job(name, inherited).is_some())
    });
    if !out.set.is_empty() {
        out.set(
            SET_BY_PINFOLD,
            Vec::from_iter(assignments(&out.set)).join(" "),
        );
    }
    out
}

/// A variable's value, if an outer pinfold job set it and nobody has changed it since.
fn of_outer_job(name: &str, inherited: Lookup) -> Option<String> {
    let (value, ours) = (inherited(name)?, inherited(SET_BY_PINFOLD)?);
    let mut ours = ours.split(' ').filter_map(|entry| entry.split_once('='));
    ours.any(|entry| entry == (name, &value)).then_some(value)
}

/// Whether an OpenMP runtime pins its threads in this environment: `None` if it does not.
/// `Some(Some(level))` if each thread stays within one domain of that level, and `Some(None)` if
/// the size of a thread's place is unknown.
pub fn openmp_pins(variable: impl Fn(&str) -> Option<String>) -> Option<Option<Level>> {
    let value = |name| {
        let value = variable(name).map(|value| value.trim().to_ascii_lowercase());
        value.filter(|value| !value.is_empty())
    };
    let is_off = |kind: &str| ["none", "disabled", "verbose"].contains(&kind.trim());
    if value(INTEL_PLACES).is_some_and(|kinds| !kinds.split(',').all(is_off)) {
        return Some(None);
    }
    let (bind, places) = (value(PROC_BIND), value(PLACES));
    let has_places = places.is_some() || value(GNU_PLACES).is_some();
    if !bind.map_or(has_places, |bind| bind != "false") {
        return None;
    }
    Some(match places.as_ref().and_then(|it| it.split('(').next()) {
        None | Some("threads" | "cores") => Some(Level::Core),
        Some("sockets") => Some(Level::Package),
        Some(_) => None,
    })
}

/// One task's threads.
pub(crate) struct Team<'a> {
    local_rank: u32,
    cpus: &'a CpuSet,
    pub(crate) threads: u32,
    /// How many places are taken by earlier tasks that have the same CPUs.
    first_place: usize,
    /// Whether a CPU quota gives the task less time than its CPUs could provide.
    is_throttled: bool,
}

impl<'a> Team<'a> {
    fn of(
        topology: &'a Topology,
        job: &JobSpec,
        task: &'a Task,
        host_tasks: impl IntoIterator<Item = &'a Task>,
        outer_threads: Option<u32>,
    ) -> Self {
        let others = host_tasks
            .into_iter()
            .filter(|other| other.local_rank != task.local_rank);
        let mut teams = Self::all(topology, job, others.chain([task]), outer_threads);
        teams.swap_remove(teams.partition_point(|team| team.local_rank < task.local_rank))
    }

    /// The teams of a host's tasks, by local rank. `outer_threads` is the thread count of an outer
    /// pinfold job's task, and so its part of the cgroup's quota.
    pub(crate) fn all(
        topology: &'a Topology,
        job: &JobSpec,
        tasks: impl IntoIterator<Item = &'a Task>,
        outer_threads: Option<u32>,
    ) -> Vec<Self> {
        let team = |task: &'a Task| {
            let cpus = task.roles.get(JobSpec::MAIN_ROLE).or(task.cpus.as_ref());
            Self {
                local_rank: task.local_rank,
                cpus: cpus.unwrap_or(topology.inherited_cpus()),
                threads: 1,
                first_place: 0,
                is_throttled: false,
            }
        };
        let mut teams = Vec::from_iter(tasks.into_iter().map(team));
        teams.sort_by_key(|team| team.local_rank);
        Self::divide_shared_cpus(&mut teams, topology, job);
        if let Some(quota) = topology.cpu_quota() {
            let quota = quota.cpus().min(outer_threads.map_or(f64::MAX, f64::from));
            Self::divide_quota(&mut teams, quota);
        }
        if let Some(most) = job.max_millicpus.map(|millicpus| millicpus / 1000) {
            let is_limited = |team: &&mut Self| (most as usize) < team.cpus.len();
            (teams.iter_mut().filter(is_limited)).for_each(|team| team.throttle(most));
        }
        teams
    }

    /// Gives each team a thread for each place. Teams with the same CPUs divide those places.
    fn divide_shared_cpus(teams: &mut [Self], topology: &Topology, job: &JobSpec) {
        let size = job.size().map_or(u32::MAX, |(count, _)| count);
        let mut sharing: HashMap<&CpuSet, Vec<&mut Self>> = HashMap::new();
        for team in teams {
            sharing.entry(team.cpus).or_default().push(team);
        }
        for (cpus, sharers) in sharing {
            let each = (places(topology, job, cpus).len() / sharers.len()).max(1);
            for (index, team) in sharers.into_iter().enumerate() {
                (team.threads, team.first_place) = (size.min(each as u32).max(1), index * each);
            }
        }
    }

    /// Fits the teams into a quota of so many CPUs. Each keeps one thread, and the rest of the
    /// quota is divided in proportion to the further threads that each had.
    fn divide_quota(teams: &mut [Self], quota: f64) {
        let cpus: CpuSet = teams.iter().map(|team| team.cpus).collect();
        let spare = (quota - teams.len() as f64).max(0.0);
        let wanted: f64 = teams.iter().map(|team| f64::from(team.threads - 1)).sum();
        for team in teams.iter_mut().filter(|_| quota < cpus.len() as f64) {
            let more = spare * f64::from(team.threads - 1) / wanted.max(1.0);
            team.throttle(1 + more as u32);
        }
    }

    fn throttle(&mut self, cpus: u32) {
        (self.threads, self.is_throttled) = (self.threads.min(cpus).max(1), true);
    }

    /// The count, the places and the binding.
    pub(crate) fn variables(&self, topology: &Topology, job: &JobSpec) -> BTreeMap<String, String> {
        let mut places = places(topology, job, self.cpus);
        let first = self.first_place.checked_rem(places.len());
        places.rotate_left(first.unwrap_or_default());
        let places = places
            .into_iter()
            .map(|cpus| format!("{{{}}}", comma_list(cpus)));
        let variables = [
            (NUM_THREADS, self.threads.to_string()),
            (PLACES, comma_list(places)),
            (PROC_BIND, "close".to_owned()),
        ];
        variables
            .map(|(name, value)| (name.to_owned(), value))
            .into()
    }
}

/// OpenMP's places: the CPUs grouped by core, or each by itself if the job is sized in CPUs.
fn places(topology: &Topology, job: &JobSpec, cpus: &CpuSet) -> Vec<Vec<CpuId>> {
    let mut cpus = Vec::from_iter(cpus.iter());
    cpus.sort_by_key(|&cpu| topology.position(cpu));
    let core = |cpu| {
        topology
            .index_of(Level::Core, cpu)
            .filter(|_| job.cpus.is_none())
    };
    let places = cpus.chunk_by(|&a, &b| core(a).is_some() && core(a) == core(b));
    places.map(<[_]>::to_vec).collect()
}
