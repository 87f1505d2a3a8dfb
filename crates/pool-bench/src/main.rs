//! The pool beside other allocators: `cargo xtask bench pool`. It is a package of its own, so that
//! it builds quickly and in the profile that users have.
//!
//! Each argument but `--json` keeps only the cases whose names contain it.

mod allocators;
#[allow(dead_code, reason = "the other benchmarks use the rest")]
#[path = "../../xtask/src/bin/bench/measure.rs"]
mod measure;
mod work;

use std::alloc::Layout;
use std::process::Command;
use std::sync::Arc;
use std::sync::mpsc::channel;
use std::thread::{self, Scope};
use std::time::{Duration, Instant};
use std::{env, fmt, hint, panic};

use anyhow::{Context, Result};
use pinfold_arena::Pool;
use pinfold_arena::allocator_api2::alloc::Allocator;
use pinfold_backend::{Backend, Child, Place, Placement, Signal};
use pinfold_os_linux::Linux;
use pinfold_placement::{ArenaScope, ArenaSpec, ByteSize};
use pinfold_topo_model::{CpuId, Devices, Level};

use crate::allocators::Malloc;
use crate::measure::{OURS, Report, Subject, medians_in_turns_of};
use crate::work::{LARGE, Load, SMALL, Work};

/// Makes this program a busy process.
const SPIN: &str = "--spin";
/// Where threads wait for a CPU, a turn must span many time slices or it times the scheduler.
const CROWDED_TURN: Duration = Duration::from_millis(40);
/// Single turns differ by up to a factor of two, so the median of a few rounds is mostly noise.
const ROUNDS: usize = 21;

#[derive(Clone, Copy)]
struct Case {
    load: Load,
    /// The threads that allocate.
    threads: usize,
    arenas: Arenas,
    busy: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Arenas {
    PerNode,
    /// The pool then asks for the CPU, as it does on a machine with several nodes.
    PerCore,
    /// One for each core, of which the first CPU's is full. Every block spills.
    FirstFull,
}

fn cases(can_spill: bool) -> Vec<Case> {
    use Arenas::{FirstFull, PerCore, PerNode};

    let loads = [
        Load::Churn(SMALL),
        Load::Relay(SMALL),
        Load::Churn(LARGE),
        Load::Relay(LARGE),
        Load::Json,
    ];
    let shapes = [(1, PerNode), (2, PerNode), (8, PerNode), (2, PerCore)];
    let mut cases = Vec::new();
    for busy in [false, true] {
        for load in loads {
            cases.extend(shapes.map(|(threads, arenas)| Case {
                load,
                threads,
                arenas,
                busy,
            }));
        }
        cases.extend(can_spill.then_some(Case {
            load: Load::Churn(SMALL),
            threads: 1,
            arenas: FirstFull,
            busy,
        }));
    }
    cases
}

/// Leaks untouched blocks on `cpu` until one spills. Returns false if the pool has only one arena.
fn fill_home_arena(pool: &Pool, cpu: CpuId) -> Result<bool> {
    let fill = || {
        Linux::new().place_thread(Placement::new().cpus(cpu.into()))?;
        let page = Layout::from_size_align(4096, 4096)?;
        let mut blocks = std::iter::from_fn(|| pool.allocate(page).ok());
        let mut arena_of_next = || pool.arena_of(blocks.next()?.cast::<u8>().as_ptr());
        let home = arena_of_next();
        Ok(std::iter::from_fn(arena_of_next).any(|arena| Some(arena) != home))
    };
    thread::scope(|scope| scope.spawn(fill).join()).unwrap_or_else(|bug| panic::resume_unwind(bug))
}

fn main() -> Result<()> {
    let (flags, words): (Vec<_>, Vec<_>) =
        env::args().skip(1).partition(|arg| arg.starts_with("--"));
    if flags == [SPIN] {
        loop {
            hint::spin_loop();
        }
    }
    let mut report = Report::new(flags == ["--json"]);
    let machine = Linux::new().topology(Devices::Skip)?;
    let cpus: Vec<CpuId> = machine.inherited_cpus().iter().collect();
    let pool = |per| {
        Pool::new(
            Arc::new(Linux::new()),
            ArenaSpec::new(ByteSize::gib(1)).per(per),
        )
    };
    let per_core = || pool(ArenaScope::Group(Level::Core));
    let (whole, split, spilling) = (pool(ArenaScope::Node)?, per_core()?, per_core()?);
    let can_spill = fill_home_arena(&spilling, cpus[0])?;
    let node = whole.nodes().first().context("the pool has no node")?;
    let ours = [
        Malloc::pool::<0>(whole)?,
        Malloc::pool::<1>(split)?,
        Malloc::pool::<2>(spilling)?,
    ];
    let peers = [
        ("mimalloc", Malloc::mimalloc()?),
        ("jemalloc", Malloc::jemalloc()?),
        ("glibc", Malloc::glibc()),
        ("memkind", Malloc::memkind()?),
        ("numa_alloc_onnode", Malloc::on_node(node.0.try_into()?)?),
    ];

    let mut quiet = Vec::new();
    for case in cases(can_spill) {
        let name = case.to_string();
        if !words.iter().all(|word| name.contains(word)) {
            continue;
        }
        // A mapping for each string of a document would take minutes.
        let peers = &peers[..peers.len() - usize::from(matches!(case.load, Load::Json))];
        let subjects = [&[(OURS, ours[case.arenas as usize])], peers].concat();
        let times = case.time(&subjects, &cpus)?;
        report.record(&name, &times);
        quiet.extend((!case.busy).then_some(times));
    }
    if let Some(shared) = quiet.iter().map(Vec::len).min() {
        let mean = |subject: usize| {
            let logs: f64 = quiet.iter().map(|times| times[subject].1.ln()).sum();
            (quiet[0][subject].0, (logs / quiet.len() as f64).exp())
        };
        report.record(
            "pool, geometric mean",
            &Vec::from_iter((0..shared).map(mean)),
        );
    }
    report.finish()
}

fn spin_on(cpu: CpuId) -> Result<Child> {
    let mut command = Command::new(env::current_exe()?);
    command.arg(SPIN);
    let placement = Placement::new().cpus(cpu.into()).die_with_parent(true);
    Ok(Linux::new().spawn(placement, command)?)
}

impl Case {
    fn time(
        self,
        subjects: &[(&'static str, Malloc)],
        cpus: &[CpuId],
    ) -> Result<Vec<(&'static str, f64)>> {
        let taken = cpus.iter().cycle().take(if self.busy { 2 } else { 0 });
        let spinners: Vec<_> = taken.map(|&cpu| spin_on(cpu)).collect::<Result<_>>()?;
        let crowded = self.threads > cpus.len();
        let turn = if self.busy || crowded {
            CROWDED_TURN
        } else {
            measure::TURN
        };
        let times = thread::scope(|scope| {
            let subjects = subjects.iter().map(|(name, malloc)| {
                subject(
                    scope,
                    name,
                    self.load.work(malloc, self.threads, crowded),
                    cpus,
                )
            });
            medians_in_turns_of(turn, ROUNDS, subjects)
        });
        for spinner in spinners {
            spinner.signal(Signal::KILL)?;
            spinner.wait()?;
        }
        Ok(times)
    }
}

impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (what, frees) = match self.load {
            Load::Churn(blocks) => (blocks.name, ", same-thread frees"),
            Load::Relay(blocks) => (blocks.name, ", cross-thread frees"),
            Load::Json => ("JSON into maps", ""),
        };
        let only_if = |holds, text| if holds { text } else { "" };
        write!(
            f,
            "pool {what}, {} thread{}{frees}{}, {}",
            self.threads,
            only_if(self.threads > 1, "s"),
            match self.arenas {
                Arenas::PerNode => "",
                Arenas::PerCore => ", an arena each",
                Arenas::FirstFull => ", spilling",
            },
            if self.busy { "busy" } else { "quiet" },
        )
    }
}

/// The threads last for the whole case, so that no allocator pays for setting one up.
fn subject<'s>(
    scope: &'s Scope<'s, '_>,
    name: &'static str,
    work: Vec<Work<'s>>,
    cpus: &[CpuId],
) -> Subject<'static> {
    let (finish, finished) = channel();
    let start = |(mut work, &cpu): (Work<'s>, &CpuId)| {
        let (order, orders) = channel();
        let finish = finish.clone();
        scope.spawn(move || {
            let placement = Placement::new().cpus(cpu.into());
            Linux::new()
                .place_thread(placement)
                .expect("cannot pin a thread");
            for count in orders {
                work(count);
                finish.send(()).ok();
            }
        });
        order
    };
    let crew: Vec<_> = work
        .into_iter()
        .zip(cpus.iter().cycle())
        .map(start)
        .collect();
    Subject::timed(name, move |count| {
        let start = Instant::now();
        crew.iter()
            .for_each(|order| order.send(count).expect("a thread has failed"));
        finished.iter().take(crew.len()).for_each(drop);
        start.elapsed()
    })
}
