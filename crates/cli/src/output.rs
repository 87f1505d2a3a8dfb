//! Standard output, where results go.

use std::io::{self, BufWriter, Write};

use pinfold::picture::table_lines;
use serde::Serialize;

/// The `--format` of a command that has only these two.
#[derive(Clone, Copy, clap::ValueEnum)]
pub(crate) enum Format {
    Table,
    Json,
}

/// Buffered standard output.
///
/// If the reader closes the pipe, as in `pinfold plan | head`, further output is dropped silently.
/// So the exit status still tells the command's result.
pub(crate) struct Output(BufWriter<Sink>);

impl Output {
    pub(crate) fn new() -> Self {
        Self(BufWriter::with_capacity(64 << 10, Sink::default()))
    }

    /// Writes `value` as indented JSON and ends the line.
    pub(crate) fn json(&mut self, value: &impl Serialize) -> io::Result<()> {
        serde_json::to_writer_pretty(&mut self.0, value)?;
        writeln!(self)
    }

    /// Writes the struct `value` as JSON, with a `version` key before its own.
    pub(crate) fn versioned_json(&mut self, value: &impl Serialize) -> io::Result<()> {
        #[derive(Serialize)]
        struct Versioned<T> {
            version: u32,
            #[serde(flatten)]
            value: T,
        }

        self.json(&Versioned { version: 1, value })
    }

    /// Writes a table with aligned columns. `rows` is called twice.
    pub(crate) fn table<const N: usize, Rows: Iterator<Item = [String; N]>>(
        &mut self,
        headings: [&str; N],
        rows: impl Fn() -> Rows,
    ) -> io::Result<()> {
        table_lines(&headings, rows).try_for_each(|line| writeln!(self, "{line}"))
    }

    /// Flushes, and fails if the reader has closed the pipe.
    pub(crate) fn flush_or_fail(&mut self) -> io::Result<()> {
        self.flush()?;
        if self.0.get_ref().closed {
            return Err(io::Error::new(
                io::ErrorKind::BrokenPipe,
                "nothing reads standard output",
            ));
        }
        Ok(())
    }

    /// Whether nothing has been written.
    pub(crate) fn is_unused(&self) -> bool {
        !self.0.get_ref().used && self.0.buffer().is_empty()
    }
}

impl Write for Output {
    #[inline]
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.write(bytes)
    }

    #[inline]
    fn write_all(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.0.write_all(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}

#[derive(Default)]
struct Sink {
    used: bool,
    closed: bool,
}

impl Write for Sink {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.used = true;
        if !self.closed {
            let mut stdout = io::stdout().lock();
            match stdout.write_all(bytes).and_then(|()| stdout.flush()) {
                Ok(()) => {}
                Err(error) if error.kind() == io::ErrorKind::BrokenPipe => self.closed = true,
                Err(error) => {
                    let message = format!("cannot write to standard output: {error}");
                    return Err(io::Error::new(error.kind(), message));
                }
            }
        }
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

pub(crate) fn mib(bytes: u64) -> String {
    format!("{:.1} MiB", bytes as f64 / 1048576.0)
}

/// Replaces control characters. A process chooses its own name, and could put terminal escapes in
/// it.
pub(crate) fn printable(name: &str) -> String {
    name.replace(char::is_control, "?")
}
