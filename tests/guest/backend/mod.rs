//! The Linux backend and the cgroup hierarchy, on a real kernel.

mod contract;
mod differential;
mod hotplug;
mod node;
mod noprefix;
mod pages;
mod stress;
mod systemd;
mod v2;

use std::path::{Path, PathBuf};
use std::process::Command;
use std::str::FromStr;
use std::sync::Arc;
use std::{env, fs, thread};

use pinfold::Linux;
use pinfold::cgroup::{Hierarchy, Limits};
use pinfold::kernel::Region;

const ROLE: &str = "PINFOLD_TEST_ROLE";

fn set<T: FromStr<Err: std::fmt::Debug>>(list: &str) -> T {
    list.parse().unwrap()
}

fn limits(cpus: &str, nodes: &str) -> Limits {
    Limits::new(set(cpus), set(nodes))
}

fn hierarchy() -> Hierarchy {
    Hierarchy::find(Arc::new(Linux::new())).unwrap()
}

pub(crate) fn is_v2() -> bool {
    Path::new("/sys/fs/cgroup/cgroup.controllers").exists()
}

fn cpuset_root() -> PathBuf {
    if is_v2() {
        "/sys/fs/cgroup"
    } else {
        "/sys/fs/cgroup/cpuset"
    }
    .into()
}

fn command(words: &[&str]) -> Command {
    let mut command = Command::new(words[0]);
    command.args(&words[1..]);
    command
}

/// A command that runs the current test in another process, under `wrapper`. [`role`] returns
/// `role` there.
pub(crate) fn rerun(wrapper: &[&str], role: &str) -> Command {
    let (binary, test) = (env::current_exe().unwrap(), thread::current());
    let own = [
        binary.to_str().unwrap(),
        "--exact",
        test.name().unwrap(),
        "--nocapture",
    ];
    let mut command = command(&[wrapper, &own].concat());
    command.env(ROLE, role);
    command
}

pub(crate) fn role() -> Option<String> {
    env::var(ROLE).ok()
}

/// Runs a [`rerun`], and asserts that it passed.
fn passes(mut rerun: Command) {
    let output = rerun.output().unwrap();
    let (out, err) = (
        String::from_utf8_lossy(&output.stdout),
        String::from_utf8_lossy(&output.stderr),
    );
    assert!(out.contains("1 passed"), "{out}{err}");
}

/// Memory that nothing has touched, and a part of it that starts a huge page.
fn untouched(len: usize) -> (Vec<u8>, Region) {
    let block = Vec::<u8>::with_capacity(len + (64 << 20));
    let region = Region::new(
        (block.as_ptr().addr() + (2 << 20)).next_multiple_of(2 << 20),
        len,
    );
    (block, region)
}

/// A value in `/proc` or `/sys` that is set for as long as this lives.
struct KernelSetting(&'static str, &'static str);

impl KernelSetting {
    fn new(file: &'static str, value: &str, afterwards: &'static str) -> Self {
        fs::write(file, value).unwrap();
        Self(file, afterwards)
    }
}

impl Drop for KernelSetting {
    fn drop(&mut self) {
        fs::write(self.0, self.1).unwrap();
    }
}
