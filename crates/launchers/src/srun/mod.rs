//! Models how `srun` places a step in an exclusive allocation.
//!
//! The flags, srun's [`variables`] and the [`site`]'s settings describe an [`allocation`]. The
//! model counts each host's tasks ([`nodes`]) and [`gpus`], picks the step's cores ([`step`]), lays
//! the tasks out on them ([`layout`]) and binds them ([`bind`]).

mod allocation;
mod bind;
mod flags;
mod getopt;
mod gpus;
mod layout;
mod lists;
mod nodes;
mod reasons;
mod site;
mod step;
mod variables;

use pinfold_placement::{Host, Hosts, MemoryPolicy};
use pinfold_topo_model::{CpuSet, DeviceId, Level, NodeSet};

use self::allocation::Allocation;
use self::gpus::GpuFlags;
use self::site::Site;
pub use self::site::SlurmSite;
use self::step::Step;
use self::variables::GivenFlag;
use crate::LaunchRefusal;
use crate::machine_view::MachineView;
use crate::mapping::{Mapping, Pattern};

/// The flags that affect placement, with hints and defaults worked in.
#[derive(Clone, Debug, Default)]
pub(crate) struct Srun {
    pub(crate) tasks: Option<u32>,
    /// `--nodes`: the fewest and the most hosts.
    nodes: Option<(u32, u32)>,
    /// How many hosts the allocation has, if a variable says.
    allocation: Option<u32>,
    partition: Option<String>,
    /// `--constraint`, in lower case.
    constraint: Option<String>,
    /// The site's name for this machine, if a variable says.
    this_node: Option<String>,
    nodelist: Vec<String>,
    exclude: Vec<String>,
    /// `--relative`: how many hosts to skip at the start of the allocation.
    relative: u32,
    cpus_per_task: Option<u32>,
    tasks_per_node: Option<u32>,
    tasks_per_socket: Option<u32>,
    tasks_per_core: Option<u32>,
    threads_per_core: Option<u32>,
    across_nodes: AcrossNodes,
    /// Where this, `pack` or `cpu_bind` is `None`, the site's settings decide.
    across_sockets: Option<AcrossSockets>,
    pack: Option<bool>,
    cpu_bind: Option<CpuBind>,
    mem_bind: Option<MemBind>,
    /// `--mem-bind=prefer`.
    prefer: bool,
    core_spec: Option<u32>,
    thread_spec: Option<u32>,
    exact: bool,
    overcommit: bool,
    gpus: GpuFlags,
    /// The allocation's GPUs, if it does not have all of the machine's.
    among_gpus: Option<Vec<DeviceId>>,
    site: SlurmSite,
    /// The variables that took effect.
    variables: Vec<GivenFlag>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum AcrossNodes {
    #[default]
    Block,
    Cyclic,
    Plane(u32),
    Arbitrary,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum AcrossSockets {
    Block,
    Cyclic,
    Fcyclic,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum CpuBind {
    None,
    To(Level),
    /// srun 26.05 ignores `rank`, but `exec` can find it in `SLURM_CPU_BIND` under an older Slurm.
    Rank,
    RankLdom,
    Cpus(Vec<CpuSet>),
    Ldoms(Vec<NodeSet>),
}

/// What `--cpu-bind` and a site's settings can bind to. Each keyword also has a plural.
const BINDING_UNITS: [(&str, Level); 4] = [
    ("thread", Level::Thread),
    ("core", Level::Core),
    ("socket", Level::Package),
    ("ldom", Level::Numa),
];

#[derive(Clone, Debug)]
enum MemBind {
    Local,
    Rank,
    Nodes(Vec<NodeSet>),
}

impl Srun {
    pub(crate) fn named_hosts(&self) -> Vec<Host> {
        let counted = self
            .nodes
            .map(|(fewest, _)| fewest.saturating_add(self.relative));
        let counted = counted.or(self.allocation);
        if let ([], [], Some(count @ 2..)) = (&*self.nodelist, &*self.exclude, counted) {
            return Host::numbered(count).unwrap_or_default();
        }
        let named = Host::merge(self.nodelist.iter().map(Host::new).collect());
        let mut hosts: Vec<Host> = named.into_iter().map(|host| Host::new(host.name)).collect();
        // Slurm keeps an allocation sorted, with n9 before n10.
        hosts.sort_by_cached_key(|host| {
            let stem = host
                .name
                .trim_end_matches(|letter: char| letter.is_ascii_digit());
            (stem.to_owned(), host.name.len(), host.name.clone())
        });
        hosts
    }

    pub(crate) fn needs_devices(&self) -> bool {
        self.gpus.are_asked_for()
    }

    pub(crate) fn restrict_to_gpus(&mut self, gpus: &[DeviceId]) {
        let among = self.among_gpus.get_or_insert_with(|| gpus.to_vec());
        among.retain(|gpu| gpus.contains(gpu));
    }

    pub(crate) fn on_one_host(&mut self, tasks: u32) {
        if let (Some(gpus), Some(all)) = (&mut self.gpus.total, self.tasks) {
            let share = (u64::from(*gpus) * u64::from(tasks)).div_ceil(all.max(tasks).into());
            *gpus = share as u32;
        }
        (self.tasks, self.nodes, self.relative) = (Some(tasks), None, 0);
        (self.nodelist, self.exclude) = Default::default();
        if self.across_nodes == AcrossNodes::Arbitrary {
            self.across_nodes = AcrossNodes::Block;
        }
    }

    pub(crate) fn map(
        &self,
        hosts: Hosts,
        views: &[MachineView],
    ) -> Result<Mapping, LaunchRefusal> {
        let allocation = Allocation::new(self, hosts, views)?;
        let (counts, order) = nodes::distribute(self, hosts, &allocation)?;
        let gpus = self.count_gpus(&counts, &allocation)?;
        let mut reasons = reasons::assumptions(self, &allocation);
        let mut smt = self.threads_per_core;
        let kind = |host: usize| (allocation.node_of[host], gpus[host]);
        let mut mapping = Mapping::by_count(&counts, order, kind, |host, tasks| {
            let node = allocation.node(host);
            let step = Step::new(node, tasks, gpus[host])?;
            let binding = bind::binding(&step, allocation.common_bind());
            let cpus = bind::cpus(&step, &binding.bind)?;
            for reason in reasons::of(&step, &binding, counts.len()) {
                if !reasons.contains(&reason) {
                    reasons.push(reason);
                }
            }
            // Under `--cpu-bind=cores` a task gets even the threads that `--threads-per-core`
            // leaves out. Those are then not idle, so the job has no `smt`.
            smt = smt.filter(|&threads| {
                let counted = node.view.first_threads(threads as usize);
                cpus.iter().all(|cpus| cpus.is_subset(&counted))
            });
            Ok(Pattern {
                machine: node.machine,
                nodes: bind::memory(&step, &cpus),
                task_gpus: self.gpus.binding().apply(step.gpus, &cpus),
                gpus: step.gpus.iter().map(|gpu| gpu.id).collect(),
                cpus: cpus.into_iter().map(Some).collect(),
            })
        })?;
        (mapping.reasons, mapping.smt) = (reasons, smt);
        mapping.policy = self.mem_bind.as_ref().map(|_| {
            if self.prefer {
                MemoryPolicy::Prefer
            } else {
                MemoryPolicy::Bind
            }
        });
        Ok(mapping)
    }

    /// How many GPUs the step gets on each host.
    fn count_gpus(
        &self,
        tasks: &[u32],
        allocation: &Allocation,
    ) -> Result<Vec<usize>, LaunchRefusal> {
        let present = allocation.nodes.iter().flat_map(|node| &node.settings.gpus);
        let mut kinds = present.map(|gpu| &gpu.kind).peekable();
        if let Some(asked) = &self.gpus.kind
            && kinds.peek().is_some()
            && kinds.all(|kind| kind.as_ref().is_some_and(|kind| kind != asked))
        {
            return Err(LaunchRefusal::NoSuchGpuType(asked.clone()));
        }
        self.gpus
            .counts(tasks, |host| allocation.node(host).gpus.len())
    }

    fn site(&self) -> &Site {
        &self.site.0
    }

    /// The counts of `--core-spec` and `--thread-spec`, if either is given and the site allows it.
    /// They replace the site's specialised cores.
    fn spec_counts(&self) -> Option<(u32, u32)> {
        self.core_spec
            .or(self.thread_spec)
            .filter(|_| !self.site().ignores_spec_flags)?;
        Some((self.core_spec.unwrap_or(0), self.thread_spec.unwrap_or(0)))
    }

    /// The order in which tasks take the step's threads.
    fn layout_order(&self) -> AcrossSockets {
        match self.across_sockets {
            _ if self.is_plane() => AcrossSockets::Block,
            Some(order) => order,
            None if self.site().block_by_default => AcrossSockets::Block,
            None => AcrossSockets::Cyclic,
        }
    }

    fn is_plane(&self) -> bool {
        matches!(self.across_nodes, AcrossNodes::Plane(_))
    }
}
