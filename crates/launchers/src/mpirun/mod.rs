//! Models how Open MPI's `mpirun` maps, ranks and binds processes.
//!
//! The CPUs of a host's first, second and later ranks depend only on that host's machine, so they
//! are computed once for each machine ([`machine_map`]). What remains is to count each host's ranks
//! ([`count`]).

mod bind;
mod count;
mod flags;
mod machine_map;
mod policy;
mod rankfile;

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use pinfold_placement::{Host, Hosts, JobSpec};
use pinfold_topo_model::Level;

use self::machine_map::{MachineMap, MappedRank};
use self::policy::Policy;
use self::rankfile::Rankfile;
use crate::LaunchRefusal;
use crate::command_line::host_finder;
use crate::machine_view::MachineView;
use crate::mapping::{Mapping, Pattern, check_task_limits, counts_of, order_of, total};

/// The flags that affect placement.
#[derive(Clone, Debug, Default)]
pub(crate) struct Mpirun {
    pub(crate) tasks: Option<u32>,
    hosts: Vec<Host>,
    /// The hosts as they were listed, repeats included.
    sequence: Vec<String>,
    map_by: Option<MapBy>,
    cpus_per_rank: Option<u32>,
    span: bool,
    ordered: bool,
    oversubscribe: bool,
    /// Hardware threads count as CPUs, in place of cores.
    thread_cpus: bool,
    /// Hardware threads also count as slots, as under `--use-hwthread-cpus`.
    thread_slots: bool,
    /// `Some(None)` is `--bind-to none`.
    bind_to: Option<Option<Level>>,
    overload: bool,
    if_supported: bool,
    rank_by: Option<RankBy>,
}

#[derive(Clone, Debug, PartialEq)]
enum MapBy {
    Slot,
    Node,
    Object(Level),
    /// `ppr:N:OBJECT`: N ranks for each object of a level, or for each host if that is `None`.
    Ppr(u32, Option<Level>),
    PeList(Vec<RangeInclusive<u32>>),
    Rankfile(Rankfile),
    Sequence,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum RankBy {
    Slot,
    Node,
    Fill,
    Span,
}

/// The keywords of `--map-by` that name no object and take no argument.
const MAPPINGS: [(&str, MapBy); 3] = [
    ("slot", MapBy::Slot),
    ("node", MapBy::Node),
    ("seq", MapBy::Sequence),
];
/// The keywords of `--rank-by`.
const RANKINGS: [(&str, RankBy); 4] = [
    ("slot", RankBy::Slot),
    ("node", RankBy::Node),
    ("fill", RankBy::Fill),
    ("span", RankBy::Span),
];
/// The objects of `--map-by` and `--bind-to`. A level's first name is the one that is printed.
const OBJECTS: [(&str, Level); 8] = [
    ("hwthread", Level::Thread),
    ("core", Level::Core),
    ("l1cache", Level::L1),
    ("l2cache", Level::L2),
    ("l3cache", Level::L3),
    ("numa", Level::Numa),
    ("package", Level::Package),
    ("socket", Level::Package),
];

/// A host that mpirun may use. `host` and `machine` are indexes into the `Hosts`.
#[derive(Clone, Copy)]
struct Node {
    host: usize,
    machine: usize,
    slots: u32,
}

impl Mpirun {
    pub(crate) fn named_hosts(&self) -> Vec<Host> {
        // A name such as `+n2` refers to a host of the allocation, and names none itself.
        let is_named = |host: &Host| !host.name.starts_with('+');
        if !self.hosts.is_empty() {
            return Vec::from_iter(self.hosts.iter().filter(|host| is_named(host)).cloned());
        }
        let mut hosts: Vec<Host> = match &self.map_by {
            Some(MapBy::Rankfile(rankfile)) => rankfile.host_names().map(Host::new).collect(),
            _ => self.sequence.iter().map(Host::new).collect(),
        };
        hosts.retain(is_named);
        let merged = Host::merge(hosts).into_iter();
        merged.map(|host| Host::new(host.name)).collect()
    }

    pub(crate) fn on_one_host(&mut self, tasks: u32) {
        (self.tasks, self.hosts) = (Some(tasks), Vec::new());
        self.sequence = vec![Hosts::LOCALHOST.to_owned(); tasks as usize];
    }

    pub(crate) fn map(
        &self,
        hosts: Hosts,
        views: &[MachineView],
    ) -> Result<Mapping, LaunchRefusal> {
        let nodes = self.nodes(hosts, views)?;
        let mut policy = Policy::new(self, &views[nodes[0].machine])?;
        if let MapBy::Rankfile(rankfile) = &policy.map_by {
            return rankfile.map(&policy, hosts, views);
        }

        let tasks = match self.tasks {
            Some(tasks) => tasks,
            None => {
                let counts = count::by_default(&policy, &nodes, views)?;
                check_task_limits(&counts)?;
                total(&counts) as u32
            }
        };
        policy.add_default_binding(tasks)?;
        let wanted = match policy.map_by {
            MapBy::Ppr(ranks, _) => tasks.next_multiple_of(ranks),
            _ => tasks,
        };
        let most_slots = nodes.iter().map(|node| node.slots).max().unwrap_or(0);
        // One rank past the planner's limit is enough to notice that a host exceeds it.
        let most_on_a_host = wanted.min(policy.rank_limit(most_slots));
        let limit = most_on_a_host.min(JobSpec::MAX_PER_HOST + 1) as usize;
        let map_onto = |view| MachineMap::new(&policy, view, limit);
        let maps: Vec<MachineMap> = views.iter().map(map_onto).collect();

        let by_rank = if let MapBy::Sequence = policy.map_by {
            self.in_sequence(hosts, tasks)?
        } else {
            let counts = count::count(&policy, tasks, &nodes, &maps)?;
            check_task_limits(&counts)?;
            for (node, &count) in nodes.iter().zip(&counts) {
                maps[node.machine].first(count as usize)?;
            }
            hosts_by_rank(policy.rank_by, &nodes, &counts, &maps)
        };
        let counts = counts_of(&by_rank, hosts.list().len());
        let order = order_of(&by_rank, &counts);
        let machine = |host: usize| hosts.list()[host].machine;
        let mut mapping = Mapping::by_count(&counts, order, machine, |host, count| {
            let machine = machine(host);
            let mapped = in_rank_order(policy.rank_by, maps[machine].first(count)?);
            Ok(Pattern {
                machine,
                cpus: mapped.map(|rank| rank.cpus.clone()).collect(),
                ..Pattern::default()
            })
        })?;
        mapping.reasons.push(policy.reason());
        Ok(mapping)
    }

    /// The hosts that the flags name, or else all.
    fn nodes(&self, hosts: Hosts, views: &[MachineView]) -> Result<Vec<Node>, LaunchRefusal> {
        let node = |host: usize, slots: Option<u32>| {
            let Host {
                machine,
                slots: allocated,
                ..
            } = hosts.list()[host];
            let cpus = if self.thread_slots {
                views[machine].threads.len()
            } else {
                views[machine].cores.len()
            };
            Node {
                host,
                machine,
                slots: slots.or(allocated).unwrap_or(cpus as u32),
            }
        };
        if self.hosts.is_empty() {
            return Ok((0..hosts.list().len())
                .map(|host| node(host, None))
                .collect());
        }
        let find = host_finder(hosts);
        self.hosts
            .iter()
            .map(|named| Ok(node(find(&named.name)?, named.slots)))
            .collect()
    }

    /// Each rank's host under `--map-by seq`.
    fn in_sequence(&self, hosts: Hosts, tasks: u32) -> Result<Vec<u32>, LaunchRefusal> {
        let find = host_finder(hosts);
        let no_room = LaunchRefusal::NoRoom {
            tasks: tasks.into(),
            room: self.sequence.len() as u64,
            limit: "the listed hosts",
        };
        let names = self.sequence.get(..tasks as usize).ok_or(no_room)?;
        names.iter().map(|name| Ok(find(name)? as u32)).collect()
    }
}

/// Sorts one host's ranks from the order of mapping into the order that `--rank-by` numbers them
/// in.
fn in_rank_order(rank_by: RankBy, mapped: &[MappedRank]) -> impl Iterator<Item = &MappedRank> {
    let mut mapped: Vec<&MappedRank> = mapped.iter().collect();
    match rank_by {
        RankBy::Slot | RankBy::Node => {}
        RankBy::Fill => mapped.sort_by_key(|rank| rank.object),
        RankBy::Span => mapped.sort_by_key(|rank| (rank.earlier_on_object, rank.object)),
    }
    mapped.into_iter()
}

/// Each rank's host. Rank numbers go round the hosts, and in each round a host takes all of its
/// ranks (`slot`, `fill`), one rank (`node`), or one rank for each object (`span`).
fn hosts_by_rank(rank_by: RankBy, nodes: &[Node], counts: &[u32], maps: &[MachineMap]) -> Vec<u32> {
    let rounds_of = |machine: usize, count: u32| match rank_by {
        RankBy::Slot | RankBy::Fill => vec![count],
        RankBy::Node => vec![1; count as usize],
        RankBy::Span => {
            let rounds: Vec<u32> = maps[machine].mapped[..count as usize]
                .iter()
                .map(|rank| rank.earlier_on_object)
                .collect();
            counts_of(
                &rounds,
                rounds.iter().max().map_or(0, |&last| last as usize + 1),
            )
        }
    };
    let mut rounds = BTreeMap::new();
    for (node, &count) in nodes.iter().zip(counts) {
        rounds
            .entry((node.machine, count))
            .or_insert_with(|| rounds_of(node.machine, count));
    }

    let mut unfinished: Vec<_> = nodes
        .iter()
        .zip(counts)
        .map(|(node, &count)| (node.host as u32, rounds[&(node.machine, count)].iter()))
        .collect();
    let mut by_rank = Vec::with_capacity(total(counts) as usize);
    while !unfinished.is_empty() {
        unfinished.retain_mut(|(host, rounds)| {
            rounds
                .next()
                .map(|&ranks| by_rank.extend((0..ranks).map(|_| *host)))
                .is_some()
        });
    }
    by_rank
}
