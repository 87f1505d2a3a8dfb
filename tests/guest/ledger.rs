//! Independent runs through the default ledger file, which only the guest's tests may touch.

use std::process::Command;

use pinfold::CpuSet;

use crate::support::{Finish, Running, eventually, pinfold, within};

const SHOW: &str = "grep Cpus_allowed_list /proc/self/status | cut -f2";

fn by_default(args: &str) -> Command {
    let mut command = pinfold(args.split(' '));
    command.env_remove("PINFOLD_LEDGER");
    command
}

fn run(flags: &str, script: &str) -> Command {
    let mut command = by_default(&format!("run {flags} -- sh -c"));
    command.arg(script);
    command
}

fn hold(command: &mut Command) -> (Running, CpuSet) {
    let mut running = Running::start(command);
    let cpus = running.lines(1)[0].parse().unwrap();
    (running, cpus)
}

#[test]
fn runs_stay_apart_across_pid_namespaces_and_the_killed_are_reclaimed() {
    let stay = format!("{SHOW}; exec sleep 600");
    let (first, package) = hold(&mut run("-c 4", &stay));
    let unshared = "set -- unshare --pid --fork --mount-proc --kill-child \"$@\"";
    let (second, node) = hold(&mut within(unshared, &run("-c 2", &stay)));
    assert_eq!((package.len(), node.len()), (8, 4));
    assert!(package.is_disjoint(&node));

    let rest: CpuSet = run("-n 1", SHOW).succeeds().parse().unwrap();
    assert_eq!(
        rest,
        &"0-15".parse::<CpuSet>().unwrap() - &(&package | &node)
    );
    let refusal = run("-c 3", SHOW).fails(125);
    for held in [package, node] {
        assert!(refusal.contains(&format!("holds CPUs {held}")), "{refusal}");
    }

    drop((first, second));
    eventually("the ledger is empty", || {
        by_default("ledger show").succeeds() == "no job holds anything\n"
    });
    assert_eq!(run("-c 8", SHOW).succeeds(), "0-15\n");
}
