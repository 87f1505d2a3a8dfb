//! The solver against exhaustive search, on small machines that other jobs partly hold.

mod problem;
mod search;

use pinfold_placement::{JobSpec, Ledger, Note, Plan, check};
use pinfold_topo_model::{CpuSet, Level, Topology};
use proptest::option::weighted;
use proptest::prelude::*;
use proptest::sample::select;

use self::problem::Problem;
use self::search::{Cost, least_cost, least_span};
use crate::generate::{Others, Shape, others, shapes};
use crate::support::{Tally, buses, is_cut_off, is_inexact, job, lies_in, shares};

/// A machine of up to four nodes, what others hold of it, and the keys of a job.
fn cases(spills: &'static [&str]) -> impl Strategy<Value = (Shape, Others, String)> {
    let shapes = prop_oneof![4 => shapes([2, 2, 2, 3]), 1 => shapes([1, 4, 2, 2]), 1 => shapes([4, 1, 2, 2]), 1 => shapes([1, 1, 4, 4])];
    let needs = [
        weighted(
            0.55,
            select(
                &[
                    "memory='1G'",
                    "memory='2G'",
                    "memory='3G'",
                    "memory='3G'",
                    "memory='5G'",
                    "memory='9G'",
                ][..],
            ),
        ),
        weighted(
            0.2,
            select(
                &[
                    "huge_memory='256M'",
                    "huge_memory='512M'",
                    "huge_memory='1280M'",
                ][..],
            ),
        ),
        weighted(0.4, select(&["gpus=1", "gpus=1", "gpus=2"][..])),
        weighted(0.25, select(&["nics=1", "nics=1", "nics=1", "nics=2"][..])),
        weighted(0.4, select(spills)),
    ];
    let units = select(&["cores", "cores", "cpus", "cpus", "whole_cores=true; cpus"][..]);
    let size = (select(&[1, 1, 2, 2, 2, 3, 3, 4][..]), units, 2..=9_usize);
    (shapes, others(), size, needs).prop_map(|(mut shape, others, (tasks, unit, tenths), needs)| {
        // Links have an oracle of their own.
        (shape.limit_gib, shape.fabric) = (None, false);
        // Size the job as a fraction of the machine, so that every machine gets some tight fits.
        let level = if unit == "cores" {
            Level::Core
        } else {
            Level::Thread
        };
        let each = (shape.dense().domains(level).len() * tenths / 12 / tasks).clamp(1, 8 - tasks);
        let needs: String = needs
            .iter()
            .flatten()
            .map(|need| format!("; {need}"))
            .collect();
        (
            shape,
            others,
            format!("tasks={tasks}; {unit}={each}{needs}"),
        )
    })
}

/// The plan that the ledger offers, if any. A search that is cut off fails the test, since these
/// machines are too small to excuse one.
fn offer(
    machine: &Topology,
    ledger: &Ledger,
    job: &JobSpec,
) -> Result<Option<Plan>, TestCaseError> {
    match ledger.fit(machine, job) {
        Ok(fit) => {
            prop_assert_eq!(check(machine, job, &fit.grant.plan), Ok(()));
            Ok(Some(fit.grant.plan))
        }
        Err(refusal) if is_cut_off(&refusal) => Err(TestCaseError::fail(refusal.to_string())),
        Err(_) => Ok(None),
    }
}

fn describe(plan: &Plan) -> String {
    format!("CPUs {}, devices {}", shares(plan), buses(plan))
}

#[test]
fn a_job_is_refused_only_if_nothing_fits_and_else_costs_the_least() {
    let cases = cases(&[
        "mem_policy='bind'",
        "mem_policy='prefer'",
        "best_effort=true",
    ]);
    let tally = Tally::of(3000, cases, |(shape, others, keys), tally| {
        let (machine, job) = (shape.dense(), job(&keys));
        if is_inexact(&machine, &job) {
            return Ok(());
        }
        let ledger = others.ledger(&machine);
        let problem = Problem::new(&machine, &ledger, &job, machine.cpus());
        let (span, plan) = (least_span(&problem), offer(&machine, &ledger, &job)?);
        prop_assert_eq!(plan.is_some(), span.is_some(), "planned, and fits");
        let Some((span, plan)) = span.zip(plan) else {
            tally.add("refused");
            return Ok(());
        };
        let (cost, tasks) = (Cost::of(&problem, &plan), problem.tasks());
        prop_assert_eq!(cost.task_span, span, "{}", describe(&plan));
        prop_assert!(
            cost.spilled == 0 || problem.may_spill(),
            "{}",
            describe(&plan)
        );
        tally.add_if(span.nodes > tasks && tasks > 1, "several tasks span nodes");

        // With whole cores, the solver counts the cores outside every L3 and the oracle their
        // threads.
        if job.whole_cores && cost.uncached > 0 {
            return Ok(());
        }
        if span.nodes == tasks && problem.nodes_are_self_contained() {
            let mut least = least_cost(&problem).unwrap();
            if least.task_l3s != tasks || least.uncached > 0 || job.whole_cores {
                least.slowness = cost.slowness;
            } else {
                tally.add_if(least.slowness > 0, "slow cores");
            }
            prop_assert_eq!(cost, least, "{}", describe(&plan));
            tally.add_if(least.spilled > 0, "memory spills");
            tally.add_if(least.far_nics > 0, "far NICs");
            tally.add_if(least.uncached > 0, "cores outside every L3");
            tally.add_if(least.task_l3s > tasks, "tasks span L3s");
        } else if tasks == 1 && !problem.may_spill() && job.nics.is_none() {
            // What a task that spans nodes spills, and how near its NICs are, is only estimated.
            let l3s = |cost: Cost| (cost.uncached, cost.task_l3s);
            let least = least_cost(&problem).unwrap();
            prop_assert_eq!(l3s(cost), l3s(least), "{}", describe(&plan));
            tally.add_if(span.nodes > 1, "one task spans nodes");
        }
        Ok(())
    });
    tally.assert_has(&[
        "refused",
        "several tasks span nodes",
        "one task spans nodes",
        "memory spills",
        "far NICs",
        "cores outside every L3",
        "tasks span L3s",
        "slow cores",
    ]);
}

#[test]
fn a_job_lies_in_one_domain_exactly_if_one_holds_it() {
    let levels = select(&[Level::Package, Level::Numa, Level::L3][..]);
    let cases = (cases(&["mem_policy='bind'"]), levels, any::<bool>());
    let tally = Tally::of(
        1000,
        cases,
        |((shape, others, keys), level, required), tally| {
            let (machine, mut job) = (shape.dense(), job(&keys));
            if is_inexact(&machine, &job) || machine.domains(level).is_empty() {
                return Ok(());
            }
            *(if required {
                &mut job.require_one
            } else {
                &mut job.prefer_one
            }) = Some(level);
            let ledger = others.ledger(&machine);
            let problem = |region: &CpuSet| Problem::new(&machine, &ledger, &job, region);
            let domains = || machine.domains(level).iter().map(|domain| &domain.cpus);
            let whole = problem(machine.cpus());
            let (in_one, anywhere) = (
                domains()
                    .filter_map(|cpus| least_span(&problem(cpus)))
                    .min(),
                least_span(&whole),
            );
            let span = in_one.or(anywhere.filter(|_| !required));
            tally.add_if(
                in_one.is_some() && domains().count() > 1,
                "one of several domains",
            );
            tally.add_if(
                in_one.is_none() && anywhere.is_some(),
                if required {
                    "refused"
                } else {
                    "goes on without"
                },
            );

            let plan = offer(&machine, &ledger, &job)?;
            prop_assert_eq!(plan.is_some(), span.is_some(), "planned, and fits");
            let Some(plan) = plan else { return Ok(()) };
            prop_assert_eq!(
                Some(Cost::of(&whole, &plan).task_span),
                span,
                "{}",
                describe(&plan)
            );
            prop_assert_eq!(
                plan.notes.contains(&Note::NotInOne { level }),
                in_one.is_none()
            );
            let inside = domains().any(|domain| lies_in(&machine, &plan, domain));
            prop_assert_eq!(inside, in_one.is_some(), "{}", describe(&plan));
            Ok(())
        },
    );
    tally.assert_has(&["one of several domains", "refused", "goes on without"]);
}
