//! Job files, in TOML and JSON.

#![no_main]

use pinfold::JobSpec;

libfuzzer_sys::fuzz_target!(|text: &str| {
    let Ok(job) = JobSpec::parse(text) else {
        return;
    };
    let json = serde_json::to_string(&job).unwrap();
    assert_eq!(JobSpec::parse(&json).unwrap(), job);
    for machine in &*pinfold_fuzz::MACHINES {
        pinfold_fuzz::exercise_job(machine, &job);
    }
});
