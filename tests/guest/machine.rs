//! The default guest has the shape that the other modules count on.

use std::process::Command;

use crate::support::Finish;

#[test]
fn has_two_packages_of_two_nodes_with_adjacent_threads() {
    let table = Command::new("lscpu")
        .arg("--parse=CPU,CORE,NODE,SOCKET")
        .succeeds();
    let rows: Vec<_> = table
        .lines()
        .filter(|line| !line.starts_with('#'))
        .collect();
    let expected: Vec<_> = (0..16)
        .map(|n| format!("{n},{},{},{}", n / 2, n / 4, n / 8))
        .collect();
    assert_eq!(rows, expected);
}
