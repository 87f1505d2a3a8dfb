//! What a location means on one machine.

use std::borrow::Cow;
use std::collections::{BTreeSet, HashSet};

use super::{LocationError, ObjectType, Operand, Operator, Selector, Step, Term};
use crate::{CpuSet, Device, DeviceId, DeviceKind, Level, NodeId, NodeSet, Topology, Vendor};

/// How the objects of a level are numbered.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Numbering {
    /// As `topo` prints them: nodes by id, GPUs in their runtime's order, the rest logically.
    Printed,
    Logical,
    Physical,
}

#[derive(Default)]
pub(super) struct Resolved {
    pub(super) cpus: CpuSet,
    /// The part of `cpus` that a term names explicitly. See `Location::named_cpus`.
    pub(super) named: CpuSet,
}

pub(super) fn terms(
    terms: &[Term],
    topology: &Topology,
    numbering: Numbering,
) -> Result<Resolved, LocationError> {
    let resolver = Resolver {
        topology,
        numbering,
    };
    let mut result = Resolved::default();
    for term in terms {
        let cpus = match &term.operand {
            Operand::Cpus(cpus) | Operand::InfiniteMask(cpus) => Ok(cpus & topology.cpus()),
            Operand::Path(steps) => resolver.path(steps),
        };
        let cpus = cpus.map_err(|reason| LocationError::Missing {
            term: term.text.clone(),
            reason,
        })?;
        match term.operator {
            Operator::Add => result.cpus |= &cpus,
            Operator::Remove => result.cpus -= &cpus,
            Operator::Intersect => result.cpus &= &cpus,
            Operator::Xor => result.cpus ^= &cpus,
        }
        if term.operand.names_cpus() {
            result.named |= &cpus;
        }
        result.named &= &result.cpus;
    }
    Ok(result)
}

impl Operand {
    /// Whether it names CPUs explicitly. The outermost core or thread step decides:
    /// `core:2.pu:all` does, but `core:all.pu:0` only takes one thread of every core.
    fn names_cpus(&self) -> bool {
        let by_index = |step: &Step| match step {
            Step::Select(ObjectType::Level(Level::Core | Level::Thread), selector) => Some(
                matches!(selector, Selector::Range(..) | Selector::Count(..)),
            ),
            _ => None,
        };
        match self {
            Self::Cpus(_) => true,
            Self::InfiniteMask(_) => false,
            Self::Path(steps) => {
                steps.contains(&Step::Isolated) || steps.iter().find_map(by_index) == Some(true)
            }
        }
    }
}

struct Resolver<'a> {
    topology: &'a Topology,
    numbering: Numbering,
}

/// An object's OS id, where it has one, and its CPUs.
type Object<'a> = (Option<u32>, &'a CpuSet);

impl<'a> Resolver<'a> {
    fn path(&self, steps: &[Step]) -> Result<CpuSet, String> {
        let mut parents = vec![self.topology.cpus().clone()];
        for step in steps {
            parents = match step {
                Step::Select(object_type, selector) => {
                    self.select(*object_type, *selector, &parents)?
                }
                _ => {
                    let cpus = self.named(step)?;
                    parents.iter().map(|parent| parent & &cpus).collect()
                }
            };
        }
        Ok(parents.iter().collect())
    }

    fn named(&self, step: &Step) -> Result<Cow<'a, CpuSet>, String> {
        let topology = self.topology;
        let device = |wanted: &dyn Fn(&Device) -> bool| {
            let found = self.devices()?.iter().find(|device| wanted(device));
            found
                .map(|device| &device.cpus)
                .ok_or_else(|| "the machine has no such device".to_owned())
        };
        Ok(Cow::Borrowed(match (step, topology.cpu_kinds()) {
            (Step::All | Step::Select(..), _) => topology.cpus(),
            (Step::Allowed, _) => topology.allowed_cpus(),
            (Step::Inherited, _) => topology.inherited_cpus(),
            (Step::Isolated, _) => topology.isolated_cpus(),
            (Step::Performance, [.., fastest]) => fastest,
            (Step::Efficiency, [slower @ .., _]) if !slower.is_empty() => {
                return Ok(Cow::Owned(slower.iter().collect()));
            }
            (Step::Performance | Step::Efficiency, _) => {
                return Err("all cores are of one kind".to_owned());
            }
            (Step::Pci(address), _) => device(&|device| device.pci == *address)?,
            (Step::Named(name), _) => device(&|device| device.names.contains(name))?,
        }))
    }

    fn devices(&self) -> Result<&'a [Device], String> {
        self.topology
            .devices()
            .ok_or_else(|| "no device of this machine is known".to_owned())
    }

    /// Selects objects within each parent. An index may be missing from some parents, as on an
    /// asymmetric machine, but it is an error if it is missing from all.
    fn select(
        &self,
        object_type: ObjectType,
        selector: Selector,
        parents: &[CpuSet],
    ) -> Result<Vec<CpuSet>, String> {
        let by_os_id = match self.numbering {
            Numbering::Printed => object_type == ObjectType::Level(Level::Numa),
            Numbering::Logical => false,
            Numbering::Physical => matches!(object_type, ObjectType::Level(_)),
        };
        let mut ids = BTreeSet::<u32>::new();
        let mut picked = Vec::new();
        let (mut found, mut max_count) = (false, 0);
        for parent in parents {
            let objects = self.objects(object_type, parent)?;
            let count = objects.len() as u32;
            max_count = max_count.max(count);
            let mut seen = HashSet::new();
            for (place, (os_id, cpus)) in (0..).zip(objects) {
                let index = if by_os_id { os_id } else { Some(place) };
                // Core ids repeat between packages. A repeated id means the first object with it.
                let index = index.filter(|&index| seen.insert(index));
                if selector.selects(index, (!by_os_id).then_some(count)) {
                    picked.push(cpus & parent);
                }
            }
            found |= count > 0 && selector.ends().all(|end| seen.contains(&end));
            ids.extend(seen);
        }
        found |= object_type.can_go_offline() && !picked.is_empty();
        // Devices and nodes can have the same CPUs, and duplicates would multiply at each step.
        let mut distinct = HashSet::new();
        picked.retain(|cpus| distinct.insert(cpus.clone()));
        let noun = object_type.noun();
        match max_count {
            _ if found => Ok(picked),
            0 => Err(format!("there is no {noun} there")),
            _ if by_os_id && object_type == ObjectType::Level(Level::Numa) => {
                let nodes: NodeSet = ids.into_iter().map(NodeId).collect();
                Err(match nodes.len() {
                    1 => format!("the only one is numa:{nodes}"),
                    _ => format!("the NUMA nodes are {nodes}"),
                })
            }
            _ if by_os_id => Err(format!("no {noun} there has that OS id")),
            _ => Err(format!("the last one is {noun}:{}", max_count - 1)),
        }
    }

    /// The objects of a type that have CPUs in `parent`, in logical order.
    fn objects(&self, object_type: ObjectType, parent: &CpuSet) -> Result<Vec<Object<'a>>, String> {
        let topology = self.topology;
        let mut objects: Vec<Object<'a>> = match object_type {
            ObjectType::Level(Level::Numa) => {
                let nodes = topology.nodes_in_logical_order().into_iter();
                nodes.map(|node| (Some(node.id.0), &node.cpus)).collect()
            }
            ObjectType::Level(level) => {
                let indexes = topology.indexes_in(level, parent);
                let domains = indexes
                    .into_iter()
                    .map(|index| &topology.domains(level)[index.0]);
                return Ok(domains.map(|domain| (domain.os_id, &domain.cpus)).collect());
            }
            // Kinds are not filtered by `parent`, so `kind:1` is the same kind in each.
            ObjectType::Kind => {
                return Ok(topology
                    .cpu_kinds()
                    .iter()
                    .map(|cpus| (None, cpus))
                    .collect());
            }
            ObjectType::Gpu if self.numbering == Numbering::Printed => {
                self.devices()?;
                // ROCm numbers GPUs in its driver's order; other vendors' GPUs go by PCI address.
                // The MIG instances of one GPU share its index.
                let mut gpus = Vec::from_iter(DeviceId::gpus(topology));
                gpus.sort_by_key(|(id, gpu)| {
                    (gpu.vendor, (gpu.vendor != Some(Vendor::AMD)).then_some(*id))
                });
                gpus.dedup_by(|(_, a), (_, b)| a.pci == b.pci && a.vendor == Some(Vendor::NVIDIA));
                gpus.iter().map(|(_, gpu)| (None, &gpu.cpus)).collect()
            }
            ObjectType::Gpu => {
                let gpus = self.devices()?.iter();
                gpus.flat_map(|gpu| gpu.partitions.iter().map(|_| (None, &gpu.cpus)))
                    .collect()
            }
            ObjectType::Nic => {
                let nics = self
                    .devices()?
                    .iter()
                    .filter(|device| device.kind == DeviceKind::Nic);
                nics.map(|nic| (None, &nic.cpus)).collect()
            }
        };
        objects.retain(|(_, cpus)| parent == topology.cpus() || !cpus.is_disjoint(parent));
        Ok(objects)
    }
}

impl ObjectType {
    /// Whether taking a core offline removes such an object. A range such as `core:0-7` is then
    /// accepted even if one of its ends no longer exists.
    fn can_go_offline(self) -> bool {
        use Level::{Core, L1, L2, Thread};
        matches!(self, Self::Level(Thread | Core | L1 | L2))
    }

    fn noun(self) -> String {
        match self {
            Self::Level(level) => level.to_string(),
            Self::Kind => "kind".to_owned(),
            Self::Gpu => "gpu".to_owned(),
            Self::Nic => "nic".to_owned(),
        }
    }
}

impl Selector {
    /// Whether this takes the object at `index`, where indexes wrap around after `wrap`.
    fn selects(self, index: Option<u32>, wrap: Option<u32>) -> bool {
        match (self, index) {
            (Self::All, _) => true,
            (_, None) => false,
            (Self::Parity(parity), Some(index)) => index % 2 == parity,
            (Self::Range(first, last), Some(index)) => {
                (first..=last.unwrap_or(u32::MAX)).contains(&index)
            }
            (Self::Count(first, count), Some(index)) if index >= first => index - first < count,
            (Self::Count(first, count), Some(index)) => {
                wrap.is_some_and(|wrap| first < wrap && wrap - first + index < count)
            }
        }
    }

    /// The indexes that are written out, such as 2 and 5 in `2-5`, and so must exist.
    fn ends(self) -> impl Iterator<Item = u32> {
        let ends = match self {
            Self::All | Self::Parity(_) => [None, None],
            Self::Range(first, last) => [Some(first), last],
            Self::Count(first, _) => [Some(first), None],
        };
        ends.into_iter().flatten()
    }
}
