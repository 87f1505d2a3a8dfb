//! Tests of `Node` on examples and generated events, and of the program against a mock runtime.

#![cfg(unix)]

mod annotations;
mod devices;
mod examples;
mod generated;
mod mock;
mod model;
mod program;
mod wire;
