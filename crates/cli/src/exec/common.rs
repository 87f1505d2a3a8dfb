//! Finds the CPUs that all ranks of a host share out, whatever the launcher bound each to.

use std::fs;
use std::io::ErrorKind;
use std::os::unix::process::parent_id;

use pinfold::{Backend, CommonCpus, CpuSet, Launcher, Pid, Rank, Topology};

use crate::error::{Error, Result, note};

/// The machine with those CPUs as the inherited ones. `ranks` are innermost first.
pub(super) fn widen(topology: Topology, ranks: &[Rank], backend: &dyn Backend) -> Result<Topology> {
    let Some((rank, outer)) = ranks.split_first() else {
        return Ok(topology);
    };
    let own = topology.inherited_cpus();
    let cpus = common_cpus(rank, &topology, backend).ok_or_else(|| {
        Error::refused(format!(
            "this rank is bound to CPUs {own}, and those of its host's other ranks cannot be known: give {} {}, or name the CPUs with --within",
            rank.launcher,
            rank.launcher.unbinding_flag()
        ))
    })?;

    let crowds = |outer: &&Rank| {
        outer.local_tasks.get() > 1
            && common_cpus(outer, &topology, backend).is_none_or(|all| all.is_subset(&cpus))
    };
    if let Some(outer) = outer
        .first()
        .filter(|outer| rank.local_rank == 0 && crowds(outer))
    {
        note(format_args!(
            "{} started {} tasks on this host and did not bind them apart: if each runs {}, their ranks overlap",
            outer.launcher, outer.local_tasks, rank.launcher
        ));
    }

    if cpus == *own {
        return Ok(topology);
    }
    let mut description = topology.description();
    description.inherited_cpus = Some(cpus);
    Topology::new(description).map_err(Error::input)
}

fn common_cpus(rank: &Rank, topology: &Topology, backend: &dyn Backend) -> Option<CpuSet> {
    let own = topology.inherited_cpus();
    let found = match rank.common_cpus(topology) {
        CommonCpus::Known(cpus) => Some(cpus),
        CommonCpus::OfLauncher if backend.is_simulated() => Some(own.clone()),
        CommonCpus::OfLauncher => {
            launcher_of(rank).and_then(|launcher| backend.affinity(launcher).ok())
        }
        CommonCpus::Unknown => return (rank.local_tasks.get() == 1).then(|| own.clone()),
    };
    let needs_no_other = rank.local_tasks.get() == 1 || !topology.is_bound(own);
    found
        .filter(|cpus| !cpus.is_disjoint(topology.allowed_cpus()))
        .or_else(|| needs_no_other.then(|| own.clone()))
}

/// The nearest ancestor that is not itself this rank, as a wrapper script is.
fn launcher_of(rank: &Rank) -> Option<Pid> {
    let mark = format!(
        "{}={}",
        rank.launcher.local_rank_variable(),
        rank.local_rank
    );
    let is_this_rank = |variables: &[u8]| {
        let mut variables = variables.split(|&byte| byte == 0);
        // A job script may have given torchrun itself a LOCAL_RANK.
        let by_torchrun = |variable: &[u8]| variable.starts_with(b"TORCHELASTIC_RUN_ID=");
        variables
            .clone()
            .any(|variable| variable == mark.as_bytes())
            && (rank.launcher != Launcher::Torchrun || variables.any(by_torchrun))
    };
    let mut process = parent_id();
    loop {
        match fs::read(format!("/proc/{process}/environ")) {
            Ok(variables) if is_this_rank(&variables) => {}
            // Process 0, which stands for a parent outside a container, is not found.
            Err(error) if error.kind() != ErrorKind::PermissionDenied => return None,
            _ => return Some(Pid(process)),
        }
        let status = fs::read_to_string(format!("/proc/{process}/status")).ok()?;
        process = status
            .lines()
            .find_map(|line| line.strip_prefix("PPid:"))?
            .trim()
            .parse()
            .ok()?;
    }
}
