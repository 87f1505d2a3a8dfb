//! Reads srun's environment variables, each of which acts as a flag unless the command line has
//! that flag.

use crate::FlagError;
use crate::command_line::Value;
use crate::variables::Lookup;

/// Each variable without its `SLURM_` prefix, and the flag that it acts as. If two variables for
/// one flag are set, the first in this table wins.
const VARIABLES: [(&str, &str); 34] = [
    ("NTASKS", "ntasks"),
    ("NPROCS", "ntasks"),
    ("NTASKS_PER_NODE", "ntasks-per-node"),
    ("NTASKS_PER_SOCKET", "ntasks-per-socket"),
    ("NTASKS_PER_CORE", "ntasks-per-core"),
    ("NTASKS_PER_GPU", "ntasks-per-gpu"),
    ("CPUS_PER_TASK", "cpus-per-task"),
    ("CPUS_PER_GPU", "cpus-per-gpu"),
    ("THREADS_PER_CORE", "threads-per-core"),
    ("HINT", "hint"),
    ("DISTRIBUTION", "distribution"),
    ("CPU_BIND", "cpu-bind"),
    ("MEM_BIND", "mem-bind"),
    ("CORE_SPEC", "core-spec"),
    ("THREAD_SPEC", "thread-spec"),
    ("EXACT", "exact"),
    ("EXCLUSIVE", "exact"),
    ("OVERCOMMIT", "overcommit"),
    ("GPUS", "gpus"),
    ("GPUS_PER_NODE", "gpus-per-node"),
    ("GPUS_PER_TASK", "gpus-per-task"),
    ("STEP_GRES", "gres"),
    ("GRES", "gres"),
    ("GPU_BIND", "gpu-bind"),
    ("TRES_BIND", "tres-bind"),
    ("TRES_PER_TASK", "tres-per-task"),
    ("JOB_PARTITION", "partition"),
    ("PARTITION", "partition"),
    ("CONSTRAINT", "constraint"),
    ("HOSTFILE", "nodefile"),
    ("SPREAD_JOB", "spread-job"),
    ("USE_MIN_NODES", "use-min-nodes"),
    ("JOB_NUM_NODES", ALLOCATION),
    ("NNODES", ALLOCATION),
];
/// Stands in this table for the size of the allocation, for which srun has no flag.
pub(super) const ALLOCATION: &str = "allocation";
const SWITCHES: [&str; 4] = ["exact", "overcommit", "spread-job", "use-min-nodes"];
const CANCELS_HINT: [&str; 3] = ["cpu-bind", "threads-per-core", "ntasks-per-core"];

/// A flag by its long name, with its value.
#[derive(Clone, Debug)]
pub(super) struct GivenFlag {
    pub(super) name: &'static str,
    pub(super) text: String,
    /// The flag as it is typed, or the variable that stands for it.
    pub(super) source: String,
}

impl GivenFlag {
    pub(super) fn value(&self) -> Value<'_> {
        Value {
            flag: &self.source,
            text: &self.text,
        }
    }

    pub(super) fn is_variable(&self) -> bool {
        !self.source.starts_with('-')
    }

    fn cancels_hint(&self) -> bool {
        let says_nothing = |word| matches!(word, "" | "q" | "quiet" | "v" | "verbose" | "rank");
        CANCELS_HINT.contains(&self.name) && !self.value().keyword().split(',').all(says_nothing)
    }

    /// Rewrites an alias as the flags that it stands for: `--tres-per-task=cpu=4` becomes
    /// `--cpus-per-task=4`.
    fn normalize(self) -> Result<Vec<Self>, FlagError> {
        let keyword = self.value().keyword();
        let like = |name, text: &str| Self {
            name,
            text: text.to_owned(),
            source: self.source.clone(),
        };
        let of_gpus = |entry: &str| {
            let rest = entry
                .trim_start_matches("gres")
                .trim_start_matches(['/', ':']);
            Some(
                rest.strip_prefix("gpu")?
                    .strip_prefix([':', '='])?
                    .to_owned(),
            )
        };
        let per_task = |entry: &str| match (entry.split_once([':', '=']), of_gpus(entry)) {
            (Some(("cpu", count)), _) => Ok(like("cpus-per-task", count)),
            (_, Some(count)) => Ok(like("gpus-per-task", &count.replace('=', ":"))),
            _ => Err(self.value().unsupported()),
        };
        let binding = |entry: &str| match of_gpus(entry) {
            Some(bind) => Ok(like("gpu-bind", &bind)),
            None => Err(self.value().unsupported()),
        };
        match self.name {
            "tres-per-task" => {
                let entries = keyword
                    .split(',')
                    .filter(|entry| !entry.starts_with("license"));
                entries.map(per_task).collect()
            }
            "tres-bind" => keyword.split('+').map(binding).collect(),
            "tasks-per-node" => Ok(vec![like("ntasks-per-node", &self.text)]),
            "cpu_bind" => Ok(vec![like("cpu-bind", &self.text)]),
            "mem_bind" => Ok(vec![like("mem-bind", &self.text)]),
            _ => Ok(vec![self]),
        }
    }
}

/// The `typed` flags, followed by the variables that no flag overrides. A hint is dropped if one of
/// [`CANCELS_HINT`] is in force.
pub(super) fn merge(
    typed: &[(&'static str, &str)],
    variable: Lookup,
) -> Result<Vec<GivenFlag>, FlagError> {
    let mut flags = Vec::new();
    for &(name, text) in typed {
        let (text, source) = (text.to_owned(), format!("--{name}"));
        flags.extend(GivenFlag { name, text, source }.normalize()?);
    }
    let has = |flags: &[GivenFlag], name: &str| flags.iter().any(|flag| flag.name == name);
    let is_sized = has(&flags, "cpus-per-task") || has(&flags, "cpus-per-gpu");
    let has_no_gres =
        (flags.iter()).any(|flag| flag.name == "gres" && flag.value().keyword() == "none");
    let hint_wins = has(&flags, "hint") && !flags.iter().any(GivenFlag::cancels_hint);

    for (suffix, name) in VARIABLES {
        let source = format!("SLURM_{suffix}");
        let Some(text) = variable(&source).filter(|text| is_set(name, text.trim())) else {
            continue;
        };
        for given in (GivenFlag { name, text, source }).normalize()? {
            let is_overridden = match given.name {
                "cpus-per-task" | "cpus-per-gpu" => is_sized,
                "nodefile" => has(&flags, "nodelist"),
                "gpus-per-node" => has(&flags, "gpus") || has_no_gres,
                _ => hint_wins && given.cancels_hint(),
            };
            if !is_overridden && !has(&flags, given.name) {
                flags.push(given);
            }
        }
    }
    for flag in flags.iter_mut().filter(|flag| flag.name == "distribution") {
        if let (true, Some(size)) = (
            flag.value().keyword() == "plane",
            variable("SLURM_DIST_PLANESIZE"),
        ) {
            flag.text = format!("plane={size}");
        }
    }
    if flags.iter().any(GivenFlag::cancels_hint) {
        flags.retain(|flag| flag.name != "hint");
    }
    Ok(flags)
}

/// A switch is on if its variable is empty, `yes` or a number other than 0.
fn is_set(name: &str, text: &str) -> bool {
    if !SWITCHES.contains(&name) {
        return !text.is_empty();
    }
    text.is_empty()
        || text.eq_ignore_ascii_case("yes")
        || text.parse::<i64>().is_ok_and(|number| number != 0)
}
