//! Core kinds, from the most reliable source that the kernel offers.

use std::collections::BTreeMap;

use super::cpus::DIRECTORY;
use super::files::Files;
use crate::classify::kinds_by_noisy_figure;
use crate::{CpuSet, Description, Level};

/// The CPUs of each kind, slowest first. `cores` holds every online CPU.
pub(super) fn read(files: &Files<'_>, cores: &[CpuSet]) -> Vec<CpuSet> {
    if cores.len() < 2 {
        return Vec::new();
    }
    let by = |name| group(files, cores, name);
    by_pmu(files)
        .or_else(|| by_model(files, cores))
        .or_else(|| {
            by("cpu_capacity")
                .map(kinds_by_noisy_figure)
                .filter(|kinds| kinds.len() > 1)
        })
        .or_else(|| by("cpufreq/base_frequency").map(|groups| groups.into_values().collect()))
        .or_else(|| by("cpufreq/cpuinfo_max_freq").map(kinds_by_noisy_figure))
        .unwrap_or_default()
}

/// Makes a kind of Meteor Lake's low-power cores. They have the same model as its efficient cores
/// and are listed with them in `cpu_atom`, but they are outside the L3.
pub(super) fn split_off_low_power_cores(facts: &mut Description) {
    let l3s = facts.domains.get(&Level::L3).into_iter().flatten();
    let cached: CpuSet = l3s.map(|l3| &l3.cpus).collect();
    if let [slowest, _, ..] = &mut facts.cpu_kinds[..]
        && !slowest.is_disjoint(&cached)
    {
        let low_power = &*slowest - &cached;
        *slowest &= &cached;
        facts.cpu_kinds.insert(0, low_power);
    }
}

/// Intel's hybrid processors have one performance monitoring unit (PMU) for each kind.
fn by_pmu(files: &Files<'_>) -> Option<Vec<CpuSet>> {
    let read = |name| files.cpulist(&format!("sys/devices/cpu_{name}/cpus"));
    let kinds: Vec<CpuSet> = ["lowpower", "atom", "core"]
        .into_iter()
        .filter_map(read)
        .collect();
    (!kinds.is_empty()).then_some(kinds)
}

/// Each Arm core reports its model in MIDR_EL1. Models of equal capacity are one kind.
fn by_model(files: &Files<'_>, cores: &[CpuSet]) -> Option<Vec<CpuSet>> {
    let models = group(files, cores, "regs/identification/midr_el1")?;
    if models.len() == 1 {
        return Some(Vec::new());
    }
    let speeds = group(files, cores, "cpu_capacity")
        .or_else(|| group(files, cores, "cpufreq/cpuinfo_max_freq"))?;
    let mut kinds: BTreeMap<u64, CpuSet> = BTreeMap::new();
    for model in models.into_values() {
        let (&least, _) = speeds.iter().find(|(_, cpus)| !cpus.is_disjoint(&model))?;
        *kinds.entry(least).or_default() |= &model;
    }
    Some(kinds.into_values().collect())
}

/// Groups cores by the number in their file `cpuN/{name}`; `None` if any core lacks the file.
fn group(files: &Files<'_>, cores: &[CpuSet], name: &str) -> Option<BTreeMap<u64, CpuSet>> {
    let mut groups: BTreeMap<u64, CpuSet> = BTreeMap::new();
    for core in cores {
        let text = files.text(&format!("{DIRECTORY}/cpu{}/{name}", core.first()?))?;
        let figure = match text.strip_prefix("0x") {
            Some(digits) => u64::from_str_radix(digits, 16),
            None => text.parse(),
        };
        *groups.entry(figure.ok()?).or_default() |= core;
    }
    Some(groups)
}
