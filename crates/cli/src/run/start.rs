//! Starts one task.

use std::io;
use std::path::PathBuf;
use std::process::Command;

use pinfold::kernel::{Call, Errno};
use pinfold::run::Run;
use pinfold::{BackendError, Supervisor, Task};

use crate::error::{Error, Result};
use crate::messages::show_placement;

/// Starts a task, reports its placement, and adds it to `tasks`.
pub(super) fn start_task(
    run: &Run,
    task: &Task,
    command: Command,
    tasks: &mut Supervisor,
) -> Result<()> {
    let program = PathBuf::from(command.get_program());
    let child = run.spawn(task, command).map_err(|error| match error {
        pinfold::Error::Backend(BackendError::Os(os)) if os.call == Call::Exec => {
            let kind = match os.errno {
                Errno::ENOENT => io::ErrorKind::NotFound,
                _ => io::ErrorKind::Other,
            };
            Error::program(&program, io::Error::new(kind, os.errno.to_string()))
        }
        error => error.into(),
    })?;
    show_placement(run.topology(), task, child.report());
    tasks.add(task.rank, child);
    Ok(())
}
