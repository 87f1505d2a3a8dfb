//! What a job says about hosts, and how that is written.

use std::fmt;
use std::iter;
use std::ops::RangeInclusive;
use std::str::FromStr;

use pinfold_topo_model::wire::{Deserialize, Serialize};
use pinfold_topo_model::{Location, NodeSet, ParseError};

use crate::job::text::{keyword, stored_as_text};
use crate::stored::is_default;
use crate::{DeviceId, JobError, JobSpec};

stored_as_text!(Runs, HostOrder, HostSet);

/// A run-length encoded list of numbers: `4*3,2` is 4, 4, 4, 2.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Runs(Vec<(u32, u32)>);

impl Runs {
    /// The numbers, one by one.
    pub fn iter(&self) -> impl Iterator<Item = u32> + Clone {
        self.0
            .iter()
            .flat_map(|&(number, times)| iter::repeat_n(number, times as usize))
    }

    /// Whether there is no number.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    fn push(&mut self, number: u32, times: u32) {
        match self.0.last_mut() {
            Some((last, so_far)) if *last == number => *so_far = so_far.saturating_add(times),
            _ => self.0.push((number, times)),
        }
    }
}

impl FromIterator<u32> for Runs {
    fn from_iter<I: IntoIterator<Item = u32>>(numbers: I) -> Self {
        let mut runs = Self::default();
        numbers.into_iter().for_each(|number| runs.push(number, 1));
        runs
    }
}

impl FromStr for Runs {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        let mut runs = Self::default();
        let mut room = JobSpec::MAX_TASKS;
        for entry in text.split(',') {
            let (number, times) = entry.split_once('*').unwrap_or((entry, "1"));
            let (Ok(number), Ok(times @ 1..)) = (number.trim().parse(), times.trim().parse())
            else {
                return Err(ParseError::new(entry, "a number, or NUMBER*TIMES"));
            };
            room = room
                .checked_sub(times)
                .ok_or_else(|| ParseError::new(entry, "within the limit on a job's tasks"))?;
            runs.push(number, times);
        }
        Ok(runs)
    }
}

impl fmt::Display for Runs {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (index, &(number, times)) in self.0.iter().enumerate() {
            write!(f, "{}{number}", if index == 0 { "" } else { "," })?;
            if times > 1 {
                write!(f, "*{times}")?;
            }
        }
        Ok(())
    }
}

/// The order in which hosts get ranks, written `block`, `cyclic`, `plane=4` or `0,1,1,0`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum HostOrder {
    /// Each host's ranks follow one another.
    #[default]
    Block,
    /// This many ranks to each host in turn, skipping hosts that are full. `cyclic` is `plane=1`.
    Plane(u32),
    /// The index of each rank's host, starting over when the list runs out.
    Listed(Runs),
}

impl FromStr for HostOrder {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        let word = keyword(text);
        let order = match (word.as_str(), word.strip_prefix("plane=")) {
            ("block", _) => Some(Self::Block),
            ("cyclic", _) => Some(Self::Plane(1)),
            (_, Some(size)) => size.parse().ok().map(Self::Plane),
            _ => text.parse().ok().map(Self::Listed),
        };
        order.ok_or_else(|| {
            ParseError::new(
                text,
                "block, cyclic, plane=N or each rank's host, such as 0,1,1,0",
            )
        })
    }
}

impl fmt::Display for HostOrder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Block => f.write_str("block"),
            Self::Plane(1) => f.write_str("cyclic"),
            Self::Plane(size) => write!(f, "plane={size}"),
            Self::Listed(hosts) => hosts.fmt(f),
        }
    }
}

/// Hosts by index, written `0-15,20`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct HostSet(Vec<RangeInclusive<u32>>);

impl HostSet {
    /// Whether it holds the host with this index.
    pub fn contains(&self, host: u32) -> bool {
        self.0.iter().any(|range| range.contains(&host))
    }

    pub(crate) fn last(&self) -> Option<u32> {
        self.0.iter().map(|range| *range.end()).max()
    }

    /// The indexes, one by one.
    pub fn iter(&self) -> impl Iterator<Item = u32> {
        self.0.iter().cloned().flatten()
    }
}

impl FromIterator<u32> for HostSet {
    fn from_iter<I: IntoIterator<Item = u32>>(hosts: I) -> Self {
        let mut ranges: Vec<RangeInclusive<u32>> = Vec::new();
        for host in hosts {
            match ranges.last_mut() {
                Some(last) if last.end().checked_add(1) == Some(host) => {
                    *last = *last.start()..=host
                }
                _ => ranges.push(host..=host),
            }
        }
        Self(ranges)
    }
}

impl FromStr for HostSet {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        let range = |entry: &str| {
            let (first, last) = entry.split_once('-').unwrap_or((entry, entry));
            match (first.trim().parse(), last.trim().parse()) {
                (Ok(first), Ok(last)) if first <= last => Ok(first..=last),
                _ => Err(ParseError::new(
                    entry,
                    "a host's index, or a range such as 0-15",
                )),
            }
        };
        text.split(',')
            .map(range)
            .collect::<Result<_, _>>()
            .map(Self)
    }
}

impl fmt::Display for HostSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (index, range) in self.0.iter().enumerate() {
            write!(f, "{}{}", if index == 0 { "" } else { "," }, range.start())?;
            if range.end() > range.start() {
                write!(f, "-{}", range.end())?;
            }
        }
        Ok(())
    }
}

/// Lists that replace the job's own lists on some hosts. An empty list replaces nothing.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct HostLists {
    /// The hosts that these lists apply to. If several entries name a host, the last one applies.
    pub hosts: HostSet,
    /// As [`JobSpec::cpu_list`].
    #[serde(default, alias = "cpu-list", skip_serializing_if = "is_default")]
    pub cpu_list: Vec<Location>,
    /// As [`JobSpec::node_list`].
    #[serde(default, alias = "node-list", skip_serializing_if = "is_default")]
    pub node_list: Vec<NodeSet>,
    /// As [`JobSpec::gpu_list`].
    #[serde(default, alias = "gpu-list", skip_serializing_if = "is_default")]
    pub gpu_list: Vec<DeviceId>,
    /// As [`JobSpec::task_gpus`].
    #[serde(default, alias = "task-gpus", skip_serializing_if = "is_default")]
    pub task_gpus: Vec<Vec<DeviceId>>,
}

impl JobSpec {
    /// The job without what it says about hosts.
    pub(crate) fn on_one_host(&self) -> Self {
        Self {
            tasks_per_host: Runs::default(),
            host_order: HostOrder::Block,
            host_lists: Vec::new(),
            ..self.clone()
        }
    }

    /// For each entry of `host_lists`, the one-host job with that entry's lists.
    pub(crate) fn by_host_lists(&self) -> Vec<Self> {
        if self.host_lists.is_empty() {
            return Vec::new();
        }
        let common = self.on_one_host();
        let with = |lists: &HostLists| {
            let mut job = common.clone();
            if !lists.cpu_list.is_empty() {
                job.cpu_list.clone_from(&lists.cpu_list);
            }
            if !lists.node_list.is_empty() {
                job.node_list.clone_from(&lists.node_list);
            }
            if !lists.gpu_list.is_empty() {
                job.gpu_list = Some(lists.gpu_list.clone());
            }
            if !lists.task_gpus.is_empty() {
                job.task_gpus.clone_from(&lists.task_gpus);
            }
            job
        };
        self.host_lists.iter().map(with).collect()
    }

    pub(super) fn validate_hosts(&self) -> Result<(), JobError> {
        match &self.host_order {
            HostOrder::Plane(0) => {
                return Err(JobError::EmptyPlane);
            }
            HostOrder::Listed(hosts) if hosts.is_empty() => {
                return Err(JobError::needs("host_order", "a host"));
            }
            HostOrder::Listed(_) if !self.tasks_per_host.is_empty() => {
                return Err(JobError::CountsTwice);
            }
            _ => {}
        }
        self.by_host_lists().iter().try_for_each(Self::validate)
    }
}
