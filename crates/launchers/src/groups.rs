//! Groups of ranks and a tree of their leaders, for hierarchical collectives.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::num::NonZeroU32;
use std::{fmt, iter};

use pinfold_placement::{Hosts, Overview, Pattern, Plan, Task};
use pinfold_topo_model::{Level, Locality};
use serde::{Serialize, Serializer};

/// What the ranks of a [`Group`] have in common.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Tier {
    /// An L3, a NUMA node or a package.
    Domain(Level),
    /// A host.
    Host,
    /// The `rack` label of their hosts.
    Rack,
}

impl fmt::Display for Tier {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Domain(level) => level.fmt(f),
            Self::Host => f.pad("host"),
            Self::Rack => f.pad("rack"),
        }
    }
}

impl Serialize for Tier {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

/// Ranks that share a domain, a host or a rack.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Group {
    /// What they share.
    pub tier: Tier,
    /// The index of the leader's host.
    pub host: u32,
    /// The lowest rank.
    pub leader: u32,
    /// The ranks, ascending.
    pub ranks: Vec<u32>,
}

/// One rank's place in the tree of leaders.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct TreeNode {
    /// The rank.
    pub rank: u32,
    /// Its parent; `None` for the root, which is the lowest rank.
    pub parent: Option<u32>,
    /// Its children, nearest first.
    pub children: Vec<u32>,
}

/// The ranks of a plan that share an L3, a NUMA node, a package, a host and a rack.
///
/// A rank is in exactly one group of each tier that its host has. A rank that spans several
/// domains, as an unbound rank may, is grouped with the ranks that span the same domains. Groups
/// are built on demand, and `Groups::from(outline.overview())` builds no `Task`.
///
/// ```
/// use pinfold::launchers::Tier;
/// use pinfold::{Groups, JobSpec, Level, Topology, plan};
///
/// let machine = Topology::from_synthetic("pack:2 numa:1 core:2 pu:1")?;
/// let plan = plan(&machine, &JobSpec::tasks(4))?;
/// let groups = Groups::new(&machine, &plan);
///
/// let packages = groups.of(Tier::Domain(Level::Package));
/// let leaders: Vec<u32> = packages.map(|group| group.leader).collect();
/// assert_eq!(leaders, [0, 2]);
/// assert_eq!(groups.tree(2.try_into()?)[0].children, [1, 2]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug)]
pub struct Groups<'a> {
    overview: Overview<'a>,
    /// For each pattern, its groups as lists of local ranks. Inner groups come before outer ones.
    local: Vec<Vec<(Tier, Vec<u32>)>>,
    /// The index of each host that has tasks, with the index of its pattern.
    hosts: Vec<(u32, u32)>,
}

impl<'a> From<Overview<'a>> for Groups<'a> {
    fn from(overview: Overview<'a>) -> Self {
        let mut hosts = Vec::new();
        for (pattern, index) in overview.patterns.iter().zip(0..) {
            hosts.extend(pattern.hosts.iter().map(|&host| (host, index)));
        }
        hosts.sort_unstable();
        Self {
            local: overview.patterns.iter().map(local_groups).collect(),
            overview,
            hosts,
        }
    }
}

impl<'a> Groups<'a> {
    /// Groups the tasks of a plan for these hosts.
    pub fn new(hosts: impl Into<Hosts<'a>>, plan: &'a Plan) -> Self {
        plan.overview(hosts).into()
    }

    /// Every group: those of each host in turn, innermost first, and then the racks.
    pub fn all(&self) -> impl Iterator<Item = Group> {
        let hosts = self.hosts.iter();
        let ranks = self.overview.ranks_on(hosts.clone().map(|&(host, _)| host));
        let on_hosts = hosts.zip(ranks).flat_map(|(&(host, pattern), ranks)| {
            let groups = self.local[pattern as usize].iter();
            groups.map(move |(tier, local)| Group {
                tier: *tier,
                host,
                leader: ranks[local[0] as usize],
                ranks: local.iter().map(|&rank| ranks[rank as usize]).collect(),
            })
        });
        on_hosts.chain(iter::once_with(|| self.racks()).flatten())
    }

    /// The groups of one tier.
    pub fn of(&self, tier: Tier) -> impl Iterator<Item = Group> {
        self.all().filter(move |group| group.tier == tier)
    }

    /// Every rank's parent and children, by rank.
    ///
    /// The ranks of each innermost group form a tree under their leader, those leaders form one in
    /// the next tier, and so on up to the whole job. A rank has at most `radix` children per tier.
    pub fn tree(&self, radix: NonZeroU32) -> Vec<TreeNode> {
        self.tree_nodes(radix).collect()
    }

    /// The nodes of the [`tree`](Self::tree), one at a time. It stores only two numbers for each
    /// rank.
    pub fn tree_nodes(&self, radix: NonZeroU32) -> impl Iterator<Item = TreeNode> + use<> {
        let count = self.overview.ranks().count() as u32;
        // A rank is its own parent until it gets one.
        let mut parents = Vec::from_iter(0..count);
        let mut children = Vec::with_capacity(parents.len());
        let mut join = |ranks: &mut dyn Iterator<Item = u32>| {
            let is_root = |rank: &u32| parents.get(*rank as usize) == Some(rank);
            let leaders: Vec<u32> = ranks.filter(is_root).collect();
            for (index, &child) in leaders.iter().skip(1).enumerate() {
                parents[child as usize] = leaders[index / radix.get() as usize];
                children.push(child);
            }
        };
        self.all()
            .for_each(|group| join(&mut group.ranks.into_iter()));
        join(&mut (0..count));

        children.sort_by_key(|&child| parents[child as usize]);
        let mut children = children.into_iter().peekable();
        (0..count).map(move |rank| {
            let is_own = |&child: &u32| parents[child as usize] == rank;
            TreeNode {
                rank,
                parent: Some(parents[rank as usize]).filter(|&parent| parent != rank),
                children: iter::from_fn(|| children.next_if(is_own)).collect(),
            }
        })
    }

    fn racks(&self) -> Vec<Group> {
        let (mut indexes, mut racks) = (BTreeMap::new(), Vec::<Group>::new());
        let hosts = self.overview.hosts.list();
        for (rank, host, _) in self.overview.ranks() {
            let label = |key| hosts.get(host as usize)?.labels.get(key);
            let Some(rack) = label("rack") else { continue };
            let index = indexes.entry((label("cluster"), rack));
            let index = *index.or_insert(racks.len());
            match racks.get_mut(index) {
                Some(group) => group.ranks.push(rank),
                None => racks.push(Group {
                    tier: Tier::Rack,
                    host,
                    leader: rank,
                    ranks: vec![rank],
                }),
            }
        }
        racks
    }
}

/// The domains, host, rack and cluster that two tasks of a plan for these hosts share.
pub fn locality<'a>(hosts: impl Into<Hosts<'a>>, a: &Task, b: &Task) -> Locality {
    let hosts = hosts.into();
    let [Some(ours), Some(theirs)] = [a, b].map(|task| hosts.list().get(task.host as usize)) else {
        return Locality::UNKNOWN;
    };
    if a.host != b.host {
        let same = |key| Some(ours.labels.get(key)? == theirs.labels.get(key)?);
        return Locality::across_hosts(same("rack"), same("cluster"));
    }
    match (&a.cpus, &b.cpus) {
        (Some(a), Some(b)) => hosts.machines()[ours.machine].locality_of_sets(a, b),
        _ => Locality::SAME_HOST,
    }
}

fn local_groups(pattern: &Pattern) -> Vec<(Tier, Vec<u32>)> {
    // An L3 can contain several NUMA nodes or lie inside one, so the level with the most domains is
    // taken as the innermost.
    let count = |level| pattern.topology.domains(level).len();
    let mut levels = vec![Level::L3, Level::Numa, Level::Package];
    levels.retain(|&level| count(level) > 0);
    levels.sort_by_key(|&level| Reverse(count(level)));

    let mut groups = Vec::new();
    for level in levels {
        let sharing = pattern.sharing(level).into_iter();
        groups.extend(sharing.map(|ranks| (Tier::Domain(level), ranks)));
    }
    groups.push((Tier::Host, (0..pattern.tasks.len() as u32).collect()));
    groups
}
