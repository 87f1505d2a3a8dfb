//! The core on examples and on generated events, and the program beside a mock runtime.

#![cfg(unix)]

mod annotations;
mod devices;
mod examples;
mod generated;
mod mock;
mod model;
mod program;
mod wire;
