//! Turns the tree of `<object>` elements into a description.

use quick_xml::events::BytesStart;

use super::attributes::Attributes;
use super::confinement;
use super::devices::Pci;
use super::gpus::Gpus;
use super::links::Matrices;
use super::tables::{Kinds, Matrix};
use crate::{
    CpuId, CpuSet, Description, Domain, HugePages, Level, MemoryKind, Node, NodeId, NodeSet,
};

/// What has been read so far.
#[derive(Default)]
pub(super) struct Machine {
    facts: Description,
    order: Vec<CpuId>,
    version_1: bool,
    /// What each open element is.
    open: Vec<Element>,
    /// The open objects that have CPUs.
    scopes: Vec<Scope>,
    /// Memory of the root object, for a file without nodes.
    root_memory: Option<Node>,
    node_ids: NodeSet,
    /// How many objects enclose the deepest node.
    node_depth: usize,
    pci: Pci,
    gpus: Gpus,
    links: Matrices,
    kinds: Kinds,
    matrices: Vec<Matrix>,
}

#[derive(Clone, Copy, PartialEq)]
enum Element {
    Root,
    Cpus,
    Node(usize),
    Io,
    Kind,
    Matrix,
    Indexes,
    Values,
    Links,
    LinkNumbers,
    Other,
}

struct Scope {
    /// Its `cpuset`, intersected with its parent's.
    cpus: CpuSet,
    /// The PUs found inside it. A faulty `cpuset` can list other objects' PUs too.
    threads: CpuSet,
    domain: Option<(Level, Domain)>,
}

impl Machine {
    pub(super) fn open(&mut self, name: &str, tag: &BytesStart<'_>) -> Result<(), String> {
        let parent = self.open.last().copied();
        let attributes = || Attributes::new(tag);
        let element = match (name, parent) {
            (_, None) => self.version(&attributes()?)?,
            ("object", _) => self.object(&attributes()?)?,
            ("info", Some(Element::Root)) => {
                confinement::read(&attributes()?, &mut self.facts).map(|()| Element::Other)?
            }
            ("info", Some(Element::Io)) => {
                let attributes = attributes()?;
                self.gpus.info(&attributes)?;
                self.pci.info(&attributes).map(|()| Element::Other)?
            }
            ("info", Some(Element::Kind)) => {
                self.kinds.info(&attributes()?).map(|()| Element::Other)?
            }
            ("info", Some(Element::Node(index))) => {
                let attributes = attributes()?;
                if matches!(attributes.raw("name"), Some("Type" | "DAXType")) {
                    let kind = &mut self.facts.nodes[index].kind;
                    *kind = kind.or(attributes.raw("value").and_then(memory_kind));
                }
                Element::Other
            }
            ("page_type", Some(parent)) => self.page_type(parent, &attributes()?)?,
            ("cpukind", _) => self.kinds.add(&attributes()?).map(|()| Element::Kind)?,
            ("distances2" | "distances2hetero", _) if self.links.open(&attributes()?)? => {
                Element::Links
            }
            ("indexes" | "u64values", Some(Element::Links)) => Element::LinkNumbers,
            ("distances", Some(Element::Root)) | ("distances2", _) => {
                match Matrix::new(name, &attributes()?)? {
                    Some(matrix) => {
                        self.matrices.push(matrix);
                        Element::Matrix
                    }
                    None => Element::Other,
                }
            }
            ("indexes", Some(Element::Matrix)) => Element::Indexes,
            ("u64values", Some(Element::Matrix)) => Element::Values,
            ("latency", Some(Element::Matrix)) => {
                let attributes = attributes()?;
                self.matrices
                    .last_mut()
                    .map(|matrix| matrix.add_latency(&attributes))
                    .transpose()?;
                Element::Other
            }
            _ => Element::Other,
        };
        self.open.push(element);
        Ok(())
    }

    pub(super) fn text(&mut self, text: &str) -> Result<(), String> {
        match (self.open.last(), self.matrices.last_mut()) {
            (Some(Element::Indexes), Some(matrix)) => matrix.add_indexes(text),
            (Some(Element::Values), Some(matrix)) => matrix.add_values(text),
            (Some(Element::LinkNumbers), _) => self.links.text(text),
            _ => Ok(()),
        }
    }

    pub(super) fn close(&mut self) -> Result<(), String> {
        match self.open.pop() {
            Some(Element::Root | Element::Cpus) => _ = self.close_scope(),
            Some(Element::Node(index)) => {
                let threads = self.close_scope();
                let node = &mut self.facts.nodes[index];
                // In hwloc 1's XML a node contains its CPUs. Later versions put it beside them.
                if !threads.is_empty() {
                    node.cpus = threads;
                }
                // Version 1 shows which CPUs HBM is local to by putting both in a group. That holds
                // only for HBM: another node may be in a group because its own CPUs were left out.
                if let [_, .., group] = &self.scopes[..]
                    && self.version_1
                    && node.cpus.is_empty()
                    && node.kind == Some(MemoryKind::Hbm)
                {
                    node.cpus = group.cpus.clone();
                }
            }
            Some(Element::Io) => {
                self.gpus.close();
                self.pci.close();
            }
            Some(Element::Links) => self.links.close()?,
            Some(Element::Matrix) => self.matrices.last().map_or(Ok(()), Matrix::check)?,
            _ => {}
        }
        Ok(())
    }

    /// Ends the innermost object with CPUs, and returns its PUs.
    fn close_scope(&mut self) -> CpuSet {
        let Some(Scope {
            mut cpus,
            threads,
            domain,
        }) = self.scopes.pop()
        else {
            return CpuSet::new();
        };
        if let Some(parent) = self.scopes.last_mut() {
            parent.threads |= &threads;
        }
        cpus &= &threads;
        if let Some((level, domain)) = domain {
            let cpus = cpus.clone();
            self.facts.add(level, Domain { cpus, ..domain });
        }
        cpus
    }

    pub(super) fn finish(mut self) -> Description {
        let mut facts = self.facts;
        facts.order = Some(self.order);
        // A version 1 matrix names its objects by depth, which can count levels that were not
        // exported. So a matrix at the nodes' depth is preferred, but only its size must match.
        self.matrices
            .sort_by_key(|matrix| matrix.is_at_other_depth(self.node_depth));
        facts.distances = self
            .matrices
            .iter()
            .find_map(|matrix| matrix.between(&facts.nodes));
        if facts.nodes.is_empty() {
            facts.allowed_nodes = None;
            facts.nodes.extend(self.root_memory);
        }
        for node in &mut facts.nodes {
            // The smallest pages are the ordinary ones.
            let ordinary = node.huge_pages.iter().map(|pool| pool.page_bytes).min();
            node.huge_pages
                .retain(|pool| Some(pool.page_bytes) != ordinary);
        }
        facts.cpu_kinds = self.kinds.finish();
        self.pci.finish(&mut facts);
        let devices = facts.devices.as_deref_mut().unwrap_or_default();
        self.gpus.describe(devices);
        facts.links = self.links.finish(|object| self.gpus.peer(object, devices));
        facts
    }

    fn version(&mut self, attributes: &Attributes<'_>) -> Result<Element, String> {
        let version = attributes.raw("version").unwrap_or("1");
        match version.split('.').next() {
            Some("1") => self.version_1 = true,
            Some("2" | "3") => {}
            _ => {
                return Err(format!(
                    "version {version:.20} is not known: 1, 2 and 3 are"
                ));
            }
        }
        Ok(Element::Other)
    }

    fn object(&mut self, attributes: &Attributes<'_>) -> Result<Element, String> {
        let written = attributes.raw("type").ok_or("an object has no type")?;
        let kind = &*written.to_ascii_lowercase();
        if matches!(kind, "bridge" | "pcidev" | "osdev") {
            let local_cpus = self.scopes.last().map(|scope| &scope.cpus);
            self.pci.open(kind, attributes, local_cpus)?;
            self.gpus.open(kind, attributes);
            return Ok(Element::Io);
        }
        let mut scope = Scope {
            cpus: match attributes.set("cpuset")? {
                Some(cpus) => cpus,
                None if kind == "misc" => return Ok(Element::Other),
                None => return Err(format!("a {written:.20} has no cpuset")),
            },
            threads: CpuSet::new(),
            domain: None,
        };
        if kind == "pu" {
            let cpu = attributes.id()?;
            if !scope.cpus.contains(cpu) || !self.facts.cpus.insert(cpu) {
                return Err(format!(
                    "PU {cpu} is described twice, or is not in its own cpuset"
                ));
            }
            self.order.push(cpu);
            scope.threads.insert(cpu);
        }

        let mut element = Element::Cpus;
        match &self.scopes[..] {
            [] => {
                self.root(attributes, &scope.cpus)?;
                element = Element::Root;
            }
            [_] => {}
            [.., parent] => scope.cpus &= &parent.cpus,
        }
        if matches!(kind, "numanode" | "numa" | "node") {
            element = self.node(attributes, &scope.cpus)?;
        } else if let Some(level) = level(kind, attributes) {
            let os_id = attributes.number("os_index").ok().flatten();
            let domain = Domain {
                // Some files write the unknown id -1 as an unsigned number.
                os_id: os_id.filter(|&id| id != u32::MAX),
                bytes: attributes.number("cache_size")?.filter(|&bytes| bytes > 0),
                cpus: CpuSet::new(),
            };
            scope.domain = Some((level, domain));
        }
        self.scopes.push(scope);
        Ok(element)
    }

    fn root(&mut self, attributes: &Attributes<'_>, cpus: &CpuSet) -> Result<(), String> {
        if self.root_memory.is_some() {
            return Err("there is a second root object".into());
        }
        self.facts.allowed_cpus = attributes.set("allowed_cpuset")?;
        self.facts.allowed_nodes = attributes.set("allowed_nodeset")?;
        let bytes = attributes.number("local_memory")?;
        self.root_memory = Some(Node {
            bytes,
            ..Node::new(NodeId(0), cpus.clone())
        });
        Ok(())
    }

    fn node(&mut self, attributes: &Attributes<'_>, cpus: &CpuSet) -> Result<Element, String> {
        let mut node = Node::new(attributes.id()?, cpus.clone());
        if !self.node_ids.insert(node.id) {
            return Err(format!("node {} is described twice", node.id));
        }
        // hwloc omits a size of 0 like an unknown one; only an empty nodeset tells them apart.
        let memoryless = attributes
            .set("nodeset")?
            .is_some_and(|nodes: NodeSet| nodes.is_empty());
        node.bytes = attributes
            .number("local_memory")?
            .or(memoryless.then_some(0));
        node.kind = attributes.raw("subtype").and_then(memory_kind);
        self.node_depth = self.node_depth.max(self.scopes.len());
        self.facts.nodes.push(node);
        Ok(Element::Node(self.facts.nodes.len() - 1))
    }

    fn page_type(
        &mut self,
        parent: Element,
        attributes: &Attributes<'_>,
    ) -> Result<Element, String> {
        let node = match parent {
            Element::Node(index) => self.facts.nodes.get_mut(index),
            Element::Root => self.root_memory.as_mut(),
            _ => None,
        };
        if let (Some(node), Some(page_bytes), Some(total)) = (
            node,
            attributes.number("size")?,
            attributes.number("count")?,
        ) {
            node.huge_pages.push(HugePages {
                page_bytes,
                total,
                free: total,
            });
        }
        Ok(Element::Other)
    }
}

/// The level of an object of type `kind`, which is in lower case. hwloc accepts any case, and short
/// forms such as `L2`.
fn level(kind: &str, attributes: &Attributes<'_>) -> Option<Level> {
    let name = match kind {
        "cache" if attributes.raw("cache_type") != Some("2") => attributes.raw("depth")?,
        // Knights Landing's "clusters" are its NUMA nodes.
        "group" if attributes.raw("kind") != Some("100") => attributes.raw("subtype")?,
        _ => kind.trim_end_matches("cache"),
    };
    Some(match &*name.to_ascii_lowercase() {
        "core" => Level::Core,
        "1" | "l1" | "l1d" | "l1u" => Level::L1,
        "2" | "l2" | "l2d" | "l2u" => Level::L2,
        "3" | "l3" | "l3d" | "l3u" => Level::L3,
        "cluster" | "module" => Level::Cluster,
        "die" => Level::Die,
        "package" | "pack" | "socket" => Level::Package,
        "board" | "book" => Level::Board,
        _ => return None,
    })
}

fn memory_kind(subtype: &str) -> Option<MemoryKind> {
    Some(match subtype {
        "DRAM" => MemoryKind::Dram,
        "HBM" | "MCDRAM" => MemoryKind::Hbm,
        "NVM" => MemoryKind::Persistent,
        "GPUMemory" => MemoryKind::Gpu,
        _ if subtype.starts_with("CXL") => MemoryKind::Cxl,
        _ => return None,
    })
}
