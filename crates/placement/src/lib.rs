//! The pure planner: from a topology and a job to a plan.

#![forbid(unsafe_code)]

mod task;

pub use task::{AssignedDevice, Memory, MemoryPolicy, Task};
