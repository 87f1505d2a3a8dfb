//! Says why srun places a step as it does.

use pinfold_topo_model::Level;

use super::allocation::Allocation;
use super::bind::{Binding, Cause};
use super::gpus::GpuBind;
use super::step::Step;
use super::variables::ALLOCATION;
use super::{AcrossNodes, AcrossSockets, CpuBind, Srun};

/// What the answer rests on besides the flags: the site's files, or their absence, and variables.
pub(super) fn premises(srun: &Srun, allocation: &Allocation) -> Vec<String> {
    let site = srun.site();
    let mut reasons = Vec::new();
    if !site.has_slurm_conf {
        reasons.push("No slurm.conf is given, so Slurm's defaults are assumed".to_owned());
    } else if !site.lists_nodes() {
        reasons.push("The site's file has no NodeName line, so no node is assumed to have specialised cores or a CpuBind; the output of `scontrol show node` would say".to_owned());
    }
    let models = allocation.models.iter();
    reasons.extend(models.map(|name| {
        format!("A host whose name the site does not know is taken to be like its node {name}")
    }));
    for variable in &srun.variables {
        let (source, text) = (&variable.source, variable.text.escape_debug());
        reasons.push(match variable.name {
            ALLOCATION => format!("The variable {source} limits the step to {text} hosts"),
            "nodefile" => format!("The variable {source} lists each rank's host in {text}"),
            name @ ("exact" | "overcommit") => format!("The variable {source} acts as --{name}"),
            name => format!("The variable {source} acts as --{name}={text}"),
        });
    }
    reasons
}

/// The site's settings that took effect, which CPUs and GPUs the step gets, and how its tasks are
/// bound to them.
pub(super) fn of(step: &Step, binding: &Binding, hosts: usize) -> Vec<String> {
    let mut reasons = Vec::new();
    let settings = settings(step, binding, hosts);
    if !settings.is_empty() {
        reasons.push(format!(
            "These settings of the site take effect: {}",
            settings.join(", ")
        ));
    } else if step.node.srun.site().has_slurm_conf {
        reasons.push("No setting in the site's slurm.conf changes this step".to_owned());
    }
    reasons.extend([extent(step), cpu_binding(step, binding)]);
    reasons.extend(gpus(step));
    reasons
}

fn settings(step: &Step, binding: &Binding, hosts: usize) -> Vec<String> {
    let (srun, site, host) = (step.node.srun, step.node.srun.site(), &step.node.settings);
    let unit = match binding.bind {
        CpuBind::To(level) => objects(level).replace("NUMA nodes", "ldoms"),
        _ => "none".to_owned(),
    };
    let is_laid_out = matches!(binding.bind, CpuBind::To(_));
    let (asked, of_site) = (srun.specialises(), srun.specialises().is_none());
    let counts_spec = asked.map_or(host.core_spec_count > 0, |counts| counts != (0, 0));
    let packs = srun.pack.is_none() && srun.across_nodes == AcrossNodes::Block && hosts > 1;
    let has_order = srun.across_sockets.is_some() || srun.is_plane();
    let settings = [
        (host.sockets == Level::L3, "l3cache_as_socket".to_owned()),
        (
            host.sockets == Level::Numa,
            "numa_node_as_socket".to_owned(),
        ),
        (
            of_site && host.core_spec_count > 0,
            format!("CoreSpecCount={}", host.core_spec_count),
        ),
        (
            of_site && !host.spec_cpus.is_empty(),
            format!("CpuSpecList (CPUs {})", host.spec_cpus),
        ),
        (
            site.spec_cores_first && counts_spec,
            "spec_cores_first".to_owned(),
        ),
        (
            of_site && srun.core_spec.or(srun.thread_spec).is_some(),
            "AllowSpecResourcesUsage=NO".to_owned(),
        ),
        (
            binding.cause == Cause::Node,
            format!("the nodes' CpuBind={unit}"),
        ),
        (
            binding.cause == Cause::Partition,
            format!("the partition's CpuBind={unit}"),
        ),
        (
            binding.cause == Cause::Site,
            format!("TaskPluginParam={unit}"),
        ),
        (
            binding.cause == Cause::Autobind,
            format!("TaskPluginParam=autobind={unit}"),
        ),
        (
            site.block_by_default && is_laid_out && !has_order,
            "CR_CORE_DEFAULT_DIST_BLOCK".to_owned(),
        ),
        (
            site.one_task_per_core && is_laid_out,
            "CR_ONE_TASK_PER_CORE".to_owned(),
        ),
        (site.pack_nodes && packs, "CR_Pack_Nodes".to_owned()),
        (
            site.confines && binding.bind == CpuBind::To(Level::Numa),
            "TaskPlugin=task/cgroup".to_owned(),
        ),
    ];
    let in_effect = settings.into_iter().filter(|&(in_effect, _)| in_effect);
    in_effect.map(|(_, setting)| setting).collect()
}

fn extent(step: &Step) -> String {
    let (held, all) = (step.threads().count(), step.held.len());
    if held == all {
        format!("srun gives the step all {all} CPUs of the host")
    } else if step.held == step.node.usable {
        format!("srun gives the step the {held} of the host's {all} CPUs that are not specialised")
    } else {
        let (flag, beside) = match (step.node.srun.gpus.cpus_per_gpu, step.gpus) {
            (Some(_), _) => ("--cpus-per-gpu", ", first those near its GPUs"),
            (None, []) => ("-c or --exact", ""),
            (None, _) => ("-c or --exact", ", first those near its GPUs"),
        };
        format!(
            "With {flag}, srun gives the step only the cores that its tasks need, {held} of the host's {all} CPUs{beside}"
        )
    }
}

fn cpu_binding(step: &Step, binding: &Binding) -> String {
    let cause = match binding.cause {
        Cause::Flags => "as its flags or variables say",
        Cause::Counts => "since the step has as many as its tasks ask for CPUs",
        _ => "as the site says",
    };
    match (&binding.bind, binding.cause) {
        (&CpuBind::To(level), _) => {
            let order = match step.node.srun.layout_order() {
                AcrossSockets::Cyclic => {
                    "The sockets take turns at giving a task its CPUs (cyclic)"
                }
                AcrossSockets::Fcyclic => {
                    "The sockets take turns at giving each CPU of a task (fcyclic)"
                }
                AcrossSockets::Block => "It fills one socket before the next (block)",
            };
            format!("srun binds tasks to {}, {cause}. {order}", objects(level))
        }
        (CpuBind::None, Cause::Counts) => format!(
            "Each task may run on the whole step, since its sockets, cores and threads all differ in number from the {} CPUs that the tasks ask for; --cpu-bind would bind them",
            step.tasks * step.cpus_per_task
        ),
        (CpuBind::None, _) => format!("Each task may run on the whole step, {cause}"),
        _ => "srun binds each task to what --cpu-bind names for its local rank".to_owned(),
    }
}

fn objects(level: Level) -> String {
    match level {
        Level::Package => "sockets".to_owned(),
        Level::Numa => "NUMA nodes".to_owned(),
        _ => format!("{level}s"),
    }
}

fn gpus(step: &Step) -> Vec<String> {
    if step.node.srun.gpus.binds_in_vain() {
        return vec!["The step asks for no GPU, so it has none to bind; if it inherits its job's, add their count, such as --gpus-per-node".to_owned()];
    } else if step.gpus.is_empty() {
        return Vec::new();
    }
    let (count, present) = (step.gpus.len(), step.node.gpus.len());
    let nearness = match step.node.settings.lists_gpus {
        true => "A GPU is near the Cores= that gres.conf gives it",
        false => {
            "No gres.conf lists them, so a GPU is near the CPUs that the machine says, as with AutoDetect"
        }
    };
    let binding = match step.node.srun.gpus.binding() {
        GpuBind::None => "Each task can use all of the step's GPUs (none)".to_owned(),
        GpuBind::Closest => "Each task gets all of the step's GPUs that are near its CPUs, or else the first (closest)".to_owned(),
        GpuBind::PerTask(each) => format!("Tasks in turn get GPUs that no other has, near ones first (per_task:{each})"),
        GpuBind::Single(most) => format!("Tasks in turn get one GPU that has room for them, a near one first (single:{most})"),
        GpuBind::List(_) => "Each task gets the GPUs that --gpu-bind names for its local rank, or else the first".to_owned(),
    };
    let which = match count == present {
        true => "all".to_owned(),
        false => format!("the first {count}"),
    };
    let extent = format!("srun gives the step {which} of the host's GPUs. {nearness}");
    vec![extent, binding]
}
