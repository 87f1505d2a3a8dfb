//! Jobs with `millicpus`. The oracle is Hall's theorem: the pool is large enough unless some jobs
//! together ask for more than 1000 for each CPU that any of them can use.

use pinfold_placement::{Fault, JobSpec, Ledger, LedgerError, check, plan};
use pinfold_topo_model::{CpuId, CpuSet, Topology};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;

use crate::support::{Tally, buses, changed, job, machine, planned, refused, set, shares};

const HOST: &str = "pack:2 numa:1(memory=8GiB) core:2 pu:2";
const NESTED: &[&str] = &["0-7", "0-7", "0-3", "4-7", "0-1", "6"];
const CROSSING: &[&str] = &["0-7", "0-3", "2-5", "3-7", "1,6", "0,2,4"];

fn within(cpus: &str, mut job: JobSpec) -> JobSpec {
    job.within = cpus.parse().ok();
    job
}

type Request = (CpuSet, u32);

fn request(job: &JobSpec) -> Option<Request> {
    let scope = set(&job.within.as_ref()?.to_string());
    Some((scope, job.tasks? * job.millicpus?))
}

fn requests(ledger: &Ledger) -> Vec<Request> {
    let jobs = ledger.shared().values();
    jobs.filter_map(|job| request(&job.grant.plan.job))
        .collect()
}

fn suffices(pool: &CpuSet, requests: &[Request]) -> bool {
    (0..1_u32 << requests.len()).all(|mask| {
        let some = || (0..).zip(requests).filter(|(bit, _)| mask >> bit & 1 == 1);
        let reach: CpuSet = some().map(|(_, (scope, _))| scope).collect();
        some().map(|(_, (_, asked))| asked).sum::<u32>() <= 1000 * (&reach & pool).len() as u32
    })
}

/// Whether a job could be added to a ledger, by trying every set of CPUs.
fn could_fit(host: &Topology, ledger: &Ledger, job: &JobSpec) -> bool {
    let (pool, mut requests) = (host.cpus() - ledger.held_cpus(), requests(ledger));
    if let Some(request) = request(job) {
        requests.push(request);
        return suffices(&pool, &requests);
    }
    let open = &pool & &job.within.as_ref().unwrap().resolve(host).unwrap();
    (0..256).any(|mask| {
        let cpus = CpuSet::from_iter((0..8).filter(|cpu| mask >> cpu & 1 == 1).map(CpuId));
        Some(cpus.len() as u32) == job.cpus
            && cpus.is_subset(&open)
            && suffices(&(&pool - &cpus), &requests)
    })
}

fn run_random_events(scopes: &'static [&'static str]) {
    let event = (0..6_u8, 0..6_u8, select(scopes), 1..4_u32, 1..12_u32);
    let tally = Tally::of(150, vec(event, 1..30), |events, tally| {
        let (host, mut ledger) = (machine(HOST), Ledger::default());
        for (kind, name, scope, count, hundreds) in events {
            let job = match kind {
                1 | 2 => within(scope, JobSpec::tasks(1).cpus(count)),
                _ => within(scope, JobSpec::tasks(count).millicpus(100 * hundreds)),
            };
            let (name, before, mut others) = (name.to_string(), ledger.clone(), ledger.clone());
            let fits = match (others.release(&name), kind) {
                (_, 0) => {
                    ledger = others.clone();
                    None
                }
                (Some(_), _) => Some(ledger.resize(&host, &name, &job).is_ok()),
                (None, _) => Some(ledger.admit(&host, &name, &job).is_ok()),
            };
            if let Some(fits) = fits {
                // With overlapping scopes, the fewest CPUs are a set cover, which the ledger only
                // approximates.
                if scopes == NESTED || job.millicpus.is_some() {
                    prop_assert_eq!(fits, could_fit(&host, &others, &job));
                }
                prop_assert!(fits || ledger == before);
                tally.add_if(!fits && job.millicpus.is_some(), "fractional refused");
                let has_cpus = (&set(scope) - others.held_cpus()).len() >= count as usize;
                tally.add_if(!fits && job.cpus.is_some() && has_cpus, "kept");
            }
            let pool = host.cpus() - ledger.held_cpus();
            prop_assert!(suffices(&pool, &requests(&ledger)));

            ledger.reshare(&host);
            for job in ledger.shared().values() {
                let (plan, cpus) = (&job.grant.plan, &job.scope & &pool);
                prop_assert!(
                    plan.tasks
                        .iter()
                        .all(|task| task.cpus.as_ref() == Some(&cpus))
                );
                prop_assert_eq!(check(&host, &plan.job, plan), Ok(()));
            }
            let mut restored = Ledger::default();
            for name in (0..6).map(|name| name.to_string()) {
                if let Some(grant) = ledger.grant(&name) {
                    restored.restore(&host, &name, grant.clone())?;
                }
            }
            prop_assert_eq!(&restored, &ledger);
            prop_assert_eq!(
                &Ledger::from_json(&serde_json::to_string(&ledger)?)?,
                &ledger
            );
        }
        Ok(())
    });
    tally.assert_has(&["fractional refused", "kept"]);
}

#[test]
fn with_nested_scopes_a_job_fits_just_if_the_pool_stays_large_enough() {
    run_random_events(NESTED);
}

#[test]
fn with_crossing_scopes_the_pool_stays_large_enough() {
    run_random_events(CROSSING);
}

#[test]
fn five_tasks_of_200_fit_one_cpu_and_six_do_not() {
    let host = machine("core:1 pu:1");
    assert_eq!(
        shares(&planned(&host, "tasks=5; millicpus=200")),
        "0 0 0 0 0"
    );
    let refusal = refused(&host, "tasks=6; millicpus=200");
    assert_eq!(
        refusal.reason.to_string(),
        "the job needs 1200 millicpus (6 tasks x 200), and 1000 are left on the 1 CPU of the pool that it can use"
    );
    let suggested = refusal
        .suggestions
        .iter()
        .map(|nearest| (nearest.job.tasks, nearest.job.millicpus));
    assert!(suggested.eq([(Some(6), Some(166)), (Some(5), Some(200))]));
}

#[test]
fn the_check_finds_too_few_cpus_and_tasks_that_differ() {
    let (host, job) = (machine(HOST), job("tasks=2; millicpus=600"));
    let mut plan = plan(&host, &job).unwrap();
    let mut faults = |cpus: [&str; 2]| {
        for (task, cpus) in plan.tasks.iter_mut().zip(cpus) {
            task.cpus = Some(set(cpus));
        }
        check(&host, &job, &plan).unwrap_err().0
    };
    assert!(matches!(
        faults(["0", "0"])[..],
        [Fault::TooFewMillicpus { asked: 1200, .. }]
    ));
    assert!(matches!(
        faults(["0-3", "0"])[..],
        [Fault::NotOnPool { rank: 1, .. }]
    ));
}

#[test]
fn a_refusal_names_the_cpus_that_shared_jobs_keep() {
    let (host, mut ledger) = (machine(HOST), Ledger::default());
    ledger.admit(&host, "a", &job("cores=1")).unwrap();
    ledger.admit(&host, "s", &job("millicpus=2500")).unwrap();
    for size in [4, 7] {
        let refusal = ledger
            .fit(&host, &JobSpec::tasks(1).cpus(size))
            .unwrap_err();
        let said = refusal.to_string();
        assert!(
            said.contains("can use 3 (CPUs 0-1: held by other jobs; CPUs "),
            "{said}"
        );
        assert!(
            said.contains(": kept in the pool for shared jobs)"),
            "{said}"
        );
    }
    assert_eq!(
        ledger.admit(&host, "b", &job("tasks=1")).unwrap().cpus,
        set("2-4")
    );
}

#[test]
fn a_newcomer_that_needs_a_whole_node_gets_the_one_that_can_be_spared() {
    let (host, mut ledger) = (machine(HOST), Ledger::default());
    ledger
        .admit(&host, "s", &job("millicpus=500; within='0'"))
        .unwrap();
    ledger.admit(&host, "t", &job("millicpus=1000")).unwrap();
    let grant = ledger.admit(&host, "a", &job("cpus=4; require_one='numa'"));
    assert_eq!(grant.unwrap().cpus, set("4-7"));
}

#[test]
fn a_moved_job_keeps_its_policy_and_passes_the_checker() {
    for policy in ["bind", "interleave"] {
        let (host, mut ledger) = (machine(HOST), Ledger::default());
        let fractional = job(&format!("tasks=1; millicpus=200; mem_policy='{policy}'"));
        ledger.admit(&host, "s", &fractional).unwrap();
        ledger.admit(&host, "t", &job("tasks=1; cores=2")).unwrap();
        assert_eq!(ledger.reshare(&host), ["s"]);
        let plan = &ledger.grant("s").unwrap().plan;
        assert_eq!(plan.tasks[0].memory.to_string(), format!("{policy}:0-1"));
        check(&host, &plan.job, plan).unwrap();
    }
}

#[test]
fn a_job_in_one_node_takes_the_roomiest_and_stays_there() {
    let (host, mut ledger) = (machine(HOST), Ledger::default());
    let one = |millicpus| job(&format!("millicpus={millicpus}; require_one='numa'"));
    assert_eq!(
        ledger.admit(&host, "s", &one(3000)).unwrap().cpus,
        set("0-3")
    );
    assert_eq!(
        ledger.admit(&host, "t", &one(2000)).unwrap().cpus,
        set("4-7")
    );
    let refusal = ledger.fit(&host, &one(2500)).unwrap_err().to_string();
    assert!(refusal.contains("2000 are left on the 4 CPUs"), "{refusal}");
    ledger.admit(&host, "u", &one(1500)).unwrap();
    ledger.release("s");
    assert_eq!(
        ledger.resize(&host, "t", &one(2400)).unwrap().cpus,
        set("4-7")
    );
    assert!(ledger.reshare(&host).is_empty());
}

#[test]
fn memory_and_gpus_are_counted_and_bound_memory_blocks_nobody() {
    let (host, mut ledger) = (machine(HOST), Ledger::default());
    let bound = job("millicpus=100; memory='12G'; mem_policy='bind'");
    ledger.admit(&host, "s", &bound).unwrap();
    assert!(!ledger.fits(&host, &job("millicpus=100; memory='5G'")));
    assert!(!ledger.fits(&host, &job("cpus=2; memory='5G'")));
    assert!(ledger.fits(&host, &job("cpus=7; memory='4G'")));

    let (host, mut ledger) = (machine("gpu4-switched.json"), Ledger::default());
    let grant = ledger
        .admit(&host, "s", &job("tasks=3; millicpus=100; gpus=1"))
        .unwrap()
        .clone();
    assert_eq!(
        (buses(&grant.plan).split(' ').count(), &*grant.plan.notes),
        (3, &[][..])
    );
    assert_eq!(ledger.free(&host).gpus.len(), 1);
    assert_eq!(
        ledger.restore(&host, "t", grant),
        Err(LedgerError::Overlap("t".into()))
    );
}

#[test]
fn a_grant_that_leaves_the_pool_too_small_is_not_restored() {
    let (host, mut ledger) = (machine(HOST), Ledger::default());
    let grants =
        ["cpus=3", "millicpus=2700"].map(|keys| ledger.fit(&host, &job(keys)).unwrap().grant);
    ledger.admit(&host, "s", &job("millicpus=5500")).unwrap();
    let before = ledger.clone();
    for (grant, lacking) in grants.into_iter().zip([500, 200]) {
        let error = LedgerError::PoolTooSmall("a".into(), lacking);
        assert_eq!(ledger.restore(&host, "a", grant), Err(error));
        assert_eq!(ledger, before);
    }
}

#[test]
fn repairs_give_up_only_as_many_jobs_as_the_smaller_pool_must() {
    let (host, mut ledger) = (machine(HOST), Ledger::default());
    for name in ["s", "t", "u"] {
        ledger.admit(&host, name, &job("millicpus=2500")).unwrap();
    }
    assert!(ledger.repairs(&host).is_empty());
    let smaller = changed(&host, |facts| facts.allowed_cpus = Some(set("0-6")));
    let repairs = ledger.repairs(&smaller);
    let lost = repairs
        .iter()
        .map(|repair| (repair.lost_millicpus, repair.offer.is_ok()));
    assert!(lost.eq([(500, false), (0, true), (0, true)]));
    for repair in repairs {
        assert_eq!(repair.lost_cpus, CpuId(7).into());
        match repair.offer {
            Ok(offer) => assert_eq!(
                ledger.resize(&smaller, &repair.name, &offer.plan.job),
                Ok(&offer)
            ),
            Err(_) => drop(ledger.release(&repair.name)),
        }
    }
    assert!(ledger.repairs(&smaller).is_empty());
}
