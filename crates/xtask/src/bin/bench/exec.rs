//! Binding a process and running `true` in it, beside numactl and hwloc-bind.

use std::process::{Command, Stdio};

use anyhow::Result;

use crate::measure::{OURS, Report, Subject};

/// The binary that `cargo xtask bench` built beside this one.
pub(crate) fn pinfold() -> Result<Command> {
    Ok(Command::new(
        std::env::current_exe()?.with_file_name("pinfold"),
    ))
}

pub(crate) fn finish(command: &mut Command) {
    let status = command.stdout(Stdio::null()).status();
    assert!(
        status.is_ok_and(|status| status.success()),
        "{command:?} failed"
    );
}

fn timed(name: &str, mut command: Command) -> Subject<'_> {
    // Cargo's library path would have the loader search it for each of a peer's libraries.
    command.env_remove("LD_LIBRARY_PATH");
    Subject::new(name, move || finish(&mut command))
}

fn with(mut command: Command, args: &str) -> Command {
    command.args(args.split(' '));
    command
}

pub(crate) fn run(report: &mut Report) -> Result<()> {
    let mut rank = with(pinfold()?, "exec -- true");
    rank.envs([
        ("OMPI_COMM_WORLD_LOCAL_RANK", "0"),
        ("OMPI_COMM_WORLD_LOCAL_SIZE", "2"),
    ]);
    report.compare(
        "exec true",
        [
            timed(OURS, with(pinfold()?, "exec -- true")),
            timed("as a rank of mpirun", rank),
            timed("numactl", with(Command::new("numactl"), "-C 0 true")),
            timed(
                "hwloc-bind",
                with(Command::new("hwloc-bind"), "pu:0 -- true"),
            ),
        ],
    );
    Ok(())
}
