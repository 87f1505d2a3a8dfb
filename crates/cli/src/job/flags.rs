//! One flag for each key of a job. Each entry has the flag's name, what it sets, and its help.

use std::fmt::Display;
use std::str::FromStr;
use std::sync::Arc;

use clap::{Arg, ArgAction};
use pinfold::{ArenaSpec, BankSpec, ByteSize, JobSpec, Location, NodeSet};

use super::values::{CpuCount, GpuCount, Pair, PerTask};

/// A heading of `--help`, whether its flags work with a launcher's, and the flags.
type Section = (&'static str, Launchers, fn() -> Vec<Arg>);

/// A flag that decides where tasks run conflicts with `--srun` and `--mpirun`, which decide that.
#[derive(Clone, Copy, PartialEq)]
enum Launchers {
    Conflict,
    Allowed,
}

#[rustfmt::skip]
const SECTIONS: [Section; 8] = [
    ("Tasks", Launchers::Conflict, || vec![
        option("tasks", "N", |job, n| job.tasks = Some(n)).short('n')
            .help("Number of tasks in the job"),
        option("tasks-per-host", "N,...", |job, n| job.tasks_per_host = n)
            .help("Tasks on each host, such as 8 or 4*3,2; with -n, these are upper limits"),
        option("host-order", "ORDER", |job, order| job.host_order = order)
            .help("How ranks are assigned to hosts: block, cyclic, plane=N, or a list with each \
                   rank's host [default: block]"),
    ]),
    ("Size of a task", Launchers::Conflict, || vec![
        option("cores", "N", |job, CpuCount(n)| job.cores = Some(n)).short('c')
            .help("Whole cores per task [default: divide up the machine]"),
        option("cpus", "N", |job, CpuCount(n)| job.cpus = Some(n))
            .help("Hardware threads per task"),
        option("millicpus", "N", |job, n| job.millicpus = Some(n))
            .help("Thousandths of a CPU per task; the job runs on the CPUs that no job holds"),
        switch("whole-cores", |job, on| job.whole_cores = on)
            .help("Never share a core; hardware threads that --cpus leaves over stay idle"),
        option("smt", "N", |job, n| job.smt = Some(n))
            .help("Use at most N hardware threads of each core"),
        switch("oversubscribe", |job, on| job.oversubscribe = on)
            .help("Let tasks share CPUs when there are too few"),
    ]),
    ("Placement", Launchers::Conflict, || vec![
        option("distribute", "HOW", |job, how| job.distribute = how)
            .help("pack, spread, or LEVEL=block|cyclic|fcyclic,... [default: pack]"),
        option("bind", "LEVEL", |job, level| job.bind = Some(level))
            .help("Widen each task's affinity to this level: thread, core, l2, l3, numa, package \
                   or board; none leaves tasks unbound"),
        option("within", "SET", |job, set| job.within = Some(set))
            .help("Use only these CPUs: a cpulist or a location such as package:1"),
        option("reserve", "SET", |job, set| job.reserve = Some(set))
            .help("Never use these CPUs"),
        repeated("cpu-list", "SET/...", |job, PerTask::<Location>(sets)| job.cpu_list.extend(sets))
            .help("Each task's CPUs, by local rank, such as 0-3/8,10/core:7"),
        option("require-one", "LEVEL", |job, level| job.require_one = Some(level))
            .help("Keep the job in one domain of this level, such as numa or l3, or refuse it"),
        option("prefer-one", "LEVEL", |job, level| job.prefer_one = Some(level))
            .help("Keep the job in one domain of this level if one has room"),
    ]),
    ("Memory", Launchers::Allowed, || vec![
        option("memory", "SIZE", |job, size| job.memory = Some(size))
            .help("Memory that each task needs on its NUMA nodes, such as 4G"),
        option("huge-memory", "SIZE", |job, size| job.huge_memory = Some(size))
            .help("Memory in reserved huge pages that each task needs on its NUMA nodes"),
        option("huge-page-size", "SIZE", |job, size| job.huge_page_size = Some(size))
            .help("The page size for --huge-memory [default: 2M]"),
        option("mem-policy", "POLICY[:NODES]", |job, how| job.mem_policy = Some(how))
            .help("first-touch (the default), local, bind, prefer, interleave or weighted. NODES \
                   is a list, all, or a kind such as hbm [default: the task's own NUMA nodes]"),
        repeated("node-list", "NODES/...", |job, PerTask::<NodeSet>(sets)| job.node_list.extend(sets))
            .help("Each task's NUMA nodes for --mem-policy, by local rank, such as 0/1/2-3"),
    ]),
    ("Devices", Launchers::Conflict, || vec![
        option("gpus", "N", |job, GpuCount(n)| job.gpus = Some(n))
            .help("GPUs per task; a task gets the CPUs and memory nearest to its GPUs. Without \
                   -n, the job has as many tasks as the GPUs allow"),
        switch("require-linked", |job, on| job.require_linked = on)
            .help("Refuse the job unless its GPUs are linked, such as by NVLink or xGMI"),
        option("nics", "N", |job, n| job.nics = Some(n))
            .help("NICs per task; a task gets those nearest to its GPUs"),
    ]),
    ("Devices", Launchers::Allowed, || vec![
        option("gpu-visibility", "own|all", |job, which| job.gpu_visibility = Some(which))
            .help("own: a task sees only its own GPUs; all: it sees every GPU, and rank r runs \
                   near GPU r [default: own, or all under torchrun]"),
        repeated("device-near", "PCI=SET", |job, Pair(id, set)| _ = job.device_near.insert(id, set))
            .help("Say which CPUs are local to a device, if the firmware does not"),
        switch("share-devices", |job, on| job.share_devices = on)
            .help("Let tasks share devices when there are too few"),
    ]),
    ("Other job options", Launchers::Allowed, || vec![
        repeated("role", "NAME=N", |job, Pair(name, count)| _ = job.roles.insert(name, count))
            .help("Set aside N of each task's cores (or CPUs, with --cpus) under a name"),
        option("max-millicpus", "N", |job, n| job.max_millicpus = Some(n))
            .help("A quota on each task's CPU time, in thousandths of a CPU; needs run --cgroup"),
        switch("best-effort", |job, on| job.best_effort = on)
            .help("Drop the parts of the request that cannot be met, and report them"),
    ]),
    ("Arenas and banks", Launchers::Allowed, || vec![
        option("arenas", "BUDGET", |job, size| arenas(job).budget = size)
            .help("Memory for arenas on each host: a size such as 8G, or a share such as 50%"),
        option("arena-per", "WHO", |job, who| arenas(job).per = who)
            .help("Who shares an arena: node, task, a level such as l3, interleave or replica \
                   [default: node]"),
        option("arena-kind", "KIND", |job, kind| arenas(job).kind = Some(kind))
            .help("dram, hbm, cxl, persistent or gpu; hbm-first falls back to ordinary memory"),
        option("arena-huge-pages", "PAGES", |job, how| arenas(job).huge_pages = Some(how))
            .help("transparent, or the size of reserved huge pages, such as 2M"),
        option("arena-min-shard", "SIZE", |job, size| arenas(job).min_shard = Some(size))
            .help("The smallest shard; an arena has at most one shard per CPU [default: 32M]"),
        switch("arena-strict", |job, on| arenas(job).strict = on)
            .help("Never spill to another NUMA node"),
        switch("arena-prefault", |job, on| arenas(job).prefault = on)
            .help("Fault in every page when the pool is created"),
        switch("banks", |job, on| job.banks = on.then(|| banks(job).clone()))
            .help("Give neighbouring tasks banks of message buffers; any --bank flag implies this"),
        option("bank-per", "LEVEL", |job, level| banks(job).per = level)
            .help("Each domain of this level gets one set of banks [default: numa]"),
        option("bank-count", "N", |job, n| banks(job).count = Some(n))
            .help("Banks in a set, rounded up to a power of two [default: 2]"),
        option("bank-buffers", "N", |job, n| banks(job).buffers = Some(n))
            .help("Buffers in a bank, rounded up to a power of two [default: 16]"),
        option("bank-buffer-size", "SIZE", |job, size| banks(job).buffer_size = Some(size))
            .help("The size of a buffer, rounded up to whole cache lines [default: 4K]"),
    ]),
];

/// The budget of 0 never stays: `overrides` refuses an arena's flag for a job without a budget.
fn arenas(job: &mut JobSpec) -> &mut ArenaSpec {
    job.arenas.get_or_insert(ArenaSpec::new(ByteSize(0)))
}

fn banks(job: &mut JobSpec) -> &mut BankSpec {
    job.banks.get_or_insert_default()
}

/// A flag that was given, with its value. It is what each flag here parses to.
#[derive(Clone)]
pub(super) struct Given {
    pub(super) flag: &'static str,
    /// The value as it was typed, or `true` or `false` for a switch.
    pub(super) text: String,
    pub(super) set: Arc<dyn Fn(&mut JobSpec) + Send + Sync>,
}

trait Value: FromStr<Err: Display> + Clone + Send + Sync + 'static {}

impl<T: FromStr<Err: Display> + Clone + Send + Sync + 'static> Value for T {}

/// A flag that takes one value.
fn option<T: Value>(flag: &'static str, value_name: &'static str, set: fn(&mut JobSpec, T)) -> Arg {
    let parse = move |text: &str| -> Result<Given, String> {
        let value: T = text.parse().map_err(|error| format!("{error}"))?;
        let set = Arc::new(move |job: &mut JobSpec| set(job, value.clone()));
        let text = text.to_owned();
        Ok(Given { flag, text, set })
    };
    (Arg::new(flag).long(flag).value_name(value_name)).value_parser(parse)
}

/// A flag that may be given several times. `add` is called with each value.
fn repeated<T: Value>(flag: &'static str, name: &'static str, add: fn(&mut JobSpec, T)) -> Arg {
    option(flag, name, add).action(ArgAction::Append)
}

/// A flag without a value. [`all`] adds its `--no-` form.
fn switch(flag: &'static str, set: fn(&mut JobSpec, bool)) -> Arg {
    let switch = option(flag, "", set).action(ArgAction::Set).num_args(0);
    switch.default_missing_value("true").overrides_with(flag)
}

/// `--no-NAME`, if `flag` is a switch. Of the two, the last on the command line wins.
fn negation(flag: &Arg) -> Option<Arg> {
    flag.get_num_args().filter(|count| !count.takes_values())?;
    let name = format!("no-{}", flag.get_id());
    let negation = flag.clone().id(&name).long(&name).overrides_with(name);
    let help = format!(
        "Turn off --{}, such as when a job file sets it",
        flag.get_id()
    );
    Some(negation.default_missing_value("false").help(help))
}

/// Every flag, in the order of `--help`.
pub(super) fn all() -> impl Iterator<Item = Arg> {
    SECTIONS.into_iter().flat_map(section)
}

fn section((heading, launchers, flags): Section) -> Vec<Arg> {
    let mut section = Vec::new();
    for mut flag in flags() {
        flag = flag.help_heading(heading);
        if launchers == Launchers::Conflict {
            flag = flag.conflicts_with_all(["srun", "mpirun"]);
        }
        let negation = negation(&flag);
        section.push(flag);
        section.extend(negation);
    }
    section
}
