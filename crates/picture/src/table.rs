//! The cells of the table of tasks, for text and SVG. Many similar tasks fold into one row.

use std::cell::LazyCell;
use std::collections::HashMap;

use pinfold_placement::{DeviceClass, Host, JobSpec, Overview, Pattern, Task};
use pinfold_topo_model::{CpuSet, Level, NodeSet, Topology};

use crate::gpus::Gpus;
use crate::numbers::NumberList;
use crate::palette::Hue;
use crate::words::{address, cpu_list, join_abridged, name, size};

/// The most rows that tasks fold into.
const FOLDED_ROWS: usize = 32;

/// The heading of the last column.
pub(crate) const ROLES: &str = "ROLES";

pub(crate) struct Table {
    pub(crate) headings: Vec<String>,
    pub(crate) rows: Vec<Row>,
}

pub(crate) struct Row {
    /// The colour of its task, if it has just one.
    pub(crate) hue: Option<Hue>,
    pub(crate) cells: Vec<String>,
}

type Column = (&'static str, fn(&Topology, &Task) -> String);

const COLUMNS: [Column; 7] = [
    ("CPUS", |_, task| {
        task.cpus.as_ref().map_or("unbound".to_owned(), cpu_list)
    }),
    ("CORES", |topology, task| {
        let count = task
            .cpus
            .as_ref()
            .map(|cpus| topology.indexes_in(Level::Core, cpus).len());
        count
            .filter(|&count| count > 0)
            .map(|count| count.to_string())
            .unwrap_or_default()
    }),
    ("NODES", |topology, task| {
        cpu_nodes(topology, task).to_string()
    }),
    ("MEMORY", memory),
    ("GPUS", |topology, task| {
        devices(topology, task, DeviceClass::Gpu)
    }),
    ("NICS", |topology, task| {
        devices(topology, task, DeviceClass::Nic)
    }),
    (ROLES, |_, task| {
        let mut roles = Vec::from_iter(&task.roles);
        roles.sort_by_key(|&(role, _)| role != JobSpec::MAIN_ROLE);
        let role = |(role, cpus): (&String, _)| format!("{}={}", name(role), cpu_list(cpus));
        Vec::from_iter(roles.into_iter().map(role)).join(" ")
    }),
];

impl Table {
    /// A row for each task of each host, by rank.
    pub(crate) fn listing(overview: &Overview, with_hosts: bool) -> Self {
        let rows = overview.ranks().filter_map(|(rank, host, task)| {
            let topology = overview.hosts.topology(host)?;
            let host = with_hosts.then(|| &overview.hosts.list()[host as usize]);
            Some(row(topology, rank.to_string(), host, &[task]))
        });
        Self::new(rows.collect())
    }

    /// The tasks of a pattern's first host. If there are more than `listed`, tasks with the same
    /// nodes and number of CPUs share a row.
    pub(crate) fn folded(pattern: &Pattern, listed: usize) -> Self {
        let topology = pattern.topology;
        let cpus = |task: &Task| task.cpus.as_ref().map_or(0, CpuSet::len);
        let groups = if pattern.tasks.len() <= listed {
            pattern.tasks.iter().map(|&task| vec![task]).collect()
        } else {
            group(&pattern.tasks, |task| {
                (
                    task.memory.nodes.clone(),
                    cpu_nodes(topology, task),
                    cpus(task),
                )
            })
            .or_else(|| group(&pattern.tasks, cpus))
            .unwrap_or_else(|| vec![pattern.tasks.clone()])
        };
        let fold = |tasks: Vec<&Task>| {
            let ranks: NumberList = tasks.iter().map(|task| task.rank).collect();
            row(topology, format!("{ranks:.24}"), None, &tasks)
        };
        Self::new(groups.into_iter().map(fold).collect())
    }

    /// Leaves out the columns that are empty.
    fn new(mut rows: Vec<Row>) -> Self {
        let headings = ["RANK", "HOST"]
            .into_iter()
            .chain(COLUMNS.map(|(heading, _)| heading));
        let mut headings: Vec<String> = headings.map(str::to_owned).collect();
        for column in (0..headings.len()).rev() {
            if rows.iter().all(|row| row.cells[column].is_empty()) {
                headings.remove(column);
                rows.iter_mut().for_each(|row| _ = row.cells.remove(column));
            }
        }
        Self { headings, rows }
    }
}

/// Groups the tasks by `key`. Returns `None` if that makes more than [`FOLDED_ROWS`] groups.
fn group<'a, K: Eq + std::hash::Hash>(
    tasks: &[&'a Task],
    key: impl Fn(&Task) -> K,
) -> Option<Vec<Vec<&'a Task>>> {
    let mut groups: HashMap<K, Vec<&Task>> = HashMap::new();
    for task in tasks {
        groups.entry(key(task)).or_default().push(task);
        (groups.len() <= FOLDED_ROWS).then_some(())?;
    }
    let mut groups = Vec::from_iter(groups.into_values());
    groups.sort_by_key(|tasks| tasks[0].local_rank);
    Some(groups)
}

/// One row for `tasks`. A cell shows their common value, or else lists each task's value.
fn row(topology: &Topology, ranks: String, host: Option<&Host>, tasks: &[&Task]) -> Row {
    let cell = |(_, value): Column| {
        let first = value(topology, tasks[0]);
        let same =
            |pair: &[&Task]| pair[0].gets_the_same_as(pair[1]) || value(topology, pair[1]) == first;
        if tasks.windows(2).all(same) {
            first
        } else {
            join_abridged(tasks, " / ", |task| value(topology, task))
        }
    };
    let host = host.map(|host| name(&host.name)).unwrap_or_default();
    Row {
        hue: (tasks.len() == 1).then(|| Hue::of(tasks[0].local_rank)),
        cells: [ranks, host].into_iter().chain(COLUMNS.map(cell)).collect(),
    }
}

/// The NUMA nodes of a task's CPUs.
fn cpu_nodes(topology: &Topology, task: &Task) -> NodeSet {
    let cpus = task.cpus.as_ref().unwrap_or(topology.inherited_cpus());
    let nodes = topology.nodes().iter();
    nodes
        .filter(|node| !node.home_cpus.is_disjoint(cpus))
        .map(|node| node.id)
        .collect()
}

/// The policy and amount of a task's memory, such as `bind:0 4GiB`. It ends in `on NODES` if the
/// memory is counted against other nodes than the row shows.
fn memory(topology: &Topology, task: &Task) -> String {
    let mut cell = task.memory.to_string();
    for huge in [false, true] {
        let charges = task
            .charges
            .iter()
            .filter(|charge| charge.page_size.is_some() == huge);
        let Some(bytes) = charges
            .clone()
            .map(|charge| charge.bytes)
            .reduce(u64::saturating_add)
        else {
            continue;
        };
        cell += &format!(" {}{}", size(bytes), if huge { " huge" } else { "" });
        let nodes: NodeSet = charges.map(|charge| charge.node).collect();
        let shown = match task.memory.policy.takes_nodes() {
            true => task.memory.nodes.clone(),
            false => cpu_nodes(topology, task),
        };
        if nodes != shown {
            cell += &format!(" on {nodes}");
        }
    }
    cell
}

/// A task's GPUs by index and address, or its NICs by name.
fn devices(topology: &Topology, task: &Task, class: DeviceClass) -> String {
    let present = topology.devices().unwrap_or_default();
    let gpus = LazyCell::new(|| Gpus::new(topology));
    let own = task.devices.iter().filter(|device| device.class() == class);
    let names = own.map(|own| {
        let index = present.binary_search_by_key(&own.pci, |device| device.pci);
        match index.ok().and_then(|index| present[index].names.first()) {
            _ if class == DeviceClass::Gpu => gpus.short_name(own.id()),
            Some(first) => name(first),
            None => address(topology, own.id()),
        }
    });
    Vec::from_iter(names).join(" ")
}
