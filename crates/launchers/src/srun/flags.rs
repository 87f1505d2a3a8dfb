//! Reads the values of srun's flags.

use std::iter;

use pinfold_placement::{ClusterError, Host, JobSpec};
use pinfold_topo_model::Level;

use super::lists::{entries, id, mask, options};
use super::variables::{self, ALLOCATION};
use super::{AcrossNodes, AcrossSockets, BINDING_UNITS, CpuBind, MemBind, SlurmSite, Srun, getopt};
use crate::FlagError;
use crate::command_line::{self, ReadFile, Value, value_of};
use crate::variables::Lookup;

impl Srun {
    pub(crate) fn parse(
        line: &str,
        site: &SlurmSite,
        variable: Lookup,
        read: ReadFile,
    ) -> Result<Self, FlagError> {
        let (assignments, words) = command_line::split(line, &["srun"])?;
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
            match flag.name {
                "hint" => hint = Some(read_hint(flag.value())?),
                name => srun.read_flag(name, flag.value(), read)?,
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
        if let Some((threads, level)) = hint {
            (srun.threads_per_core, srun.cpu_bind) = (threads, Some(CpuBind::To(level)));
        }
        srun.add_implied_flags();
        match srun.conflict() {
            Some(conflict) => Err(FlagError::Conflict(conflict)),
            None => Ok(srun),
        }
    }

    fn read_flag(&mut self, name: &str, value: Value, read: ReadFile) -> Result<(), FlagError> {
        let text = value.text;
        match name {
            "ntasks" => self.tasks = Some(value.positive()?),
            "nodes" => self.nodes = Some(node_range(value)?),
            "cpus-per-task" => self.cpus_per_task = Some(value.positive()?),
            "nodelist" => self.nodelist = host_names(value, read, text.contains('/'))?,
            "nodefile" => self.nodelist = host_names(value, read, true)?,
            "exclude" => self.exclude = host_names(value, read, text.contains('/'))?,
            "relative" => self.relative = value.number()?,
            ALLOCATION => self.allocation = Some(value.positive()?),
            "partition" => self.partition = Some(text.to_owned()),
            "constraint" => self.constraint = Some(value.keyword()),
            "ntasks-per-node" => self.tasks_per_node = Some(value.positive()?),
            "ntasks-per-socket" => self.tasks_per_socket = Some(value.positive()?),
            "ntasks-per-core" => self.tasks_per_core = Some(value.positive()?),
            "threads-per-core" => self.threads_per_core = Some(value.positive()?),
            "distribution" => self.read_distribution(value)?,
            "cpu-bind" => {
                self.cpu_bind = CpuBind::parse(value)?.filter(|bind| *bind != CpuBind::Rank);
            }
            "mem-bind" => self.read_mem_bind(value)?,
            "core-spec" => self.core_spec = Some(value.number()?),
            "thread-spec" => self.thread_spec = Some(value.number()?),
            "exact" => self.exact = true,
            // With a value, as in `--exclusive=user`, the flag applies to the allocation and
            // not the step.
            "exclusive" => self.exact |= text.is_empty(),
            "overcommit" => self.overcommit = true,
            _ => self.gpus.read(name, value)?,
        }
        Ok(())
    }

    /// Sets the count of tasks, the binding and `--exact` where other flags imply them.
    fn add_implied_flags(&mut self) {
        if self.tasks_per_node.is_none() {
            self.tasks = self.tasks.or(self.gpus.stated_tasks());
        }
        let implied = [
            (self.threads_per_core, Level::Thread),
            (self.tasks_per_core.filter(|&most| most > 1), Level::Thread),
            (self.tasks_per_core, Level::Core),
            (self.tasks_per_socket, Level::Package),
        ];
        if self.cpu_bind.is_none() {
            self.cpu_bind = implied
                .into_iter()
                .find_map(|(flag, level)| flag.map(|_| CpuBind::To(level)));
        }
        self.exact |= self.cpus_per_task.is_some() && !self.overcommit;
        self.exact |= self.gpus.cpus_per_gpu.is_some();
    }

    /// The first combination of flags that srun refuses.
    fn conflict(&self) -> Option<&'static str> {
        let (per_node, cpus) = (self.tasks_per_node.is_some(), self.cpus_per_task.is_some());
        Some(if self.core_spec > Some(0) && self.thread_spec > Some(0) {
            "--core-spec and --thread-spec cannot be combined"
        } else if self.threads_per_core.is_some() && self.tasks_per_core > self.threads_per_core {
            "--ntasks-per-core cannot be above --threads-per-core"
        } else if self.is_plane() && self.pack.is_some() {
            "--distribution=plane takes neither Pack nor NoPack"
        } else if self.prefer && self.mem_bind.is_none() {
            "--mem-bind=prefer needs a choice of nodes, such as prefer,local"
        } else if self.across_nodes == AcrossNodes::Arbitrary && self.nodelist.is_empty() {
            "--distribution=arbitrary needs each rank's host in --nodelist"
        } else {
            return self.gpus.conflict(self.tasks, per_node, cpus);
        })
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
            let unit = value_of(&BINDING_UNITS, word.strip_suffix('s').unwrap_or(word));
            let known = "none, threads, cores, sockets, ldoms, rank_ldom, or a map_ or mask_ list";
            bind = Some(match word {
                "q" | "quiet" | "v" | "verbose" => continue,
                "no" | "none" => Self::None,
                "rank" => Self::Rank,
                "rank_ldom" => Self::RankLdom,
                "map_cpu" => Self::Cpus(entries(list, id)?),
                "mask_cpu" => Self::Cpus(entries(list, mask)?),
                "map_ldom" => Self::Ldoms(entries(list, id)?),
                "mask_ldom" => Self::Ldoms(entries(list, mask)?),
                _ => Self::To(unit.ok_or_else(|| value.part(word).is_not(known))?),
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
fn host_names(value: Value, read: ReadFile, is_file: bool) -> Result<Vec<String>, FlagError> {
    let parse = |text: &str| -> Result<Vec<String>, ClusterError> {
        let lines: Vec<&str> = text
            .lines()
            .filter_map(|line| line.split('#').next())
            .collect();
        let mut names = Vec::new();
        // `n1*2` is parsed as `n1:2`, so a host's count of slots is its count of repeats.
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
