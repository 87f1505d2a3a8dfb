//! Gangs: places one job on several hosts that other jobs use too.
//!
//! [`demand`] works out what the job needs of its hosts. [`search`] ranks the hosts by an upper
//! bound on their room, has [`uniform`] or [`mixed`] choose among them, and runs the solver on the
//! chosen ones. [`result`] numbers their tasks as one job.

mod demand;
mod mixed;
mod result;
mod search;
mod uniform;

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use pinfold_topo_model::Topology;
use pinfold_topo_model::wire::{Deserialize, Serialize};

use self::demand::Demand;
pub use self::result::{Gang, GangError};
use self::search::Search;
use crate::stored::Version;
use crate::{Cluster, ClusterError, Grant, Host, Hosts, JobSpec, Ledger};

/// How many of the most recently added hosts `insert` searches for a machine equal to the new one.
const COMPARED_MACHINES: usize = 64;

/// The hosts that a scheduler manages, each with its machine and a [`Ledger`] of the jobs there.
///
/// A host's rack is its label `rack`. Hosts without one count as one more rack.
///
/// ```
/// use pinfold::{Cluster, Fleet, Host, JobSpec, Topology};
///
/// let machine = Topology::from_synthetic("pack:2 core:4 pu:1")?;
/// let mut fleet = Fleet::from(&Cluster::new(vec![machine], Host::parse_list("node[1-4]")?)?);
///
/// fleet.admit("first", &JobSpec::tasks(1).cores(4))?;
/// let gang = fleet.admit("second", &JobSpec::tasks(3).cores(4))?;
/// assert_eq!(gang.plan.hosts, ["node1", "node2"]);
/// assert_eq!(gang.grants["node1"].cpus.len(), 4);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(into = "Parts", try_from = "Parts")]
pub struct Fleet {
    members: Vec<Member>,
    /// Each member's index, by name.
    indexes: BTreeMap<String, usize>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
struct Member {
    /// Its `machine` is 0.
    host: Host,
    topology: Arc<Topology>,
    /// A machine equal to `topology` that many members share, so that it stays in the CPU's cache
    /// while their bounds are computed. Only its readings of free memory can differ.
    interned: Arc<Topology>,
    ledger: Ledger,
}

impl Member {
    /// The machine on which to compute an upper bound on a job's tasks. The bound depends on free
    /// huge pages, which `interned` may have wrong, so a job with `huge_memory` uses the host's own
    /// topology.
    fn for_bounds(&self, job: &JobSpec) -> &Topology {
        job.huge_memory.map_or(&self.interned, |_| &self.topology)
    }
}

impl Fleet {
    /// Adds a host, or replaces the one of that name in its place. Equal hosts can share one `Arc`.
    /// [`Host::machine`] is not used.
    pub fn insert(&mut self, mut host: Host, topology: impl Into<Arc<Topology>>, ledger: Ledger) {
        let index = *self
            .indexes
            .entry(host.name.clone())
            .or_insert(self.members.len());
        host.machine = 0;
        let topology: Arc<Topology> = topology.into();
        let mut latest = self.members.iter().rev().take(COMPARED_MACHINES);
        let equal = latest.find(|other| other.interned == topology);
        let member = Member {
            interned: Arc::clone(equal.map_or(&topology, |other| &other.interned)),
            host,
            topology,
            ledger,
        };
        match self.members.get_mut(index) {
            Some(old) => *old = member,
            None => self.members.push(member),
        }
    }

    /// Removes a host and returns its ledger. Gangs that ran on it keep their other hosts.
    pub fn remove(&mut self, host: &str) -> Option<Ledger> {
        let index = self.indexes.remove(host)?;
        let later = self.indexes.values_mut().filter(|other| **other > index);
        later.for_each(|other| *other -= 1);
        Some(self.members.remove(index).ledger)
    }

    /// The hosts, in the order in which they were added.
    pub fn hosts(&self) -> impl ExactSizeIterator<Item = &Host> {
        self.members.iter().map(|member| &member.host)
    }

    /// The machine and the ledger of a host.
    pub fn get(&self, host: &str) -> Option<(&Topology, &Ledger)> {
        let member = &self.members[*self.indexes.get(host)?];
        Some((&member.topology, &member.ledger))
    }

    /// As [`get`](Self::get), for admitting, resizing or releasing a job on that host alone.
    pub fn get_mut(&mut self, host: &str) -> Option<(&Topology, &mut Ledger)> {
        let member = &mut self.members[*self.indexes.get(host)?];
        Some((&member.topology, &mut member.ledger))
    }

    /// The named hosts as a cluster, for example to [`check()`](crate::check()) a gang's plan.
    /// Unknown names are skipped.
    ///
    /// # Errors
    /// If the fleet has none of the hosts, or one is named twice.
    pub fn cluster(&self, hosts: &[String]) -> Result<Cluster, ClusterError> {
        let indexes = hosts.iter().filter_map(|host| self.indexes.get(host));
        let (machines, hosts) = machines_and_hosts(indexes.map(|&index| &self.members[index]));
        Cluster::new(machines, hosts)
    }

    /// Chooses hosts for a job, and records its grants in all of their ledgers or in none.
    ///
    /// It takes the fewest racks, then the fewest hosts, then the hosts with the fewest free GPUs,
    /// then the fewest free CPUs. A job that takes all free CPUs gets the hosts with the most
    /// instead.
    ///
    /// # Errors
    /// If a host has a job of that name, or there is no room.
    pub fn admit(&mut self, name: &str, job: &JobSpec) -> Result<Gang, GangError> {
        if self
            .members
            .iter()
            .any(|member| member.ledger.grant(name).is_some())
        {
            return Err(GangError::NameTaken(name.to_owned()));
        }
        let gang = self.fit(job)?;
        for (host, grant) in &gang.grants {
            if let Some((topology, ledger)) = self.get_mut(host) {
                ledger.insert_grant(topology, name, grant.clone());
            }
        }
        Ok(gang)
    }

    /// What [`admit`](Self::admit) would grant, without changing anything.
    ///
    /// # Errors
    /// If there is no room.
    pub fn fit(&self, job: &JobSpec) -> Result<Gang, GangError> {
        let demand = Demand::new(job, self.members.len())?;
        let mut search = Search::new(&self.members, None, job, &demand);
        let shortage = match search.run() {
            Ok(parts) => {
                let named =
                    |(host, grant): (usize, _)| (self.members[host].host.name.clone(), grant);
                return Ok(Gang::new(job, parts.into_iter().map(named).collect()));
            }
            Err(shortage) => shortage,
        };
        // Search again as if all hosts were idle, to tell whether waiting would help.
        let idle = Ledger::default().idle();
        let mut on_idle = Search::new(&self.members, Some(&idle), job, &demand);
        let (busy, room, reason) = match on_idle.run() {
            Ok(_) => (true, shortage.room, search.reason(shortage)),
            Err(shortage) => (false, shortage.room, on_idle.reason(shortage)),
        };
        Err(match demand.hosts.len() as u64 {
            0 => GangError::TooLittleRoom {
                tasks: demand.room,
                room,
                busy,
                reason,
            },
            hosts => GangError::TooFewHosts {
                hosts,
                room,
                busy,
                reason,
            },
        })
    }

    /// Removes a job from every ledger, and returns its grant on each host that had it.
    pub fn release(&mut self, name: &str) -> BTreeMap<String, Grant> {
        let release = |member: &mut Member| {
            let grant = member.ledger.release(name)?;
            Some((member.host.name.clone(), grant))
        };
        self.members.iter_mut().filter_map(release).collect()
    }

    fn of(
        machines: Vec<Topology>,
        hosts: impl Iterator<Item = (Host, Ledger)>,
    ) -> Result<Self, ClusterError> {
        let (machines, mut fleet) = (
            Vec::from_iter(machines.into_iter().map(Arc::new)),
            Self::default(),
        );
        for (host, ledger) in hosts {
            if fleet.indexes.contains_key(&host.name) {
                return Err(ClusterError::DuplicateName(host.name));
            }
            let Some(topology) = machines.get(host.machine) else {
                return Err(ClusterError::NoSuchMachine {
                    host: host.name,
                    machine: host.machine,
                    machines: machines.len(),
                });
            };
            fleet.insert(host, Arc::clone(topology), ledger);
        }
        Ok(fleet)
    }
}

/// The hosts of a cluster, all idle.
impl From<&Cluster> for Fleet {
    fn from(cluster: &Cluster) -> Self {
        let hosts = Hosts::from(cluster);
        let idle = hosts
            .list()
            .iter()
            .map(|host| (host.clone(), Ledger::default()));
        Self::of(hosts.machines().to_vec(), idle).unwrap_or_default()
    }
}

/// The members' machines, listing a shared `Arc` once, and their hosts with indexes into that list.
fn machines_and_hosts<'a>(members: impl Iterator<Item = &'a Member>) -> (Vec<Topology>, Vec<Host>) {
    let (mut machines, mut numbers) = (Vec::new(), HashMap::new());
    let host = |Member { host, topology, .. }: &Member| Host {
        machine: *numbers.entry(Arc::as_ptr(topology)).or_insert_with(|| {
            machines.push(Topology::clone(topology));
            machines.len() - 1
        }),
        ..host.clone()
    };
    let hosts = members.map(host).collect();
    (machines, hosts)
}

#[derive(serde::Serialize, serde::Deserialize)]
#[serde(rename = "Fleet", expecting = "a fleet")]
struct Parts {
    version: Version,
    machines: Vec<Topology>,
    hosts: Vec<(Host, Ledger)>,
}

impl From<Fleet> for Parts {
    fn from(Fleet { members, .. }: Fleet) -> Self {
        let (machines, hosts) = machines_and_hosts(members.iter());
        let ledgers = members.into_iter().map(|member| member.ledger);
        Self {
            version: Version,
            machines,
            hosts: hosts.into_iter().zip(ledgers).collect(),
        }
    }
}

impl TryFrom<Parts> for Fleet {
    type Error = ClusterError;

    fn try_from(parts: Parts) -> Result<Self, ClusterError> {
        Self::of(parts.machines, parts.hosts.into_iter())
    }
}
