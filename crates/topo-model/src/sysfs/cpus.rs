//! The online CPUs and their cores, clusters, dies, packages and books.

use super::files::{Files, SetFile};
use super::{caches, kinds};
use crate::{CpuId, CpuSet, Description, Domain, Level};

pub(super) const DIRECTORY: &str = "sys/devices/system/cpu";

/// The names that kernels have had for the file in `cpuN/topology` that lists a core's CPUs.
const CORE_FILES: &[&str] = &[
    "core_cpus",
    "thread_siblings",
    "core_cpus_list",
    "thread_siblings_list",
];
/// The same for a package.
const PACKAGE_FILES: &[&str] = &[
    "package_cpus",
    "core_siblings",
    "package_cpus_list",
    "core_siblings_list",
];
/// The levels that most machines lack, each with the files of its id and of its CPUs.
const OPTIONAL_LEVELS: [(Level, &str, &[&str]); 3] = [
    (
        Level::Cluster,
        "cluster_id",
        &["cluster_cpus", "cluster_cpus_list"],
    ),
    (Level::Die, "die_id", &["die_cpus", "die_cpus_list"]),
    (
        Level::Board,
        "book_id",
        &["book_siblings", "book_siblings_list"],
    ),
];

pub(super) fn online(files: &Files<'_>) -> CpuSet {
    let present: CpuSet = files.numbered(DIRECTORY, "cpu").unwrap_or_default();
    match files.cpulist(&format!("{DIRECTORY}/online")) {
        // Some sandboxes provide this file and nothing else.
        Some(online) if present.is_empty() => online,
        Some(online) => &online & &present,
        None => {
            let up = |cpu: &CpuId| files.number(&format!("{DIRECTORY}/cpu{cpu}/online")) != Some(0);
            present.iter().filter(up).collect()
        }
    }
}

pub(super) fn describe(files: &Files<'_>, facts: &mut Description) {
    facts.isolated_cpus = files
        .cpulist(&format!("{DIRECTORY}/isolated"))
        .unwrap_or_default();
    let online = facts.cpus.clone();
    let cores = Siblings::new("core_id", CORE_FILES).read_all(files, &online);
    let packages = Siblings::new("physical_package_id", PACKAGE_FILES).read_all(files, &online);

    // Kinds and caches are read once for each core. A CPU that is in no core counts as its own.
    let mut core_sets: Vec<CpuSet> = cores.iter().map(|core| core.cpus.clone()).collect();
    let without_core = &online - &core_sets.iter().collect();
    core_sets.extend(without_core.iter().map(CpuSet::from));
    facts.cpu_kinds = kinds::read(files, &core_sets);
    caches::describe(files, &core_sets, facts);
    kinds::split_off_low_power_cores(facts);

    let first_core = core_sets.first().cloned().unwrap_or_default();
    describe_optional_levels(files, &first_core, &cores, &packages, facts);
    facts.domains.insert(Level::Core, cores);
    facts.domains.insert(Level::Package, packages);
}

/// Adds clusters, dies and books.
///
/// A kernel that knows no clusters or dies reports each core or each package as one, and such a
/// level is left out. The first CPU is enough to tell, except for the clusters of a hybrid
/// processor, where only the small cores form any.
fn describe_optional_levels(
    files: &Files<'_>,
    first_core: &CpuSet,
    cores: &[Domain],
    packages: &[Domain],
    facts: &mut Description,
) {
    let online = &facts.cpus;
    let first_package = packages.first().map(|package| &package.cpus);
    for (level, id_file, set_files) in OPTIONAL_LEVELS {
        let siblings = Siblings::new(id_file, set_files);
        let first = online.first();
        let Some(sample) = first.and_then(|cpu| siblings.read(files, cpu, online)) else {
            continue;
        };
        let hybrid_clusters = level == Level::Cluster && facts.cpu_kinds.len() > 1;
        let trivial = sample.is_subset(first_core) || Some(&sample) == first_package;
        if trivial && !hybrid_clusters && level != Level::Board {
            continue;
        }
        let domains = siblings.read_all(files, online);
        let same_as = |others: &[Domain]| {
            let ours = domains.iter().map(|domain| &domain.cpus);
            ours.eq(others.iter().map(|domain| &domain.cpus))
        };
        if !hybrid_clusters || !same_as(cores) && !same_as(packages) {
            facts.domains.insert(level, domains);
        }
    }
}

/// The files in `cpuN/topology` that describe one level.
struct Siblings {
    id: &'static str,
    set: SetFile,
}

impl Siblings {
    fn new(id: &'static str, names: &'static [&'static str]) -> Self {
        Self {
            id,
            set: SetFile::new(names),
        }
    }

    fn read(&self, files: &Files<'_>, cpu: CpuId, online: &CpuSet) -> Option<CpuSet> {
        let cpus = self
            .set
            .read(files, &format!("{DIRECTORY}/cpu{cpu}/topology"))?;
        cpus.contains(cpu).then(|| &cpus & online)
    }

    /// Reads each domain once, from its first CPU. Ids repeat between packages and can be -1, so
    /// CPUs are grouped by their sibling sets and never by id.
    fn read_all(&self, files: &Files<'_>, online: &CpuSet) -> Vec<Domain> {
        let mut domains = Vec::new();
        let mut covered = CpuSet::new();
        for cpu in online {
            if !covered.contains(cpu)
                && let Some(cpus) = self.read(files, cpu, online)
            {
                covered |= &cpus;
                let os_id = files.number(&format!("{DIRECTORY}/cpu{cpu}/topology/{}", self.id));
                domains.push(Domain {
                    os_id,
                    ..Domain::new(cpus)
                });
            }
        }
        domains
    }
}
