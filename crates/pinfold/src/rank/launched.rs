//! The steps from a launcher's variables to a share.

use std::cell::OnceCell;
use std::fs;
use std::num::NonZeroU16;
use std::path::Path;

use pinfold_backend::Backend;
use pinfold_launchers::{Launcher, OpenMp, Placeholders, Rank, SeeGpus};
use pinfold_placement::{DeviceId, GpuVisibility, JobSpec};
use pinfold_topo_model::Topology;

use super::gpus::Agreed;
use super::process::{self, Process};
use super::{Error, Note, Share, flux};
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
    /// The launcher decides how many ranks there are, so a job that has `asked` for another number
    /// is a mistake.
    pub(super) fn new(
        backend: &'a dyn Backend,
        variable: Lookup<'a>,
        asked: Option<u32>,
    ) -> Result<Self, Error> {
        let mut notes = Vec::new();
        let mut ranks = Rank::from_variables_and(&flux::job(variable, &mut notes)?, variable)?;
        // Launchers can be nested in any order. One that started with a rank is inside that rank.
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
        match (asked, rank.tasks) {
            (Some(asked), Some(started)) if asked != started && asked != local_tasks => {
                Err(Error::OtherCount {
                    asked,
                    launcher,
                    started,
                })
            }
            _ => Ok(launched),
        }
    }

    /// How many ranks share out this process's CPUs.
    pub(super) fn local_tasks(&self) -> NonZeroU16 {
        let rank = self.ranks.first().filter(|rank| !rank.is_placed);
        rank.map_or(NonZeroU16::MIN, |rank| rank.local_tasks)
    }

    /// The innermost launcher's process. Slurm's variables say all that is needed of its own.
    pub(super) fn launcher(&self) -> Option<&Process> {
        let launcher = self.ranks.first()?.launcher;
        let find =
            || (launcher != Launcher::Slurm).then(|| Process::of_launcher(launcher, self.variable));
        self.launcher.get_or_init(|| find().flatten()).as_ref()
    }

    /// Hydra has no variable for it, but on the host where `mpiexec` runs, its arguments show it.
    fn has_several_programs(&self, rank: &Rank) -> bool {
        let by_arguments = || {
            let mpiexec = process::parent(self.launcher()?.pid)?;
            let command = process::read(mpiexec, "cmdline");
            let mut words = command.split('\0');
            let program = words.next()?.rsplit('/').next()?;
            let is_mpiexec = program.starts_with("mpiexec") || program.starts_with("mpirun");
            let by_file = || {
                let mut rest = words
                    .clone()
                    .skip_while(|word| !["-configfile", "--configfile"].contains(word));
                let path = Path::new(&format!("/proc/{mpiexec}/cwd")).join(rest.nth(1)?);
                let text = fs::read_to_string(Some(path).filter(|path| path.is_file())?).ok()?;
                let lines = text.lines().filter_map(|line| line.split('#').next());
                let programs = lines.flat_map(|line| line.split(" : "));
                Some(
                    programs
                        .filter(|program| !program.trim().is_empty())
                        .count()
                        > 1,
                )
            };
            Some(is_mpiexec && (by_file() == Some(true) || words.any(|word| word == ":")))
        };
        rank.has_several_programs
            || (rank.launcher == Launcher::Hydra && by_arguments() == Some(true))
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

    fn plan(&self, topology: &Topology, mut job: JobSpec) -> Result<Agreed, Error> {
        if let Some(agreed) = self.around_own_gpus(topology, &job)? {
            return Ok(agreed);
        }
        // Under torchrun a program takes GPU number LOCAL_RANK, so it must see them all.
        let rank = self.ranks.first();
        let mut index = rank.map_or(0, |rank| rank.local_rank as usize);
        // A script that sets it to 0 for all of several ranks expects each to see only its own.
        let is_constant = self.local_tasks().get() > 1
            && (self.variable)("LOCAL_WORLD_SIZE").is_some_and(|count| count == "1");
        if job.gpus.is_some() && (self.variable)("LOCAL_RANK").is_some() && !is_constant {
            job.gpu_visibility.get_or_insert(GpuVisibility::All);
        }
        job.see_gpus(topology, self.variable)?;
        let seen = job.gpu_list.clone();
        if rank.is_some_and(|rank| rank.is_placed) {
            job.gpu_list = job.gpus.map(|each| {
                let all = || DeviceId::gpus(topology).map(|(id, _)| id).collect();
                let gpus = seen.clone().unwrap_or_else(all).into_iter();
                gpus.skip(index * each as usize)
                    .take(each as usize)
                    .collect()
            });
            index = 0;
        }
        let mut plan = pinfold_placement::plan(topology, &job)?;
        plan.job.gpu_list = seen;
        Ok(Agreed {
            topology: None,
            plan,
            index,
        })
    }

    pub(super) fn share(self, seen: Topology, job: JobSpec) -> Result<Share, Error> {
        if job.banks.is_some() {
            return Err(Error::Banks);
        }
        let Agreed {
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
        // Its part of the layout goes by its number in the plan.
        let mut variables = place_variables(&seen, &plan, &plan.job, &task, self.variable);
        task.local_rank = local_rank;
        variables
            .set
            .insert(LOCAL_RANK.to_owned(), local_rank.to_string());
        variables.set.insert(TASKS.to_owned(), tasks.to_string());
        // MVAPICH would bind the rank again, in MPI_Init.
        for version in ["MV2", "MVP"] {
            let [local_rank, switch] = ["COMM_WORLD_LOCAL_RANK", "ENABLE_AFFINITY"]
                .map(|name| format!("{version}_{name}"));
            if (self.variable)(&local_rank).is_some() && (self.variable)(&switch).is_none() {
                variables.set.insert(switch, "0".to_owned());
            }
        }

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
