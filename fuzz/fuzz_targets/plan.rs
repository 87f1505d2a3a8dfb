//! Saved plans, which the checker must be able to judge.

#![no_main]

use pinfold::Plan;

libfuzzer_sys::fuzz_target!(|text: &str| {
    let Ok(plan) = Plan::from_json(text) else {
        return;
    };
    for machine in &*pinfold_fuzz::MACHINES {
        if let Err(faults) = pinfold::check(machine, &plan.job, &plan) {
            assert!(!faults.to_string().is_empty());
        }
    }
});
