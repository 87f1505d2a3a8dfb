//! Synthetic descriptions.

use pinfold_topo_model::{Level, Topology};

use crate::support::{joined, level};

fn read(text: &str) -> Topology {
    Topology::from_synthetic(text).unwrap()
}

#[test]
fn nodes_are_a_level_or_attached_to_one() {
    let nodes = |text| {
        joined(
            read(text)
                .nodes()
                .iter()
                .map(|node| format!("{}:{}", node.id, node.cpus)),
        )
    };
    assert_eq!(nodes("pack:2 pu:2"), "0:0-3");
    assert_eq!(nodes("pack:2 numa:2 pu:1"), "0:0 1:1 2:2 3:3");
    assert_eq!(
        nodes("pack:2 [numa] [numa] pu:2"),
        "0:0-1 1:0-1 2:2-3 3:2-3"
    );
    assert_eq!(nodes("[numa] pack:2[numa] pu:2"), "0:0-1 1:2-3 2:0-3");
    assert_eq!(nodes("pack:2 [numa(indexes=8,4)] pu:1"), "4:1 8:0");
}

#[test]
fn indexes_are_listed_or_interleaved() {
    for indexes in ["0,4,1,5,2,6,3,7", "2*4:1*2", "core:pack", "core"] {
        let machine = read(&format!("pack:2 core:2 pu:2(indexes={indexes})"));
        assert_eq!(level(&machine, Level::Core), "0,4 1,5 2,6 3,7", "{indexes}");
    }
    assert_eq!(
        level(
            &read("pack:2 core:2 pu:2(indexes=pack:core)"),
            Level::Package
        ),
        "0,2,4,6 1,3,5,7"
    );
}

#[test]
fn sizes_are_decimal_only_as_hwloc_writes_them() {
    let bytes = |size| read(&format!("numa:1(memory={size}) pu:1")).nodes()[0].bytes;
    assert_eq!(
        ["512", "2kB", "1GB", "1GiB", "1G"].map(bytes),
        [512, 2000, 1_000_000_000, 1 << 30, 1 << 30].map(Some)
    );
    assert_eq!(read("numa:1 pu:1").nodes()[0].bytes, None);
    assert_eq!(
        read("l3:1(size=32MiB) pu:1").domains(Level::L3)[0].bytes,
        Some(32 << 20)
    );
}

#[test]
fn spellings_give_the_same_machine() {
    let machine = read("pack:2 numa:3 l2:2 core:2 pu:2");
    for text in [
        "2 3 2 2 2",
        "Socket:2 Group:3 [NUMANode] L2Cache:2 L1iCache:1 Core:2 2",
        "\u{feff}# a comment\r\npackage:2 node:3\r\n\r\n l2:2\tcore:2 PU:2\r\n",
    ] {
        assert_eq!(read(text), machine, "{text}");
    }
}

#[test]
fn an_error_quotes_its_word() {
    let error = |text| Topology::from_synthetic(text).unwrap_err().to_string();
    assert_eq!(
        error("pack:99999 core:99999"),
        "pack:99999: past the limit of 65536 CPUs"
    );
    assert_eq!(
        error("pack:256 core:99999999999999999999"),
        "core:99999999999999999999: past the limit of 65536 CPUs"
    );
    assert_eq!(
        error("numa:2000 pu:1"),
        "numa:2000: past the limit of 1024 nodes"
    );
    assert_eq!(
        error("pack:2 core:4"),
        "core:4: the last level must be pu, such as pu:1"
    );
    assert_eq!(
        error("pack:0 pu:1"),
        "pack:0: the count must be a number from 1 up"
    );
    assert_eq!(
        error("core:2 core:2 pu:1"),
        "core:2: this level is given twice"
    );
    assert_eq!(
        error("pack:2 [numa pu:1"),
        "[numa pu:1: a bracket is not closed"
    );
    assert_eq!(
        error("pu:2(indexes=1,1)"),
        "pu:2(indexes=1,1): indexes= must give each of the 2 objects an id of its own"
    );
    assert_eq!(error(""), "the description: it is empty");
    assert!(error("pak:2 pu:1").starts_with("pak:2: the type is not one of"));
}

#[test]
fn a_comment_ends_at_any_line_end() {
    for end in ["\n", "\r\n", "\r"] {
        let machine = Topology::from_synthetic(&format!("# small{end}core:2 pu:2"));
        assert_eq!(machine.unwrap().cpus().len(), 4);
    }
}

#[test]
fn a_memory_size_is_used_or_refused_but_never_ignored() {
    for text in ["numa:1 (memory=1GiB) pu:2", "(memory=1GiB) pu:2"] {
        assert_eq!(read(text).nodes()[0].bytes, Some(1 << 30), "{text}");
    }
    for text in [
        "pack:2(memory=1GiB) pu:2",
        "(memory=1GiB) numa:2 pu:2",
        "pack:2 [numa] (memory=1GiB) pu:2",
    ] {
        assert!(Topology::from_synthetic(text).is_err(), "{text}");
    }
}
