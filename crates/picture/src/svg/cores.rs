//! Cores as columns of threads, under a band that names their ranks.

use std::ops::Range;

use pinfold_placement::{JobSpec, Pattern};
use pinfold_topo_model::{CpuSet, Level, Topology};

use super::Scene;
use super::tile::{Area, Font, GREY, Paint, TEXT_COLOUR, Tile, WHITE};
use crate::occupancy::{self, CpuState, Owners, even_rows};
use crate::palette::Hue;
use crate::words::ranks;

pub(super) const HATCHING: &str = r##"<pattern id="hatching" width="4" height="4" patternUnits="userSpaceOnUse" patternTransform="rotate(45)"><rect width="4" height="4" fill="#f1f2f4"/><rect width="1.2" height="4" fill="#c3c9d1"/></pattern>"##;

const PER_ROW: usize = 16;
const GAP: usize = 4;
const LINE: usize = 16;
const ID: Font = Font::plain(9, TEXT_COLOUR);
const BAND: Font = Font::bold(10, WHITE);

/// The settings that all hardware threads' cells in a picture share.
pub(super) struct Cells {
    width: usize,
    /// Whether some core has different ranks on its threads. Each cell then shows its own rank.
    pub(super) split: bool,
    /// The CPUs of any role but the main one.
    pub(super) in_roles: CpuSet,
}

impl Cells {
    pub(super) fn new(topology: &Topology, pattern: Option<&Pattern>, states: &[CpuState]) -> Self {
        let marks = states
            .iter()
            .filter_map(CpuState::owners)
            .map(|owners| BAND.width(&owners.label()));
        let ids = topology.cpus().last().map(|cpu| ID.width(&cpu.to_string()));
        let is_split = |core: &Range<usize>| {
            let mut owners = states[core.clone()]
                .iter()
                .filter(|state| state.owners().is_some());
            owners
                .next()
                .is_some_and(|first| owners.any(|other| other != first))
        };
        let roles = pattern
            .iter()
            .flat_map(|pattern| &pattern.tasks)
            .flat_map(|task| &task.roles);
        Self {
            width: marks.chain(ids).fold(19, usize::max) + 5,
            split: topology.spans(Level::Core).iter().any(is_split),
            in_roles: roles
                .filter(|(role, _)| *role != JobSpec::MAIN_ROLE)
                .map(|(_, cpus)| cpus)
                .collect(),
        }
    }
}

pub(super) fn paint_of(hue: Hue) -> Paint {
    Paint::new(hue.tint, hue.strong)
}

pub(super) fn solid(colour: &'static str) -> Paint {
    Paint::new(colour, colour)
}

/// The colours of a thread's box and of its number.
pub(super) fn style(state: &CpuState) -> (Paint, &'static str) {
    match state {
        CpuState::Assigned(owners) => (paint_of(owners.hue()), TEXT_COLOUR),
        CpuState::Idle => (Paint::new(WHITE, "#8b94a1"), TEXT_COLOUR),
        CpuState::Reserved | CpuState::Isolated => {
            (Paint::new("url(#hatching)", "#8b94a1"), TEXT_COLOUR)
        }
        CpuState::NotAllowed => (Paint::new("#c9ced6", "#aab1bc"), GREY),
    }
}

/// Draws the cores in a range of the logical order.
pub(super) fn draw(scene: &Scene, span: Range<usize>) -> Tile {
    let cores = occupancy::cores(scene.topology, span);
    Tile::column(even_rows(&cores, PER_ROW).map(|cores| row(scene, cores)), 7)
}

fn row(scene: &Scene, cores: &[Range<usize>]) -> Tile {
    let Cells { width, split, .. } = scene.cells;
    let top = if scene.pattern.is_some() && !split {
        LINE + 1
    } else {
        0
    };
    let cell = if split { 2 * LINE - 5 } else { LINE };
    let bottom = top + cell * cores.iter().map(ExactSizeIterator::len).max().unwrap_or(0);
    let across = |run: Range<usize>, y, height| {
        Area::new(
            run.start * (width + GAP),
            y,
            run.len() * (width + GAP) - GAP,
            height,
        )
    };
    let mut row = Tile::blank(across(0..cores.len(), 0, 0).width, bottom);

    for (index, core) in cores.iter().enumerate() {
        for (depth, position) in core.clone().enumerate() {
            thread(
                scene,
                &mut row,
                across(index..index + 1, top + depth * cell, cell),
                position,
            );
        }
    }
    let taken = |core: &Range<usize>| {
        scene.states[core.clone()]
            .iter()
            .find(|state| state.owners().is_some())
    };
    for (run, state) in runs(cores, taken).filter(|_| !split) {
        if let Some(owners) = state.and_then(CpuState::owners) {
            band(&mut row, across(run, 0, LINE - 2), owners);
        }
    }
    kind_captions(scene, &mut row, cores, |run| {
        across(run, bottom + 3, LINE - 4)
    });
    row
}

/// On a machine with several kinds of core, names the kind below each run of cores.
fn kind_captions(
    scene: &Scene,
    row: &mut Tile,
    cores: &[Range<usize>],
    area_below: impl Fn(Range<usize>) -> Area,
) {
    let (kinds, order) = (scene.topology.cpu_kinds(), scene.topology.order());
    if kinds.len() < 2 {
        return;
    }
    let kind = |core: &Range<usize>| {
        kinds
            .iter()
            .position(|kind| kind.contains(order[core.start]))
    };
    for (run, kind) in runs(cores, kind) {
        if let Some(kind) = kind {
            caption(row, area_below(run), kind, kinds.len());
        }
    }
    row.height += LINE - 3;
}

fn thread(scene: &Scene, row: &mut Tile, mut area: Area, position: usize) {
    let (cpu, state) = (scene.topology.order()[position], &scene.states[position]);
    let (paint, colour) = match state.owners() {
        Some(owners) if scene.cells.in_roles.contains(cpu) => (solid(owners.hue().strong), WHITE),
        _ => style(state),
    };
    row.rect(area, 0, paint);
    if scene.cells.split {
        let rank = Area {
            y: area.y + 1,
            height: LINE - 3,
            ..area
        };
        if let Some(owners) = state.owners() {
            row.centre(rank, Font { colour, ..BAND }, &owners.label());
        }
        area = Area {
            y: rank.y + rank.height - 1,
            ..rank
        };
    }
    row.centre(area, Font { colour, ..ID }, &cpu.to_string());
}

fn band(row: &mut Tile, area: Area, owners: &Owners) {
    row.rect(area, 2, solid(owners.hue().strong));
    let labels = [ranks(&owners.ranks), format!("{:.24}", owners.ranks)];
    let fitting = labels
        .into_iter()
        .find(|label| BAND.width(label) + 4 <= area.width);
    row.centre(area, BAND, &fitting.unwrap_or_else(|| owners.label()));
}

/// Names the kind of the cores above it, of `count` kinds from the slowest.
fn caption(row: &mut Tile, area: Area, kind: usize, count: usize) {
    let font = Font::plain(9, GREY);
    let label = match (count, kind) {
        (2, 0) => "slow".to_owned(),
        (2, _) => "fast".to_owned(),
        _ if font.width("kind 0") <= area.width => format!("kind {kind}"),
        _ => format!("k{kind}"),
    };
    row.rect(Area { height: 1, ..area }, 0, Paint::new("#aab1bc", "none"));
    row.centre(
        Area {
            y: area.y + 1,
            ..area
        },
        font,
        &label,
    );
}

/// The runs of cores that have the same `key`.
fn runs<K: PartialEq>(
    cores: &[Range<usize>],
    key: impl Fn(&Range<usize>) -> K + Copy,
) -> impl Iterator<Item = (Range<usize>, K)> {
    let mut end = 0;
    cores
        .chunk_by(move |a, b| key(a) == key(b))
        .map(move |run| {
            end += run.len();
            (end - run.len()..end, key(&run[0]))
        })
}
