//! Answers recorded from the real launchers.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use pinfold_launchers::{Launch, SlurmSite};
use pinfold_placement::{Cluster, Host, MemoryPolicy, Task, check, plan};
use pinfold_topo_model::{CpuSet, DeviceId, NodeSet, Topology};
use serde::Deserialize;

#[derive(Deserialize)]
struct Case {
    id: String,
    topology: String,
    nodes: u32,
    args: Vec<String>,
    rankfile: Option<String>,
    slurm_conf: Option<String>,
    gres_conf: Option<String>,
    #[serde(default)]
    env: BTreeMap<String, String>,
    /// Absent where the launcher refused.
    tasks: Option<Vec<Place>>,
    quirk: Option<String>,
}

#[derive(Debug, PartialEq, Deserialize)]
struct Place {
    node: u32,
    cpus: Option<CpuSet>,
    mem: Option<Memory>,
    /// Indexes in the order of PCI addresses.
    #[serde(default)]
    gpus: Vec<usize>,
}

#[derive(Debug, PartialEq, Deserialize)]
struct Memory {
    policy: String,
    nodes: NodeSet,
}

impl Place {
    fn of(task: &Task, gpus: &[DeviceId]) -> Self {
        let policy = match task.memory.policy {
            MemoryPolicy::FirstTouch => None,
            MemoryPolicy::Prefer => Some("preferred".to_owned()),
            policy => Some(policy.to_string()),
        };
        let mem = policy.map(|policy| Memory {
            policy,
            nodes: task.memory.nodes.clone(),
        });
        Self {
            node: task.host,
            cpus: task.cpus.clone(),
            mem,
            gpus: (task.devices.iter())
                .map(|gpu| gpus.binary_search(&gpu.id()).unwrap())
                .collect(),
        }
    }
}

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("../../fixtures/launchers")
        .join(name)
}

/// Our answer. Every plan also goes through the checker.
fn answer(
    case: &Case,
    machine: &Topology,
    is_srun: bool,
) -> Result<Vec<Place>, Box<dyn std::error::Error>> {
    let cluster = Cluster::new(vec![machine.clone()], Host::numbered(case.nodes)?)?;
    let flags = shlex::try_join(case.args.iter().map(String::as_str))?;
    let read = |_: &str| Ok(case.rankfile.clone().unwrap_or_default());
    let launch = if is_srun {
        // The case has the files' text. It is passed as their paths, and reading a path returns it.
        let (slurm_conf, gres_conf) = (case.slurm_conf.as_deref(), case.gres_conf.as_deref());
        let site = SlurmSite::read(slurm_conf, gres_conf, |text| Ok(text.to_owned())).unwrap();
        Launch::srun_at(&site, &flags, |name| case.env.get(name).cloned(), read)
    } else {
        Launch::mpirun(&flags, read)
    };
    let job = launch?.job(&cluster)?;
    let plan = plan(&cluster, &job)?;
    assert_eq!(check(&cluster, &job, &plan), Ok(()), "{}", case.id);
    let mut gpus = Vec::from_iter(DeviceId::gpus(machine).map(|(id, _)| id));
    gpus.sort_unstable();
    Ok(plan
        .tasks
        .iter()
        .map(|task| Place::of(task, &gpus))
        .collect())
}

/// Runs a file of at least `least` cases. Only those that `exceptions` names, by quirk or by id,
/// may differ.
fn replay(file: &str, least: usize, exceptions: &[&str]) {
    let text = fs::read_to_string(fixture(file)).unwrap();
    let mut machines = BTreeMap::new();
    let mut misses = Vec::new();
    for line in text.lines() {
        let case: Case = serde_json::from_str(line).unwrap();
        let machine: &Topology = machines.entry(case.topology.clone()).or_insert_with(|| {
            fs::read_to_string(fixture(&format!("topologies/{}.xml", case.topology)))
                .unwrap()
                .parse()
                .unwrap()
        });
        let ours = answer(&case, machine, file.starts_with("srun"));
        let mark = case.quirk.as_ref().unwrap_or(&case.id);
        let excused = exceptions.iter().any(|exception| mark.contains(exception));
        if ours.as_ref().ok() != case.tasks.as_ref() && !excused {
            misses.push(format!(
                "{} {} x{} {}\n   ours   {}\n   theirs {}",
                case.id,
                case.topology,
                case.nodes,
                case.args.join(" "),
                ours.map_or_else(|error| error.to_string(), |places| show(&places)),
                case.tasks
                    .as_deref()
                    .map_or_else(|| "refused".to_owned(), show),
            ));
        }
    }
    assert!(text.lines().count() >= least);
    assert!(
        misses.is_empty(),
        "{} cases differ:\n{}",
        misses.len(),
        misses.join("\n")
    );
}

fn show(places: &[Place]) -> String {
    let show = |place: &Place| {
        let cpus = place
            .cpus
            .as_ref()
            .map_or_else(|| "unbound".to_owned(), CpuSet::to_string);
        let memory = place
            .mem
            .as_ref()
            .map(|memory| format!("/{}", memory.nodes))
            .unwrap_or_default();
        let gpus: String = place.gpus.iter().map(|gpu| format!("+{gpu}")).collect();
        format!("{}:{cpus}{memory}{gpus}", place.node)
    };
    places.iter().map(show).collect::<Vec<_>>().join(" ")
}

const SRUN_EXCEPTIONS: [&str; 3] = [
    "more tasks than --ntasks-per-node",
    "specialised CPUs",
    "starts with a letter",
];
const MPIRUN_EXCEPTIONS: [&str; 3] = ["rankfile-offset", "rankfile-list", "rankfile-order"];
/// In these cases mpirun binds only some ranks of an oversubscribed pe-list, or refuses a second
/// round of mapping after a rank got fewer CPUs than its PE.
const MPIRUN_MISSES: [&str; 2] = ["fresh-1-172", "fresh-1-708"];

#[test]
fn srun_is_matched() {
    replay("srun.jsonl", 1567, &SRUN_EXCEPTIONS);
}

#[test]
fn mpirun_is_matched() {
    replay("mpirun.jsonl", 840, &MPIRUN_EXCEPTIONS);
}

#[test]
fn mpirun_is_matched_on_other_machines() {
    replay("mpirun-more.jsonl", 2033, &MPIRUN_MISSES);
}
