//! CPUs, their levels and their kinds in sysfs.

use std::cell::Cell;
use std::io;

use pinfold_topo_model::sysfs::{FileTree, Snapshot};
use pinfold_topo_model::{CpuId, Devices, Level, Topology};

use crate::support::{CPU, NODE, Tree, joined, level, set};

#[test]
fn offline_cpus_are_left_out_of_every_set() {
    let tree = Tree::online("0,3-5")
        .siblings("thread_siblings", "0-1 2-3 4-5")
        .siblings("core_siblings", "0-7");
    let machine = tree.read();
    assert_eq!(machine.cpus(), &set("0,3-5"));
    assert_eq!(level(&machine, Level::Core), "0 3 4-5");
    assert_eq!(level(&machine, Level::Package), "0,3-5");
}

#[test]
fn without_an_online_list_each_cpus_own_file_is_read() {
    let tree = Tree::default()
        .siblings("core_siblings_list", "4-7")
        .each("5", "online", "0")
        .each("6", "online", "1");
    assert_eq!(tree.read().cpus(), &set("4,6-7"));
}

#[test]
fn cores_are_told_apart_by_their_siblings_and_not_by_their_ids() {
    let mut tree = Tree::online("0-47")
        .siblings("package_cpus_list", "0-11,24-35 12-23,36-47")
        .each("0-47", "topology/physical_package_id", "-1");
    for core in 0..24 {
        let cpus = format!("{core},{}", core + 24);
        tree = tree.siblings("core_cpus_list", &cpus).each(
            &cpus,
            "topology/core_id",
            &(core % 12).to_string(),
        );
    }
    let machine = tree.read();
    assert_eq!(machine.domains(Level::Core).len(), 24);
    assert_eq!(
        machine.domain_of(Level::Core, CpuId(37)).unwrap().os_id,
        Some(1)
    );
    assert_eq!(machine.domains(Level::Package)[1].os_id, None);
    assert_eq!(joined(&machine.order()[..4]), "0 24 1 25");
}

#[test]
fn caches_go_by_level_and_type_whatever_their_index() {
    let machine = Tree::online("0-3")
        .caches(0, "1 Instruction 64K", "0 1 2 3")
        .caches(1, "1 Data 32K", "0 1 2 3")
        // The first cores have no L2, so their L3 has the index of the others' L2.
        .caches(2, "3 Unified 8192K", "0-3")
        .caches(2, "2 Unified 512K", "2 3")
        .caches(3, "3 Unified 8192K", "2-3")
        .each("2-3", "cache/index3/shared_cpu_list", "0-3")
        .read();
    assert_eq!(level(&machine, Level::L1), "0 1 2 3");
    assert_eq!(level(&machine, Level::L2), "2 3");
    assert_eq!(level(&machine, Level::L3), "0-3");
    assert_eq!(machine.domains(Level::L1)[3].bytes, Some(32 << 10));
    assert_eq!(machine.dropped(), [""; 0]);
}

#[test]
fn a_core_may_have_more_caches_than_the_first() {
    let tree = Tree::online("0-2")
        .caches(0, "1 Data 32K", "0 1 2")
        .caches(1, "1 Instruction 32K", "0 1 2")
        .caches(2, "2 Unified 1024K", "1-2");
    assert_eq!(level(&tree.read(), Level::L2), "1-2");
}

#[test]
fn each_cache_has_its_own_size() {
    let machine = Tree::online("0-5")
        .each("0-3", "cpu_capacity", "1024")
        .each("4-5", "cpu_capacity", "400")
        .caches(0, "1 Data 64K", "0 1")
        .caches(0, "1 Data 48K", "2 3")
        .caches(0, "1 Data 32K", "4 5")
        .caches(1, "2 Unified 1024K", "0 1")
        .caches(1, "2 Unified 256K", "2 3 4 5")
        .caches(2, "3 Unified 96K", "0-2")
        .caches(2, "3 Unified 32K", "3-5")
        .read();
    let sizes = |level| {
        joined(
            machine
                .domains(level)
                .iter()
                .map(|cache| cache.bytes.unwrap() >> 10),
        )
    };
    assert_eq!(
        [Level::L1, Level::L2, Level::L3].map(sizes),
        ["64 64 48 48 32 32", "1024 1024 256 256 256 256", "96 32"]
    );
}

#[test]
fn a_cache_may_span_packages() {
    let machine = Tree::online("0-3")
        .siblings("package_cpus", "0,2 1,3")
        .caches(3, "3 Unified 4096K", "0-3")
        .read();
    assert_eq!(level(&machine, Level::L3), "0-3");
    assert_eq!(joined(machine.order()), "0 2 1 3");
}

#[test]
fn dies_clusters_and_books_count_only_where_they_group_something() {
    let base = Tree::online("0-7")
        .siblings("core_cpus", "0 1 2 3 4 5 6 7")
        .siblings("package_cpus", "0-7");
    let real = base
        .clone()
        .siblings("die_cpus", "0-3 4-7")
        .siblings("cluster_cpus", "0-1 2-3 4-5 6-7")
        .siblings("book_siblings", "0-7")
        .read();
    assert_eq!(level(&real, Level::Die), "0-3 4-7");
    assert_eq!(level(&real, Level::Cluster), "0-1 2-3 4-5 6-7");
    assert_eq!(level(&real, Level::Board), "0-7");
    let filler = base
        .siblings("die_cpus", "0-7")
        .siblings("cluster_cpus", "0 1 2 3 4 5 6 7")
        .read();
    assert_eq!(
        level(&filler, Level::Die) + &level(&filler, Level::Cluster),
        ""
    );
}

#[test]
fn a_domain_that_overlaps_more_trusted_ones_is_dropped_and_reported() {
    let machine = Tree::online("0-3")
        .node(0, "0-1", 1, "10 20")
        .node(1, "2-3", 1, "20 10")
        .siblings("package_cpus", "0-1 2-3")
        .caches(3, "3 Unified 4096K", "0 1-2 3")
        .read();
    assert_eq!(level(&machine, Level::L3), "0 3");
    assert_eq!(
        machine.dropped(),
        ["l3 with CPUs 1-2, which overlaps another domain"]
    );
}

#[test]
fn core_kinds_come_from_the_most_reliable_source() {
    let kinds = |tree: Tree| joined(tree.read().cpu_kinds());
    let four = || Tree::online("0-3");
    let each = |name, texts: [&str; 4]| {
        (0..).zip(texts).fold(four(), |tree, (cpu, text)| {
            tree.each(&format!("{cpu}"), name, text)
        })
    };
    const MODEL: &str = "regs/identification/midr_el1";

    let counters = four()
        .file("sys/devices/cpu_core/cpus", "0-1")
        .file("sys/devices/cpu_atom/cpus", "2-3");
    assert_eq!(kinds(counters), "2-3 0-1");
    let capacities = each("cpu_capacity", ["1024", "800", "800", "300"]);
    assert_eq!(kinds(capacities.clone()), "3 1-2 0");
    assert_eq!(
        kinds(
            capacities
                .clone()
                .each("0-1", MODEL, "0xd85")
                .each("2-3", MODEL, "0xd87")
        ),
        "2-3 0-1"
    );
    assert_eq!(kinds(capacities.each("0-3", MODEL, "0xd85")), "0-3");
    assert_eq!(
        kinds(
            each("cpufreq/base_frequency", ["1400", "800", "800", "800"]).each(
                "0-3",
                "cpu_capacity",
                "1024"
            )
        ),
        "1-3 0"
    );
    assert_eq!(
        kinds(each(
            "cpufreq/cpuinfo_max_freq",
            ["3438", "3474", "2000", "2010"]
        )),
        "2-3 0-1"
    );
    assert_eq!(
        kinds(each(
            "cpufreq/cpuinfo_max_freq",
            ["3438", "3447", "3456", "3474"]
        )),
        "0-3"
    );
}

#[test]
fn online_allowed_inherited_and_isolated_are_four_sets() {
    let tree = Tree::online("0-7")
        .file(&format!("{CPU}/isolated"), "2")
        .file("proc/self/cpuset", "/job")
        .file("proc/mounts", "none /dev/cpuset cpuset rw 0 0")
        .file("dev/cpuset/job/cpus", "0-5")
        .file("proc/self/status", "Name:\tsh\nCpus_allowed_list:\t0-1,3");
    let machine = tree.read();
    let sets = [
        machine.cpus(),
        machine.allowed_cpus(),
        machine.inherited_cpus(),
        machine.isolated_cpus(),
    ];
    assert_eq!(joined(sets), "0-7 0-5 0-1,3 2");
}

#[test]
fn an_affinity_neither_adds_cpus_nor_hides_the_machine() {
    let read = |affinity| {
        Topology::from_sysfs(&Tree::online("0-15").0, Some(&set(affinity)), Devices::Skip).unwrap()
    };
    assert_eq!(read("0-31").inherited_cpus(), &set("0-15"));
    let pinned = read("0");
    assert_eq!(
        (pinned.cpus(), pinned.allowed_cpus()),
        (&set("0-15"), &set("0-15"))
    );
}

#[test]
fn without_sys_the_affinity_is_a_flat_machine() {
    let machine =
        Topology::from_sysfs(&Snapshot::default(), Some(&set("2,4")), Devices::Read).unwrap();
    assert_eq!(machine.cpus(), &set("2,4"));
    assert_eq!(level(&machine, Level::Numa), "2,4");
    assert_eq!(machine.nodes()[0].bytes, None);
    let error = Tree::default().try_read().unwrap_err();
    assert_eq!(
        error.to_string(),
        "sys/devices/system/cpu: no online CPU is described there; name the directory that holds sys/"
    );
}

#[test]
fn an_error_names_its_file() {
    let error = |tree: Tree| tree.try_read().unwrap_err().to_string();
    let online = format!("{CPU}/online");
    assert_eq!(
        error(Tree::default().file(&online, "0-")),
        format!(r#"{online}: "0-" is not a number or a range such as 0-3"#)
    );
    assert!(error(Tree::default().file(&online, "0-4000000000")).contains("past the limit"));
    assert!(
        error(Tree::online("0").file(&format!("{CPU}/cpu70000/online"), "1"))
            .contains("cpu70000: past the limit")
    );
    assert!(
        error(Tree::online("0").each("0", "topology/core_cpus", "0g"))
            .contains("cpu0/topology/core_cpus: ")
    );
    assert!(
        error(
            Tree::online("0")
                .link(&online, "present")
                .link(&format!("{CPU}/present"), "../cpu/online")
        )
        .contains("loop")
    );
}

struct Counted(Snapshot, Cell<usize>);

impl FileTree for Counted {
    fn read(&self, path: &str) -> io::Result<Option<String>> {
        self.1.update(|count| count + 1);
        self.0.read(path)
    }

    fn list(&self, path: &str) -> io::Result<Option<Vec<String>>> {
        assert!(!path.contains("pci"), "devices were not asked for");
        self.1.update(|count| count + 1);
        self.0.list(path)
    }

    fn link(&self, path: &str) -> Option<String> {
        self.0.link(path)
    }

    fn may_open(&self, path: &str) -> bool {
        self.0.may_open(path)
    }
}

#[test]
fn the_number_of_reads_grows_with_cores_and_not_with_threads() {
    let opened = |threads: usize| {
        let all = format!("0-{}", 16 * threads - 1);
        let cores =
            joined((0..16).map(|core| format!("{}-{}", core * threads, (core + 1) * threads - 1)));
        let tree = Tree::online(&all)
            .siblings("core_cpus", &cores)
            .siblings("package_cpus", &all)
            .caches(0, "1 Data 32K", &cores)
            .caches(1, "1 Instruction 32K", &cores)
            .caches(2, "2 Unified 1024K", &cores)
            .caches(3, "3 Unified 32768K", &all);
        let tree = Counted(tree.0, Cell::new(0));
        let machine = Topology::from_sysfs(&tree, None, Devices::Skip).unwrap();
        assert_eq!(level(&machine, Level::L2), level(&machine, Level::Core));
        tree.1.get()
    };
    assert_eq!(opened(8), opened(1));
    assert!(opened(1) < 16 * 11, "{}", opened(1));
}

#[test]
fn efficient_cores_outside_the_l3_are_a_slower_kind() {
    let read = |l3| {
        Tree::online("0-9")
            .file("sys/devices/cpu_core/cpus", "0-3")
            .file("sys/devices/cpu_atom/cpus", "4-9")
            .caches(3, "3 Unified 12288K", l3)
            .read()
    };
    let machine = read("0-7");
    assert_eq!(joined(machine.cpu_kinds()), "8-9 4-7 0-3");
    assert_eq!(level(&machine, Level::L3), "0-7");
    for l3 in ["0-3", "0-9"] {
        assert_eq!(joined(read(l3).cpu_kinds()), "4-9 0-3");
    }
}

#[test]
fn an_incomplete_copy_of_sysfs_is_refused() {
    let whole = Tree::online("0-3")
        .siblings("core_cpus", "0 1 2 3")
        .link(&format!("{CPU}/cpu3/node1"), "../../node/node1")
        .file(&format!("{NODE}/online"), "0-1")
        .node(0, "0-1", 8, "10 20")
        .node(1, "2-3", 8, "20 10");
    assert_eq!(whole.read().nodes().len(), 2);
    for lost in ["cpu/cpu2", "cpu/cpu3/topology", "node/node1", "node/"] {
        let lost = format!("sys/devices/system/{lost}");
        let mut copy = Tree::default();
        for (path, entry) in whole
            .0
            .entries()
            .filter(|(path, _)| !path.starts_with(&lost))
        {
            copy.0.insert(path, entry.clone());
        }
        let error = copy.try_read().unwrap_err().to_string();
        assert!(
            error.starts_with(&lost) && error.ends_with("incomplete"),
            "{error}"
        );
        assert!(Topology::from_sysfs(&copy.0, Some(&set("0")), Devices::Skip).is_ok());
    }
    let start = Tree::default().link(&format!("{CPU}/cpu0/node0"), "../../node/node0");
    let error = start.try_read().unwrap_err().to_string();
    assert!(error.starts_with(&format!("{CPU}/online: it is missing")));
}
