//! Tests that need a real kernel with several NUMA nodes, and root. `cargo xtask guest` runs them
//! one at a time; `crates/xtask/src/guest/boots.rs` says which module runs on which machine.

mod agent;
mod audit;
mod backend;
mod devices;
mod discovery;
mod launched;
mod ledger;
mod machine;
mod pool;
mod run;
mod run_cgroup;
#[path = "../cli/support.rs"]
mod support;
mod under_kubelet;
mod under_mpich;
mod under_mpirun;
mod under_slurm;
mod under_systemd;
mod under_torch;

/// These tests change cgroups and take CPUs offline, so none may start on a machine that matters.
#[ctor::ctor(unsafe)]
fn refuse_to_run_outside_the_guest() {
    let read = |path| std::fs::read_to_string(path).unwrap_or_default();
    let in_guest = read("/proc/cmdline")
        .split_whitespace()
        .any(|word| word == "pinfold.guest");
    let only_lists = read("/proc/self/cmdline").split('\0').nth(1) == Some("--list");
    if !in_guest && !only_lists {
        eprintln!("these tests run only in the guest: use `cargo xtask guest`");
        std::process::exit(2);
    }
}
