//! The hosts that a job is placed on.

mod names;

use std::collections::{BTreeMap, BTreeSet};
use std::slice;
use std::sync::{Arc, LazyLock};

use pinfold_topo_model::wire::{Deserialize, Serialize};
use pinfold_topo_model::{ErrorKind, Topology};

/// One host of a [`Cluster`].
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Host {
    /// Its name.
    pub name: String,
    /// Which of the cluster's machines it is.
    #[serde(default)]
    pub machine: usize,
    /// The most tasks that it takes, unless the job oversubscribes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub slots: Option<u32>,
    /// Free-form labels. `rack` and `cluster` are used for locality and for groups.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub labels: BTreeMap<String, String>,
}

impl Host {
    /// A host of the cluster's first machine, without labels or a limit on tasks.
    pub fn new(name: impl Into<String>) -> Self {
        Self {
            name: name.into(),
            ..Self::default()
        }
    }

    /// The hosts `n0`, `n1` and so on.
    ///
    /// # Errors
    /// If `count` is past [`Cluster::MAX_HOSTS`].
    pub fn numbered(count: u32) -> Result<Vec<Self>, ClusterError> {
        if count > Cluster::MAX_HOSTS {
            return Err(ClusterError::TooManyHosts);
        }
        Ok((0..count)
            .map(|index| Self::new(format!("n{index}")))
            .collect())
    }
}

/// Why a list of hosts is not a valid cluster.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum ClusterError {
    /// There is no host.
    #[error("there is no host")]
    NoHosts,
    /// There are more hosts than [`Cluster::MAX_HOSTS`].
    #[error("the hosts are past the limit of {}", Cluster::MAX_HOSTS)]
    TooManyHosts,
    /// Two hosts have one name.
    #[error("host {0} is named twice")]
    DuplicateName(String),
    /// A host's `machine` is not an index into the cluster's machines.
    #[error("host {host} is machine {machine}, and the {machines} that are given count from 0")]
    NoSuchMachine {
        /// The host's name.
        host: String,
        /// Its machine.
        machine: usize,
        /// How many machines there are.
        machines: usize,
    },
    /// A list of hosts or a hostfile breaks the grammar.
    #[error("{text:?} is not {expected}")]
    Malformed {
        /// The text that is wrong.
        text: String,
        /// What was expected instead.
        expected: &'static str,
    },
}

impl ClusterError {
    /// What a caller can do about it.
    pub fn kind(&self) -> ErrorKind {
        ErrorKind::InvalidInput
    }
}

/// Named hosts and their topologies. Equal hosts share one topology, called their machine.
///
/// ```
/// use pinfold::{Cluster, Host, JobSpec, Topology, plan};
///
/// let machine = Topology::from_synthetic("pack:2 core:4 pu:1")?;
/// let cluster = Cluster::new(vec![machine], Host::parse_list("node[01-03]")?)?;
///
/// let plan = plan(&cluster, &JobSpec::tasks(5))?;
/// let hosts: Vec<u32> = plan.tasks.iter().map(|task| task.host).collect();
/// assert_eq!(hosts, [0, 0, 1, 1, 2]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(into = "Parts", try_from = "Parts")]
pub struct Cluster {
    machines: Vec<Topology>,
    hosts: Arc<Vec<Host>>,
}

impl Cluster {
    /// The most hosts that a cluster can have.
    pub const MAX_HOSTS: u32 = 1 << 20;

    /// A cluster of `hosts`, which get ranks in this order. Each [`Host::machine`] is an index into
    /// `machines`.
    ///
    /// # Errors
    /// If there are no hosts or too many, two have the same name, or a host's machine is missing.
    pub fn new(machines: Vec<Topology>, mut hosts: Vec<Host>) -> Result<Self, ClusterError> {
        if hosts.is_empty() {
            return Err(ClusterError::NoHosts);
        }
        if hosts.len() > Self::MAX_HOSTS as usize {
            return Err(ClusterError::TooManyHosts);
        }
        let mut names = BTreeSet::new();
        for host in &hosts {
            if !names.insert(&host.name) {
                return Err(ClusterError::DuplicateName(host.name.clone()));
            }
            if host.machine >= machines.len() {
                return Err(ClusterError::NoSuchMachine {
                    host: host.name.clone(),
                    machine: host.machine,
                    machines: machines.len(),
                });
            }
        }

        // Merge equal machines, so that their hosts are planned once. Arenas and huge pages depend
        // on free memory, so that must be equal too.
        let mut distinct: Vec<Topology> = Vec::new();
        let keep = |machine: Topology| {
            distinct
                .iter()
                .position(|kept| kept.nodes() == machine.nodes() && *kept == machine)
                .unwrap_or_else(|| {
                    distinct.push(machine);
                    distinct.len() - 1
                })
        };
        let indexes: Vec<usize> = machines.into_iter().map(keep).collect();
        hosts
            .iter_mut()
            .for_each(|host| host.machine = indexes[host.machine]);
        Ok(Self {
            machines: distinct,
            hosts: Arc::new(hosts),
        })
    }
}

#[derive(serde::Serialize, serde::Deserialize)]
#[serde(rename = "Cluster", expecting = "a cluster")]
struct Parts {
    machines: Vec<Topology>,
    hosts: Vec<Host>,
}

impl From<Cluster> for Parts {
    fn from(Cluster { machines, hosts }: Cluster) -> Self {
        let hosts = Arc::unwrap_or_clone(hosts);
        Self { machines, hosts }
    }
}

impl TryFrom<Parts> for Cluster {
    type Error = ClusterError;

    fn try_from(parts: Parts) -> Result<Self, ClusterError> {
        Self::new(parts.machines, parts.hosts)
    }
}

/// Serializes as a [`Cluster`], and is read back as one.
impl Serialize for Hosts<'_> {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.to_cluster().serialize(serializer)
    }
}

/// A view of a [`Cluster`], or of a single [`Topology`] as the host `localhost`.
///
/// A function that takes `impl Into<Hosts>` accepts a reference to either.
#[derive(Clone, Copy, Debug)]
pub struct Hosts<'a> {
    machines: &'a [Topology],
    hosts: &'a Arc<Vec<Host>>,
}

impl<'a> Hosts<'a> {
    /// The host name of a single topology.
    pub const LOCALHOST: &'static str = "localhost";

    /// The hosts, by index; at least one.
    pub fn list(self) -> &'a [Host] {
        self.hosts
    }

    /// The distinct machines, indexed by [`Host::machine`].
    pub fn machines(self) -> &'a [Topology] {
        self.machines
    }

    /// The machine of the host with this index.
    pub fn topology(self, host: u32) -> Option<&'a Topology> {
        self.machines.get(self.hosts.get(host as usize)?.machine)
    }

    /// Whether this is a single host named [`LOCALHOST`](Self::LOCALHOST).
    pub fn is_localhost(self) -> bool {
        matches!(self.list(), [lone] if lone.name == Self::LOCALHOST)
    }

    /// The host names for a plan, which are empty for a single topology.
    pub(crate) fn names(self) -> Vec<String> {
        let named = self.hosts.iter().filter(|_| !self.is_localhost());
        named.map(|host| host.name.clone()).collect()
    }

    /// Copies the machines, which are few, and shares the hosts.
    pub(crate) fn to_cluster(self) -> Cluster {
        Cluster {
            machines: self.machines.to_vec(),
            hosts: Arc::clone(self.hosts),
        }
    }
}

impl<'a> From<&'a Cluster> for Hosts<'a> {
    fn from(cluster: &'a Cluster) -> Self {
        Self {
            machines: &cluster.machines,
            hosts: &cluster.hosts,
        }
    }
}

impl<'a> From<&'a Topology> for Hosts<'a> {
    fn from(topology: &'a Topology) -> Self {
        static LOCALHOST: LazyLock<Arc<Vec<Host>>> =
            LazyLock::new(|| Arc::new(vec![Host::new(Hosts::LOCALHOST)]));
        Self {
            machines: slice::from_ref(topology),
            hosts: &LOCALHOST,
        }
    }
}

impl<'a> From<&'a Arc<Topology>> for Hosts<'a> {
    fn from(topology: &'a Arc<Topology>) -> Self {
        Self::from(&**topology)
    }
}
