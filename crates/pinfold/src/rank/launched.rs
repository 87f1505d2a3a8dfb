//! The steps from a launcher's variables to a share.

use std::num::NonZeroU16;

use pinfold_backend::Backend;
use pinfold_launchers::{Rank, SeeGpus};
use pinfold_placement::{GpuVisibility, JobSpec};
use pinfold_topo_model::Topology;

use super::{Error, Note, Share};
use crate::environment::{Lookup, TASKS, variables};

/// This process, as its launchers describe it.
pub(super) struct Launched<'a> {
    pub(super) backend: &'a dyn Backend,
    pub(super) variable: Lookup<'a>,
    /// Innermost first.
    pub(super) ranks: Vec<Rank>,
}

impl<'a> Launched<'a> {
    /// The launcher decides how many ranks there are, so a job that has `asked` for another number
    /// is a mistake.
    pub(super) fn new(
        backend: &'a dyn Backend,
        variable: Lookup<'a>,
        asked: Option<u32>,
    ) -> Result<Self, Error> {
        let ranks = Rank::from_variables(variable)?;
        match (asked, ranks.first()) {
            (Some(asked @ 2..), None) => Err(Error::NoLauncher { asked }),
            (
                Some(asked),
                Some(&Rank {
                    launcher,
                    tasks: Some(started),
                    local_tasks,
                    ..
                }),
            ) if asked != started && asked != u32::from(local_tasks.get()) => {
                Err(Error::OtherCount {
                    asked,
                    launcher,
                    started,
                })
            }
            _ => Ok(Self {
                backend,
                variable,
                ranks,
            }),
        }
    }

    pub(super) fn local_tasks(&self) -> NonZeroU16 {
        let rank = self.ranks.first();
        rank.map_or(NonZeroU16::MIN, |rank| rank.local_tasks)
    }

    pub(super) fn share(
        &self,
        topology: Topology,
        mut job: JobSpec,
        notes: Vec<Note>,
    ) -> Result<Share, Error> {
        let rank = self.ranks.first();
        if job.gpus.is_some() && rank.is_some_and(|rank| rank.sees_own_gpus) {
            return Err(Error::UnknownGpus);
        }
        // Under torchrun a program takes GPU number LOCAL_RANK, so it must see them all.
        if job.gpus.is_some() && (self.variable)("LOCAL_RANK").is_some() {
            job.gpu_visibility.get_or_insert(GpuVisibility::All);
        }
        job.see_gpus(&topology, self.variable)?;
        let plan = pinfold_placement::plan(&topology, &job)?;

        let local_rank = rank.map_or(0, |rank| rank.local_rank);
        let task = plan.tasks.get(local_rank as usize);
        let mut task = task.cloned().ok_or(Error::NoTask(local_rank))?;
        task.rank = rank.and_then(|rank| rank.rank).unwrap_or(local_rank);
        let tasks = rank.and_then(|rank| rank.tasks);
        let tasks = tasks.unwrap_or(self.local_tasks().get().into());
        let mut variables = variables(&topology, &plan, &task, self.variable);
        variables.set.insert(TASKS.to_owned(), tasks.to_string());
        Ok(Share {
            topology,
            plan,
            task,
            tasks,
            launcher: rank.map(|rank| rank.launcher),
            notes,
            variables,
        })
    }
}
