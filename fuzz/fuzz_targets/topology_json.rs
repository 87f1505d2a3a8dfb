//! A machine in our own JSON.

#![no_main]

libfuzzer_sys::fuzz_target!(|text: &str| {
    if let Ok(machine) = pinfold::Topology::from_json(text) {
        pinfold_fuzz::exercise_machine(&machine);
    }
});
