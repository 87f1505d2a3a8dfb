//! What an agent and a controller exchange survives any format.

mod formats;
#[allow(unused, reason = "the planner's tests use the rest")]
#[path = "../../../placement/tests/planner/generate/mod.rs"]
mod generate;
mod releases;
#[allow(unused, reason = "the planner's tests use the rest")]
#[path = "../../../placement/tests/planner/support.rs"]
mod support;
mod values;
