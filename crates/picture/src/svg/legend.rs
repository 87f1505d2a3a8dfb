//! The legend of a picture. It explains only the colours and marks that the picture uses.

use std::collections::BTreeSet;

use pinfold_placement::JobSpec;
use pinfold_topo_model::Level;

use super::cores::{paint_of, solid, style};
use super::tile::{Area, Paint, Tile};
use super::{DETAIL, Scene, memory};
use crate::occupancy::CpuState;
use crate::palette::Hue;
use crate::words::{join_abridged, name, size};

pub(super) fn draw(scene: &Scene, width: usize) -> Tile {
    let entries = swatches(scene).into_iter().chain(remarks(scene));
    Tile::flow(entries, width.max(480), 16)
}

/// A sample of each colour, with its meaning.
fn swatches(scene: &Scene) -> Vec<Tile> {
    let mut entries = Vec::new();
    let mut add = |applies: bool, paint: Paint, text: &str| {
        if applies {
            let mut entry = Tile::blank(14, 14);
            entry.rect(Area::new(0, 1, 14, 12), 2, paint);
            entry.put(20, 0, Tile::text(DETAIL, text));
            entries.push(entry);
        }
    };
    let planned = scene.pattern.is_some();
    if let Some(pattern) = scene.pattern {
        add(true, paint_of(Hue::of(0)), "each task in its colour");
        let roles = pattern.tasks[0]
            .roles
            .keys()
            .filter(|role| *role != JobSpec::MAIN_ROLE);
        let roles = join_abridged(&Vec::from_iter(roles), ", ", |role| name(role));
        add(
            !roles.is_empty(),
            solid(Hue::of(0).strong),
            &format!("role {roles}"),
        );
    }
    for (state, text) in [
        (CpuState::Idle, if planned { "idle" } else { "usable" }),
        (CpuState::Reserved, "reserved"),
        (CpuState::Isolated, "isolated"),
        (CpuState::NotAllowed, "not allowed"),
    ] {
        let alone = !planned && scene.states.iter().all(|state| *state == CpuState::Idle);
        add(
            !alone && scene.states.contains(&state),
            style(&state).0,
            text,
        );
    }
    if let Some(pattern) = scene.pattern {
        add(
            !pattern.tasks[0].charges.is_empty(),
            solid(memory::CHARGED),
            "tasks' memory",
        );
        add(pattern.layout.is_some(), memory::ARENA, "arenas and banks");
    }
    entries
}

fn remarks(scene: &Scene) -> impl Iterator<Item = Tile> + use<> {
    let mut owners = scene.states.iter().filter_map(CpuState::owners);
    let threaded = scene
        .topology
        .spans(Level::Core)
        .iter()
        .any(|core| core.len() > 1);
    let remarks = [
        Some(
            match (threaded, scene.cells.split) {
                (true, true) => "A column is a core; each thread has its rank above its CPU id.",
                (true, false) => "A column is a core, with the CPU ids of its threads.",
                (false, _) => "Numbers in cells are CPU ids.",
            }
            .to_owned(),
        ),
        owners
            .any(|owners| owners.are_several())
            .then(|| "N+ is rank N and others.".to_owned()),
        (scene.topology.cpu_kinds().len() > 2).then(|| "Kind 0 is the slowest.".to_owned()),
        private_caches(scene).filter(|_| scene.pattern.is_none()),
    ];
    remarks
        .into_iter()
        .flatten()
        .map(|remark| Tile::text(DETAIL, &remark))
}

/// The sizes of the caches that are private to a core, which get no box.
fn private_caches(scene: &Scene) -> Option<String> {
    let topology = scene.topology;
    let sizes = |(level, label)| {
        let private = topology.domains(level).iter().filter(|cache| {
            let core = cache
                .cpus
                .first()
                .and_then(|cpu| topology.domain_of(Level::Core, cpu));
            core.is_some_and(|core| core.cpus == cache.cpus)
        });
        let sizes = Vec::from_iter(
            private
                .filter_map(|cache| cache.bytes)
                .collect::<BTreeSet<_>>(),
        );
        (!sizes.is_empty()).then(|| {
            format!(
                "{label} {}",
                join_abridged(&sizes, " or ", |&bytes| size(bytes))
            )
        })
    };
    let caches = Vec::from_iter(
        [(Level::L2, "L2"), (Level::L1, "L1")]
            .into_iter()
            .filter_map(sizes),
    );
    (!caches.is_empty()).then(|| format!("A core's own caches: {}.", caches.join(", ")))
}
