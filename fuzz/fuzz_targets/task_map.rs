//! Flux's task maps.

#![no_main]

use pinfold_launchers::TaskMap;

libfuzzer_sys::fuzz_target!(|text: &str| {
    let Some(map) = TaskMap::parse(text) else {
        return;
    };
    for rank in [0, 1, 7, 1000, u32::MAX] {
        assert_ne!(map.tasks_on_host_of(rank), Some(0));
    }
});
