//! Machines and plans as SVG that needs no script, style sheet or font of its own.

mod cores;
mod devices;
mod legend;
mod machine;
mod memory;
mod tables;
mod tile;

use pinfold_placement::{Overview, Pattern};
use pinfold_topo_model::Topology;

use self::tile::{Font, GREY, Paint, TEXT_COLOUR, Tile};
use crate::gpus::Gpus;
use crate::occupancy::{self, CpuState, Owners};
use crate::report::{self, Report};
use crate::words::{counted, ranks, totals};

const TITLE: Font = Font::bold(17, TEXT_COLOUR);
const HEADING: Font = Font::bold(13, TEXT_COLOUR);
const PROSE: Font = Font::plain(12, GREY);
const NAME: Font = Font::bold(11, TEXT_COLOUR);
const DETAIL: Font = Font::plain(11, GREY);
const GAP: usize = 8;

/// A machine's packages, nodes, caches, cores, threads and devices, the distances of its nodes
/// and the links of its GPUs.
pub fn machine_svg(topology: &Topology) -> String {
    let scene = Scene::new(topology, None);
    let title = totals(topology);
    let machine = machine::draw(&scene);
    let legend = legend::draw(&scene, machine.width);
    let matrices = [tables::distances(topology), tables::links(&scene)];
    let matrices = Tile::flow(matrices, machine.width, 40);
    let parts = [
        Tile::line(&[(TITLE, "Machine"), (PROSE, &title)]),
        machine,
        legend,
        matrices,
    ];
    Tile::column(parts, 12).document(&title, cores::HATCHING)
}

/// A plan on its machine: which task has each CPU and device, which CPUs are reserved or idle, the
/// arenas, and a table of the tasks. Hosts that are filled alike are drawn once.
pub fn plan_svg(overview: &Overview) -> String {
    let report = Report::new(overview);
    let mut title = counted(report::tasks(&overview.patterns), "task");
    if !overview.hosts.is_localhost() {
        title += &format!(" on {}", counted(report::hosts(&overview.patterns), "host"));
    }
    let mut parts = vec![Tile::text(TITLE, &title)];
    let mut width = 0;
    for section in report.sections {
        let scene = Scene::new(section.pattern.topology, Some(section.pattern));
        let machine = machine::draw(&scene);
        let legend = legend::draw(&scene, machine.width);
        let totals = totals(scene.topology);
        match section.hosts {
            None => parts[0] = Tile::line(&[(TITLE, &title), (PROSE, &format!("on {totals}"))]),
            Some(hosts) => {
                let ranks = Tile::text(PROSE, &section.ranks.unwrap_or_default());
                parts.push(Tile::column(
                    [
                        Tile::text(HEADING, &hosts),
                        Tile::text(PROSE, &totals),
                        ranks,
                    ],
                    2,
                ));
            }
        }
        width = width.max(machine.width);
        parts.extend([machine, legend, tables::links(&scene)]);
        parts.extend(section.table.map(|table| tables::draw(&table, width)));
    }
    parts.extend(report.listing.map(|table| tables::draw(&table, width)));
    parts.extend(report.left_out.iter().map(|line| Tile::text(PROSE, line)));
    Tile::column(parts, 12).document(&title, cores::HATCHING)
}

/// One machine, and the tasks on it if there is a plan.
struct Scene<'a> {
    topology: &'a Topology,
    pattern: Option<&'a Pattern<'a>>,
    gpus: Gpus<'a>,
    states: Vec<CpuState>,
    cells: cores::Cells,
}

impl<'a> Scene<'a> {
    fn new(topology: &'a Topology, pattern: Option<&'a Pattern>) -> Self {
        let states = pattern.map_or_else(|| occupancy::of_machine(topology), occupancy::of_pattern);
        Self {
            topology,
            pattern,
            gpus: Gpus::new(topology),
            cells: cores::Cells::new(topology, pattern, &states),
            states,
        }
    }
}

/// A small box for a device or an arena, in its owners' colour or else in `paint`.
fn badge(name: &str, detail: &str, owners: Option<&Owners>, paint: Paint) -> Tile {
    let (paint, ranks) = match owners {
        Some(owners) => (cores::paint_of(owners.hue()), ranks(&owners.ranks)),
        None => (paint, String::new()),
    };
    let name = Tile::line(&[
        (Font::bold(10, TEXT_COLOUR), name),
        (Font::plain(10, TEXT_COLOUR), &ranks),
    ]);
    Tile::column([name, Tile::text(Font::plain(9, GREY), detail)], 0).framed(paint, 5)
}
