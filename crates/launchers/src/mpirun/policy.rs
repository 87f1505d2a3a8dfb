//! Fills in mpirun's defaults, and refuses what does not go together.

use pinfold_topo_model::Level;

use super::{MAPPINGS, MapBy, Mpirun, OBJECTS, RANKINGS, RankBy};
use crate::LaunchRefusal;
use crate::command_line::keyword_of;
use crate::machine_view::MachineView;

/// The mapping, ranking and binding that apply once the defaults are filled in.
pub(super) struct Policy<'a> {
    pub(super) flags: &'a Mpirun,
    pub(super) map_by: MapBy,
    pub(super) rank_by: RankBy,
    /// What counts as a CPU: a core or a thread.
    pub(super) cpu_level: Level,
    pub(super) cpus_per_rank: usize,
    /// `None` leaves the ranks unbound.
    pub(super) bind_to: Option<Level>,
}

impl<'a> Policy<'a> {
    /// The defaults follow the first host's machine.
    pub(super) fn new(flags: &'a Mpirun, view: &MachineView) -> Result<Self, LaunchRefusal> {
        let missing = |level| view.domains(level).is_empty();
        let mut bind_to = flags.bind_to.flatten();
        if let Some(level) = bind_to.filter(|&level| missing(level)) {
            bind_to = if flags.if_supported {
                None
            } else {
                return Err(LaunchRefusal::NoSuchLevel(level));
            };
        }
        let mut map_by = flags
            .map_by
            .clone()
            .unwrap_or(match (flags.bind_to, bind_to) {
                _ if flags.cpus_per_rank > Some(1) => MapBy::Slot,
                (_, Some(level)) => MapBy::Object(level),
                (Some(_), None) => MapBy::Slot,
                (None, None) => MapBy::Object(if flags.thread_cpus {
                    Level::Thread
                } else {
                    Level::Core
                }),
            });
        if matches!(map_by, MapBy::Object(Level::Thread)) && view.threads_per_core() == 1 {
            map_by = MapBy::Object(Level::Core);
        }
        let by_thread = flags.thread_cpus
            || (flags.map_by.is_some() && matches!(map_by, MapBy::Object(Level::Thread)));
        let rank_by = flags.rank_by.unwrap_or(match map_by {
            MapBy::Object(_) | MapBy::Ppr(..) if flags.span => RankBy::Span,
            MapBy::Object(_) => RankBy::Fill,
            MapBy::Node => RankBy::Node,
            _ => RankBy::Slot,
        });
        let cpu_level = if by_thread {
            Level::Thread
        } else {
            Level::Core
        };
        let policy = Self {
            flags,
            map_by,
            rank_by,
            cpu_level,
            cpus_per_rank: flags.cpus_per_rank.unwrap_or(1) as usize,
            bind_to,
        };

        if let Some(level) = policy.object().filter(|&level| missing(level)) {
            return Err(LaunchRefusal::NoSuchLevel(level));
        }
        match policy.conflict() {
            Some(conflict) => Err(LaunchRefusal::Conflict(conflict)),
            None => Ok(policy),
        }
    }

    /// The first combination of choices that mpirun refuses.
    fn conflict(&self) -> Option<&'static str> {
        let counts_cpus =
            self.flags.cpus_per_rank.is_some() || matches!(self.map_by, MapBy::PeList(_));
        let is_no_cpu = |level: Option<Level>| !matches!(level, Some(Level::Thread | Level::Core));
        let maps_by_cpu = matches!(self.map_by, MapBy::Object(level) if level <= self.cpu_level);
        let has_objects = self.object().is_some() || matches!(self.map_by, MapBy::Rankfile(_));
        Some(
            if counts_cpus && self.flags.bind_to.is_some_and(is_no_cpu) {
                "PE and pe-list go only with --bind-to core or hwthread"
            } else if self.cpus_per_rank > 1 && maps_by_cpu {
                "the mapped object is one CPU, so PE cannot be above 1: map by slot or a larger object"
            } else if matches!(self.rank_by, RankBy::Fill | RankBy::Span) && !has_objects {
                "--rank-by fill and span need a mapping by object"
            } else {
                return None;
            },
        )
    }

    /// How many ranks a host with so many slots may get.
    pub(super) fn rank_limit(&self, slots: u32) -> u32 {
        match self.flags.oversubscribe {
            true => u32::MAX,
            false => slots,
        }
    }

    /// The level of the mapped objects, unless ranks are mapped to whole hosts.
    pub(super) fn object(&self) -> Option<Level> {
        match self.map_by {
            MapBy::Object(level) | MapBy::Ppr(_, Some(level)) => Some(level),
            _ => None,
        }
    }

    /// The sentence for `--explain` that names the policy in mpirun's keywords.
    pub(super) fn reason(&self) -> String {
        let object = |level: Level| keyword_of(&OBJECTS, &level);
        let mut map_by = match self.map_by {
            MapBy::Object(level) => object(level).to_owned(),
            MapBy::Ppr(ranks, level) => format!("ppr:{ranks}:{}", level.map_or("node", object)),
            MapBy::PeList(_) => "pe-list".to_owned(),
            MapBy::Rankfile(_) => "rankfile".to_owned(),
            _ => keyword_of(&MAPPINGS, &self.map_by).to_owned(),
        };
        if self.cpus_per_rank > 1 {
            map_by += &format!(":PE={}", self.cpus_per_rank);
        }
        let bind_to = self.bind_to.map_or("none", object);
        let rank_by = keyword_of(&RANKINGS, &self.rank_by);
        format!(
            "With its defaults filled in, mpirun maps by {map_by}, binds to {bind_to} and ranks by {rank_by}"
        )
    }

    /// Fills in the default binding. This cannot be done in `new`, because it depends on the count
    /// of ranks.
    pub(super) fn add_default_binding(&mut self, tasks: u32) -> Result<(), LaunchRefusal> {
        let flags = self.flags;
        if flags.bind_to.is_none() {
            self.bind_to = match self.object() {
                _ if self.cpus_per_rank > 1 || matches!(self.map_by, MapBy::PeList(_)) => {
                    Some(self.cpu_level)
                }
                _ if flags.oversubscribe => None,
                _ if flags.cpus_per_rank.is_some() || matches!(self.map_by, MapBy::Sequence) => {
                    Some(self.cpu_level)
                }
                Some(level) => Some(level),
                None if tasks <= 2 => Some(self.cpu_level),
                None => Some(Level::Numa),
            };
        }
        if self
            .bind_to
            .zip(self.object())
            .is_some_and(|(bound, mapped)| bound > mapped)
        {
            return Err(LaunchRefusal::Conflict(
                "--bind-to names a larger object than --map-by",
            ));
        }
        Ok(())
    }
}
