//! Running a benchmark in the guest, for what needs cgroups or several nodes.

use std::process::{Command, Stdio};
use std::{env, fs};

use anyhow::{Result, ensure};

pub(crate) fn is_inside() -> Result<bool> {
    let words = fs::read_to_string("/proc/cmdline")?;
    Ok(words.split_whitespace().any(|word| word == "pinfold.guest"))
}

/// What this program prints there. The guest's shell reads `arguments`.
pub(crate) fn benchmark(boot: &str, arguments: &str) -> Result<String> {
    let program = env::current_exe()?.display().to_string();
    let line = format!("'{}' {arguments}", program.replace('\'', r"'\''"));
    let output = Command::new(env::var_os("CARGO").unwrap_or_else(|| "cargo".into()))
        .args(["xtask", "guest", "--no-build", "--boot", boot, "--shell"])
        .arg(line)
        .stderr(Stdio::inherit())
        .output()?;
    let log = String::from_utf8_lossy(&output.stdout);
    ensure!(output.status.success(), "the guest failed: {log}");
    Ok(log.into_owned())
}
