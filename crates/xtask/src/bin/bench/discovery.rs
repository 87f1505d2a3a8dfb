//! Reading a machine, beside libhwloc. Both sides open their files anew each time, leave out
//! devices, keep what the cgroup forbids, and free the result.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Result, ensure};
use pinfold::{Devices, Level};

use crate::hwloc;
use crate::measure::{OURS, Report, Subject};

const MACHINES: &str = "../shared/machines";
const DUMPS: [&str; 3] = ["power7-256c", "xeon-4s-144c", "kunpeng920-128c"];
const EXPORTS: [&str; 2] = ["genoa-384c", "uv-24s-384c"];

pub(crate) fn run(report: &mut Report) -> Result<()> {
    // hwloc loads its plugins whenever its first topology is made; that is not what is compared.
    let _plugins = hwloc::Topology::synthetic("pu:1")?;
    let root = Path::new("/");
    compare(report, "discover this machine", root, || {
        hwloc::Topology::sysfs(root)
    })?;
    if !Path::new(MACHINES).is_dir() {
        eprintln!("no dumps of real machines are timed: they are not in {MACHINES}");
        return Ok(());
    }

    let scratch = tempfile::tempdir()?;
    for name in DUMPS {
        let mut tar = Command::new("tar");
        tar.args(["-xzf", &format!("{MACHINES}/sysfs/{name}.tar.gz"), "-C"])
            .arg(scratch.path());
        ensure!(tar.status()?.success(), "tar cannot unpack {name}");
        let root = scratch.path().join(name);
        compare(report, &format!("discover {name}"), &root, || {
            hwloc::Topology::sysfs(&root)
        })?;
    }
    for name in EXPORTS {
        // hwloc 2.9 refuses version 3 by its number alone: without devices, the format is the same.
        let xml = fs::read_to_string(format!("{MACHINES}/xml/{name}.xml"))?;
        let file = scratch.path().join(format!("{name}.xml"));
        fs::write(
            &file,
            xml.replacen(r#"version="3.0""#, r#"version="2.0""#, 1),
        )?;
        compare(report, &format!("read XML of {name}"), &file, || {
            hwloc::Topology::xml(&file)
        })?;
    }
    Ok(())
}

fn compare(
    report: &mut Report,
    case: &str,
    source: &Path,
    peer: impl Fn() -> Result<hwloc::Topology>,
) -> Result<()> {
    let ours = || pinfold::load(source, Devices::Skip);
    let (our_machine, their_machine) = (ours()?, peer()?);
    for (level, name) in [
        (Level::Thread, c"pu"),
        (Level::Core, c"core"),
        (Level::L2, c"l2"),
        (Level::L3, c"l3"),
        (Level::Package, c"package"),
    ] {
        ensure!(
            our_machine.domains(level).len() == their_machine.count(name),
            "{case}: the two disagree on {level}"
        );
    }
    report.compare(
        case,
        [Subject::new(OURS, ours), Subject::new("hwloc", peer)],
    );
    Ok(())
}
