//! Gangs over partly used hosts, against brute force.

use std::collections::BTreeSet;

use pinfold_placement::{
    Cluster, Fleet, GangError, Host, JobSpec, Ledger, LedgerError, check, plan,
};
use pinfold_topo_model::Topology;
use proptest::collection::vec;
use proptest::option::weighted;
use proptest::prelude::*;
use proptest::sample::select;

use crate::generate::{Others, Shape, cluster_jobs, jobs, others, shapes};
use crate::support::{Tally, changed, job, machine, set};

/// A host's machine, rack, slots and jobs, and the millicpus of one more job.
type HostCase = (usize, Option<u8>, Option<u32>, Others, Option<u32>);

fn fleets() -> impl Strategy<Value = ([Shape; 2], Vec<HostCase>)> {
    let shape = || shapes([2, 2, 1, 3]);
    let host = (
        0..2_usize,
        weighted(0.85, 0..3_u8),
        weighted(0.15, 0..4_u32),
        others(),
        weighted(0.3, 100..2500_u32),
    );
    ([shape(), shape()], vec(host, 2..=6))
}

/// The fleet, and the same with idle hosts.
fn build((shapes, hosts): ([Shape; 2], Vec<HostCase>)) -> [Fleet; 2] {
    let (machines, mut fleets) = (shapes.map(|shape| shape.dense()), <[Fleet; 2]>::default());
    for (index, (machine, rack, slots, others, millicpus)) in hosts.into_iter().enumerate() {
        let (mut host, machine) = (Host::new(format!("n{index}")), &machines[machine]);
        host.slots = slots;
        host.labels
            .extend(rack.map(|rack| ("rack".to_owned(), rack.to_string())));
        let mut ledger = others.ledger(machine);
        if let Some(job) = millicpus.map(|count| JobSpec::tasks(1).millicpus(count)) {
            _ = ledger.admit(machine, "shared", &job);
        }
        fleets[0].insert(host.clone(), machine.clone(), ledger);
        fleets[1].insert(host, machine.clone(), Ledger::default());
    }
    fleets
}

/// Racks, hosts, free GPUs and free millicpus. Less is better.
fn rate(fleet: &Fleet, job: &JobSpec, hosts: &[&Host]) -> (usize, usize, usize, i64) {
    let free = Vec::from_iter(hosts.iter().map(|host| {
        let (machine, ledger) = fleet.get(&host.name).unwrap();
        ledger.free(machine)
    }));
    let millicpus: i64 = free.iter().map(|free| free.millicpus as i64).sum();
    let asks = [job.cores, job.cpus, job.millicpus, job.gpus, job.nics];
    let takes_all = asks == [None; 5] && job.cpu_list.is_empty();
    (
        BTreeSet::from_iter(hosts.iter().map(|host| host.labels.get("rack"))).len(),
        hosts.len(),
        free.iter().map(|free| free.gpus.len()).sum(),
        if takes_all { -millicpus } else { millicpus },
    )
}

fn rate_choice(fleet: &Fleet, job: &JobSpec) -> Option<(usize, usize, usize, i64)> {
    let names = fleet.fit(job).ok()?.plan.hosts;
    let chosen = fleet.hosts().filter(|host| names.contains(&host.name));
    Some(rate(fleet, job, &Vec::from_iter(chosen)))
}

fn takes(fleet: &Fleet, host: &Host, job: &JobSpec, tasks: u32) -> bool {
    let (machine, ledger) = fleet.get(&host.name).unwrap();
    let mut job = job.clone();
    job.tasks = Some(tasks);
    tasks == 0 || ledger.fits(machine, &job)
}

/// Mostly jobs that fit, and some with any options.
fn tasks() -> impl Strategy<Value = String> {
    let plain = select(
        &[
            "cpus=1",
            "cores=1",
            "cores=2",
            "cpus=2; memory='2G'",
            "cores=1; memory='3G'",
            "cpus=1; gpus=1",
            "cpus=1; nics=1",
            "millicpus=700",
            "cpus=2; require_one='numa'",
        ][..],
    );
    prop_oneof![2 => plain.prop_map(str::to_owned), 1 => jobs()]
}

#[test]
fn no_set_of_hosts_is_better_for_a_number_of_tasks() {
    let cases = (fleets(), tasks(), 1..14_u32, weighted(0.5, 1..5_u32));
    let tally = Tally::of(300, cases, |(case, keys, tasks, limit), tally| {
        let ([fleet, _], mut job) = (build(case), job(&keys));
        let mut rooms = Vec::new();
        for host in fleet.hosts() {
            let most = limit.or(host.slots.filter(|_| !job.oversubscribe));
            let counts = 1..=most.unwrap_or(tasks).min(tasks);
            let fits = Vec::from_iter(counts.map(|count| takes(&fleet, host, &job, count)));
            // With arenas, more tasks can fit where fewer do not. Gangs and `plan` both ignore
            // that.
            if !fits.iter().rev().is_sorted() {
                return Ok(());
            }
            rooms.push((host, fits.iter().filter(|&&fits| fits).count() as u32));
        }
        (job.tasks, job.tasks_per_host) = (Some(tasks), limit.into_iter().collect());
        let rated = (0..1 << rooms.len()).filter_map(|mask: u32| {
            let chosen = (0..).zip(&rooms).filter(|(bit, _)| mask >> bit & 1 == 1);
            let (hosts, rooms): (Vec<_>, Vec<u32>) = chosen.map(|(_, &chosen)| chosen).unzip();
            (rooms.iter().sum::<u32>() >= tasks).then(|| rate(&fleet, &job, &hosts))
        });
        let best = rated.min();
        prop_assert_eq!(rate_choice(&fleet, &job), best);
        if let Err(GangError::TooLittleRoom {
            room, busy: true, ..
        }) = fleet.fit(&job)
        {
            let exact: u32 = rooms.iter().map(|&(_, room)| room).sum();
            prop_assert!((exact.into()..tasks.into()).contains(&room));
        }
        tally.add(
            best.map_or("none", |(racks, hosts, ..)| match (racks, hosts) {
                (1, 1) => "one host",
                (1, _) => "one rack",
                _ => "several racks",
            }),
        );
        Ok(())
    });
    tally.assert_has(&["none", "one host", "one rack", "several racks"]);
}

#[test]
fn no_hosts_are_better_for_a_list_of_counts() {
    let lists: &[(&str, &[u32])] = &[
        ("tasks_per_host='2*3'", &[2, 2, 2]),
        ("tasks_per_host='1,3'", &[1, 3]),
        ("tasks_per_host='4,0,1'", &[4, 0, 1]),
        ("tasks_per_host='1,2,3'", &[1, 2, 3]),
        ("tasks=6; tasks_per_host='1,3'", &[1, 2, 1, 2]),
        ("tasks=4; host_order='1,0,0'", &[2, 2]),
        ("host_order='2,0,0,1'", &[2, 1, 1]),
    ];
    let tally = Tally::of(
        200,
        (fleets(), tasks(), select(lists)),
        |(case, keys, (list, counts)), tally| {
            let ([fleet, _], each, list) = (build(case), job(&keys), job(list));
            let mut job = each.clone();
            (job.tasks, job.tasks_per_host, job.host_order) =
                (list.tasks, list.tasks_per_host, list.host_order);
            let mut ways: Vec<Vec<&Host>> = vec![Vec::new()];
            for &count in counts {
                let able = Vec::from_iter(
                    fleet
                        .hosts()
                        .filter(|host| takes(&fleet, host, &each, count)),
                );
                let longer = ways.iter().flat_map(|way| {
                    let others = able.iter().filter(|host| !way.contains(host));
                    others.map(|&host| [&way[..], &[host]].concat())
                });
                ways = longer.collect();
            }
            let best = ways.iter().map(|way| rate(&fleet, &job, way)).min();
            prop_assert_eq!(rate_choice(&fleet, &job), best);
            if let Ok(gang) = fleet.fit(&job) {
                let on = |host| {
                    gang.plan
                        .tasks
                        .iter()
                        .filter(|task| task.host == host)
                        .count() as u32
                };
                prop_assert_eq!(Vec::from_iter((0..counts.len() as u32).map(on)), counts);
            }
            tally.add(best.map_or("none", |(racks, ..)| {
                ["one rack", "several racks"][usize::from(racks > 1)]
            }));
            Ok(())
        },
    );
    tally.assert_has(&["none", "one rack", "several racks"]);
}

#[test]
fn a_gang_is_valid_and_in_all_of_its_ledgers_or_in_none() {
    let plain = (
        tasks(),
        1..12_u32,
        select(&["block", "cyclic", "plane=2"][..]),
    );
    let plain = plain.prop_map(|(keys, tasks, order)| {
        let mut job = job(&keys);
        (job.tasks, job.host_order) = (Some(tasks), order.parse().unwrap());
        job
    });
    let any = prop_oneof![plain, cluster_jobs().prop_map(|keys| job(&keys))];
    let tally = Tally::of(400, (fleets(), any), |(case, job), tally| {
        let [before, idle] = build(case);
        let mut fleet = before.clone();
        let outcome = fleet.admit("gang", &job);
        prop_assert_eq!(&outcome, &before.fit(&job));
        let gang = match outcome {
            Ok(gang) => gang,
            Err(error) => {
                prop_assert_eq!(&fleet, &before);
                prop_assert_eq!(error.is_busy(), idle.fit(&job).is_ok());
                tally.add(if error.is_busy() { "busy" } else { "never" });
                return Ok(());
            }
        };
        tally.add_if(gang.grants.len() > 1, "several hosts");
        let cluster = fleet.cluster(&gang.plan.hosts)?;
        prop_assert_eq!(check(&cluster, &gang.plan.job, &gang.plan), Ok(()));
        for Host { name, .. } in before.hosts() {
            let (machine, ledger) = before.get(name).unwrap();
            let mut agent = ledger.clone();
            if let Some(grant) = gang.grants.get(name) {
                agent.restore(machine, "gang", grant.clone())?;
                let own = gang
                    .plan
                    .tasks
                    .iter()
                    .filter(|task| gang.plan.hosts[task.host as usize] == *name);
                prop_assert!(own.eq(&grant.plan.tasks));
                prop_assert_eq!(grant.plan.job_tasks() as usize, gang.plan.tasks.len());
                let host = grant.plan.tasks[0].host;
                prop_assert_eq!(grant.plan.layout(host), gang.plan.layout(host));
                prop_assert_eq!(check(machine, &grant.plan.job, &grant.plan), Ok(()));
            }
            prop_assert_eq!(&agent, fleet.get(name).unwrap().1);
        }
        prop_assert_eq!(
            fleet.admit("gang", &job),
            Err(GangError::NameTaken("gang".into()))
        );
        prop_assert_eq!(
            &serde_json::from_str::<Fleet>(&serde_json::to_string(&fleet)?)?,
            &fleet
        );
        prop_assert_eq!(fleet.release("gang"), gang.grants);
        prop_assert_eq!(fleet, before);
        Ok(())
    });
    tally.assert_has(&["busy", "never", "several hosts"]);
}

fn idle(machine: &Topology, hosts: u32) -> (Cluster, Fleet) {
    let cluster = Cluster::new(vec![machine.clone()], Host::numbered(hosts).unwrap()).unwrap();
    let fleet = Fleet::from(&cluster);
    (cluster, fleet)
}

#[test]
fn on_just_enough_idle_hosts_ranks_are_those_of_a_plan() {
    let (cluster, fleet) = idle(&machine("pack:2 core:2 pu:1"), 3);
    for keys in [
        "tasks=10",
        "tasks=10; host_order='cyclic'",
        "tasks=9; host_order='plane=2'",
        "tasks=5; tasks_per_host='2'",
        "tasks=5; tasks_per_host='1,3'; host_order='cyclic'",
        "tasks_per_host='3,1,2'",
        "tasks=7; host_order='2,0,1,1'",
    ] {
        let job = job(&format!("cores=1; {keys}"));
        let places = |plan: pinfold_placement::Plan| {
            Vec::from_iter(
                plan.tasks
                    .iter()
                    .map(|task| (task.rank, task.host, task.local_rank)),
            )
        };
        assert_eq!(
            places(fleet.fit(&job).unwrap().plan),
            places(plan(&cluster, &job).unwrap()),
            "{keys}"
        );
    }
}

#[test]
fn the_only_hosts_that_fit_are_found_although_most_bounds_are_too_high() {
    // A task with one CPU reaches only one node's memory, but the bound adds up both nodes.
    let host = machine("numa:2(memory=4GiB) core:2 pu:1");
    let mut fleet = Fleet::default();
    for index in 0..60 {
        let (mut named, mut ledger) = (Host::new(format!("n{index}")), Ledger::default());
        named.labels.insert("rack".into(), (index / 3).to_string());
        if index < 57 {
            for (name, cpu) in [("a", 0), ("b", 2)] {
                ledger
                    .admit(
                        &host,
                        name,
                        &job(&format!("cpu_list=['{cpu}']; memory='2G'")),
                    )
                    .unwrap();
            }
        }
        fleet.insert(named, host.clone(), ledger);
    }
    let gang = fleet
        .fit(&job("tasks=3; tasks_per_host='1'; cpus=1; memory='3G'"))
        .unwrap();
    assert_eq!(gang.plan.hosts, ["n57", "n58", "n59"]);
}

#[test]
fn a_refusal_has_numbers_and_says_whether_waiting_helps() {
    let (_, mut fleet) = idle(&machine("core:4 pu:1"), 2);
    fleet.admit("a", &job("cores=3")).unwrap();
    let refusal = |keys| fleet.fit(&job(keys)).unwrap_err().to_string();
    assert_eq!(
        refusal("tasks=4; cores=2"),
        "the job has 4 tasks, and the hosts have room for at most 2 until other jobs end; for one more on n1, \
         the job needs 6 whole cores (3 tasks x 2) and can use 4"
    );
    assert_eq!(
        refusal("tasks_per_host='2*2'; cores=3"),
        "the job needs 2 hosts, and at most 0 can take their tasks even when idle; for one more on n0, \
         the job needs 6 whole cores (2 tasks x 3) and can use 4"
    );
    assert_eq!(
        refusal("host_order='4000000000'"),
        "the job needs 4000000001 hosts, and at most 2 can take their tasks even when idle"
    );
    assert!(matches!(
        Fleet::default().fit(&job("tasks=1")),
        Err(GangError::TooLittleRoom {
            room: 0,
            busy: false,
            ..
        })
    ));
}

#[test]
fn a_part_keeps_its_ranks_through_a_resize_and_a_repair() {
    let host = machine("core:8 pu:1");
    let (_, mut fleet) = idle(&host, 3);
    assert!(fleet.remove("n0").is_some());
    let cyclic = job("tasks=4; tasks_per_host='2'; host_order='cyclic'; cores=2");
    let mut job = fleet.admit("a", &cyclic).unwrap().grants["n2"]
        .plan
        .job
        .clone();
    let (_, ledger) = fleet.get_mut("n2").unwrap();
    job.cores = Some(3);
    let grown = ledger.resize(&host, "a", &job).unwrap().clone();
    let smaller = changed(&host, |facts| facts.allowed_cpus = Some(set("1-7")));
    let repaired = ledger.repairs(&smaller).remove(0).offer.unwrap();
    for grant in [grown, repaired] {
        let places = grant.plan.tasks.iter().map(|task| (task.rank, task.host));
        assert!(places.eq([(1, 1), (3, 1)]));
        assert_eq!((grant.plan.job_tasks(), grant.cpus.len()), (4, 6));
    }
    job.tasks = Some(1);
    assert!(matches!(
        ledger.resize(&host, "a", &job),
        Err(LedgerError::Refused(_))
    ));
}

#[test]
fn equal_machines_keep_their_own_free_huge_pages() {
    let mut fleet = Fleet::default();
    for (name, free) in [("used", 0), ("free", 8)] {
        let machine: pinfold::Topology = "numa:1(memory=1GiB) core:2 pu:1".parse().unwrap();
        let mut facts = machine.description();
        facts.nodes[0].huge_pages = vec![pinfold::machine::HugePages {
            page_bytes: 2 << 20,
            total: 8,
            free,
        }];
        fleet.insert(
            Host::new(name),
            pinfold::Topology::new(facts).unwrap(),
            Ledger::default(),
        );
    }
    let gang = fleet
        .fit(&job("tasks=1; cores=1; huge_memory='8M'"))
        .unwrap();
    assert_eq!(gang.plan.hosts, ["free"]);
}
