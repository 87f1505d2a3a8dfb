//! Compares what the ranks of a real launcher get with a plan.

use std::process::Command;

use pinfold::{MemoryPolicy, Plan};

use crate::support::{Finish, pinfold};

pub(crate) const EXEC: &str = concat!(env!("CARGO_BIN_EXE_pinfold"), " exec");

/// Prints a rank's number, host, CPUs and memory policy, as the kernel has them, and each GPU that
/// it may open.
const PROBE: &str = r#"
    while read -r key value; do [ "$key" != Cpus_allowed_list: ] || cpus=$value; done </proc/self/status
    read -r _ policy _ </proc/self/numa_maps
    for gpu in /dev/nvidia[0-9]; do [ ! -r "$gpu" ] || policy="$policy ${gpu#/dev/}"; done
    echo "${OMPI_COMM_WORLD_RANK:-$SLURM_PROCID} ${SLURMD_NODENAME:-n0} $cpus $policy""#;

/// A shell line that ends in the probe.
pub(crate) fn probed(line: &str) -> Command {
    let mut shell = Command::new("sh");
    shell.args(["-c", &format!("{} sh -c \"$0\"", line.trim_end()), PROBE]);
    shell
}

/// What each rank got, by rank.
#[track_caller]
pub(crate) fn observed(line: &str) -> Vec<String> {
    let output = probed(line).succeeds();
    let mut ranks: Vec<(u32, String)> = output
        .lines()
        .map(|line| line.split_once(' ').unwrap())
        .map(|(rank, place)| (rank.parse().unwrap(), place.to_owned()))
        .collect();
    ranks.sort();
    ranks.into_iter().map(|(_, place)| place).collect()
}

/// What `pinfold plan` prints in a format.
#[track_caller]
pub(crate) fn exported<'a>(format: &'a str, flags: impl IntoIterator<Item = &'a str>) -> String {
    pinfold(["plan", "--format", format].into_iter().chain(flags)).succeeds()
}

/// What [`observed`] would give if the ranks got this plan.
#[track_caller]
pub(crate) fn planned<'a>(flags: impl IntoIterator<Item = &'a str>) -> Vec<String> {
    let plan = Plan::from_json(&exported("json", flags)).unwrap();
    let place = |task: &pinfold::Task| {
        // The guest's GPUs are on buses 21, 41, 61 and 81.
        let gpus = task.devices.iter().map(|gpu| gpu.pci.bus / 0x20 - 1);
        let gpus: String = gpus.map(|gpu| format!(" nvidia{gpu}")).collect();
        let cpus = task
            .cpus
            .as_ref()
            .map_or("0-15".to_owned(), ToString::to_string);
        match task.memory.policy {
            MemoryPolicy::FirstTouch => format!("n{} {cpus} default{gpus}", task.host),
            _ => format!("n{} {cpus} {}{gpus}", task.host, task.memory),
        }
    };
    plan.tasks.iter().map(place).collect()
}
