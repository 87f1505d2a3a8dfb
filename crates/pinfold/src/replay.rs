//! Runs a trace of admissions and releases through a ledger, and measures the grants.

use std::collections::BTreeSet;

use pinfold_placement::{FileError, Fit, JobSpec, Ledger, LedgerError, Reason};
use pinfold_topo_model::wire::{Deserialize, Serialize};
use pinfold_topo_model::{CpuSet, Topology};

/// The result of replaying a trace. Each ratio is a fraction of the grants; lower is better.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Replay {
    /// The jobs that were admitted.
    pub admitted: usize,
    /// The jobs that found no room.
    pub refused: usize,
    /// Grants in more packages than the empty machine would need for as many CPUs.
    pub package_split: f64,
    /// The same for NUMA nodes.
    pub numa_split: f64,
    /// The same for L3s.
    pub l3_split: f64,
    /// Grants that shared a core with another job when they were made.
    pub shared_core: f64,
    /// Each admitted job and its CPUs, in the order of the trace.
    pub grants: Vec<ReplayedGrant>,
}

/// One admission of a [`Replay`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ReplayedGrant {
    /// The job's name.
    pub job: String,
    /// The CPUs that it runs on.
    pub cpus: CpuSet,
}

#[derive(Deserialize)]
#[serde(untagged, deny_unknown_fields)]
enum Event {
    Admit { admit: String, cpus: u32 },
    Release { release: String },
}

/// Replays a trace with one event a line: `{"admit":"j1","cpus":6}` or `{"release":"j1"}`.
/// Each admission is `rules` with one task of that many CPUs.
///
/// # Errors
/// On a line that is neither, admits a live job or releases an unknown one.
pub fn replay(topology: &Topology, rules: &JobSpec, trace: &str) -> Result<Replay, FileError> {
    let trace = trace.trim_start_matches('\u{feff}');
    if trace.trim().is_empty() {
        return Err(FileError {
            line: None,
            problem: "the file is empty".to_owned(),
        });
    }
    let mut replayer = Replayer {
        topology,
        rules,
        ledger: Ledger::default(),
        refused_names: BTreeSet::new(),
        refused: 0,
        counts: [0; 4],
        grants: Vec::new(),
    };
    for (text, line) in trace.lines().zip(1..) {
        if !text.trim().is_empty() {
            replayer.event(text).map_err(|problem| FileError {
                line: Some(line),
                problem,
            })?;
        }
    }
    let Replayer {
        refused,
        counts,
        grants,
        ..
    } = replayer;
    let [package_split, numa_split, l3_split, shared_core] =
        counts.map(|count| count as f64 / grants.len().max(1) as f64);
    Ok(Replay {
        admitted: grants.len(),
        refused,
        package_split,
        numa_split,
        l3_split,
        shared_core,
        grants,
    })
}

struct Replayer<'a> {
    topology: &'a Topology,
    rules: &'a JobSpec,
    ledger: Ledger,
    /// Refused jobs whose release is still to come.
    refused_names: BTreeSet<String>,
    refused: usize,
    /// The numerators of the four ratios of a [`Replay`], in the order of its fields.
    counts: [usize; 4],
    grants: Vec<ReplayedGrant>,
}

impl Replayer<'_> {
    fn event(&mut self, text: &str) -> Result<(), String> {
        match serde_json::from_str(text) {
            Ok(Event::Admit { admit, cpus }) => {
                self.admit(admit, cpus).map_err(|error| error.to_string())
            }
            Ok(Event::Release { release }) => {
                let known =
                    self.ledger.release(&release).is_some() || self.refused_names.remove(&release);
                known
                    .then_some(())
                    .ok_or_else(|| LedgerError::NoSuchJob(release).to_string())
            }
            Err(_) => Err(r#"expected {"admit": NAME, "cpus": N} or {"release": NAME}, with no other key and N a whole number without quotes"#.to_owned()),
        }
    }

    fn admit(&mut self, name: String, cpus: u32) -> Result<(), LedgerError> {
        let mut job = self.rules.clone().cpus(cpus);
        job.tasks = Some(1);
        match self.ledger.fit(self.topology, &job) {
            Ok(Fit {
                span,
                least,
                shares_core,
                grant,
                ..
            }) => {
                self.ledger.admit(self.topology, &name, &job)?;
                let flags = [
                    span.packages > least.packages,
                    span.nodes > least.nodes,
                    span.l3s > least.l3s,
                    shares_core,
                ];
                self.counts
                    .iter_mut()
                    .zip(flags)
                    .for_each(|(count, found)| *count += usize::from(found));
                let cpus = grant
                    .plan
                    .tasks
                    .into_iter()
                    .find_map(|task| task.cpus)
                    .unwrap_or(grant.cpus);
                self.grants.push(ReplayedGrant { job: name, cpus });
            }
            Err(refusal)
                if matches!(
                    *refusal.reason,
                    Reason::Invalid(_) | Reason::NoSuchLocation { .. }
                ) =>
            {
                return Err(refusal.into());
            }
            Err(_) => {
                self.refused += 1;
                self.refused_names.insert(name);
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn machine(description: &str) -> Topology {
        Topology::from_synthetic(description).unwrap()
    }

    const TRACE: &str = r#"{"admit":"a","cpus":3}
{"admit":"b","cpus":3}
{"admit":"c","cpus":2}
{"admit":"d","cpus":1}
{"release":"d"}
{"release":"a"}
{"admit":"e","cpus":2}
"#;

    #[test]
    fn a_replay_counts_splits_shared_cores_and_refusals() {
        let replayed = replay(
            &machine("pack:2 numa:1 core:2 pu:2"),
            &JobSpec::default(),
            TRACE,
        )
        .unwrap();
        let grants: Vec<_> = replayed
            .grants
            .iter()
            .map(|grant| format!("{}:{}", grant.job, grant.cpus))
            .collect();
        assert_eq!(grants, ["a:0-2", "b:4-6", "c:3,7", "e:0-1"]);
        assert_eq!(
            (
                replayed.refused,
                replayed.package_split,
                replayed.numa_split,
                replayed.shared_core
            ),
            (1, 0.25, 0.25, 0.25)
        );
    }

    #[test]
    fn a_trace_reads_the_same_however_it_was_saved_and_a_bad_line_is_named() {
        let replayed = |trace: &str| replay(&machine("core:8 pu:1"), &JobSpec::default(), trace);
        assert_eq!(
            replayed(&format!("\u{feff}{}", TRACE.replace('\n', "\r\n\r\n"))),
            replayed(TRACE)
        );
        for line in [
            r#"{"admit":"e","cpus":1}"#,
            r#"{"release":"z"}"#,
            r#"{"admit":"z","cpu":1}"#,
            r#"{"admit":"z","cpus":0}"#,
            "admit z",
        ] {
            assert_eq!(
                replayed(&format!("{TRACE}{line}")).unwrap_err().line,
                Some(8),
                "{line}"
            );
        }
    }
}
