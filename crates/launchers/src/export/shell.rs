//! A plan as a shell line for each rank.

use pinfold_placement::{MemoryPolicy, Overview};

use super::{ExportError, Seat, Text, by_seat, command_line, quoted, systemd};
use crate::runtime::needs_uuids;
use crate::threads::{Team, thread_count};
use crate::variables::{Lookup, Variables, resource_variables, visible_gpus};

pub(super) fn openmp_lines<'a>(overview: &'a Overview) -> Result<Text<'a>, ExportError> {
    let mut teams = (None, Vec::new());
    lines(overview, |seat| {
        if teams.0.replace(seat.host) != Some(seat.host) {
            teams.1 = Team::all(seat.topology, overview.job, seat.host_tasks(overview), None);
        }
        let team = teams.1.get(seat.task.local_rank as usize);
        let variables = team
            .ok_or(ExportError::OtherHosts(seat.rank))?
            .variables(seat.topology, overview.job);
        let assignments = variables
            .iter()
            .map(|(name, value)| format!("{name}={}", quoted(value)));
        Ok(Vec::from_iter(assignments).join(" ") + "\n")
    })
}

/// Each rank's `tool`, under `env` where it has devices or roles to be told of.
pub(super) fn tool_lines<'a>(
    overview: &'a Overview,
    inherited: Lookup,
    tool: fn(&Seat) -> Result<Vec<String>, ExportError>,
) -> Result<Text<'a>, ExportError> {
    lines(overview, |seat| {
        let command = tool(seat)?;
        let Variables { set, removed } = variables(overview, seat, inherited)?;
        let env = (!set.is_empty()).then(|| "env".to_owned());
        let removals = removed.into_keys().flat_map(|name| ["-u".to_owned(), name]);
        let assignments = set.iter().map(|(name, value)| format!("{name}={value}"));
        Ok(command_line(
            env.into_iter()
                .chain(removals)
                .chain(assignments)
                .chain(command),
        ))
    })
}

/// A service inherits nothing from the caller.
pub(super) fn systemd_lines<'a>(overview: &'a Overview) -> Result<Text<'a>, ExportError> {
    lines(overview, |seat| {
        let mut variables = variables(overview, seat, &|_| None)?;
        if overview.job.max_millicpus.is_some() {
            let threads = thread_count(
                seat.topology,
                overview.job,
                seat.task,
                seat.host_tasks(overview),
            );
            variables.set("OMP_NUM_THREADS", threads);
        }
        Ok(command_line(systemd::properties(
            overview.job,
            seat,
            variables,
        )?))
    })
}

pub(super) fn lines<'a>(
    overview: &'a Overview,
    line: impl FnMut(&Seat<'a>) -> Result<String, ExportError>,
) -> Result<Text<'a>, ExportError> {
    let lines = by_seat(overview, line)?;
    Ok(Box::new(move |f| {
        Seat::all(overview).try_for_each(|seat| f.write_str(lines.of(&seat)?))
    }))
}

fn variables(
    overview: &Overview,
    seat: &Seat,
    inherited: Lookup,
) -> Result<Variables, ExportError> {
    let (topology, job, task) = (seat.topology, overview.job, seat.task);
    match needs_uuids(topology, &visible_gpus(topology, job, task)) {
        Some(known) if !(known && seat.has_own_description(overview)) => {
            Err(ExportError::UnknownUuids(seat.rank))
        }
        _ => Ok(resource_variables(
            topology,
            job,
            task,
            seat.host_tasks(overview),
            inherited,
        )),
    }
}

pub(super) fn taskset(seat: &Seat) -> Vec<String> {
    vec![
        "taskset".to_owned(),
        "--cpu-list".to_owned(),
        seat.cpus.to_string(),
    ]
}

pub(super) fn numactl(seat: &Seat) -> Result<Vec<String>, ExportError> {
    let memory = &seat.task.memory;
    let mut words = vec!["numactl".to_owned()];
    if !seat.cpus.is_subset(seat.topology.inherited_cpus()) {
        words.push("--all".to_owned());
    }
    words.push(format!("--physcpubind={}", seat.cpus));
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
