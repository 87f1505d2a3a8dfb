//! Finds the launcher's own process on this host.

use std::fs;
use std::io::ErrorKind;

use pinfold_backend::Pid;
use pinfold_launchers::{Launcher, Rank};

/// The nearest ancestor that is not itself this rank, as a wrapper script is.
pub(super) fn launcher_of(rank: &Rank) -> Option<Pid> {
    let mark = format!(
        "{}={}",
        rank.launcher.local_rank_variable(),
        rank.local_rank
    );
    let is_this_rank = |variables: &[u8]| {
        let mut variables = variables.split(|&byte| byte == 0);
        // A job script may have given torchrun itself a LOCAL_RANK.
        let by_torchrun = |variable: &[u8]| variable.starts_with(b"TORCHELASTIC_RUN_ID=");
        variables
            .clone()
            .any(|variable| variable == mark.as_bytes())
            && (rank.launcher != Launcher::Torchrun || variables.any(by_torchrun))
    };
    let mut process = parent();
    loop {
        match fs::read(format!("/proc/{process}/environ")) {
            Ok(variables) if is_this_rank(&variables) => {}
            // Process 0, which stands for a parent outside a container, is not found.
            Err(error) if error.kind() != ErrorKind::PermissionDenied => return None,
            _ => return Some(Pid(process)),
        }
        let status = fs::read_to_string(format!("/proc/{process}/status")).ok()?;
        process = status
            .lines()
            .find_map(|line| line.strip_prefix("PPid:"))?
            .trim()
            .parse()
            .ok()?;
    }
}

fn parent() -> u32 {
    #[cfg(unix)]
    return std::os::unix::process::parent_id();
    #[cfg(not(unix))]
    0
}
