//! Jobs of several users that wait for room in the ledger.

use super::*;
use crate::support::send;

fn queue(place: usize, command: &mut Command) -> Running {
    let waiter = Running::start(command);
    eventually("it waits", || shown(ROOT, "waiting").len() == place);
    waiter
}

#[test]
fn another_users_waiter_under_ctrl_z_holds_up_nobody() {
    let _tidy = Tidy;
    let (holder, _) = start(&mut run(ROOT, "-c 8", STAY));
    let stopped = queue(1, &mut run(ANN, "-q --wait -c 8", SHOW));
    let behind = queue(2, &mut run(BOB, "-q --wait -c 8", SHOW));
    send("STOP", stopped.pid());
    drop(holder);
    assert_eq!(behind.finish().1, "0-15\n");
    send("CONT", stopped.pid());
    assert_eq!(stopped.finish().1, "0-15\n");
}

#[test]
fn a_job_waits_behind_a_partition_and_then_gets_its_cpus() {
    let _tidy = Tidy;
    let (holder, _) = start(&mut run(
        ROOT,
        "--cgroup --partition exclusive --cpu-list 8-15",
        STAY,
    ));
    assert!(
        run(ANN, "-c 8", SHOW)
            .fails(125)
            .contains("holds CPUs 8-15")
    );
    let waiter = queue(1, &mut run(ANN, "-q --wait -c 8", SHOW));
    let limited = "-q --wait -c 8 --cgroup --memory-limit 64M";
    let limited = queue(2, &mut run(ROOT, limited, SHOW));
    send("TERM", holder.pid());
    assert_eq!(waiter.finish().1, "0-15\n");
    assert_eq!(limited.finish().1, "0-15\n");
}

#[test]
fn a_waiter_plans_on_the_machine_as_it_is_when_its_turn_comes() {
    let _tidy = Tidy;
    let (holder, _) = start(&mut run(BOB, "-c 8", STAY));
    let waiter = queue(1, &mut run(ANN, "-q --wait -n 1", SHOW));
    shell(ROOT, &format!("taskset -pc 4-7 {}", waiter.pid())).succeeds();
    drop(holder);
    assert_eq!(waiter.finish().1, "4-7\n");
}
