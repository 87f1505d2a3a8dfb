//! One job over several hosts that other jobs use too.

mod alike;
mod demand;
mod distinct;
mod result;
mod search;

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use pinfold_topo_model::Topology;
use pinfold_topo_model::wire::{Deserialize, Serialize};

use self::demand::Demand;
pub use self::result::{Gang, GangError};
use self::search::Search;
use crate::stored::Version;
use crate::{Cluster, ClusterError, Grant, Host, Hosts, JobSpec, Ledger};

/// How many of the latest hosts a new one's machine is compared with.
const COMPARED_MACHINES: usize = 64;

/// The hosts of a controller, each with its machine and a [`Ledger`] of what runs there.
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
    /// Each one's place among those, by name.
    places: BTreeMap<String, usize>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
struct Member {
    /// Its `machine` is 0.
    host: Host,
    topology: Arc<Topology>,
    /// An equal machine that many members share, and that so stays in the CPU's cache while all of
    /// their bounds are worked out. Only its readings of free memory differ.
    alike: Arc<Topology>,
    ledger: Ledger,
}

impl Member {
    /// The machine to count a job's room on. Of the readings, only free huge pages limit a job.
    fn for_bounds(&self, job: &JobSpec) -> &Topology {
        job.huge_memory.map_or(&self.alike, |_| &self.topology)
    }
}

impl Fleet {
    /// Adds a host, or replaces the one of that name in its place. Equal hosts can share one `Arc`.
    /// [`Host::machine`] is not used.
    pub fn insert(&mut self, mut host: Host, topology: impl Into<Arc<Topology>>, ledger: Ledger) {
        let place = *self
            .places
            .entry(host.name.clone())
            .or_insert(self.members.len());
        host.machine = 0;
        let topology: Arc<Topology> = topology.into();
        let mut latest = self.members.iter().rev().take(COMPARED_MACHINES);
        let alike = latest.find(|other| other.alike == topology);
        let member = Member {
            alike: Arc::clone(alike.map_or(&topology, |other| &other.alike)),
            host,
            topology,
            ledger,
        };
        match self.members.get_mut(place) {
            Some(old) => *old = member,
            None => self.members.push(member),
        }
    }

    /// Takes a host out, and gives back its ledger. Its gangs keep their other hosts.
    pub fn remove(&mut self, host: &str) -> Option<Ledger> {
        let place = self.places.remove(host)?;
        let later = self.places.values_mut().filter(|other| **other > place);
        later.for_each(|other| *other -= 1);
        Some(self.members.remove(place).ledger)
    }

    /// The hosts, in the order in which they were added.
    pub fn hosts(&self) -> impl ExactSizeIterator<Item = &Host> {
        self.members.iter().map(|member| &member.host)
    }

    /// The machine and the ledger of a host.
    pub fn get(&self, host: &str) -> Option<(&Topology, &Ledger)> {
        let member = &self.members[*self.places.get(host)?];
        Some((&member.topology, &member.ledger))
    }

    /// The same, to admit, resize or release a job on that host alone.
    pub fn get_mut(&mut self, host: &str) -> Option<(&Topology, &mut Ledger)> {
        let member = &mut self.members[*self.places.get(host)?];
        Some((&member.topology, &mut member.ledger))
    }

    /// Those of the named hosts that it has, such as a plan's for [`check()`](crate::check()).
    ///
    /// # Errors
    /// If there is none, or one is named twice.
    pub fn cluster(&self, hosts: &[String]) -> Result<Cluster, ClusterError> {
        let places = hosts.iter().filter_map(|host| self.places.get(host));
        let (machines, hosts) = numbered(places.map(|&place| &self.members[place]));
        Cluster::new(machines, hosts)
    }

    /// Picks hosts for a job, and enters its part in the ledger of each, or in none.
    ///
    /// It takes the fewest racks, then the fewest hosts, then those with the fewest free GPUs, then
    /// CPUs. A job that takes all that is free goes where that is the most.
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
                ledger.enter(topology, name, grant.clone());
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

    /// Takes a job out of every ledger, and gives back its grant on each host that had it.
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
            if fleet.places.contains_key(&host.name) {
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

/// The machines of some members, each that they share once, and their hosts, which name those.
fn numbered<'a>(members: impl Iterator<Item = &'a Member>) -> (Vec<Topology>, Vec<Host>) {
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
        let (machines, hosts) = numbered(members.iter());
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
