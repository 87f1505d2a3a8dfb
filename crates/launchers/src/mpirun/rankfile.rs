//! Rankfiles: lines such as `rank 0=+n1 slot=1:0-2`.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use pinfold_placement::Hosts;
use pinfold_topo_model::{CpuSet, Level};

use super::machine_map::object_at;
use super::policy::Policy;
use crate::LaunchRefusal;
use crate::command_line::host_finder;
use crate::machine_view::{MachineView, ThreadRange};
use crate::mapping::{Mapping, Pattern, check_task_limits, counts_of, order_of};

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Rankfile(BTreeMap<u32, Line>);

#[derive(Clone, Debug, PartialEq)]
struct Line {
    host: String,
    slots: Vec<Slots>,
}

#[derive(Clone, Debug, PartialEq)]
struct Slots {
    /// In `slot=1:0-2` the indexes count the cores of package 1. Without a package they count the
    /// machine's CPUs.
    package: Option<u32>,
    /// `None` is `*`.
    indexes: Option<Vec<RangeInclusive<u32>>>,
}

/// Reads `0,2-3`.
pub(crate) fn ranges(text: &str) -> Option<Vec<RangeInclusive<u32>>> {
    let range = |entry: &str| {
        let (first, last) = entry.split_once('-').unwrap_or((entry, entry));
        Some(first.parse().ok()?..=last.parse().ok()?).filter(|range| !range.is_empty())
    };
    text.split(',').map(range).collect()
}

impl Rankfile {
    pub(super) fn parse(text: &str) -> Result<Self, String> {
        let mut lines = BTreeMap::new();
        for (line, number) in text.lines().zip(1..) {
            let line = line.split('#').next().unwrap_or_default().trim();
            if line.is_empty() {
                continue;
            }
            let (rank, parsed) = Line::parse(line).ok_or_else(|| {
                format!("line {number} is not like `rank 0=HOST slot=0-3`: {line:?}")
            })?;
            if lines.insert(rank, parsed).is_some() {
                return Err(format!("line {number} places rank {rank} a second time"));
            }
        }
        if lines.is_empty() {
            Err("the rankfile places no rank".to_owned())
        } else {
            Ok(Self(lines))
        }
    }

    pub(super) fn host_names(&self) -> impl Iterator<Item = &str> {
        self.0.values().map(|line| line.host.as_str())
    }

    pub(super) fn map(
        &self,
        policy: &Policy,
        hosts: Hosts,
        views: &[MachineView],
    ) -> Result<Mapping, LaunchRefusal> {
        let find = host_finder(hosts);
        let units: Vec<Vec<ThreadRange>> = views
            .iter()
            .map(|view| view.domains(policy.cpu_level))
            .collect();
        let unbound = policy.flags.bind_to == Some(None);
        let mut by_rank = Vec::new();
        let mut by_host = vec![(CpuSet::new(), Vec::new()); hosts.list().len()];
        for rank in 0..policy.flags.tasks.unwrap_or(self.0.len() as u32) {
            let line = self.0.get(&rank).ok_or(LaunchRefusal::MissingRank(rank))?;
            let host = find(&line.host)?;
            let machine = hosts.list()[host].machine;
            let cpus = line.cpus(&views[machine], &units[machine], policy.cpu_level)?;
            let (taken, tasks) = &mut by_host[host];
            if !taken.is_disjoint(&cpus) && !policy.flags.overload && !unbound {
                let hint = "the rankfile gives its CPUs to another rank too, which needs --bind-to core:overload-allowed";
                return Err(LaunchRefusal::NoFreeCpu {
                    local_rank: tasks.len(),
                    hint,
                });
            }
            *taken |= &cpus;
            tasks.push(Some(cpus).filter(|_| !unbound));
            by_rank.push(host as u32);
        }

        let counts = counts_of(&by_rank, by_host.len());
        check_task_limits(&counts)?;
        let mut mapping = Mapping {
            order: order_of(&by_rank, &counts),
            reasons: vec![
                "mpirun gives each rank the host and the slots that the rankfile names".to_owned(),
            ],
            ..Mapping::default()
        };
        for (host, (_, cpus)) in hosts.list().iter().zip(by_host) {
            let is_new = mapping
                .patterns
                .last()
                .is_none_or(|last| (last.machine, &last.cpus) != (host.machine, &cpus));
            let has_tasks = !cpus.is_empty();
            if is_new && has_tasks {
                mapping.patterns.push(Pattern {
                    machine: host.machine,
                    cpus,
                    ..Pattern::default()
                });
            }
            mapping
                .pattern_of
                .push(has_tasks.then(|| mapping.patterns.len() - 1));
        }
        Ok(mapping)
    }
}

impl Line {
    fn parse(line: &str) -> Option<(u32, Self)> {
        let line = line.replace('=', " ");
        let mut words = line.split_whitespace();
        words
            .next()
            .filter(|word| word.eq_ignore_ascii_case("rank"))?;
        let (rank, host) = (words.next()?.parse().ok()?, words.next()?);
        words.next().filter(|word| {
            word.eq_ignore_ascii_case("slot") || word.eq_ignore_ascii_case("slots")
        })?;

        let slots = |text: &str| {
            let (package, indexes) = match text.split_once(':') {
                Some((package, cores)) => (
                    Some(package.trim_start_matches(['s', 'S']).parse().ok()?),
                    cores.trim_start_matches(['c', 'C']),
                ),
                None => (None, text),
            };
            Some(Slots {
                package,
                indexes: if indexes == "*" {
                    None
                } else {
                    Some(ranges(indexes)?)
                },
            })
        };
        let slots = words
            .collect::<Vec<_>>()
            .join(" ")
            .replace(", ", ",")
            .split(';')
            .map(str::trim)
            .map(slots)
            .collect::<Option<_>>()?;
        Some((
            rank,
            Self {
                host: host.rsplit('@').next()?.to_owned(),
                slots,
            },
        ))
    }

    /// The CPUs that the line names. `units` are what mpirun counts as the machine's CPUs: its
    /// domains of `cpu_level`.
    fn cpus(
        &self,
        view: &MachineView,
        units: &[ThreadRange],
        cpu_level: Level,
    ) -> Result<CpuSet, LaunchRefusal> {
        let mut cpus = CpuSet::new();
        for slots in &self.slots {
            let (units, level) = match slots.package {
                Some(package) => (
                    &view.cores
                        [view.cores_in(&object_at(&view.packages, Level::Package, package)?)],
                    Level::Core,
                ),
                None => (units, cpu_level),
            };
            let all = [0..=units.len().saturating_sub(1) as u32];
            let indexes = slots.indexes.as_deref().unwrap_or(&all);
            for index in indexes.iter().cloned().flatten() {
                cpus |= &view.cpus(object_at(units, level, index)?);
            }
        }
        Ok(cpus)
    }
}
