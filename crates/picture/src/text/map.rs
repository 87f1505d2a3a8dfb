//! A machine as lines of cores, each marked with the rank that has it.

use std::collections::HashMap;
use std::mem::{Discriminant, discriminant};
use std::ops::Range;

use anstyle::Style;
use pinfold_placement::Pattern;
use pinfold_topo_model::{CpuId, Level, Topology};

use super::{BOLD, ColourMode, FAINT, WIDTH, task_style};
use crate::numbers::NumberList;
use crate::occupancy::{self, CpuState, even_rows};
use crate::words::{counted, ranks, wrap};

/// In a map of more lines, repeated nodes are folded. If it is still too long, it is cut off.
const MAX_LINES: usize = 40;
const DIVIDER: &str = " |";

/// The cores of one line, grouped by L3. Each core is a range of the logical order.
type Line = Vec<Vec<Range<usize>>>;

pub(super) fn lines(pattern: &Pattern, colour_mode: ColourMode) -> Vec<String> {
    let map = Map::new(pattern, colour_mode);
    let all = 0..map.states.len();
    let places = occupancy::runs(map.topology, all, |cpu| map.package_and_node(cpu));
    let mut lines: Vec<String> = places.iter().flat_map(|place| map.draw(place)).collect();
    if lines.len() > MAX_LINES {
        lines.clear();
        for alike in
            places.chunk_by(|a, b| map.occupancy_without_ranks(a) == map.occupancy_without_ranks(b))
        {
            lines.extend(map.draw(&alike[0]));
            lines.extend(map.summarize(&alike[1..]));
        }
    }
    if lines.len() > MAX_LINES + 1 {
        let more = lines.split_off(MAX_LINES).len();
        lines.push(format!("... and {}", counted(more, "more line")));
    }
    let heading = map.margin("PACKAGE", "NODE") + " RANK ON EACH CORE";
    let legend = map.legend(&lines);
    lines.insert(0, colour_mode.paint(BOLD, &heading));
    lines.extend(legend.map(|legend| colour_mode.paint(FAINT, &legend)));
    lines
}

struct Map<'a> {
    topology: &'a Topology,
    states: Vec<CpuState>,
    colour_mode: ColourMode,
    /// The width of one core in columns.
    cell: usize,
    by_package: bool,
    /// Whether some core's threads have different states, so that each thread needs its own line.
    by_thread: bool,
}

impl<'a> Map<'a> {
    fn new(pattern: &Pattern<'a>, colour_mode: ColourMode) -> Self {
        let (topology, states) = (pattern.topology, occupancy::of_pattern(pattern));
        let cores = occupancy::cores(topology, 0..states.len());
        let differ = |core: &Range<usize>| {
            states[core.clone()]
                .windows(2)
                .any(|pair| pair[0] != pair[1])
        };
        Self {
            topology,
            colour_mode,
            cell: 1 + states
                .iter()
                .map(|state| mark(state).len())
                .max()
                .unwrap_or(0),
            // Some virtual machines report a package per core, which would give a line per core.
            by_package: (2..cores.len()).contains(&topology.domains(Level::Package).len()),
            by_thread: cores.iter().any(differ),
            states,
        }
    }

    /// A CPU's package and node.
    fn package_and_node(&self, cpu: CpuId) -> (Option<u32>, Option<u32>) {
        let package = self
            .topology
            .index_of(Level::Package, cpu)
            .filter(|_| self.by_package);
        let node = self.topology.domain_of(Level::Numa, cpu);
        (
            package.map(|index| index.0 as u32),
            node.and_then(|node| node.os_id),
        )
    }

    fn margin(&self, package: &str, node: &str) -> String {
        match self.by_package {
            true => format!("{package:9}{node:5}"),
            false => format!("{node:5}"),
        }
    }

    /// The lines for a range of CPUs that are all in one package and node.
    fn draw(&self, run: &Range<usize>) -> Vec<String> {
        let (package, node) = self.package_and_node(self.topology.order()[run.start]);
        let [package, node] =
            [package, node].map(|id| id.map_or("-".to_owned(), |id| id.to_string()));
        let mut label = Some(self.margin(&package, &node));
        let mut lines = Vec::new();
        for line in self.split_into_lines(run.clone()) {
            let threads = line.iter().flatten().map(ExactSizeIterator::len).max();
            for thread in 0..threads.filter(|_| self.by_thread).unwrap_or(1) {
                let blank = || self.margin("", if thread > 0 { "   +" } else { "" });
                lines.push(label.take().unwrap_or_else(blank) + &self.row(&line, thread));
            }
        }
        lines
    }

    /// Describes how a range of CPUs is occupied, without the actual ranks. So a node with ranks
    /// `0 0 1 1` gives the same value as one with `2 2 3 3`.
    fn occupancy_without_ranks(&self, run: &Range<usize>) -> Vec<(Discriminant<CpuState>, usize)> {
        let mut first_seen = HashMap::new();
        let states = self.states[run.clone()].iter().enumerate();
        states
            .map(|(index, state)| {
                let rank = state.owners().map(|owners| owners.first());
                (
                    discriminant(state),
                    *first_seen.entry(rank).or_insert(index),
                )
            })
            .collect()
    }

    /// A sentence in place of nodes that are occupied like the one before. A single node is drawn.
    fn summarize(&self, runs: &[Range<usize>]) -> Vec<String> {
        let [first, .., last] = runs else {
            return runs.iter().flat_map(|run| self.draw(run)).collect();
        };
        let places = runs
            .iter()
            .map(|run| self.package_and_node(self.topology.order()[run.start]));
        let (packages, nodes): (Vec<_>, Vec<_>) = places.unzip();
        let [packages, nodes] =
            [packages, nodes].map(|ids| NumberList::from_iter(ids.into_iter().flatten()));
        let mut sentence = match nodes.as_slice().len() >= packages.as_slice().len() {
            true => format!("likewise on nodes {nodes:.24}"),
            false => format!("likewise on packages {packages:.24}"),
        };
        let states = self.states[first.start..last.end].chunk_by(PartialEq::eq);
        let owners = states.filter_map(|states| states[0].owners());
        let all: NumberList = owners
            .flat_map(|owners| owners.ranks.as_slice())
            .copied()
            .collect();
        if !all.as_slice().is_empty() {
            sentence += &format!(", with {}", ranks(&all));
        }
        let margin = self.margin("", "") + " ";
        let lines = wrap(&sentence, WIDTH - margin.len());
        lines.iter().map(|line| format!("{margin}{line}")).collect()
    }

    /// Breaks a range of CPUs into lines, between L3s if they fit on a line.
    fn split_into_lines(&self, run: Range<usize>) -> Vec<Line> {
        let room = WIDTH - self.margin("", "").len();
        let l3s = occupancy::runs(self.topology, run, |cpu| {
            self.topology.index_of(Level::L3, cpu)
        });
        let l3s: Vec<_> = l3s
            .into_iter()
            .map(|l3| occupancy::cores(self.topology, l3))
            .collect();
        let widest = l3s.iter().map(Vec::len).max().unwrap_or(1) * self.cell;
        if widest <= room {
            let most = (room + DIVIDER.len()) / (widest + DIVIDER.len());
            return even_rows(&l3s, most).map(<[_]>::to_vec).collect();
        }
        // With 8, 16 or 32 cores to a line, tasks of the usual sizes line up below each other.
        let most = 1 << (room / self.cell).ilog2();
        let lines = l3s.iter().flat_map(|cores| even_rows(cores, most));
        lines.map(|cores| vec![cores.to_vec()]).collect()
    }

    /// One thread of each core of a line. A task's neighbouring cores make one bar of colour.
    fn row(&self, line: &Line, thread: usize) -> String {
        let bar = |states: &[Option<&CpuState>]| {
            let mark = states[0].map(mark).unwrap_or_default();
            let text = format!("{mark:>0$}", self.cell).repeat(states.len());
            let style = match states[0] {
                Some(CpuState::Assigned(owners)) => task_style(owners.hue()),
                Some(CpuState::Reserved) => Style::new(),
                Some(_) => FAINT,
                None => return text,
            };
            format!(" {}", self.colour_mode.paint(style, &text[1..]))
        };
        let l3 = |cores: &Vec<Range<usize>>| {
            let states: Vec<_> = cores
                .iter()
                .map(|core| self.states[core.clone()].get(thread))
                .collect();
            states.chunk_by(PartialEq::eq).map(bar).collect::<String>()
        };
        Vec::from_iter(line.iter().map(l3))
            .join(DIVIDER)
            .trim_end()
            .to_owned()
    }

    /// What the marks on these lines mean.
    fn legend(&self, lines: &[String]) -> Option<String> {
        let mut owners = self.states.iter().filter_map(CpuState::owners);
        let entries = [
            (owners.any(|owners| owners.are_several()), "N+ shared"),
            (self.states.contains(&CpuState::Idle), ". idle"),
            (self.states.contains(&CpuState::Reserved), "r reserved"),
            (self.states.contains(&CpuState::NotAllowed), "x not allowed"),
            (lines.iter().any(|line| line.contains(DIVIDER)), "| next L3"),
            (self.by_thread, "+ next thread"),
        ];
        let entries = entries
            .into_iter()
            .filter_map(|(applies, entry)| applies.then_some(entry));
        let legend = Vec::from_iter(entries).join(", ");
        (!legend.is_empty()).then(|| format!("({legend})"))
    }
}

fn mark(state: &CpuState) -> String {
    match state {
        CpuState::Idle => ".".to_owned(),
        CpuState::Reserved => "r".to_owned(),
        CpuState::NotAllowed | CpuState::Isolated => "x".to_owned(),
        CpuState::Assigned(owners) => owners.label(),
    }
}
