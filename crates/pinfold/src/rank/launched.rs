//! The steps from a launcher's variables to a share.

use std::cell::OnceCell;
use std::num::NonZeroU16;

use pinfold_backend::Backend;
use pinfold_launchers::{Launcher, OpenMp, Placeholders, Rank, SeeGpus, Variables};
use pinfold_placement::{GpuVisibility, JobSpec};
use pinfold_topo_model::Topology;

use super::gpus::HostPlan;
use super::process::{self, Process};
use super::{Error, Note, Share, flux, gpus, hydra};
use crate::environment::{LOCAL_RANK, Lookup, TASKS, THREADS, place_variables};

/// This process, as its launchers describe it.
pub(super) struct Launched<'a> {
    pub(super) backend: &'a dyn Backend,
    pub(super) variable: Lookup<'a>,
    /// Innermost first.
    pub(super) ranks: Vec<Rank>,
    pub(super) notes: Vec<Note>,
    launcher: OnceCell<Option<Process>>,
}

impl<'a> Launched<'a> {
    /// Reads the launchers' variables. `asked` is the job's own number of tasks, which must match
    /// the number that the launcher started, in all or on this host.
    pub(super) fn new(
        backend: &'a dyn Backend,
        variable: Lookup<'a>,
        asked: Option<u32>,
    ) -> Result<Self, Error> {
        let mut notes = Vec::new();
        let mut ranks =
            Rank::from_variables_with_flux(&flux::job(variable, &mut notes)?, variable)?;
        // Launchers can be nested in any order. A launcher whose own process started with another
        // launcher's rank variables is the inner one.
        for next in 1..ranks.len() {
            let launcher = Process::of_launcher(ranks[next].launcher, variable);
            if launcher.is_some_and(|launcher| launcher.is_rank(ranks[0].launcher, variable)) {
                ranks[..=next].rotate_right(1);
            }
        }
        let launched = Self {
            backend,
            variable,
            ranks,
            notes,
            launcher: OnceCell::new(),
        };
        let Some(rank) = launched.ranks.first() else {
            let several = asked.filter(|&asked| asked > 1);
            return several.map_or(Ok(launched), |asked| Err(Error::NoLauncher { asked }));
        };
        let (launcher, local_tasks) = (rank.launcher, u32::from(rank.local_tasks.get()));
        if local_tasks > 1 && launched.has_several_programs(rank) {
            return Err(Error::SeveralPrograms(launcher));
        }
        // If the launcher gives no total, any number from this host's upwards may be right.
        let contradicts = |&asked: &u32| match rank.tasks {
            Some(total) => asked != total && asked != local_tasks,
            None => asked < local_tasks,
        };
        match asked.filter(contradicts) {
            Some(asked) => Err(Error::OtherCount {
                asked,
                launcher,
                started: rank.tasks.unwrap_or(local_tasks),
            }),
            None => Ok(launched),
        }
    }

    /// How many ranks divide this process's CPUs. It is 1 if `run --torch` has divided them
    /// already.
    pub(super) fn local_tasks(&self) -> NonZeroU16 {
        let rank = self.ranks.first().filter(|rank| !rank.is_placed);
        rank.map_or(NonZeroU16::MIN, |rank| rank.local_tasks)
    }

    /// The innermost launcher's process. It is not looked up for Slurm, whose variables say enough.
    pub(super) fn launcher(&self) -> Option<&Process> {
        let launcher = self.ranks.first()?.launcher;
        let find =
            || (launcher != Launcher::Slurm).then(|| Process::of_launcher(launcher, self.variable));
        self.launcher.get_or_init(|| find().flatten()).as_ref()
    }

    /// Whether the ranks run different programs, as with `mpirun A : B`.
    fn has_several_programs(&self, rank: &Rank) -> bool {
        // Hydra's launcher process is a proxy. On the host where `mpiexec` runs, it is the parent.
        let mpiexec = || process::parent(self.launcher()?.pid);
        rank.has_several_programs
            || (rank.launcher == Launcher::Hydra
                && mpiexec().is_some_and(hydra::starts_several_programs))
    }

    /// Whether the program will use GPU number `LOCAL_RANK`, as under torchrun, and so must see all
    /// GPUs. A script that gives each of several ranks `LOCAL_WORLD_SIZE=1` wants each to see only
    /// its own. `LOCAL_RANK=0` alone does not tell: rank 0 has that either way, and all must agree.
    fn indexes_gpus_by_local_rank(&self) -> bool {
        let poses_as_only_rank = self.local_tasks().get() > 1
            && (self.variable)("LOCAL_WORLD_SIZE").is_some_and(|count| count == "1");
        (self.variable)("LOCAL_RANK").is_some() && !poses_as_only_rank
    }

    /// torchrun gives its workers `OMP_NUM_THREADS=1` if it was started without that variable.
    fn has_torchruns_one_thread(&self) -> bool {
        let is_set_by =
            |torchrun: &Process| torchrun.is_readable() && torchrun.variable(THREADS).is_none();
        (self.variable)("TORCHELASTIC_RUN_ID").is_some()
            && (self.variable)(THREADS).is_some_and(|count| count == "1")
            && self.local_tasks().get() > 1
            && self.launcher().is_some_and(is_set_by)
    }

    /// MVAPICH would bind the rank again in `MPI_Init`. A value that the user has set is kept.
    fn disable_mvapich_binding(&self, variables: &mut Variables) {
        for prefix in ["MV2", "MVP"] {
            let [local_rank, switch] =
                ["COMM_WORLD_LOCAL_RANK", "ENABLE_AFFINITY"].map(|name| format!("{prefix}_{name}"));
            if (self.variable)(&local_rank).is_some() && (self.variable)(&switch).is_none() {
                variables.set.insert(switch, "0".to_owned());
            }
        }
    }

    fn plan(&self, topology: &Topology, mut job: JobSpec) -> Result<HostPlan, Error> {
        if let Some(planned) = self.plan_around_own_gpus(topology, &job)? {
            return Ok(planned);
        }
        if job.gpus.is_some() && self.indexes_gpus_by_local_rank() {
            job.gpu_visibility.get_or_insert(GpuVisibility::All);
        }
        job.see_gpus(topology, self.variable)?;
        let seen = job.gpu_list.clone();
        let rank = self.ranks.first();
        let mut index = rank.map_or(0, |rank| rank.local_rank as usize);
        // `run --torch` has placed this rank, so it plans one task around its own GPUs.
        if rank.is_some_and(|rank| rank.is_placed) {
            let visible = gpus::visible(topology, &job, self.variable)?.into_iter();
            let each = job.gpus.map(|each| each as usize);
            job.gpu_list = each.map(|each| visible.skip(index * each).take(each).collect());
            index = 0;
        }
        let mut plan = pinfold_placement::plan(topology, &job)?;
        plan.job.gpu_list = seen;
        Ok(HostPlan {
            topology: None,
            plan,
            index,
        })
    }

    /// Plans the host, and picks this rank's task and variables.
    pub(super) fn share(mut self, seen: Topology, job: JobSpec) -> Result<Share, Error> {
        if job.banks.is_some() {
            return Err(Error::Banks);
        }
        if job.max_millicpus.is_some() {
            if !job.best_effort {
                return Err(Error::Quota);
            }
            self.notes.push(Note::DroppedQuota);
        }
        let HostPlan {
            topology,
            plan,
            index,
        } = self.plan(&seen, job)?;
        let rank = self.ranks.first();
        let local_rank = rank.map_or(0, |rank| rank.local_rank);
        let tasks = rank.and_then(|rank| rank.tasks);
        let tasks = tasks.unwrap_or(self.local_tasks().get().into());

        let mut task = plan
            .tasks
            .get(index)
            .cloned()
            .ok_or(Error::NoTask(local_rank))?;
        task.rank = rank.and_then(|rank| rank.rank).unwrap_or(local_rank);
        // The layout is indexed by the plan's local rank, so set the launcher's only afterwards.
        let mut variables = place_variables(&seen, &plan, &plan.job, &task, self.variable);
        task.local_rank = local_rank;
        variables
            .set
            .insert(LOCAL_RANK.to_owned(), local_rank.to_string());
        variables.set.insert(TASKS.to_owned(), tasks.to_string());
        self.disable_mvapich_binding(&mut variables);

        let replaces_one = self.has_torchruns_one_thread();
        let names = OpenMp::VARIABLES
            .into_iter()
            .filter(|&name| name != THREADS || !replaces_one);
        Ok(Share {
            placeholders: Placeholders::new(&seen, &task, tasks),
            inherited: names
                .filter_map(|name| Some((name, (self.variable)(name)?)))
                .collect(),
            openmp: if replaces_one {
                OpenMp::Count
            } else {
                OpenMp::AsNeeded
            },
            topology: topology.unwrap_or(seen),
            launcher: rank.map(|rank| rank.launcher),
            notes: self.notes,
            plan,
            index,
            task,
            tasks,
            variables,
        })
    }
}
