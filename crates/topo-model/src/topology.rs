//! A machine, checked, ordered and frozen.

use std::collections::BTreeMap;
use std::ops::Range;

use crate::nesting::Nesting;
use crate::{
    CpuId, CpuSet, Description, Device, Domain, Id, Level, LogicalIndex, MemoryKind, Node, NodeId,
    NodeSet,
};

/// Why a [`Description`] is not a machine.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum TopologyError {
    /// No CPU is online.
    #[error("the machine has no CPU")]
    NoCpus,
    /// An id is at or above [`Id::LIMIT`].
    #[error("{noun} {id} is past the limit: ids must be below {limit}")]
    TooLarge {
        /// What the id names.
        noun: &'static str,
        /// The id.
        id: u32,
        /// The limit.
        limit: u32,
    },
    /// Two nodes have one id.
    #[error("node {0} is described twice")]
    DuplicateNode(NodeId),
    /// The given order is not one of the online CPUs.
    #[error("the logical order does not list each online CPU exactly once")]
    IncompleteOrder,
    /// The given order tears a domain apart.
    #[error("the CPUs of {level} {cpus} are not adjacent in the logical order")]
    ScatteredDomain {
        /// The domain's level.
        level: Level,
        /// Its CPUs.
        cpus: CpuSet,
    },
}

/// A machine: its CPUs, how they are grouped, its memory and its devices.
///
/// Levels nest differently on different machines and any may be absent, but two domains never
/// overlap without one holding the other. Each domain is therefore a run of the logical
/// [`order`](Self::order). Hotplug means a new value.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Topology {
    /// With every default filled in and every list sorted, less what has a field of its own below.
    facts: Description,
    allowed_cpus: CpuSet,
    inherited_cpus: CpuSet,
    allowed_nodes: NodeSet,
    order: Vec<CpuId>,
    /// Each CPU's place in `order`, by OS id.
    positions: Vec<u32>,
    levels: [LevelTable; Level::ALL.len()],
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
struct LevelTable {
    domains: Vec<Domain>,
    spans: Vec<Range<usize>>,
    /// The index of the domain at each position; empty for an absent level.
    indexes: Vec<u32>,
}

const ABSENT: u32 = u32::MAX;

/// Where domains straddle each other, the level that comes first here is believed.
const MOST_TRUSTED_FIRST: [Level; 9] = [
    Level::Core,
    Level::Numa,
    Level::Package,
    Level::L1,
    Level::L2,
    Level::L3,
    Level::Die,
    Level::Cluster,
    Level::Board,
];

impl Topology {
    /// Checks and orders a description. What contradicts more trusted facts is left out and
    /// listed in [`dropped`](Self::dropped).
    ///
    /// # Errors
    /// If no machine is left: see [`TopologyError`].
    pub fn new(mut facts: Description) -> Result<Self, TopologyError> {
        within_limit(facts.cpus.last().ok_or(TopologyError::NoCpus)?)?;
        settle_nodes(&mut facts)?;
        let (mut domains, nesting) = nest_domains(&mut facts);
        let order = facts
            .order
            .take()
            .unwrap_or_else(|| nesting.order(&facts.cpus));
        let positions = positions(&order, &facts.cpus)?;

        let threads = order.iter().map(|&cpu| Domain {
            os_id: Some(cpu.0),
            ..Domain::new(cpu.into())
        });
        domains.insert(Level::Thread, threads.collect());
        let mut levels: [LevelTable; Level::ALL.len()] = Default::default();
        for (level, domains) in domains {
            levels[level as usize] = LevelTable::new(level, domains, &positions, order.len())?;
        }

        let online = &facts.cpus;
        facts.isolated_cpus &= online;
        let allowed_cpus = facts
            .allowed_cpus
            .take()
            .map_or_else(|| online.clone(), |cpus| &cpus & online);
        let inherited_cpus = match facts.inherited_cpus.take() {
            Some(cpus) => &cpus & &allowed_cpus,
            None if allowed_cpus.is_subset(&facts.isolated_cpus) => allowed_cpus.clone(),
            None => &allowed_cpus - &facts.isolated_cpus,
        };
        let mut allowed_nodes: NodeSet = facts.nodes.iter().map(|node| node.id).collect();
        if let Some(nodes) = facts.allowed_nodes.take() {
            allowed_nodes &= &nodes;
        }
        facts.cpu_kinds.retain_mut(|kind| {
            *kind &= online;
            !kind.is_empty()
        });
        if facts.cpu_kinds.len() < 2 {
            facts.cpu_kinds = vec![online.clone()];
        }
        if let Some(devices) = &mut facts.devices {
            devices.sort_by_key(|device| device.pci);
            devices.iter_mut().for_each(|device| device.cpus &= online);
        }
        Ok(Self {
            facts,
            allowed_cpus,
            inherited_cpus,
            allowed_nodes,
            order,
            positions,
            levels,
        })
    }

    /// The description from which [`new`](Self::new) makes this topology again. Change it to get
    /// the same machine with fewer CPUs online or allowed.
    pub fn description(&self) -> Description {
        let given = |level: &Level| {
            ![Level::Thread, Level::Numa].contains(level) && !self.domains(*level).is_empty()
        };
        Description {
            allowed_cpus: Some(self.allowed_cpus.clone()),
            inherited_cpus: Some(self.inherited_cpus.clone()),
            allowed_nodes: Some(self.allowed_nodes.clone()),
            domains: Level::ALL
                .into_iter()
                .filter(given)
                .map(|level| (level, self.domains(level).to_vec()))
                .collect(),
            order: Some(self.order.clone()),
            ..self.facts.clone()
        }
    }

    /// The online CPUs.
    #[inline]
    pub fn cpus(&self) -> &CpuSet {
        &self.facts.cpus
    }

    /// The online CPUs that the cgroup permits. No plan leaves them.
    #[inline]
    pub fn allowed_cpus(&self) -> &CpuSet {
        &self.allowed_cpus
    }

    /// The allowed CPUs in the affinity that the reading process started with.
    #[inline]
    pub fn inherited_cpus(&self) -> &CpuSet {
        &self.inherited_cpus
    }

    /// The online CPUs that the kernel's scheduler leaves alone.
    pub fn isolated_cpus(&self) -> &CpuSet {
        &self.facts.isolated_cpus
    }

    /// The nodes that the cgroup permits.
    #[inline]
    pub fn allowed_nodes(&self) -> &NodeSet {
        &self.allowed_nodes
    }

    /// The online CPUs in logical order, in which the CPUs of any domain are adjacent.
    #[inline]
    pub fn order(&self) -> &[CpuId] {
        &self.order
    }

    /// The place of an online CPU in [`order`](Self::order).
    #[inline]
    pub fn position(&self, cpu: CpuId) -> Option<usize> {
        present(self.positions.get(cpu.0 as usize))
    }

    /// A level's domains in logical order. They are disjoint, and may not cover every CPU.
    #[inline]
    pub fn domains(&self, level: Level) -> &[Domain] {
        &self.levels[level as usize].domains
    }

    /// The run of [`order`](Self::order) that each of a level's domains covers.
    #[inline]
    pub fn spans(&self, level: Level) -> &[Range<usize>] {
        &self.levels[level as usize].spans
    }

    /// Which of a level's domains holds `cpu`, in constant time.
    #[inline]
    pub fn index_of(&self, level: Level, cpu: CpuId) -> Option<LogicalIndex> {
        present(self.levels[level as usize].indexes.get(self.position(cpu)?)).map(LogicalIndex)
    }

    /// The domain of a level that holds `cpu`, in constant time.
    #[inline]
    pub fn domain_of(&self, level: Level, cpu: CpuId) -> Option<&Domain> {
        self.domains(level).get(self.index_of(level, cpu)?.0)
    }

    /// The NUMA nodes by ascending id; at least one.
    #[inline]
    pub fn nodes(&self) -> &[Node] {
        &self.facts.nodes
    }

    /// The node with this id.
    pub fn node(&self, id: NodeId) -> Option<&Node> {
        self.nodes().get(self.node_index(id)?)
    }

    /// The relative latency from one node to another, where the source gives it. Local is 10.
    pub fn distance(&self, from: NodeId, to: NodeId) -> Option<u32> {
        Some(self.facts.distances.as_ref()?[self.node_index(from)?][self.node_index(to)?])
    }

    /// The CPUs of each core kind, from slowest to fastest; one set on a uniform machine.
    pub fn cpu_kinds(&self) -> &[CpuSet] {
        &self.facts.cpu_kinds
    }

    /// The devices by PCI address; `None` where they were not read.
    pub fn devices(&self) -> Option<&[Device]> {
        self.facts.devices.as_deref()
    }

    /// What the source said that contradicted the rest and was left out, a sentence each.
    pub fn dropped(&self) -> &[String] {
        &self.facts.dropped
    }

    fn node_index(&self, id: NodeId) -> Option<usize> {
        self.nodes().binary_search_by_key(&id, |node| node.id).ok()
    }
}

#[inline]
fn present(entry: Option<&u32>) -> Option<usize> {
    entry
        .filter(|&&index| index != ABSENT)
        .map(|&index| index as usize)
}

fn within_limit<I: Id>(id: I) -> Result<(), TopologyError> {
    if id.get() < I::LIMIT {
        return Ok(());
    }
    Err(TopologyError::TooLarge {
        noun: I::NOUN,
        id: id.get(),
        limit: I::LIMIT,
    })
}

fn settle_nodes(facts: &mut Description) -> Result<(), TopologyError> {
    if facts.nodes.is_empty() {
        facts.nodes.push(Node::new(NodeId(0), facts.cpus.clone()));
    }
    facts.nodes.sort_by_key(|node| node.id);
    if let Some(pair) = facts.nodes.windows(2).find(|pair| pair[0].id == pair[1].id) {
        return Err(TopologyError::DuplicateNode(pair[0].id));
    }
    for node in &mut facts.nodes {
        within_limit(node.id)?;
        node.home_cpus &= &facts.cpus;
        node.cpus &= &facts.cpus;
        node.cpus |= &node.home_cpus;
    }
    if facts.nodes.iter().all(|node| node.home_cpus.is_empty()) {
        infer_homes(&mut facts.nodes);
    }
    let count = facts.nodes.len();
    let misshapen =
        |rows: &mut Vec<Vec<u32>>| rows.len() != count || rows.iter().any(|row| row.len() != count);
    if facts.distances.take_if(misshapen).is_some() {
        facts
            .dropped
            .push(format!("the distances, which are not {count} by {count}"));
    }
    Ok(())
}

/// Of the nodes local to a CPU, its home is ordinary memory, then the narrowest, then the lowest.
fn infer_homes(nodes: &mut [Node]) {
    let mut candidates: Vec<&mut Node> = nodes.iter_mut().collect();
    candidates.sort_by_key(|node| (node.kind.unwrap_or(MemoryKind::Dram), node.cpus.len()));
    let mut housed = CpuSet::new();
    for node in candidates {
        if node.cpus.is_disjoint(&housed) {
            node.home_cpus = node.cpus.clone();
            housed |= &node.cpus;
        }
    }
}

/// Takes the domains out of `facts`, and keeps those that agree with more trusted ones.
fn nest_domains(facts: &mut Description) -> (BTreeMap<Level, Vec<Domain>>, Nesting) {
    let mut given = std::mem::take(&mut facts.domains);
    let homes = facts.nodes.iter().map(|node| Domain {
        os_id: Some(node.id.0),
        ..Domain::new(node.home_cpus.clone())
    });
    given.insert(Level::Numa, homes.collect());

    let mut nesting = Nesting::new(&facts.cpus);
    let mut kept = BTreeMap::new();
    for level in MOST_TRUSTED_FIRST {
        let mut domains = given.remove(&level).unwrap_or_default();
        let mut covered = CpuSet::new();
        domains.retain_mut(|Domain { cpus, .. }| {
            *cpus &= &facts.cpus;
            if cpus.is_empty() {
                return false;
            }
            let sound = cpus.is_disjoint(&covered) && nesting.insert(cpus);
            if sound {
                covered |= cpus;
            } else {
                facts.dropped.push(format!(
                    "{level} with CPUs {cpus}, which overlaps another domain"
                ));
            }
            sound
        });
        kept.insert(level, domains);
    }

    let housed: NodeSet = kept[&Level::Numa]
        .iter()
        .filter_map(|domain| domain.os_id)
        .map(NodeId)
        .collect();
    for node in &mut facts.nodes {
        if !housed.contains(node.id) {
            node.home_cpus = CpuSet::new();
        }
        // Attached memory groups its CPUs too, where that agrees with everything else.
        nesting.insert(&node.cpus);
    }
    (kept, nesting)
}

fn positions(order: &[CpuId], cpus: &CpuSet) -> Result<Vec<u32>, TopologyError> {
    let mut positions = vec![ABSENT; cpus.last().map_or(0, |last| last.0 as usize + 1)];
    for (position, &cpu) in order.iter().enumerate() {
        if !cpus.contains(cpu) || positions[cpu.0 as usize] != ABSENT {
            return Err(TopologyError::IncompleteOrder);
        }
        positions[cpu.0 as usize] = position as u32;
    }
    if order.len() == cpus.len() {
        Ok(positions)
    } else {
        Err(TopologyError::IncompleteOrder)
    }
}

impl LevelTable {
    fn new(
        level: Level,
        domains: Vec<Domain>,
        positions: &[u32],
        cpus: usize,
    ) -> Result<Self, TopologyError> {
        let mut placed = Vec::with_capacity(domains.len());
        for domain in domains {
            let places = domain
                .cpus
                .iter()
                .map(|cpu| positions[cpu.0 as usize] as usize);
            let (start, end) = places.fold((cpus, 0), |(start, end), place| {
                (start.min(place), end.max(place + 1))
            });
            if end - start != domain.cpus.len() {
                return Err(TopologyError::ScatteredDomain {
                    level,
                    cpus: domain.cpus,
                });
            }
            placed.push((start..end, domain));
        }
        placed.sort_unstable_by_key(|(span, _)| span.start);
        let (spans, domains): (Vec<_>, Vec<_>) = placed.into_iter().unzip();

        let mut indexes = vec![ABSENT; if spans.is_empty() { 0 } else { cpus }];
        for (index, span) in spans.iter().enumerate() {
            indexes[span.clone()].fill(index as u32);
        }
        Ok(Self {
            domains,
            spans,
            indexes,
        })
    }
}
