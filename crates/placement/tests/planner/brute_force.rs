//! The ledger against trying every set of cells, on small machines that are partly taken.

use pinfold_placement::{ByteSize, JobSpec, Ledger, Span};
use pinfold_topo_model::{CpuSet, DeviceKind, Level, Topology};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::strategy::ValueTree;
use proptest::test_runner::TestRunner;

use crate::generate::{Shape, shapes};

const SMALL: [usize; 4] = [2, 2, 2, 3];

/// The free CPUs, cut wherever a package, node or L3 ends.
fn cells(machine: &Topology, free: &CpuSet) -> Vec<CpuSet> {
    let domains =
        |cpu| [Level::Package, Level::Numa, Level::L3].map(|level| machine.index_of(level, cpu));
    let cpus: Vec<_> = machine
        .order()
        .iter()
        .copied()
        .filter(|&cpu| free.contains(cpu))
        .collect();
    cpus.chunk_by(|&a, &b| domains(a) == domains(b))
        .map(|cell| cell.iter().copied().collect())
        .collect()
}

/// The least span of any set of cells that `suffices`.
fn best(
    machine: &Topology,
    free: &CpuSet,
    suffices: impl Fn(&CpuSet, usize) -> bool,
) -> Option<Span> {
    let cells = cells(machine, free);
    let subset = |mask: u32| {
        cells
            .iter()
            .enumerate()
            .filter(|(index, _)| mask >> index & 1 == 1)
            .map(|(_, cell)| cell)
            .collect()
    };
    let sufficient = (1..1_u32 << cells.len())
        .map(|mask| (subset(mask), mask.count_ones() as usize))
        .filter(|(cpus, cells)| suffices(cpus, *cells));
    sufficient.map(|(cpus, _)| Span::of(machine, &cpus)).min()
}

/// A ledger in which one job has the CPUs at these positions.
fn holding(machine: &Topology, taken: &[bool]) -> Ledger {
    let cpus = machine
        .order()
        .iter()
        .zip(taken)
        .filter(|&(_, &taken)| taken)
        .map(|(&cpu, _)| cpu);
    let cpus = &cpus.collect::<CpuSet>() & machine.inherited_cpus();
    let mut ledger = Ledger::default();
    if !cpus.is_empty() {
        let mut job = JobSpec::default();
        job.cpu_list = vec![cpus.to_string().parse().unwrap()];
        ledger.admit(machine, "others", &job).unwrap();
    }
    ledger
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(1500))]

    #[test]
    fn cpus_alone_get_the_fewest_packages_then_nodes_then_l3s(
        shape in shapes(SMALL),
        taken in vec(proptest::bool::weighted(0.3), 48),
        tasks in prop_oneof![2 => Just(1_u32), 1 => 2..=4_u32],
        each in 1..=12_u32,
    ) {
        let machine = shape.dense();
        let ledger = holding(&machine, &taken);
        let free = machine.inherited_cpus() - ledger.held_cpus();
        let each = each.div_ceil(tasks);
        let granted = ledger.fit(&machine, &JobSpec::tasks(tasks).cpus(each)).ok().map(|fit| fit.span);
        let best = best(&machine, &free, |cpus, _| cpus.len() >= (tasks * each) as usize);
        if tasks == 1 {
            prop_assert_eq!(granted, best);
        } else {
            // Several tasks may take more domains, so that each lies in one.
            prop_assert_eq!(granted.is_some(), best.is_some());
        }
    }
}

/// How often the ledger did worse than brute force.
#[derive(Debug, Default)]
struct Gap {
    fit: u32,
    refused: u32,
    more_packages: u32,
    more_nodes: u32,
    more_l3s: u32,
}

impl Gap {
    /// Admits one task, and compares it with the best cells whose nodes have its memory and GPUs.
    fn measure(&mut self, machine: &Topology, ledger: &mut Ledger, name: &str, job: &JobSpec) {
        let grants = || ledger.grants().values();
        let free = machine.inherited_cpus() - ledger.held_cpus();
        let suffices = |cpus: &CpuSet, cells: usize| {
            let left = |node: &pinfold_topo_model::Node| {
                let charges = grants()
                    .flat_map(|grant| grant.charges())
                    .filter(|charge| charge.node == node.id);
                node.bytes.unwrap() - charges.map(|charge| charge.bytes).sum::<u64>()
            };
            let memory: u64 = machine
                .nodes()
                .iter()
                .filter(|node| !node.cpus.is_disjoint(cpus))
                .map(left)
                .sum();
            let gpus =
                machine.devices().unwrap().iter().filter(|device| {
                    device.kind == DeviceKind::Gpu && !device.cpus.is_disjoint(cpus)
                });
            let gpus = gpus.filter(|gpu| {
                grants()
                    .flat_map(|grant| grant.devices())
                    .all(|held| held.pci != gpu.pci)
            });
            // The task must have a CPU in each cell that it counts on.
            (cells..=cpus.len()).contains(&(job.cpus.unwrap() as usize))
                && memory >= job.memory.unwrap().0
                && gpus.count() as u32 >= job.gpus.unwrap_or(0)
        };
        let best = best(machine, &free, suffices);
        let granted = ledger
            .admit(machine, name, job)
            .ok()
            .map(|grant| Span::of(machine, &grant.cpus));
        let Some(best) = best else { return };
        self.fit += 1;
        match granted {
            None => self.refused += 1,
            Some(span) if span <= best => {}
            Some(span) if span.packages > best.packages => self.more_packages += 1,
            Some(span) if span.nodes > best.nodes => self.more_nodes += 1,
            Some(_) => self.more_l3s += 1,
        }
    }
}

/// The figures of docs/performance.md.
#[test]
fn with_memory_and_gpus_the_gap_is_as_measured() {
    let mut runner = TestRunner::deterministic();
    let cases = (shapes(SMALL), vec((1..=8_u32, 1..=10_u64, 1..=2_u32), 6));
    let (mut memory, mut gpus) = (Gap::default(), Gap::default());
    for _ in 0..400 {
        let (mut shape, requests): (Shape, _) = cases.new_tree(&mut runner).unwrap().current();
        shape
            .packages
            .iter_mut()
            .flatten()
            .for_each(|node| node.gib = node.gib.max(4));
        let machine = shape.dense();
        let (mut without_gpus, mut with_gpus) = (Ledger::default(), Ledger::default());
        for (name, (cpus, gib, count)) in requests.into_iter().enumerate() {
            let job = JobSpec::tasks(1).cpus(cpus).memory(ByteSize::gib(gib));
            memory.measure(&machine, &mut without_gpus, &name.to_string(), &job);
            gpus.measure(
                &machine,
                &mut with_gpus,
                &name.to_string(),
                &job.gpus(count),
            );
        }
    }
    insta::assert_snapshot!(format!("memory: {memory:?}\nmemory and GPUs: {gpus:?}"), @r"
    memory: Gap { fit: 906, refused: 0, more_packages: 0, more_nodes: 2, more_l3s: 12 }
    memory and GPUs: Gap { fit: 548, refused: 3, more_packages: 13, more_nodes: 12, more_l3s: 15 }
    ");
}
