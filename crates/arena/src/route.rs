//! The order in which each CPU tries the arenas.

use std::collections::BTreeMap;
use std::sync::Arc;

use pinfold_placement::{Arena, Layout};
use pinfold_topo_model::{CpuId, Level, NodeId, Topology};

/// Arenas by their index, each with whether a block from it counts as a spill. The first is the
/// CPU's home arena.
pub(crate) type Route = Arc<[(usize, bool)]>;

/// Where the threads on one CPU allocate.
#[derive(Clone)]
pub(crate) struct CpuRoute {
    pub(crate) route: Route,
    /// The first arena of the route.
    pub(crate) home: usize,
    /// The CPU's shard, modulo the arena's number of shards.
    pub(crate) shard: usize,
}

/// Indexed by CPU id, and never empty. An id that is no CPU has the route of the next CPU.
pub(crate) fn cpu_routes(topology: &Topology, layout: &Layout) -> Box<[CpuRoute]> {
    let mut homed = vec![0; layout.arenas.len()];
    let mut cpu_routes = Vec::new();
    for (cpu, route) in routes(topology, layout) {
        let (home, _) = route[0];
        let shard = homed[home];
        homed[home] += 1;
        cpu_routes.resize(cpu.0 as usize + 1, CpuRoute { route, home, shard });
    }
    cpu_routes.into()
}

/// The route of each online CPU, and of each that the layout names.
fn routes(topology: &Topology, layout: &Layout) -> BTreeMap<CpuId, Route> {
    let mut own: BTreeMap<CpuId, Vec<usize>> = BTreeMap::new();
    for (index, arena) in layout.arenas.iter().enumerate() {
        arena
            .cpus
            .iter()
            .for_each(|cpu| own.entry(cpu).or_default().push(index));
    }
    // A thread can change its affinity, so CPUs outside the plan need a route too.
    let mut nearest = BTreeMap::new();
    for cpu in topology.cpus() {
        own.entry(cpu).or_insert_with(|| {
            let node = topology
                .domain_of(Level::Numa, cpu)
                .and_then(|home| home.os_id)
                .map(NodeId);
            nearest
                .entry(node)
                .or_insert_with(|| nearest_arenas(topology, layout, node))
                .clone()
        });
    }
    let mut known = BTreeMap::new();
    let mut route_of = |own| {
        Route::clone(
            known
                .entry(own)
                .or_insert_with_key(|own: &Vec<usize>| route(layout, own)),
        )
    };
    own.into_iter()
        .map(|(cpu, own)| (cpu, route_of(own)))
        .collect()
}

/// The arenas on the nearest node that has any, or else the first arena.
fn nearest_arenas(topology: &Topology, layout: &Layout, from: Option<NodeId>) -> Vec<usize> {
    let nodes = from
        .map(|node| topology.nodes_by_distance(node))
        .unwrap_or_default();
    let mut by_distance = nodes
        .into_iter()
        .map(|node| on_node(&layout.arenas, node).collect::<Vec<_>>());
    by_distance
        .find(|arenas| !arenas.is_empty())
        .unwrap_or_else(|| vec![0])
}

fn on_node(arenas: &[Arena], node: NodeId) -> impl Iterator<Item = usize> {
    (0..arenas.len()).filter(move |&index| arenas[index].nodes.contains(node))
}

/// Goes node by node from the first of a CPU's `own` arenas, and on each tries its own first.
fn route(layout: &Layout, own: &[usize]) -> Route {
    let home = &layout.arenas[own[0]];
    let nodes: Vec<NodeId> = home
        .nodes
        .iter()
        .chain(home.fallback.iter().copied())
        .collect();
    let mut steps: Vec<(usize, bool, usize)> = Vec::new();
    for (index, arena) in layout.arenas.iter().enumerate() {
        let place = nodes.iter().position(|&node| arena.nodes.contains(node));
        let spills = own.binary_search(&index).is_err();
        if !spills || (place.is_some() && !layout.strict) {
            steps.push((place.unwrap_or(usize::MAX), spills, index));
        }
    }
    steps.sort_unstable();
    steps
        .into_iter()
        .map(|(_, spills, index)| (index, spills))
        .collect()
}
