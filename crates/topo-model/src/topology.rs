//! The validated, immutable model of a machine.

use std::hash::{Hash, Hasher};
use std::ops::Range;

use crate::{
    CpuId, CpuQuota, CpuSet, Description, Device, Domain, ErrorKind, Level, Link, LogicalIndex,
    Node, NodeId, NodeSet, PciAddress, link, normalize,
};

/// Why [`Topology::new`] refuses a [`Description`].
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum TopologyError {
    /// No CPU is online.
    #[error("the machine has no CPU")]
    NoCpus,
    /// An id is at or above [`Id::LIMIT`](crate::Id::LIMIT).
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
    /// Two devices have one address.
    #[error("device {0} is described twice")]
    DuplicateDevice(PciAddress),
    /// More than [`LINKED_DEVICES`](crate::limits::LINKED_DEVICES) have links.
    #[error("past the limit of {} linked devices", crate::limits::LINKED_DEVICES)]
    TooManyLinked,
    /// The given logical order does not list each online CPU exactly once.
    #[error("the logical order does not list each online CPU exactly once")]
    IncompleteOrder,
    /// The CPUs of a domain are not adjacent in the given logical order.
    #[error("the CPUs of {level} {cpus} are not adjacent in the logical order")]
    ScatteredDomain {
        /// The domain's level.
        level: Level,
        /// Its CPUs.
        cpus: CpuSet,
    },
}

impl TopologyError {
    /// What a caller can do about it.
    pub fn kind(&self) -> ErrorKind {
        ErrorKind::InvalidInput
    }
}

/// A machine: its CPUs, how they are grouped, its memory and its devices.
///
/// Levels nest differently on different machines and any may be absent, but two domains never
/// overlap unless one contains the other. Each domain is therefore a contiguous range of the
/// logical [`order`](Self::order). A topology never changes: after CPU hotplug, read a new one.
///
/// Equal machines compare and hash equal, whatever memory and huge pages were free when they were
/// read. To compare those readings too, compare their [`nodes`](Self::nodes).
#[derive(Clone, Debug, Eq)]
pub struct Topology {
    /// Normalized. The domains, order, and allowed and inherited sets are in the fields below.
    facts: Description,
    allowed_cpus: CpuSet,
    inherited_cpus: CpuSet,
    allowed_nodes: NodeSet,
    order: Vec<CpuId>,
    /// Each CPU's index in `order`, by OS id.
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

impl Topology {
    /// Checks and orders a description. What contradicts more trusted facts is left out and
    /// listed in [`dropped`](Self::dropped).
    ///
    /// # Errors
    /// If there is no CPU, an id is repeated, a limit is exceeded, or the given order is invalid.
    pub fn new(mut facts: Description) -> Result<Self, TopologyError> {
        normalize::check_limit(facts.cpus.last().ok_or(TopologyError::NoCpus)?)?;
        normalize::nodes(&mut facts)?;
        let (mut domains, nesting) = normalize::domains(&mut facts);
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
        normalize::kinds(&mut facts);
        normalize::devices(&mut facts)?;
        link::normalize(&mut facts)?;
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

    /// The online CPUs that the cgroup permits. A plan uses no others.
    #[inline]
    pub fn allowed_cpus(&self) -> &CpuSet {
        &self.allowed_cpus
    }

    /// The allowed CPUs in the affinity that the reading process started with.
    #[inline]
    pub fn inherited_cpus(&self) -> &CpuSet {
        &self.inherited_cpus
    }

    /// The online CPUs that the kernel's scheduler moves no task to, as with `isolcpus=`.
    pub fn isolated_cpus(&self) -> &CpuSet {
        &self.facts.isolated_cpus
    }

    /// The nodes that the cgroup permits.
    #[inline]
    pub fn allowed_nodes(&self) -> &NodeSet {
        &self.allowed_nodes
    }

    /// The CPU time that the cgroup and its ancestors permit, where they limit it.
    pub fn cpu_quota(&self) -> Option<CpuQuota> {
        self.facts.cpu_quota
    }

    /// The bytes of memory that the cgroup and its ancestors permit, where they limit it.
    pub fn memory_limit(&self) -> Option<u64> {
        self.facts.memory_limit
    }

    /// The online CPUs in logical order, in which the CPUs of any domain are adjacent.
    #[inline]
    pub fn order(&self) -> &[CpuId] {
        &self.order
    }

    /// The index of an online CPU in [`order`](Self::order).
    #[inline]
    pub fn position(&self, cpu: CpuId) -> Option<usize> {
        present(self.positions.get(cpu.0 as usize))
    }

    /// A level's domains in logical order. They are disjoint, and may not cover every CPU.
    #[inline]
    pub fn domains(&self, level: Level) -> &[Domain] {
        &self.levels[level as usize].domains
    }

    /// The range of [`order`](Self::order) that each of a level's domains covers.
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

    /// The links, sorted, with each pair once and its lower id first. A pair that is not listed has
    /// only PCIe between it, or the source has no data on links.
    pub fn links(&self) -> &[Link] {
        &self.facts.links
    }

    /// One sentence for each fact of the source that contradicted the rest and was left out.
    pub fn dropped(&self) -> &[String] {
        &self.facts.dropped
    }

    fn node_index(&self, id: NodeId) -> Option<usize> {
        self.nodes().binary_search_by_key(&id, |node| node.id).ok()
    }
}

impl PartialEq for Topology {
    fn eq(&self, other: &Self) -> bool {
        // Every field is named, so that a new one cannot be forgotten here.
        let Self {
            facts,
            allowed_cpus,
            inherited_cpus,
            allowed_nodes,
            order,
            positions: _,
            levels,
        } = self;
        let Description {
            cpus,
            allowed_cpus: _,
            inherited_cpus: _,
            isolated_cpus,
            allowed_nodes: _,
            cpu_quota,
            memory_limit,
            domains: _,
            order: _,
            nodes,
            distances,
            cpu_kinds,
            devices,
            links,
            dropped,
        } = facts;
        let theirs = &other.facts;
        (cpus, isolated_cpus, cpu_kinds) == (&theirs.cpus, &theirs.isolated_cpus, &theirs.cpu_kinds)
            && (allowed_cpus, inherited_cpus) == (&other.allowed_cpus, &other.inherited_cpus)
            && (allowed_nodes, distances) == (&other.allowed_nodes, &theirs.distances)
            && (cpu_quota, memory_limit) == (&theirs.cpu_quota, &theirs.memory_limit)
            && nodes
                .iter()
                .map(Node::without_readings)
                .eq(theirs.nodes.iter().map(Node::without_readings))
            && (devices, links, dropped) == (&theirs.devices, &theirs.links, &theirs.dropped)
            && (order, levels) == (&other.order, &other.levels)
    }
}

/// Hashes only enough fields to tell real machines apart.
impl Hash for Topology {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (self.cpus(), &self.allowed_cpus, &self.inherited_cpus).hash(state);
        for level in &self.levels {
            level.domains.len().hash(state);
        }
        for node in self.nodes() {
            (node.id, &node.cpus, node.bytes).hash(state);
        }
        for device in self.devices().unwrap_or_default() {
            (device.pci, device.product).hash(state);
            device
                .partitions
                .iter()
                .for_each(|partition| partition.uuid.hash(state));
        }
    }
}

#[inline]
fn present(entry: Option<&u32>) -> Option<usize> {
    entry
        .filter(|&&index| index != ABSENT)
        .map(|&index| index as usize)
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
