//! Standard output, where results go.

use std::io::{self, BufWriter, Write};

use serde::Serialize;

/// Buffered standard output.
///
/// Once the reader has gone (`pinfold plan | head`), the rest is dropped without a word, so the
/// exit status is still the command's verdict.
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

    /// Writes out what is buffered, and fails if the reader has gone without it.
    pub(crate) fn deliver(&mut self) -> io::Result<()> {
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
