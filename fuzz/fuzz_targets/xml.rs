//! hwloc's XML.

#![no_main]

libfuzzer_sys::fuzz_target!(|text: &str| {
    if let Ok(machine) = pinfold::Topology::from_xml(text) {
        pinfold_fuzz::exercise_machine(&machine);
    }
});
