//! Text that the command and the C and Python bindings all give their users. It is not part of the API.

use std::any::Any;
use std::error::Error;

use pinfold_backend::Report;
use pinfold_placement::{DeviceClass, Task};

/// An error's message, followed by those of its causes.
pub fn with_causes(error: &dyn Error) -> String {
    let chain = std::iter::successors(Some(error), |&error| error.source());
    Vec::from_iter(chain.map(ToString::to_string)).join(": ")
}

/// The error message for a panic that `catch_unwind` caught.
pub fn panic_message(payload: Box<dyn Any + Send>) -> String {
    let text = payload.downcast_ref::<String>().map(String::as_str);
    let text = text.or(payload.downcast_ref::<&str>().copied());
    format!("a bug in pinfold: {}", text.unwrap_or("a panic"))
}

/// A line for each part of a placement that was dropped or could not be verified.
pub fn warnings(report: &Report) -> Vec<String> {
    let parts = report.warnings();
    Vec::from_iter(parts.map(|(part, outcome)| format!("{part} {outcome}")))
}

/// The addresses of a task's GPUs or NICs.
pub fn device_ids(task: &Task, class: DeviceClass) -> Vec<String> {
    let devices = task.devices.iter().filter(|device| device.class() == class);
    devices.map(|device| device.id().to_string()).collect()
}
