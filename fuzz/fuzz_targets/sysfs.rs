//! Trees of `sys/` and `proc/`. A line is `PATH=TEXT`, with `|` for a newline, or `PATH>TARGET`.
//! `@` stands for `sys/devices/system/`.

#![no_main]

use pinfold::{Devices, Topology};
use pinfold_topo_model::sysfs::{Entry, Snapshot};

libfuzzer_sys::fuzz_target!(|text: &str| {
    let mut tree = Snapshot::default();
    for line in text.replace('@', "sys/devices/system/").lines() {
        if let Some((path, text)) = line.split_once('=') {
            tree.insert(path, Entry::File(text.replace('|', "\n")));
        } else if let Some((path, target)) = line.split_once('>') {
            tree.insert(path, Entry::Link(target.into()));
        }
    }
    if let Ok(machine) = Topology::from_sysfs(&tree, None, Devices::Read) {
        pinfold_fuzz::exercise_machine(&machine);
        Snapshot::capture(&tree, None).unwrap();
    }
});
