//! Traces of admissions and releases.

#![no_main]

libfuzzer_sys::fuzz_target!(|text: &str| {
    for machine in &*pinfold_fuzz::MACHINES {
        if let Ok(replay) = pinfold::ledger::replay(machine, &Default::default(), text) {
            let mut granted = replay.grants.iter().map(|grant| &grant.cpus);
            assert!(granted.all(|cpus| !cpus.is_empty() && cpus.is_subset(machine.allowed_cpus())));
        }
    }
});
