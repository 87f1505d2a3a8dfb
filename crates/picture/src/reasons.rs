//! The sentences that explain the planner's decisions.

use std::fmt::{self, Write};

use pinfold_placement::explain::{Choice, CpuRule, GpuRule, TaskCount};
use pinfold_placement::{
    ArenaScope, Binding, Distribution, HostOrder, JobChange, KeyValue, MemoryPolicy, NodeChoice,
    Term, Unit,
};

use crate::numbers::NumberList;
use crate::words::counted;

/// A sentence or two, without a final full stop.
pub(crate) fn choice_text(choice: &Choice) -> String {
    let mut text = String::new();
    // Writing to a string cannot fail.
    let _ = write_choice(&mut text, choice);
    text
}

fn write_choice(f: &mut String, choice: &Choice) -> fmt::Result {
    match choice {
        Choice::Hosts(HostOrder::Block) => f.write_str("Each host's ranks follow one another"),
        Choice::Hosts(HostOrder::Plane(size)) => {
            let ranks = counted(*size as usize, "rank");
            write!(f, "Hosts take turns at getting {ranks}")
        }
        Choice::Hosts(_) => f.write_str("The job lists each rank's host"),
        Choice::Tasks(count) => write!(
            f,
            "The job gives no number of tasks, so {}",
            task_count(*count)
        ),
        Choice::Scope {
            permitted,
            excluded,
        } => {
            write!(f, "The job may use {}", counted(*permitted, "CPU"))?;
            excluded.iter().try_for_each(|(obstacle, cpus)| {
                let verb = if cpus.len() == 1 { "is" } else { "are" };
                write!(f, "; {:.32} {verb} {obstacle}", NumberList::from(cpus))
            })
        }
        Choice::Smt(limit) => {
            let threads = counted(*limit as usize, "thread");
            write!(
                f,
                "With {}, the job uses at most {threads} of each core",
                Term::Key("smt")
            )
        }
        Choice::InOne(level) => write!(f, "The job keeps to one {}, as asked", level.noun()),
        Choice::Cpus { size, rule } => cpus(f, *size, rule),
        Choice::WithoutMemory(cpus) => write!(
            f,
            "CPUs {:.32} are left out, since their nodes have no room for a task's memory",
            NumberList::from(cpus)
        ),
        Choice::Limited { nodes, class } => write!(
            f,
            "On {} {:.32} it is the {}, not the CPUs, that limits the tasks there",
            if nodes.len() == 1 { "node" } else { "nodes" },
            NumberList::from(nodes),
            class.map_or("memory".to_owned(), |class| format!("number of {class}s"))
        ),
        Choice::Spanning { tasks, proven } => write!(
            f,
            "The tasks do not fit one node each, so {tasks} must span several. {}",
            match proven {
                true => "No placement gives them fewer packages and nodes",
                false => "The search for a narrower placement was cut off",
            }
        ),
        Choice::Rounds(rounds) => write!(
            f,
            "With {}, the tasks go round the CPUs {rounds} times",
            JobChange::new("oversubscribe", KeyValue::Switch(true))
        ),
        Choice::Gpus(rule) => gpus(f, *rule),
        Choice::NicsByGpus => {
            f.write_str("NICs go to the tasks whose GPUs are the fewest PCIe bridges away")
        }
        Choice::Widened(Binding::None) => {
            write!(
                f,
                "With {}, each task may run on any CPU of the job",
                JobChange::text("bind", Binding::None)
            )
        }
        Choice::Widened(Binding::To(level)) => write!(
            f,
            "With {}, each task may run on all the job's CPUs in any {} that it touches",
            JobChange::text("bind", level),
            level.noun()
        ),
        Choice::Span { job, machine } => {
            let parts = [
                (job.packages, machine.packages, "package"),
                (job.nodes, machine.nodes, "node"),
                (job.l3s, machine.l3s, "L3"),
            ];
            let parts: Vec<String> = parts
                .into_iter()
                .filter(|&(_, all, _)| all > 1)
                .map(|(some, all, noun)| format!("{some} of {}", counted(all, noun)))
                .collect();
            write!(f, "The tasks lie on {}", parts.join(", "))
        }
        Choice::Roles => f.write_str("Roles take the end of each share, and main has the rest"),
        Choice::Memory { policy, nodes } => memory(f, *policy, nodes.as_ref()),
        Choice::Charged(bytes) => write!(
            f,
            "Each task's {bytes:#} is counted against nodes that have room for it"
        ),
        Choice::Arenas { count, bytes, per } => {
            write!(f, "{bytes:#} is cut into {}", counted(*count, "arena"))?;
            match per {
                ArenaScope::Node => f.write_str(" by node, beside the CPUs that use them"),
                ArenaScope::Task => f.write_str(" by task, so that no two tasks contend"),
                ArenaScope::Group(level) => write!(f, " by {}", level.noun()),
                ArenaScope::Interleave => f.write_str(", with pages on each node in turn"),
                ArenaScope::Replica => f.write_str(" of one size, for a copy on each node"),
                _ => Ok(()),
            }
        }
    }
}

fn task_count(count: TaskCount) -> &'static str {
    match count {
        TaskCount::Slots => "each slot has one",
        TaskCount::Listed => "each entry of its CPU list is one",
        TaskCount::Gpus => "there are as many as the GPUs allow",
        TaskCount::One => "a host has one",
    }
}

fn cpus(f: &mut String, size: Option<(u32, Unit)>, rule: &CpuRule) -> fmt::Result {
    match (rule, size) {
        (CpuRule::Listed, _) => {
            return f.write_str("Each task gets the CPUs that the job lists for it");
        }
        (CpuRule::Pool, _) => {
            return f.write_str(
                "The job asks for parts of CPUs, so each task runs on all that it may use",
            );
        }
        (_, Some((each, unit))) => write!(f, "Each task gets {}, ", unit.count(each.into()))?,
        (CpuRule::NearDevices(class), None) => {
            return write!(
                f,
                "The job has no size, so tasks share out the CPUs nearest to their {class}s"
            );
        }
        (_, None) => f.write_str("The job has no size, so its tasks share out the CPUs")?,
    }
    match rule {
        CpuRule::Listed | CpuRule::Pool => Ok(()),
        CpuRule::NearDevices(class) => write!(f, "the nearest to its {class}s that are left"),
        CpuRule::Distributed(Distribution::Pack) => f.write_str(
            "packed into few packages, nodes and L3s, which keeps tasks close and the rest of the machine whole",
        ),
        CpuRule::Distributed(Distribution::Spread) => f.write_str(
            "spread evenly over packages, nodes and L3s, for the most cache and memory bandwidth",
        ),
        CpuRule::Distributed(orders) if size.is_some() => write!(f, "taken in the order {orders}"),
        CpuRule::Distributed(orders) => write!(f, " in the order {orders}"),
        CpuRule::WholeNodes => f.write_str(". They are fewer than the nodes, so each gets whole nodes"),
        CpuRule::WholeCores => f.write_str(
            " in whole cores: none across nodes, and as equally as each node allows",
        ),
        CpuRule::AcrossNodes => f.write_str(
            " evenly inside each package. Some cross nodes, which makes the smallest share larger",
        ),
        CpuRule::ByMemory => f.write_str(" of the nodes that their memory fits"),
        CpuRule::PartsOfCores => {
            f.write_str(". They outnumber the cores, so some must share one")
        }
    }
}

fn gpus(f: &mut String, rule: GpuRule) -> fmt::Result {
    match rule {
        GpuRule::Ranked => f.write_str("Ranks take the GPUs in the order in which they are visible"),
        GpuRule::Shared => f.write_str("The GPUs are too few, so the tasks share all of them evenly"),
        GpuRule::Nearest { linked } => write!(
            f,
            "{}, so the job gets those that lie closest together and beside free CPUs",
            if linked { "All free GPUs are linked alike" } else { "No link between the free GPUs is known" }
        ),
        GpuRule::Links { in_job: 0, .. } => f.write_str(
            "No choice of GPUs has a link inside it, so the job gets those that leave later jobs the most links",
        ),
        GpuRule::Links { in_tasks, in_job, proven } => {
            let which = if proven { "of those that are free" } else { "that a bounded search found" };
            write!(f, "The GPUs are the best linked {which}: ")?;
            if 0 < in_tasks && in_tasks < in_job {
                write!(f, "{} GB/s inside the tasks, and ", in_tasks / 1000)?;
            }
            write!(f, "{} GB/s between all pairs. A tie goes to the closest GPUs, and then to those that leave later jobs the most links", in_job / 1000)
        }
    }
}

fn memory(f: &mut String, policy: MemoryPolicy, nodes: Option<&NodeChoice>) -> fmt::Result {
    let nodes = match nodes {
        None => "the nodes listed for it".to_owned(),
        Some(NodeChoice::Own) => "the nodes nearest to its CPUs".to_owned(),
        Some(NodeChoice::All) => "all allowed nodes".to_owned(),
        Some(NodeChoice::Kind(kind)) => format!("the nearest {kind} memory"),
        Some(NodeChoice::Listed(nodes)) => format!("node {:.32}", NumberList::from(nodes)),
        Some(_) => "its nodes".to_owned(),
    };
    match policy {
        MemoryPolicy::FirstTouch => f.write_str(
            "No memory policy is set, so a page lands beside the CPU that first touches it",
        ),
        MemoryPolicy::Local => f.write_str(
            "A page lands beside the CPU that first touches it, whatever policy is inherited",
        ),
        MemoryPolicy::Bind => write!(
            f,
            "Each task's memory is bound to {nodes}; a task that outgrows it is killed"
        ),
        MemoryPolicy::Prefer => write!(f, "Each task's pages go to {nodes} while there is room"),
        MemoryPolicy::Interleave => write!(f, "Each task's pages go round {nodes}"),
        MemoryPolicy::Weighted => write!(f, "Each task's pages go round {nodes}, by weight"),
        _ => write!(f, "Each task's memory policy is {policy}"),
    }
}
