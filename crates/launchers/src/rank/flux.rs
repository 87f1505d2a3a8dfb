//! What Flux's variables leave out: how many tasks a host has, and who started whom.

use super::{Launcher, number};
use crate::variables::Lookup;

/// What a process has found out about its Flux job.
#[derive(Clone, Debug, Default)]
pub struct FluxJob {
    /// Where the tasks are. Without it, they are taken to be spread evenly.
    pub task_map: Option<TaskMap>,
    /// Whether Flux runs under the MPI launcher whose variables are set, and not that under Flux.
    /// Without an answer, the one that has set `PMI_RANK` and `PMI_SIZE` last is the inner one.
    pub under_mpi: Option<bool>,
}

impl FluxJob {
    /// Whether only the task map says how many tasks this host has.
    pub fn needs_task_map(variable: impl Fn(&str) -> Option<String>) -> bool {
        let [_, hosts, _, tasks] = Launcher::Flux
            .variables()
            .map(|name| number(&variable, name));
        matches!((hosts, tasks), (Ok(Some(hosts @ 2..)), Ok(Some(tasks))) if tasks > hosts)
    }

    pub(super) fn runs_under_mpi(&self, variable: Lookup) -> bool {
        self.under_mpi.unwrap_or_else(|| {
            let [.., rank, tasks] = Launcher::Flux.variables().map(variable);
            // Open MPI leaves Flux's PMI variables as they are.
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
/// assert_eq!([0, 9, 10].map(|rank| map.tasks_beside(rank)), [Some(8), Some(2), None]);
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TaskMap(Vec<Block>);

/// Deals `each` ranks to `hosts` hosts from `first` on, and does so `rounds` times.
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

    /// How many tasks the host of `rank` has, that one included.
    pub fn tasks_beside(&self, rank: u32) -> Option<u32> {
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
