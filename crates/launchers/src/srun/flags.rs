//! Reads the values of srun's flags.

use std::iter;

use pinfold_placement::{ClusterError, Host, JobSpec};
use pinfold_topo_model::Level;

use super::lists::{entries, id, mask, options};
use super::variables::{self, ALLOCATION};
use super::{AcrossNodes, AcrossSockets, CpuBind, MemBind, SlurmSite, Srun, getopt};
use crate::FlagError;
use crate::variables::Lookup;
use crate::words::{self, Read, Value};

impl Srun {
    pub(crate) fn parse(
        line: &str,
        site: &SlurmSite,
        variable: Lookup,
        read: Read,
    ) -> Result<Self, FlagError> {
        let (assignments, words) = words::split(line, &["srun"])?;
        let variable = |name: &str| {
            let mut assigned = assignments.iter().rev();
            let assigned = assigned.find_map(|word| word.strip_prefix(name)?.strip_prefix('='));
            assigned.map(str::to_owned).or_else(|| variable(name))
        };
        let mut flags = variables::merge(&getopt::placing_flags(&words)?, &variable)?;
        let mut srun = Self {
            site: site.clone(),
            this_node: variable("SLURMD_NODENAME"),
            ..Self::default()
        };
        let mut hint = None;
        for flag in &flags {
            let (name, value, text) = (flag.name, flag.value(), flag.text.as_str());
            match name {
                "ntasks" => srun.tasks = Some(value.positive()?),
                "nodes" => srun.nodes = Some(node_range(value)?),
                "cpus-per-task" => srun.cpus_per_task = Some(value.positive()?),
                "nodelist" => srun.nodelist = host_names(value, read, text.contains('/'))?,
                "nodefile" => srun.nodelist = host_names(value, read, true)?,
                "exclude" => srun.exclude = host_names(value, read, text.contains('/'))?,
                "relative" => srun.relative = value.number()?,
                ALLOCATION => srun.allocation = Some(value.positive()?),
                "partition" => srun.partition = Some(text.to_owned()),
                "constraint" => srun.constraint = Some(value.keyword()),
                "ntasks-per-node" => srun.tasks_per_node = Some(value.positive()?),
                "ntasks-per-socket" => srun.tasks_per_socket = Some(value.positive()?),
                "ntasks-per-core" => srun.tasks_per_core = Some(value.positive()?),
                "threads-per-core" => srun.threads_per_core = Some(value.positive()?),
                "hint" => hint = Some(read_hint(value)?),
                "distribution" => srun.read_distribution(value)?,
                "cpu-bind" => {
                    srun.cpu_bind = CpuBind::parse(value)?.filter(|bind| *bind != CpuBind::Rank);
                }
                "mem-bind" => srun.read_mem_bind(value)?,
                "core-spec" => srun.core_spec = Some(value.number()?),
                "thread-spec" => srun.thread_spec = Some(value.number()?),
                "exact" => srun.exact = true,
                // With a value it concerns the allocation.
                "exclusive" => srun.exact |= text.is_empty(),
                "overcommit" => srun.overcommit = true,
                _ => srun.gpus.read(name, value)?,
            }
        }
        flags.retain(|flag| {
            let picks_nodes = matches!(flag.name, "partition" | "constraint");
            flag.is_variable() && (!picks_nodes || site.0.has_slurm_conf)
        });
        if flags.iter().any(|variable| variable.name == "nodefile") {
            srun.across_nodes = AcrossNodes::Arbitrary;
        }
        srun.variables = flags;

        if srun.tasks_per_node.is_none() {
            srun.tasks = srun.tasks.or(srun.gpus.stated_tasks());
        }
        if let Some((threads, level)) = hint {
            (srun.threads_per_core, srun.cpu_bind) = (threads, Some(CpuBind::To(level)));
        }
        let implied = [
            (srun.threads_per_core, Level::Thread),
            (srun.tasks_per_core.filter(|&most| most > 1), Level::Thread),
            (srun.tasks_per_core, Level::Core),
            (srun.tasks_per_socket, Level::Package),
        ];
        if srun.cpu_bind.is_none() {
            srun.cpu_bind = implied
                .into_iter()
                .find_map(|(flag, level)| flag.map(|_| CpuBind::To(level)));
        }
        srun.exact |= srun.cpus_per_task.is_some() && !srun.overcommit;
        srun.exact |= srun.gpus.cpus_per_gpu.is_some();

        let conflicts = [
            (
                srun.core_spec > Some(0) && srun.thread_spec > Some(0),
                "--core-spec and --thread-spec cannot be combined",
            ),
            (
                srun.threads_per_core.is_some() && srun.tasks_per_core > srun.threads_per_core,
                "--ntasks-per-core cannot be above --threads-per-core",
            ),
            (
                srun.is_plane() && srun.pack.is_some(),
                "--distribution=plane takes neither Pack nor NoPack",
            ),
            (
                srun.prefer && srun.mem_bind.is_none(),
                "--mem-bind=prefer needs a choice of nodes, such as prefer,local",
            ),
            (
                srun.across_nodes == AcrossNodes::Arbitrary && srun.nodelist.is_empty(),
                "--distribution=arbitrary needs each rank's host in --nodelist",
            ),
        ];
        let (per_node, cpus) = (srun.tasks_per_node.is_some(), srun.cpus_per_task.is_some());
        let mut conflicts = conflicts.into_iter();
        let conflict = conflicts.find_map(|(found, conflict)| found.then_some(conflict));
        match conflict.or(srun.gpus.conflict(srun.tasks, per_node, cpus)) {
            Some(conflict) => Err(FlagError::Conflict(conflict)),
            None => Ok(srun),
        }
    }

    fn read_distribution(&mut self, value: Value) -> Result<(), FlagError> {
        let bad = || {
            value.is_not("block, cyclic, arbitrary or plane=SIZE, then :block, :cyclic or :fcyclic, then ,Pack or ,NoPack")
        };
        (self.across_nodes, self.across_sockets, self.pack) = Default::default();
        for part in value.keyword().split(',') {
            if let "pack" | "nopack" = part {
                self.pack = Some(part == "pack");
                continue;
            }
            if let Some(size) = part.strip_prefix("plane=") {
                self.across_nodes = AcrossNodes::Plane(value.part(size).positive()?);
                continue;
            }
            let mut levels = part.split(':');
            self.across_nodes = match levels.next() {
                Some("block" | "*") => AcrossNodes::Block,
                Some("cyclic") => AcrossNodes::Cyclic,
                Some("arbitrary" | "hostfile") => AcrossNodes::Arbitrary,
                _ => return Err(bad()),
            };
            let order = |level| match level {
                "block" => Ok(AcrossSockets::Block),
                "cyclic" | "*" => Ok(AcrossSockets::Cyclic),
                "fcyclic" => Ok(AcrossSockets::Fcyclic),
                _ => Err(bad()),
            };
            // The third level, across cores, changes nothing.
            match levels.map(order).collect::<Result<Vec<_>, _>>()?[..] {
                [] => {}
                [sockets] | [sockets, _] => self.across_sockets = Some(sockets),
                _ => return Err(bad()),
            }
        }
        Ok(())
    }

    fn read_mem_bind(&mut self, value: Value) -> Result<(), FlagError> {
        (self.mem_bind, self.prefer) = (None, false);
        for (word, list) in options(&value.keyword()) {
            let list = value.part(list);
            match word {
                "q" | "quiet" | "v" | "verbose" => {}
                "p" | "prefer" => self.prefer = true,
                "no" | "none" => self.mem_bind = None,
                "local" => self.mem_bind = Some(MemBind::Local),
                "rank" => self.mem_bind = Some(MemBind::Rank),
                "map_mem" => self.mem_bind = Some(MemBind::Nodes(entries(list, id)?)),
                "mask_mem" => self.mem_bind = Some(MemBind::Nodes(entries(list, mask)?)),
                _ => {
                    return Err(value
                        .part(word)
                        .is_not("none, local, rank, prefer, map_mem:LIST or mask_mem:LIST"));
                }
            }
        }
        Ok(())
    }
}

impl CpuBind {
    /// `None` where the value names no binding, as `verbose` alone does.
    pub(crate) fn parse(value: Value) -> Result<Option<Self>, FlagError> {
        let mut bind = None;
        for (word, list) in options(&value.keyword()) {
            let list = value.part(list);
            bind =
                Some(match word {
                    "q" | "quiet" | "v" | "verbose" => continue,
                    "no" | "none" => Self::None,
                    "thread" | "threads" => Self::To(Level::Thread),
                    "core" | "cores" => Self::To(Level::Core),
                    "socket" | "sockets" => Self::To(Level::Package),
                    "ldom" | "ldoms" => Self::To(Level::Numa),
                    "rank" => Self::Rank,
                    "rank_ldom" => Self::RankLdom,
                    "map_cpu" => Self::Cpus(entries(list, id)?),
                    "mask_cpu" => Self::Cpus(entries(list, mask)?),
                    "map_ldom" => Self::Ldoms(entries(list, id)?),
                    "mask_ldom" => Self::Ldoms(entries(list, mask)?),
                    _ => return Err(value.part(word).is_not(
                        "none, threads, cores, sockets, ldoms, rank_ldom, or a map_ or mask_ list",
                    )),
                });
        }
        Ok(bind)
    }
}

/// The threads per core and the binding that a hint stands for.
fn read_hint(value: Value) -> Result<(Option<u32>, Level), FlagError> {
    match value.keyword().as_str() {
        "nomultithread" => Ok((Some(1), Level::Thread)),
        "multithread" => Ok((None, Level::Thread)),
        "compute_bound" | "memory_bound" => Ok((Some(1), Level::Core)),
        _ => Err(value.is_not("nomultithread, multithread, compute_bound or memory_bound")),
    }
}

fn node_range(value: Value) -> Result<(u32, u32), FlagError> {
    let count = |text| match value.part(text).keyword().strip_suffix('k') {
        Some(kibi) => Ok(value.part(kibi).positive()?.saturating_mul(1024)),
        None => value.part(text).positive(),
    };
    let (fewest, most) = value
        .text
        .split_once('-')
        .unwrap_or((value.text, value.text));
    let (fewest, most) = (count(fewest)?, count(most)?);
    if fewest <= most {
        Ok((fewest, most))
    } else {
        Err(value.is_not("a range that ascends"))
    }
}

/// Hosts in the order given, where `n1*2` stands for `n1,n1`.
fn host_names(value: Value, read: Read, is_file: bool) -> Result<Vec<String>, FlagError> {
    let parse = |text: &str| -> Result<Vec<String>, ClusterError> {
        let lines: Vec<&str> = text
            .lines()
            .filter_map(|line| line.split('#').next())
            .collect();
        let mut names = Vec::new();
        // A host's slots are its repeats here.
        for host in Host::parse_list(&lines.join(",").replace('*', ":"))? {
            let times = host.slots.unwrap_or(1) as usize;
            if names.len() + times > JobSpec::MAX_TASKS as usize {
                return Err(ClusterError::TooManyHosts);
            }
            names.extend(iter::repeat_n(host.name, times));
        }
        Ok(names)
    };
    if is_file {
        return value.file(read, parse);
    }
    parse(value.text)
        .map_err(|_| value.is_not("a list of hosts such as node[01-16],login, within the limit"))
}
