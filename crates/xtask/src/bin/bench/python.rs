//! `import pinfold` and the first `pin_rank()` of a process, beside one numactl process.
//!
//! It times the package that the `python3` on the path has installed.

use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::Result;

use crate::exec::finish;
use crate::measure::{OURS, Report, Subject};

/// A new interpreter runs `setup`, and says how long `statement` then takes.
fn in_python<'a>(
    name: &'a str,
    setup: &str,
    statement: &str,
    rank: &[(&str, &str)],
) -> Subject<'a> {
    let code = format!(
        "import time; {setup}; start = time.perf_counter_ns(); {statement}; print(time.perf_counter_ns() - start)"
    );
    let mut python = Command::new("python3");
    python.args(["-c", &code]).envs(rank.iter().copied());
    python
        .env_remove("LD_LIBRARY_PATH")
        .stderr(Stdio::inherit());
    let mut once = move || {
        let printed = python.output().expect("python3 starts").stdout;
        let nanoseconds = String::from_utf8_lossy(&printed).trim().parse();
        Duration::from_nanos(nanoseconds.expect("python3 prints a time"))
    };
    Subject::timed(name, move |count| (0..count).map(|_| once()).sum())
}

pub(crate) fn run(report: &mut Report) -> Result<()> {
    let mut probe = Command::new("python3");
    probe.args(["-c", "from pinfold import pin_rank"]);
    if !probe.output().is_ok_and(|probe| probe.status.success()) {
        eprintln!("Python is not timed: run `pip install .` first");
        return Ok(());
    }
    report.compare(
        "import in a new interpreter",
        [
            in_python(OURS, "pass", "import pinfold", &[]),
            in_python("json", "pass", "import json", &[]),
        ],
    );

    let pin = |name, rank| in_python(name, "import pinfold", "pinfold.pin_rank()", rank);
    let rank = [
        ("OMPI_COMM_WORLD_LOCAL_RANK", "0"),
        ("OMPI_COMM_WORLD_LOCAL_SIZE", "2"),
    ];
    let mut numactl = Command::new("numactl");
    numactl
        .args(["-C", "0", "true"])
        .env_remove("LD_LIBRARY_PATH");
    report.compare(
        "the first pin_rank(), and numactl running true",
        [
            pin(OURS, &rank[..]),
            pin("without a launcher", &[]),
            Subject::new("numactl", move || finish(&mut numactl)),
        ],
    );
    Ok(())
}
