//! Shows a plan to people.

use std::io::{self, Write};

use anstream::stream::RawStream;
use anstream::{AutoStream, ColorChoice};
use pinfold::Outline;
use pinfold::picture::{ColourMode, explanation_text, reasons_text};

/// The table of tasks and the map of their machine.
pub(super) fn table(out: &mut impl Write, outline: &Outline) -> io::Result<()> {
    let text = pinfold::picture::plan_text(&outline.overview(), colour_mode(&io::stdout()));
    out.write_all(text.as_bytes())
}

pub(super) fn svg(out: &mut impl Write, outline: &Outline) -> io::Result<()> {
    out.write_all(pinfold::picture::plan_svg(&outline.overview()).as_bytes())
}

/// Prints the text of `--explain` below the table. With any other format it goes to standard error,
/// because a program reads standard output.
pub(super) fn reasons(
    out: &mut impl Write,
    outline: &Outline,
    launcher_reasons: &[String],
    below_table: bool,
) -> io::Result<()> {
    let text = |colour_mode| {
        reasons_text(launcher_reasons, colour_mode)
            + &explanation_text(&outline.overview(), colour_mode)
    };
    if below_table {
        return write!(out, "\n{}", text(colour_mode(&io::stdout())));
    }
    out.flush()?;
    let _ = io::stderr().write_all(text(colour_mode(&io::stderr())).as_bytes());
    Ok(())
}

/// Colour on a terminal, unless `NO_COLOR`, `CLICOLOR` or `CLICOLOR_FORCE` says otherwise.
fn colour_mode(stream: &impl RawStream) -> ColourMode {
    match AutoStream::choice(stream) {
        ColorChoice::Never => ColourMode::Plain,
        _ => ColourMode::Ansi,
    }
}
