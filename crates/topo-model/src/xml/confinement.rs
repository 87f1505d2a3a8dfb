//! A process's limits that hwloc has no attribute for. They are `<info>` elements of the machine.

use std::fmt::Display;
use std::str::FromStr;

use super::attributes::Attributes;
use crate::{CpuQuota, Description, Topology};

const INHERITED: &str = "PinfoldInheritedCPUs";
const ISOLATED: &str = "PinfoldIsolatedCPUs";
const QUOTA: &str = "PinfoldCPUQuota";
const MEMORY: &str = "PinfoldMemoryLimit";

/// The name and value of each limit that a machine has.
pub(super) fn infos(topology: &Topology) -> impl Iterator<Item = (&'static str, String)> {
    let (inherited, isolated) = (topology.inherited_cpus(), topology.isolated_cpus());
    let confined = inherited != topology.allowed_cpus() || !isolated.is_empty();
    let quota = |quota: CpuQuota| format!("{}/{}", quota.runtime_us, quota.period_us);
    let infos = [
        confined.then(|| (INHERITED, inherited.to_string())),
        confined.then(|| (ISOLATED, isolated.to_string())),
        topology.cpu_quota().map(|limit| (QUOTA, quota(limit))),
        topology
            .memory_limit()
            .map(|bytes| (MEMORY, bytes.to_string())),
    ];
    infos.into_iter().flatten()
}

pub(super) fn read(info: &Attributes<'_>, facts: &mut Description) -> Result<(), String> {
    let name = info.raw("name").unwrap_or_default();
    let value = info.raw("value").unwrap_or_default();
    match name {
        INHERITED => facts.inherited_cpus = Some(parse(name, value)?),
        ISOLATED => facts.isolated_cpus = parse(name, value)?,
        MEMORY => facts.memory_limit = Some(parse(name, value)?),
        QUOTA => {
            let (runtime, period) = value.split_once('/').unwrap_or((value, ""));
            facts.cpu_quota = Some(CpuQuota {
                runtime_us: parse(name, runtime)?,
                period_us: parse(name, period)?,
            });
        }
        _ => {}
    }
    Ok(())
}

fn parse<T: FromStr<Err: Display>>(name: &str, value: &str) -> Result<T, String> {
    value.parse().map_err(|error| format!("{name}: {error}"))
}
