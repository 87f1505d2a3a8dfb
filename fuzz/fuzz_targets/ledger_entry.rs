//! An entry of a ledger, which any user may have written. It may hold CPUs, but must not make
//! another job's admission fail in any other way.

#![no_main]

use pinfold::ledger_file::{LedgerFile, LedgerFileError, Lifetime, Request};
use pinfold::{JobSpec, Topology};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let directory = tempfile::tempdir().unwrap();
    let file = LedgerFile::at(directory.path().join("ledger"));
    let boot = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap();
    let text = String::from_utf8_lossy(bytes).replace("THIS-BOOT", boot.trim());
    std::fs::write(file.path().with_extension(format!("{:032}.job", 0)), text).unwrap();

    let machine: Topology = "pack:2 numa:1(memory=8GiB) core:2 pu:2".parse().unwrap();
    let mut request = Request::default();
    request.lifetime = Lifetime::None;
    match file.admit(&machine, &JobSpec::tasks(1).cpus(1), &request) {
        Err(LedgerFileError::OtherHost { .. }) => return,
        Ok(_) | Err(LedgerFileError::NoRoom { .. }) => {}
        Err(error) => panic!("{error}"),
    }
    let listing = file.list().unwrap();
    let jobs = listing
        .jobs
        .iter()
        .chain(&listing.shared)
        .map(ToString::to_string);
    let waiting = listing.waiting.iter().map(ToString::to_string);
    let damaged = listing.damaged.iter().map(ToString::to_string);
    assert!(
        !jobs
            .chain(waiting)
            .chain(damaged)
            .any(|line| line.contains(char::is_control))
    );
});
