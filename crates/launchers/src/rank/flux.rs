//! Two facts that Flux's variables do not give: how many tasks a host has, and whether Flux runs
//! inside or outside an MPI launcher.

use super::{Launcher, number};
use crate::variables::Lookup;

/// What a process has found out about its Flux job.
#[derive(Clone, Debug, Default)]
pub struct FluxJob {
    /// Which host each task is on. Without a map, the tasks are assumed to be spread evenly.
    pub task_map: Option<TaskMap>,
    /// Whether an MPI launcher started Flux (`true`), or Flux started the MPI launcher (`false`).
    /// If this is `None`, the inner launcher is the one whose numbers are in `PMI_RANK` and
    /// `PMI_SIZE`.
    pub under_mpi: Option<bool>,
}

impl FluxJob {
    /// Whether the task map is needed to count this host's tasks. It is if the job has several
    /// hosts, and more tasks than hosts.
    pub fn needs_task_map(variable: impl Fn(&str) -> Option<String>) -> bool {
        let [_, hosts, _, tasks] = Launcher::Flux
            .variables()
            .map(|name| number(&variable, name));
        matches!((hosts, tasks), (Ok(Some(hosts @ 2..)), Ok(Some(tasks))) if tasks > hosts)
    }

    pub(super) fn runs_under_mpi(&self, variable: Lookup) -> bool {
        self.under_mpi.unwrap_or_else(|| {
            let [.., rank, tasks] = Launcher::Flux.variables().map(variable);
            // If the PMI variables have Flux's numbers, Flux is the inner launcher. That does not
            // follow under Open MPI, which leaves an outer Flux's PMI variables as they are.
            variable(Launcher::OpenMpi.variables()[0]).is_none()
                && rank.is_some()
                && [rank, tasks] == ["PMI_RANK", "PMI_SIZE"].map(variable)
        })
    }
}

/// Which host each task of a Flux job is on, in the form of Flux's RFC 34.
///
/// ```
/// use pinfold_launchers::TaskMap;
///
/// let map = TaskMap::parse("[[0,1,8,1],[1,1,2,1]]").unwrap();
/// assert_eq!([0, 9, 10].map(|rank| map.tasks_on_host_of(rank)), [Some(8), Some(2), None]);
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TaskMap(Vec<Block>);

/// Gives `each` consecutive ranks to each of `hosts` hosts, starting at host `first`. This is
/// repeated `rounds` times.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Block {
    first: u128,
    hosts: u128,
    each: u128,
    rounds: u128,
}

impl TaskMap {
    /// Reads what `flux job taskmap` prints, or the same in an object with a version.
    pub fn parse(text: &str) -> Option<Self> {
        let mut json: serde_json::Value = serde_json::from_str(text).ok()?;
        if json["version"] == 1 {
            json = json.get_mut("map")?.take();
        }
        let blocks: Vec<[u32; 4]> = serde_json::from_value(json).ok()?;
        let block = |numbers: [u32; 4]| {
            let [first, hosts, each, rounds] = numbers.map(u128::from);
            Block {
                first,
                hosts,
                each,
                rounds,
            }
        };
        Some(Self(blocks.into_iter().map(block).collect()))
    }

    /// How many tasks the host of `rank` has, counting `rank` itself. `None` if the map has no such
    /// rank.
    pub fn tasks_on_host_of(&self, rank: u32) -> Option<u32> {
        let host = self.host_of(rank.into())?;
        let has_host = |block: &&Block| (block.first..block.first + block.hosts).contains(&host);
        let counts = self
            .0
            .iter()
            .filter(has_host)
            .map(|block| block.each * block.rounds);
        counts.sum::<u128>().try_into().ok()
    }

    fn host_of(&self, mut rank: u128) -> Option<u128> {
        for block in &self.0 {
            match rank.checked_sub(block.hosts * block.each * block.rounds) {
                Some(later) => rank = later,
                None => return Some(block.first + rank / block.each % block.hosts),
            }
        }
        None
    }
}
