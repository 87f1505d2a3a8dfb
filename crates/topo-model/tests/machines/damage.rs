//! Truncated or scrambled descriptions give an error or a valid machine, never a panic.

use pinfold_topo_model::sysfs::Entry;
use pinfold_topo_model::{Location, Topology};
use proptest::prelude::*;
use proptest::sample::{Index, select};

use crate::support::{Tree, fixture};
use crate::xml::VERSION_3;

const SYNTHETIC: &str =
    "pack:2(indexes=1,0) [numa(memory=1GiB)] l3:2(size=1MB) core:2 pu:2(indexes=2*8:1*2)";

/// Whatever is accepted can be shown, saved and read again.
fn assert_round_trips(machine: &Topology) {
    assert_eq!(
        Topology::from_json(&machine.to_json()).map(|read| read.description()),
        Ok(machine.description())
    );
    assert_eq!(
        Topology::from_xml(&machine.to_xml()).unwrap().cpus(),
        machine.cpus()
    );
    for cpu in machine.cpus().iter().take(8) {
        let _ = machine.package_and_core(cpu);
    }
}

fn junk() -> impl Strategy<Value = &'static str> {
    select(
        &[
            "",
            "0",
            "1",
            "3",
            "7",
            "f",
            "-",
            ",",
            ":",
            ".",
            "*",
            " ",
            "é",
            "\"",
            "(",
            ")",
            "[",
            "]",
            "4294967295",
            "99999999999999999999",
        ][..],
    )
}

fn edits() -> impl Strategy<Value = Vec<(Index, &'static str)>> {
    proptest::collection::vec((any::<Index>(), junk()), 1..4)
}

/// Puts junk in place of characters, mostly of digits, as those are what the readers compute with.
fn scramble(text: &str, edits: &[(Index, &str)]) -> String {
    let mut text = text.to_owned();
    for (turn, (index, junk)) in edits.iter().enumerate() {
        let places: Vec<_> = text
            .char_indices()
            .filter(|(_, c)| turn == 2 || c.is_ascii_digit())
            .collect();
        if !places.is_empty() {
            let &(at, old) = index.get(&places);
            text.replace_range(at..at + old.len_utf8(), junk);
        }
    }
    text
}

#[test]
fn every_truncation_is_an_error() {
    for text in [VERSION_3, &fixture("uneven-memory.json").to_json()] {
        for end in 0..text.len() {
            assert!(text[..end].parse::<Topology>().is_err(), "{}", &text[..end]);
        }
    }
}

proptest! {
    #[test]
    fn scrambled_text(edits in edits()) {
        for text in [VERSION_3, SYNTHETIC, &fixture("uneven-memory.json").to_json()] {
            if let Ok(machine) = scramble(text, &edits).parse() {
                assert_round_trips(&machine);
            }
        }
    }

    #[test]
    fn scrambled_locations(edits in edits()) {
        let machine: Topology = SYNTHETIC.parse().unwrap();
        if let Ok(location) = scramble("pack:1:2.core:0-1 ~0x3,0x1 x0-7:1/2 ^kind:0", &edits).parse::<Location>() {
            for cpus in [location.resolve(&machine), location.resolve_physical(&machine)].into_iter().flatten() {
                prop_assert!(cpus.is_subset(machine.cpus()));
            }
        }
    }

    #[test]
    fn scrambled_sysfs(damage in proptest::collection::vec((any::<Index>(), edits()), 1..4)) {
        let mut tree = Tree::online("0-3")
            .siblings("core_cpus", "0,2 1,3")
            .siblings("package_cpus_list", "0-3")
            .caches(0, "2 Unified 512K", "0,2 1,3")
            .node(0, "0,2", 8, "10 20 15")
            .node(1, "1,3", 8, "20 10 25")
            .node(3, "", 8, "15 25 10");
        for (file, edits) in damage {
            let entries: Vec<_> = tree.0.entries().map(|(path, entry)| (path.to_owned(), entry.clone())).collect();
            if let (path, Entry::File(text)) = file.get(&entries) {
                tree = tree.file(path, &scramble(text, &edits));
            }
        }
        if let Ok(machine) = tree.try_read() {
            assert_round_trips(&machine);
        }
    }
}
