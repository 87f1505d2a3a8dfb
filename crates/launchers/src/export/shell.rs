//! A plan as a shell line for each rank.

use pinfold_placement::{MemoryPolicy, Overview};

use super::{ExportError, PerRank, PlacedRank, Printer, command_line, quoted, systemd};
use crate::runtime::has_needed_uuids;
use crate::threads::Team;
use crate::variables::{Lookup, Variables, assignments, resource_variables, visible_gpus};

pub(super) fn openmp_lines<'a>(overview: &'a Overview) -> Result<Printer<'a>, ExportError> {
    let (mut current_host, mut teams) = (None, Vec::new());
    lines(overview, |placed| {
        if current_host.replace(placed.host) != Some(placed.host) {
            teams = Team::all(
                placed.topology,
                overview.job,
                placed.host_tasks(overview),
                None,
            );
        }
        let team = teams.get(placed.task.local_rank as usize);
        let variables = team
            .ok_or(ExportError::OtherHosts(placed.rank))?
            .variables(placed.topology, overview.job);
        let assignments = variables
            .iter()
            .map(|(name, value)| format!("{name}={}", quoted(value)));
        Ok(Vec::from_iter(assignments).join(" ") + "\n")
    })
}

/// For each rank, the `tool` command that binds it. `env` comes first if the rank has variables for
/// devices or roles.
pub(super) fn tool_lines<'a>(
    overview: &'a Overview,
    inherited: Lookup,
    tool: fn(&PlacedRank) -> Result<Vec<String>, ExportError>,
) -> Result<Printer<'a>, ExportError> {
    lines(overview, |placed| {
        let command = tool(placed)?;
        let Variables { set, removed } = variables(overview, placed, inherited)?;
        let env = (!set.is_empty()).then(|| "env".to_owned());
        let removals = removed.into_keys().flat_map(|name| ["-u".to_owned(), name]);
        let prefix = env.into_iter().chain(removals).chain(assignments(&set));
        Ok(command_line(prefix.chain(command)))
    })
}

/// A service does not inherit the caller's environment, so no variable is looked up.
pub(super) fn systemd_lines<'a>(overview: &'a Overview) -> Result<Printer<'a>, ExportError> {
    lines(overview, |placed| {
        let mut variables = variables(overview, placed, &|_| None)?;
        placed.limit_threads(overview, &mut variables);
        systemd::properties(overview.job, placed, variables).map(command_line)
    })
}

pub(super) fn lines<'a>(
    overview: &'a Overview,
    line: impl FnMut(&PlacedRank<'a>) -> Result<String, ExportError>,
) -> Result<Printer<'a>, ExportError> {
    let lines = PerRank::new(overview, line)?;
    Ok(Box::new(move |f| {
        PlacedRank::all(overview).try_for_each(|placed| f.write_str(lines.of(&placed)?))
    }))
}

fn variables(
    overview: &Overview,
    placed: &PlacedRank,
    inherited: Lookup,
) -> Result<Variables, ExportError> {
    let (topology, job, task) = (placed.topology, overview.job, placed.task);
    if let Some(are_known) = has_needed_uuids(topology, &visible_gpus(topology, job, task))
        && !(are_known && placed.has_own_topology(overview))
    {
        return Err(ExportError::UnknownUuids(placed.rank));
    }
    let peers = placed.host_tasks(overview);
    Ok(resource_variables(topology, job, task, peers, inherited))
}

pub(super) fn taskset(placed: &PlacedRank) -> Vec<String> {
    vec![
        "taskset".to_owned(),
        "--cpu-list".to_owned(),
        placed.cpus.to_string(),
    ]
}

pub(super) fn numactl(placed: &PlacedRank) -> Result<Vec<String>, ExportError> {
    let memory = &placed.task.memory;
    let mut words = vec!["numactl".to_owned()];
    if !placed.cpus.is_subset(placed.topology.inherited_cpus()) {
        words.push("--all".to_owned());
    }
    words.push(format!("--physcpubind={}", placed.cpus));
    let flag = match memory.policy {
        MemoryPolicy::FirstTouch => return Ok(words),
        MemoryPolicy::Local => "--localalloc",
        MemoryPolicy::Bind => "--membind",
        MemoryPolicy::Prefer if memory.nodes.len() == 1 => "--preferred",
        MemoryPolicy::Prefer => "--preferred-many",
        MemoryPolicy::Interleave => "--interleave",
        MemoryPolicy::Weighted => "--weighted-interleave",
        _ => {
            return Err(ExportError::Policy {
                tool: "numactl",
                memory: memory.clone(),
            });
        }
    };
    words.push(if memory.policy.takes_nodes() {
        format!("{flag}={}", memory.nodes)
    } else {
        flag.to_owned()
    });
    Ok(words)
}
