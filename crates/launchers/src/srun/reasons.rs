//! Says why srun places a step as it does.

use pinfold_topo_model::Level;

use super::allocation::Allocation;
use super::bind::{Binding, Cause};
use super::gpus::GpuBind;
use super::site::{
    BLOCK_BY_DEFAULT, ONE_TASK_PER_CORE, PACK_NODES, SOCKET_LEVELS, SPEC_CORES_FIRST,
};
use super::step::Step;
use super::variables::ALLOCATION;
use super::{AcrossNodes, AcrossSockets, BINDING_UNITS, CpuBind, Srun};
use crate::command_line::keyword_of;

/// What the result depends on besides the flags: the site's files or our assumptions, and srun's
/// variables.
pub(super) fn assumptions(srun: &Srun, allocation: &Allocation) -> Vec<String> {
    let site = srun.site();
    let mut reasons = Vec::new();
    if !site.has_slurm_conf {
        reasons.push(
            "No slurm.conf is given, so cons_tres, CR_Core and task/affinity are assumed"
                .to_owned(),
        );
    } else if !site.lists_nodes() {
        reasons.push("The site's file has no NodeName line, so no node is assumed to have specialised cores or a CpuBind; the output of `scontrol show node` would say".to_owned());
    }
    let assumed_nodes = allocation.assumed_nodes.iter();
    reasons.extend(assumed_nodes.map(|name| {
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
    let mut settings = Vec::from_iter(core_settings(step));
    settings.extend(binding_setting(binding));
    settings.extend(layout_settings(step, binding, hosts));
    if !settings.is_empty() {
        reasons.push(format!(
            "These settings of the site take effect: {}",
            settings.join(", ")
        ));
    } else if step.node.srun.site().has_slurm_conf {
        reasons.push("No setting in the site's slurm.conf changes this step".to_owned());
    }
    reasons.extend([step_size(step), cpu_binding(step, binding)]);
    reasons.extend(gpus(step));
    reasons
}

/// The site's settings that decide what a socket is, and which cores are specialised.
fn core_settings(step: &Step) -> impl Iterator<Item = String> {
    let (srun, site, host) = (step.node.srun, step.node.srun.site(), &step.node.settings);
    let (by_flags, by_site) = (srun.spec_counts(), srun.spec_counts().is_none());
    let counts_cores = by_flags.map_or(host.core_spec_count > 0, |counts| counts != (0, 0));
    let ignores_flags = by_site && srun.core_spec.or(srun.thread_spec).is_some();
    let (count, cpus) = (host.core_spec_count, &host.spec_cpus);
    let socket = keyword_of(&SOCKET_LEVELS, &host.sockets);
    let settings = [
        (!socket.is_empty()).then(|| socket.to_owned()),
        (by_site && count > 0).then(|| format!("CoreSpecCount={count}")),
        (by_site && !cpus.is_empty()).then(|| format!("CpuSpecList (CPUs {cpus})")),
        (site.spec_cores_first && counts_cores).then(|| SPEC_CORES_FIRST.to_owned()),
        ignores_flags.then(|| "AllowSpecResourcesUsage=NO".to_owned()),
    ];
    settings.into_iter().flatten()
}

/// The site's setting that chose the binding, if one did.
fn binding_setting(binding: &Binding) -> Option<String> {
    let key = match binding.cause {
        Cause::Node => "the nodes' CpuBind",
        Cause::Partition => "the partition's CpuBind",
        Cause::Site => "TaskPluginParam",
        Cause::Autobind => "TaskPluginParam=autobind",
        Cause::Flags | Cause::Counts => return None,
    };
    Some(match &binding.bind {
        CpuBind::To(level) => format!("{key}={}s", keyword_of(&BINDING_UNITS, level)),
        _ => format!("{key}=none"),
    })
}

/// The site's settings that change how the tasks are laid out over hosts and CPUs.
fn layout_settings(step: &Step, binding: &Binding, hosts: usize) -> impl Iterator<Item = String> {
    let (srun, site) = (step.node.srun, step.node.srun.site());
    let is_laid_out = matches!(binding.bind, CpuBind::To(_));
    let packs = srun.pack.is_none() && srun.across_nodes == AcrossNodes::Block && hosts > 1;
    let has_order = srun.across_sockets.is_some() || srun.is_plane();
    let binds_to_numa = binding.bind == CpuBind::To(Level::Numa);
    let settings = [
        (site.block_by_default && is_laid_out && !has_order).then_some(BLOCK_BY_DEFAULT),
        (site.one_task_per_core && is_laid_out).then_some(ONE_TASK_PER_CORE),
        (site.pack_nodes && packs).then_some(PACK_NODES),
        (site.constrains_cores && binds_to_numa).then_some("TaskPlugin=task/cgroup"),
    ];
    settings.into_iter().flatten().map(str::to_owned)
}

fn step_size(step: &Step) -> String {
    let (given, all) = (step.threads().count(), step.has_thread.len());
    if given == all {
        format!("srun gives the step all {all} CPUs of the host")
    } else if step.has_thread == step.node.usable {
        format!("srun gives the step the {given} of the host's {all} CPUs that are not specialised")
    } else {
        let (flag, beside) = match (step.node.srun.gpus.cpus_per_gpu, step.gpus) {
            (Some(_), _) => ("--cpus-per-gpu", ", first those near its GPUs"),
            (None, []) => ("-c or --exact", ""),
            (None, _) => ("-c or --exact", ", first those near its GPUs"),
        };
        format!(
            "With {flag}, srun gives the step only the cores that its tasks need, {given} of the host's {all} CPUs{beside}"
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
        Level::Numa => "NUMA nodes".to_owned(),
        _ => format!("{}s", keyword_of(&BINDING_UNITS, &level)),
    }
}

fn gpus(step: &Step) -> Vec<String> {
    if step.node.srun.gpus.binds_without_gpus() {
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
    let step_size = format!("srun gives the step {which} of the host's GPUs. {nearness}");
    vec![step_size, binding]
}
