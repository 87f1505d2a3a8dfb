//! Cores as columns of threads, under a band that names their ranks.

use std::ops::Range;

use pinfold_placement::{JobSpec, Pattern};
use pinfold_topo_model::{CpuSet, Level, Topology};

use super::Scene;
use super::tile::{Area, Font, GREY, INK, Paint, Tile, WHITE};
use crate::palette::Hue;
use crate::seats::{self, Seat, Takers, balanced};
use crate::words::ranks;

pub(super) const HATCHING: &str = r##"<pattern id="hatching" width="4" height="4" patternUnits="userSpaceOnUse" patternTransform="rotate(45)"><rect width="4" height="4" fill="#f1f2f4"/><rect width="1.2" height="4" fill="#c3c9d1"/></pattern>"##;

const PER_ROW: usize = 16;
const GAP: usize = 4;
const LINE: usize = 16;
const ID: Font = Font::plain(9, INK);
const BAND: Font = Font::bold(10, WHITE);

/// What is the same for every thread of a picture.
pub(super) struct Cells {
    width: usize,
    /// Whether some core has different ranks on its threads, so that each names its own.
    pub(super) split: bool,
    /// The CPUs of any role but the main one.
    pub(super) in_roles: CpuSet,
}

impl Cells {
    pub(super) fn new(topology: &Topology, pattern: Option<&Pattern>, seats: &[Seat]) -> Self {
        let marks = seats
            .iter()
            .filter_map(Seat::takers)
            .map(|takers| BAND.width(&takers.mark()));
        let ids = topology.cpus().last().map(|cpu| ID.width(&cpu.to_string()));
        let is_split = |core: &Range<usize>| {
            let mut takers = seats[core.clone()]
                .iter()
                .filter(|seat| seat.takers().is_some());
            takers
                .next()
                .is_some_and(|first| takers.any(|other| other != first))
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
    Paint {
        fill: hue.tint,
        stroke: hue.strong,
    }
}

pub(super) fn solid(colour: &'static str) -> Paint {
    Paint {
        fill: colour,
        stroke: colour,
    }
}

/// The colours of a thread's box and of its number.
pub(super) fn look(seat: &Seat) -> (Paint, &'static str) {
    match seat {
        Seat::Taken(takers) => (paint_of(takers.hue()), INK),
        Seat::Idle => (
            Paint {
                fill: WHITE,
                stroke: "#8b94a1",
            },
            INK,
        ),
        Seat::Reserved | Seat::Isolated => (
            Paint {
                fill: "url(#hatching)",
                stroke: "#8b94a1",
            },
            INK,
        ),
        Seat::Barred => (
            Paint {
                fill: "#c9ced6",
                stroke: "#aab1bc",
            },
            GREY,
        ),
    }
}

/// The cores in a run of the logical order.
pub(super) fn draw(scene: &Scene, span: Range<usize>) -> Tile {
    let cores = seats::cores(scene.topology, span);
    Tile::column(balanced(&cores, PER_ROW).map(|cores| row(scene, cores)), 7)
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
        scene.seats[core.clone()]
            .iter()
            .find(|seat| seat.takers().is_some())
    };
    for (run, seat) in runs(cores, taken).filter(|_| !split) {
        if let Some(takers) = seat.and_then(Seat::takers) {
            band(&mut row, across(run, 0, LINE - 2), takers);
        }
    }
    if let kinds @ [_, _, ..] = scene.topology.cpu_kinds() {
        let order = scene.topology.order();
        let kind = |core: &Range<usize>| {
            kinds
                .iter()
                .position(|kind| kind.contains(order[core.start]))
        };
        for (run, kind) in runs(cores, kind) {
            if let Some(kind) = kind {
                caption(
                    &mut row,
                    across(run, bottom + 3, LINE - 4),
                    kind,
                    kinds.len(),
                );
            }
        }
        row.height += LINE - 3;
    }
    row
}

fn thread(scene: &Scene, row: &mut Tile, mut area: Area, position: usize) {
    let (cpu, seat) = (scene.topology.order()[position], &scene.seats[position]);
    let (paint, colour) = match seat.takers() {
        Some(takers) if scene.cells.in_roles.contains(cpu) => (solid(takers.hue().strong), WHITE),
        _ => look(seat),
    };
    row.rect(area, 0, paint);
    if scene.cells.split {
        let rank = Area {
            y: area.y + 1,
            height: LINE - 3,
            ..area
        };
        if let Some(takers) = seat.takers() {
            row.centre(rank, Font { colour, ..BAND }, &takers.mark());
        }
        area = Area {
            y: rank.y + rank.height - 1,
            ..rank
        };
    }
    row.centre(area, Font { colour, ..ID }, &cpu.to_string());
}

fn band(row: &mut Tile, area: Area, takers: &Takers) {
    row.rect(area, 2, solid(takers.hue().strong));
    let labels = [ranks(&takers.ranks), format!("{:.24}", takers.ranks)];
    let fitting = labels
        .into_iter()
        .find(|label| BAND.width(label) + 4 <= area.width);
    row.centre(area, BAND, &fitting.unwrap_or_else(|| takers.mark()));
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
    row.rect(
        Area { height: 1, ..area },
        0,
        Paint {
            fill: "#aab1bc",
            stroke: "none",
        },
    );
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
