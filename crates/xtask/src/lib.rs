//! The pages of the manual as doctests, so that `cargo test --workspace` runs their Rust.
//!
//! They live here because a published crate cannot include files from outside its directory. They
//! run in this one, where a link gives them `fixtures/`.

#[cfg(doctest)]
include!(concat!(env!("OUT_DIR"), "/pages.rs"));
