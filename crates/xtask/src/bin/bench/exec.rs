//! Binding a process and running `true` in it, beside numactl and hwloc-bind.

use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Result, ensure};

use crate::measure::{OURS, Report, Subject};

const DUMP: &str = "../shared/machines/sysfs/xeon-4s-144c.tar.gz";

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
    let numactl = || timed("numactl", with(Command::new("numactl"), "-C 0 true"));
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
            numactl(),
            timed(
                "hwloc-bind",
                with(Command::new("hwloc-bind"), "pu:0 -- true"),
            ),
        ],
    );
    if !Path::new(DUMP).is_file() {
        eprintln!("no large machine is timed: there is no {DUMP}");
        return Ok(());
    }

    let scratch = tempfile::tempdir()?;
    ensure!(
        Command::new("tar")
            .args(["-xzf", DUMP, "-C"])
            .arg(scratch.path())
            .status()?
            .success(),
        "tar cannot unpack {DUMP}"
    );
    let mut simulated = with(pinfold()?, "exec --backend sim -t");
    simulated
        .arg(scratch.path().join("xeon-4s-144c"))
        .args(["--", "true"]);
    report.compare(
        "exec on the simulator, with discovery of xeon-4s-144c",
        [timed(OURS, simulated), numactl()],
    );
    Ok(())
}
