//! Host lists and hostfiles, and a rank's variables as lines of `NAME=VALUE`.

#![no_main]

use pinfold::Host;
use pinfold_launchers::Rank;

libfuzzer_sys::fuzz_target!(|text: &str| {
    for hosts in [Host::parse_list(text), Host::parse_file(text)]
        .into_iter()
        .flatten()
    {
        assert!(hosts.iter().all(|host| !host.name.is_empty()));
    }
    let variable = |name: &str| {
        let mut values = text
            .lines()
            .filter_map(|line| line.strip_prefix(name)?.strip_prefix('='));
        values.next().map(str::to_owned)
    };
    for rank in Rank::from_variables(variable).unwrap_or_default() {
        assert!(rank.local_rank < rank.local_tasks.get().into());
        drop(rank.common_cpus(&pinfold_fuzz::MACHINES[0]));
    }
});
