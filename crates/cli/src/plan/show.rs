//! Shows a plan to people.

use std::io::{self, Write};

use anstream::stream::RawStream;
use anstream::{AutoStream, ColorChoice};
use pinfold::Outline;
use pinfold::picture::Ink;

/// The table of tasks and the map of their machine.
pub(super) fn table(out: &mut impl Write, outline: &Outline) -> io::Result<()> {
    let text = pinfold::picture::plan_text(&outline.overview(), ink(&io::stdout()));
    out.write_all(text.as_bytes())
}

pub(super) fn svg(out: &mut impl Write, outline: &Outline) -> io::Result<()> {
    out.write_all(pinfold::picture::plan_svg(&outline.overview()).as_bytes())
}

/// The text of `--explain`, which is made before the plan is given away and shown after it.
pub(super) enum Reasons {
    BelowTable(String),
    /// On standard error, since a program reads standard output.
    Aside(String),
}

impl Reasons {
    pub(super) fn new(outline: &Outline, below_table: bool) -> Self {
        let text = |ink| pinfold::picture::explanation_text(&outline.overview(), ink);
        if below_table {
            Self::BelowTable(text(ink(&io::stdout())))
        } else {
            Self::Aside(text(ink(&io::stderr())))
        }
    }

    pub(super) fn show(self, out: &mut impl Write) -> io::Result<()> {
        match self {
            Self::BelowTable(text) => write!(out, "\n{text}"),
            Self::Aside(text) => {
                out.flush()?;
                let _ = io::stderr().write_all(text.as_bytes());
                Ok(())
            }
        }
    }
}

/// Colour on a terminal, unless `NO_COLOR`, `CLICOLOR` or `CLICOLOR_FORCE` says otherwise.
fn ink(stream: &impl RawStream) -> Ink {
    match AutoStream::choice(stream) {
        ColorChoice::Never => Ink::Plain,
        _ => Ink::Ansi,
    }
}
