//! The pages of the manual as doctests, so that `cargo test --workspace` runs their Rust.
//!
//! They are here because a published crate cannot include files from outside its directory. They
//! run in xtask's directory, where `fixtures` is a symbolic link to the repository's.

#[cfg(doctest)]
include!(concat!(env!("OUT_DIR"), "/pages.rs"));
