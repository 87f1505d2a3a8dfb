//! Ids, nearness and locality.

use pinfold_topo_model::{CpuId, Level, Locality, LogicalIndex, NodeId, Shared, Topology};

use crate::support::{fixture, fixtures, joined, set};

#[test]
fn domains_have_logical_indexes_and_os_ids() {
    let machine: Topology = "pack:2(indexes=3,7) core:2(indexes=0,8,0,9) pu:2(indexes=core:pack)"
        .parse()
        .unwrap();
    for (level, index, os_id) in [
        (Level::Thread, 1, 4),
        (Level::Core, 3, 9),
        (Level::Package, 1, 7),
    ] {
        assert_eq!(machine.domains(level)[index].os_id, Some(os_id));
    }
    assert_eq!(
        joined(machine.indexes_in(Level::Core, &set("3-4,7"))),
        "0 3"
    );
}

#[test]
fn cores_count_from_zero_in_each_package() {
    for (name, machine) in fixtures()
        .into_iter()
        .filter(|(_, machine)| !machine.domains(Level::Package).is_empty())
    {
        for cpu in machine.cpus() {
            let (package, core) = machine.package_and_core(cpu).unwrap();
            let cores = machine.indexes_in(
                Level::Core,
                &machine.domains(Level::Package)[package.0].cpus,
            );
            assert_eq!(
                Some(cores[core]),
                machine.index_of(Level::Core, cpu),
                "{name}"
            );
        }
    }
    let uneven = fixture("offline-cpus.json");
    assert_eq!(
        uneven.package_and_core(CpuId(12)),
        Some((LogicalIndex(1), 0))
    );
}

#[test]
fn nodes_come_nearest_first_with_or_without_distances() {
    assert_eq!(
        joined(fixture("xeon-hbm.json").nodes_by_distance(NodeId(1))),
        "1 3 0 2"
    );
    assert_eq!(
        joined(fixture("xeon-snc2.txt").nodes_by_distance(NodeId(3))),
        "3 1 0 2"
    );
}

#[test]
fn a_set_is_bound_if_it_lacks_a_cpu_that_a_task_would_get() {
    let (container, isolated) = (fixture("container.json"), fixture("isolated.json"));
    assert!(!container.is_bound(container.allowed_cpus()));
    assert!(container.is_bound(&set("4-10")));
    assert!(!isolated.is_bound(isolated.inherited_cpus()));
    assert!(isolated.is_bound(isolated.isolated_cpus()));
}

#[test]
fn two_cpus_share_what_holds_both() {
    let machine = fixture("xeon-snc2.txt");
    let shared = |other| machine.locality(CpuId(0), CpuId(other)).to_string();
    let unknown = "(unknown: l1 l2 core-cluster die board)";
    assert_eq!(shared(16), format!("core l3 numa package host {unknown}"));
    assert_eq!(shared(2), format!("l3 package host {unknown}"));
    assert_eq!(shared(1), format!("host {unknown}"));
    assert_eq!(machine.locality(CpuId(0), CpuId(99)), Locality::SAME_HOST);
}

#[test]
fn two_sets_share_what_any_of_their_cpus_share() {
    for (name, machine) in fixtures() {
        for (&a, &b) in machine
            .order()
            .iter()
            .zip(machine.order().iter().step_by(3))
            .take(20)
        {
            assert_eq!(
                machine.locality_of_sets(&a.into(), &b.into()),
                machine.locality(a, b),
                "{name}"
            );
        }
    }
    let locality = fixture("epyc-nps4.txt").locality_of_sets(&set("0,64"), &set("8,127"));
    assert_eq!(locality.shares(Shared::NUMA | Shared::PACKAGE), Some(true));
    assert_eq!(locality.shares(Level::L3.into()), Some(false));
    assert_eq!(locality.shares(Shared::PACKAGE | Shared::DIE), None);
}

#[test]
fn hosts_share_only_the_rack_and_cluster_that_are_given() {
    let across = |rack, cluster| Locality::across_hosts(rack, cluster).to_string();
    assert_eq!(across(None, None), "nothing (unknown: rack cluster)");
    assert_eq!(across(Some(true), None), "rack cluster");
    assert_eq!(across(Some(false), Some(true)), "cluster");
    assert_eq!(across(Some(true), Some(false)), "nothing");
}
