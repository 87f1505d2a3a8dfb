//! `pinfold pin` on the processes of several users, in the machine's ledger.

use super::*;

/// Holds 32 MiB of touched memory: `dd` fills its buffer before it writes, and then blocks on the
/// pipe.
const HOLD_32M: &str =
    "dd if=/dev/zero bs=32M count=1 | { head -c1 >/dev/null; echo $$; exec sleep 600; }";

fn sleeper(user: u32) -> (Running, String) {
    start(&mut shell(user, STAY))
}

/// The CPUs of each grant, oldest first.
fn held() -> Vec<Value> {
    let jobs = shown(ROOT, "jobs");
    jobs.iter().map(|job| job["cpus"].clone()).collect()
}

/// The megabytes of anonymous memory that a process has on a node, by the kernel's own count.
fn mib_on(process: &str, node: u32) -> u64 {
    let maps = fs::read_to_string(format!("/proc/{process}/numa_maps")).unwrap();
    let anonymous = maps.lines().filter(|line| !line.contains("file="));
    let pages = anonymous
        .flat_map(|line| line.split(' '))
        .filter_map(|field| {
            field
                .strip_prefix(&format!("N{node}="))?
                .parse::<u64>()
                .ok()
        });
    pages.sum::<u64>() / 256
}

#[test]
fn pages_move_and_the_command_that_audit_suggests_fixes_the_job() {
    let _tidy = Tidy;
    let script = format!("exec taskset -c 0 sh -c '{HOLD_32M}'");
    let (_running, top) = start(&mut shell(ANN, &script));
    let dd = shell(ANN, &format!("pgrep -P {top} -x dd")).succeeds();
    let dd = dd.trim();
    assert!(mib_on(dd, 0) >= 32);

    let pin = |flags| pinfold(ANN, &format!("pin {top} --descendants {flags}")).succeeds();
    let table = pin("--within numa:3");
    assert!(table.contains("MiB on other nodes"), "{table}");
    assert_eq!((cpus_of(dd), mib_on(dd, 3)), (set("12-15"), 0));

    let audit = || pinfold(ANN, &format!("audit {top}"));
    let found = audit().outcome().stdout;
    let line = found.lines().last().unwrap();
    assert_eq!(
        line,
        format!("pinfold pin {top} --within 12-15 --descendants --move-pages")
    );
    pinfold(ANN, line.strip_prefix("pinfold ").unwrap()).succeeds();
    assert!(mib_on(dd, 3) >= 32 && mib_on(dd, 0) == 0);
    audit().succeeds();

    let pinned: Value = pin("--within numa:1 --move-pages --format json")
        .parse()
        .unwrap();
    let processes = pinned["processes"].as_array().unwrap();
    let of_dd = processes.iter().find(|it| it["name"] == "dd").unwrap();
    assert!(of_dd["moved_bytes"].as_u64().unwrap() >= 32 << 20 && mib_on(dd, 1) >= 32);
    shell(ANN, &format!("kill $(pgrep -P {top})")).succeeds();
}

#[test]
fn two_users_keep_apart_and_pin_only_their_own() {
    let _tidy = Tidy;
    let [(_a, a), (_b, b), (_c, c)] = [ANN, ANN, BOB].map(sleeper);
    let pin = |user, words: String| pinfold(user, &format!("pin {words}"));
    // The plan is limited neither by the caller's affinity nor by that of the pinned processes.
    let script = format!("taskset -pc 15 {a} && exec taskset -c 15 $P pin {a} {b} -c 1");
    shell(ANN, &script).succeeds();
    assert_eq!([cpus_of(&a), cpus_of(&b)], [set("0-1"), set("2-3")]);
    pin(BOB, c.clone()).succeeds();
    assert_eq!(cpus_of(&c), set("4-15"));

    let refusal = pin(BOB, format!("{c} {a} -c 1")).fails(1);
    assert!(refusal.contains("is another user's"), "{refusal}");
    // The policy is refused after the grant has been made.
    pin(ANN, format!("{a} {b} --cpu-list 8/9 --mem-policy bind")).fails(1);
    assert_eq!((held(), cpus_of(&c)), (vec!["0-3".into()], set("4-15")));

    pin(ANN, format!("{a} --cpu-list 8")).succeeds();
    assert_eq!(held(), ["8", "2-3"]);
    pin(ROOT, format!("{b} --cpu-list 3")).succeeds();
    assert_eq!(held(), ["8", "3"]);
    let refusal = pin(ROOT, "2".into()).fails(2);
    assert!(refusal.contains("is a kernel thread"), "{refusal}");
}

#[test]
fn a_task_of_a_run_stays_in_its_grant_and_any_process_in_its_cpuset() {
    let _tidy = Tidy;
    let (_job, task) = start(&mut run(ANN, "-c 2 --within 4-7", STAY));
    pinfold(ANN, &format!("pin {task} --cpus 1")).succeeds();
    assert_eq!(cpus_of(&task), set("4"));

    let (job, task) = start(&mut run(ROOT, "--share --cgroup --within 10-13", STAY));
    let script = format!("taskset -pc 10 {task} && exec $P pin {task}");
    shell(ROOT, &script).succeeds();
    assert_eq!(cpus_of(&task), set("10-13"));
    crate::support::send("TERM", job.pid());
    job.finish();
}

#[test]
fn children_that_start_meanwhile_are_caught() {
    let _tidy = Tidy;
    let script = "echo $$; for i in $(seq 60); do sleep 600 & sleep 0.02; done; echo done; wait";
    let (mut running, top) = start(&mut shell(ANN, script));
    pinfold(ANN, &format!("pin {top} --descendants --within 6-7")).succeeds();
    running.lines(1);
    let children = shell(ANN, &format!("pgrep -P {top}")).succeeds();
    let places: Vec<_> = children.lines().map(cpus_of).collect();
    shell(ANN, &format!("kill $(pgrep -P {top})")).succeeds();
    assert_eq!(places, vec![set("6-7"); 60]);
}
