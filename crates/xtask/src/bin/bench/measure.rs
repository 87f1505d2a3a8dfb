//! Times the subjects of a case in turns, so that a busy machine slows them alike, and reports
//! medians.

use std::hint::black_box;
use std::time::{Duration, Instant};

use anyhow::Result;
use serde::Serialize;

/// The subject that every ratio is about.
pub(crate) const OURS: &str = "pinfold";

/// A turn repeats its operation until it is long enough to hide the cost of reading the clock.
pub(crate) const TURN: Duration = Duration::from_millis(5);
/// Rounds go on for this long, but no case has fewer than [`FEWEST_ROUNDS`].
const CASE: Duration = Duration::from_secs(1);
const FEWEST_ROUNDS: usize = 7;

/// One implementation of a case.
pub(crate) struct Subject<'a> {
    name: &'a str,
    time: Box<dyn FnMut(u64) -> Duration + 'a>,
}

impl<'a> Subject<'a> {
    /// Times `operation`, including the dropping of its result.
    pub(crate) fn new<T>(name: &'a str, mut operation: impl FnMut() -> T + 'a) -> Self {
        Self::timed(name, move |count| {
            let start = Instant::now();
            (0..count).for_each(|_| drop(black_box(operation())));
            start.elapsed()
        })
    }

    /// For a subject that keeps its set-up off the clock: `time(n)` says how long `n` operations took.
    pub(crate) fn timed(name: &'a str, time: impl FnMut(u64) -> Duration + 'a) -> Self {
        Self {
            name,
            time: Box::new(time),
        }
    }

    /// Also warms the subject up.
    fn operations_per_turn(&mut self, turn: Duration) -> u64 {
        let mut count = 1;
        // One long try may only have waited for a CPU.
        while (0..2).any(|_| (self.time)(count) < turn) {
            count *= 2;
        }
        count
    }
}

#[derive(Serialize)]
struct Row {
    case: String,
    subject: String,
    ns: f64,
}

/// The results so far. Text is printed case by case, JSON at the end.
pub(crate) struct Report {
    json: Option<Vec<Row>>,
}

impl Report {
    pub(crate) fn new(json: bool) -> Self {
        Self {
            json: json.then(Vec::new),
        }
    }

    /// Times and records one case.
    pub(crate) fn compare<'a>(
        &mut self,
        case: &str,
        subjects: impl IntoIterator<Item = Subject<'a>>,
    ) {
        self.record(case, &medians(subjects));
    }

    /// Records each subject's nanoseconds for one operation, such as [`medians`] with a peer's
    /// published figure added.
    pub(crate) fn record(&mut self, case: &str, times: &[(&str, f64)]) {
        if let Some(rows) = &mut self.json {
            let row = |&(subject, ns): &(&str, f64)| Row {
                case: case.into(),
                subject: subject.into(),
                ns,
            };
            rows.extend(times.iter().map(row));
            return;
        }
        println!("{case}");
        let ours = times.iter().find(|(subject, _)| *subject == OURS);
        for &(subject, ns) in times {
            let ratio = match ours {
                Some((_, ours)) if subject != OURS => {
                    format!("   {OURS} takes {:.3}x this", ours / ns)
                }
                _ => String::new(),
            };
            println!("  {subject:<20}{:>12}{ratio}", readable(ns));
        }
    }

    pub(crate) fn finish(self) -> Result<()> {
        if let Some(rows) = self.json {
            println!("{}", serde_json::to_string_pretty(&rows)?);
        }
        Ok(())
    }
}

/// The median nanoseconds that one operation of each subject takes.
pub(crate) fn medians<'a>(subjects: impl IntoIterator<Item = Subject<'a>>) -> Vec<(&'a str, f64)> {
    medians_in_turns_of(TURN, FEWEST_ROUNDS, subjects)
}

/// As [`medians`], with turns of at least this length and at least this many rounds.
pub(crate) fn medians_in_turns_of<'a>(
    least: Duration,
    rounds: usize,
    subjects: impl IntoIterator<Item = Subject<'a>>,
) -> Vec<(&'a str, f64)> {
    let mut subjects: Vec<_> = subjects
        .into_iter()
        .map(|mut s| (s.operations_per_turn(least), s, Vec::new()))
        .collect();
    let start = Instant::now();
    for round in (0..).take_while(|&round| round < rounds || start.elapsed() < CASE) {
        // Each round starts with another subject, so none is always first.
        for turn in round..round + subjects.len() {
            let index = turn % subjects.len();
            let (count, subject, samples) = &mut subjects[index];
            let time = (subject.time)(*count);
            samples.push(time.as_nanos() as f64 / *count as f64);
            // A subject that was still warming up when it was counted would get ever shorter turns.
            if time < least / 2 {
                *count *= 2;
            }
        }
    }
    let median = |mut samples: Vec<f64>| {
        samples.sort_by(f64::total_cmp);
        samples[samples.len() / 2]
    };
    subjects
        .into_iter()
        .map(|(_, subject, samples)| (subject.name, median(samples)))
        .collect()
}

fn readable(ns: f64) -> String {
    match ns {
        ..1e3 => format!("{ns:.1} ns"),
        ..1e6 => format!("{:.2} us", ns / 1e3),
        ..1e9 => format!("{:.2} ms", ns / 1e6),
        _ => format!("{:.2} s", ns / 1e9),
    }
}
