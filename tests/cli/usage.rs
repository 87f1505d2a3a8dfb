//! What all subcommands have in common.

use crate::support::{Finish, pinfold};

#[test]
fn the_version_goes_to_standard_output() {
    let expected = concat!("pinfold ", env!("CARGO_PKG_VERSION"), "\n");
    assert_eq!(pinfold(["--version"]).succeeds(), expected);
}

#[test]
fn bad_usage_is_status_2() {
    assert!(pinfold(["--frobnicate"]).fails(2).contains("--frobnicate"));
}
