//! What Open MPI's `mpirun` does.
//!
//! What a host's first, second and further ranks get depends on that host alone, so it is worked
//! out once for each machine ([`trace`]). Mapping then only counts each host's ranks ([`count`]).

mod bind;
mod count;
mod flags;
mod policy;
mod rankfile;
mod trace;

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use pinfold_placement::{Host, HostOrder, Hosts, JobSpec};
use pinfold_topo_model::Level;

use self::policy::Policy;
use self::rankfile::Rankfile;
use self::trace::{Pick, Trace};
use crate::LaunchRefusal;
use crate::mapping::{Mapping, Pattern, counts_of, order_of, total, within_limits};
use crate::shape::Shape;
use crate::words::host_finder;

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
    /// And as slots.
    thread_slots: bool,
    /// `Some(None)` is `--bind-to none`.
    bind_to: Option<Option<Level>>,
    overload: bool,
    if_supported: bool,
    rank_by: Option<RankBy>,
}

#[derive(Clone, Debug)]
enum MapBy {
    Slot,
    Node,
    Object(Level),
    /// So many ranks for each object, or for each host.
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

/// A host that mpirun may use.
#[derive(Clone, Copy)]
struct Node {
    host: usize,
    machine: usize,
    slots: u32,
}

impl Mpirun {
    pub(crate) fn named_hosts(&self) -> Vec<Host> {
        let by_name = |names: &mut dyn Iterator<Item = &str>| {
            let merged = Host::merge(
                names
                    .filter(|name| !name.starts_with('+'))
                    .map(Host::new)
                    .collect(),
            );
            merged
                .into_iter()
                .map(|host| Host::new(host.name))
                .collect()
        };
        match &self.map_by {
            _ if !self.hosts.is_empty() => self
                .hosts
                .iter()
                .filter(|host| !host.name.starts_with('+'))
                .cloned()
                .collect(),
            Some(MapBy::Rankfile(rankfile)) => by_name(&mut rankfile.host_names()),
            _ => by_name(&mut self.sequence.iter().map(String::as_str)),
        }
    }

    pub(crate) fn on_one_host(&mut self, tasks: u32) {
        (self.tasks, self.hosts) = (Some(tasks), Vec::new());
        self.sequence = vec![Hosts::LONE.to_owned(); tasks as usize];
    }

    pub(crate) fn map(&self, hosts: Hosts, shapes: &[Shape]) -> Result<Mapping, LaunchRefusal> {
        let nodes = self.nodes(hosts, shapes)?;
        let mut policy = Policy::new(self, &shapes[nodes[0].machine])?;
        if let MapBy::Rankfile(rankfile) = &policy.map_by {
            return rankfile.map(&policy, hosts, shapes);
        }

        let tasks = match self.tasks {
            Some(tasks) => tasks,
            None => {
                let counts = count::by_default(&policy, &nodes, shapes)?;
                within_limits(&counts)?;
                total(&counts) as u32
            }
        };
        policy.settle_binding(tasks)?;
        let wanted = match policy.map_by {
            MapBy::Ppr(ranks, _) => tasks.next_multiple_of(ranks),
            _ => tasks,
        };
        let most_slots = nodes.iter().map(|node| node.slots).max().unwrap_or(0);
        let longest = if self.oversubscribe {
            wanted
        } else {
            wanted.min(most_slots)
        }
        .min(JobSpec::MAX_PER_HOST + 1);
        let traces: Vec<Trace> = shapes
            .iter()
            .map(|shape| Trace::new(&policy, shape, longest as usize))
            .collect();

        let (counts, order) = if let MapBy::Sequence = policy.map_by {
            self.in_sequence(hosts, tasks)?
        } else {
            let counts = count::count(&policy, tasks, &nodes, &traces)?;
            within_limits(&counts)?;
            for (node, &count) in nodes.iter().zip(&counts) {
                traces[node.machine].first(count as usize)?;
            }
            let by_rank = hosts_by_rank(policy.rank_by, &nodes, &counts, &traces);
            let counts = counts_of(&by_rank, hosts.list().len());
            let order = order_of(&by_rank, &counts);
            (counts, order)
        };
        let machine = |host: usize| hosts.list()[host].machine;
        let mut mapping = Mapping::by_count(&counts, order, machine, |host, count| {
            let machine = machine(host);
            let picks = in_rank_order(policy.rank_by, traces[machine].first(count)?);
            Ok(Pattern {
                machine,
                cpus: picks.map(|pick| pick.cpus.clone()).collect(),
                ..Pattern::default()
            })
        })?;
        mapping.reasons.push(policy.reason());
        Ok(mapping)
    }

    /// The hosts that the flags name, or else all.
    fn nodes(&self, hosts: Hosts, shapes: &[Shape]) -> Result<Vec<Node>, LaunchRefusal> {
        let node = |host: usize, slots: Option<u32>| {
            let Host {
                machine,
                slots: allocated,
                ..
            } = hosts.list()[host];
            let cpus = if self.thread_slots {
                shapes[machine].threads.len()
            } else {
                shapes[machine].cores.len()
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

    fn in_sequence(
        &self,
        hosts: Hosts,
        tasks: u32,
    ) -> Result<(Vec<u32>, HostOrder), LaunchRefusal> {
        let find = host_finder(hosts);
        let room = self.sequence.len() as u64;
        let names = self
            .sequence
            .get(..tasks as usize)
            .ok_or(LaunchRefusal::NoRoom {
                tasks: tasks.into(),
                room,
                limit: "the listed hosts",
            })?;
        let by_rank = names
            .iter()
            .map(|name| Ok(find(name)? as u32))
            .collect::<Result<Vec<u32>, _>>()?;
        let counts = counts_of(&by_rank, hosts.list().len());
        let order = order_of(&by_rank, &counts);
        Ok((counts, order))
    }
}

fn in_rank_order(rank_by: RankBy, picks: &[Pick]) -> impl Iterator<Item = &Pick> {
    let mut picks: Vec<&Pick> = picks.iter().collect();
    match rank_by {
        RankBy::Slot | RankBy::Node => {}
        RankBy::Fill => picks.sort_by_key(|pick| pick.object),
        RankBy::Span => picks.sort_by_key(|pick| (pick.earlier_on_object, pick.object)),
    }
    picks.into_iter()
}

/// Ranks go to the hosts in rounds, whose lengths depend on the ranking.
fn hosts_by_rank(rank_by: RankBy, nodes: &[Node], counts: &[u32], traces: &[Trace]) -> Vec<u32> {
    let rounds_of = |machine: usize, count: u32| match rank_by {
        RankBy::Slot | RankBy::Fill => vec![count],
        RankBy::Node => vec![1; count as usize],
        RankBy::Span => {
            let rounds: Vec<u32> = traces[machine].picks[..count as usize]
                .iter()
                .map(|pick| pick.earlier_on_object)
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

    let mut open: Vec<_> = nodes
        .iter()
        .zip(counts)
        .map(|(node, &count)| (node.host as u32, rounds[&(node.machine, count)].iter()))
        .collect();
    let mut by_rank = Vec::with_capacity(total(counts) as usize);
    while !open.is_empty() {
        open.retain_mut(|(host, rounds)| {
            rounds
                .next()
                .map(|&ranks| by_rank.extend((0..ranks).map(|_| *host)))
                .is_some()
        });
    }
    by_rank
}
