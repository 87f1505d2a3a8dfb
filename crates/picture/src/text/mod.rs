//! Machines and plans for a terminal of 80 columns.

mod grid;
mod layout;
mod map;
mod shape;
mod summary;

use anstyle::{Ansi256Color, AnsiColor, Style};
use pinfold_placement::Overview;

pub use self::summary::machine_text;
use crate::palette::Hue;
use crate::reasons::choice_text;
use crate::report::{self, Report};
use crate::warnings::warning_text;
use crate::words::wrap;

const WIDTH: usize = 80;
const BOLD: Style = Style::new().bold();
const FAINT: Style = Style::new().dimmed();

/// Whether text has colour. The plain text has all the same information.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ColourMode {
    /// Letters only.
    Plain,
    /// With ANSI escape sequences.
    Ansi,
}

impl ColourMode {
    fn paint(self, style: Style, text: &str) -> String {
        match self {
            Self::Plain => text.to_owned(),
            Self::Ansi => format!("{style}{text}{style:#}"),
        }
    }
}

/// Black on the task's colour, which reads on dark and light terminals alike.
fn task_style(hue: Hue) -> Style {
    Ansi256Color(16).on(Ansi256Color(hue.terminal))
}

/// A table of the tasks, and a map of the machine with each task's rank on its cores.
///
/// Lines are at most 80 columns. Many tasks, and hosts that are filled alike, are folded.
pub fn plan_text(overview: &Overview, colour_mode: ColourMode) -> String {
    let report = Report::new(overview);
    let mut blocks = Vec::from_iter(report.listing.map(|table| grid::lines(&table, colour_mode)));
    for section in report.sections {
        let hosts = section.hosts.iter().flat_map(|hosts| wrap(hosts, WIDTH));
        let mut lines: Vec<String> = hosts.map(|line| colour_mode.paint(BOLD, &line)).collect();
        lines.extend(section.ranks.iter().flat_map(|ranks| wrap(ranks, WIDTH)));
        if let Some(table) = section.table {
            lines.extend(grid::lines(&table, colour_mode));
            lines.push(String::new());
        }
        if !section.models.is_empty() {
            lines.extend(wrap(&section.models.join("; "), WIDTH));
            lines.push(String::new());
        }
        lines.extend(map::lines(section.pattern, colour_mode));
        blocks.push(lines);
        blocks.extend(
            section
                .pattern
                .layout
                .iter()
                .flat_map(|own| layout::blocks(own, colour_mode)),
        );
    }
    blocks.push(
        report
            .left_out
            .iter()
            .flat_map(|line| wrap(line, WIDTH))
            .collect(),
    );
    join(blocks)
}

/// Only the maps of [`plan_text`], for a caller with a table of its own.
pub fn map_text(overview: &Overview, colour_mode: ColourMode) -> String {
    let patterns = overview.patterns.iter();
    join(
        patterns
            .map(|pattern| map::lines(pattern, colour_mode))
            .collect(),
    )
}

/// Why the planner chose as it did, and what in the plan usually costs speed.
///
/// A reason that was given for an earlier pattern of hosts is not repeated. Warnings are.
pub fn explanation_text(overview: &Overview, colour_mode: ColourMode) -> String {
    let (patterns, _) = report::split(overview);
    let (mut said, mut blocks) = (Vec::new(), Vec::new());
    for pattern in patterns {
        let explanation = overview.explain(pattern);
        let choices = explanation
            .choices
            .iter()
            .map(|choice| ("why", BOLD, choice_text(choice)));
        let yellow = AnsiColor::Yellow.on_default().bold();
        let warnings = explanation
            .warnings
            .iter()
            .map(|warning| ("warning", yellow, warning_text(warning)));
        let mut lines = Vec::new();
        for (label, style, sentence) in choices.chain(warnings) {
            if label == "warning" || !said.contains(&sentence) {
                lines.extend(labelled(
                    &colour_mode.paint(style, &format!("{label}:")),
                    label.len() + 1,
                    &sentence,
                ));
                said.push(sentence);
            }
        }
        if !lines.is_empty() && !overview.hosts.is_localhost() {
            let mut heading = format!("On {}", report::host_list(overview, &pattern.hosts));
            if pattern.hosts.len() > 1 {
                heading += ", with the ranks of the first";
            }
            let heading = wrap(&heading, WIDTH).into_iter();
            lines.splice(..0, heading.map(|line| colour_mode.paint(BOLD, &line)));
        }
        blocks.push(lines);
    }
    join(blocks)
}

/// Formats further reasons, such as a launcher's, in the style of [`explanation_text`].
pub fn reasons_text(reasons: &[String], colour_mode: ColourMode) -> String {
    let label = colour_mode.paint(BOLD, "why:");
    let lines = reasons
        .iter()
        .flat_map(|reason| labelled(&label, "why:".len(), reason));
    join(vec![lines.collect()])
}

/// A wrapped sentence with a hanging indent. `length` is the label's visible width.
fn labelled(label: &str, length: usize, sentence: &str) -> Vec<String> {
    const INDENT: usize = "warning: ".len();
    let lines = wrap(sentence, WIDTH - INDENT).into_iter().enumerate();
    lines
        .map(|(index, line)| match index {
            0 => format!("{label}{}{line}", " ".repeat(INDENT - length)),
            _ => format!("{:INDENT$}{line}", ""),
        })
        .collect()
}

/// Blocks of lines, with an empty one between them.
fn join(blocks: Vec<Vec<String>>) -> String {
    let blocks = blocks.into_iter().filter(|lines| !lines.is_empty());
    Vec::from_iter(blocks.map(|lines| lines.join("\n") + "\n")).join("\n")
}
