//! Puts a task's rank before each line of its output.

use std::io::Write;
use std::time::{Duration, Instant};

/// An unfinished line is held back until it is this long.
pub(super) const MAX_HELD_BYTES: usize = 1 << 20;

/// The buffers of C's stdio, and of most runtimes, are multiples of this.
const BUFFER_UNIT: usize = 1024;

/// Cuts one stream of one task into labelled lines. Bytes pass as they are, whatever their
/// encoding.
pub(super) struct Labeller {
    pub(super) rank: u32,
    /// How long an unfinished line, such as a prompt or a progress bar, is held back.
    hold_time: Duration,
    /// On a terminal, text after a carriage return overwrites the label, so the label is repeated.
    to_terminal: bool,
    /// The unfinished line, and when it is to be written.
    held: Vec<u8>,
    due: Option<Instant>,
    /// The start of the current line has been written, and no other stream has written since.
    open: bool,
    /// The last byte written was a carriage return.
    after_return: bool,
    /// The current line was ended with a newline, so that another stream could write.
    interrupted: bool,
}

impl Labeller {
    pub(super) fn new(rank: u32, hold_time: Duration, to_terminal: bool) -> Self {
        Self {
            rank,
            hold_time,
            to_terminal,
            held: Vec::new(),
            due: None,
            open: false,
            after_return: false,
            interrupted: false,
        }
    }

    /// Takes the next `bytes` of the stream. It appends to `out` the whole lines, the rest of a
    /// line that is already open, and a line that is too long to hold.
    pub(super) fn push(&mut self, bytes: &[u8], now: Instant, out: &mut Vec<u8>) {
        for piece in bytes.split_inclusive(|&byte| byte == b'\n') {
            if self.open || piece.ends_with(b"\n") || self.held.len() + piece.len() > MAX_HELD_BYTES
            {
                self.release(piece, out);
            } else {
                self.held.extend_from_slice(piece);
            }
        }
        // A write of a whole stdio buffer ends in the middle of a line by chance. Any other
        // unfinished line was flushed on purpose, like a prompt, and is shown after `hold_time`.
        let is_prompt = !self.held.is_empty() && !bytes.len().is_multiple_of(BUFFER_UNIT);
        self.due = is_prompt.then(|| self.due.unwrap_or(now + self.hold_time));
    }

    /// When [`flush`](Self::flush) should show the unfinished line.
    pub(super) fn due(&self) -> Option<Instant> {
        self.due
    }

    /// Appends the unfinished line to `out`, and leaves it open.
    pub(super) fn flush(&mut self, out: &mut Vec<u8>) {
        self.release(b"", out);
    }

    /// Ends a last line that has no newline.
    pub(super) fn finish(&mut self, out: &mut Vec<u8>) {
        if self.open || !self.held.is_empty() {
            self.release(b"\n", out);
        }
    }

    /// Whether the output stands in the middle of one of our lines.
    pub(super) fn is_open(&self) -> bool {
        self.open
    }

    /// Notes that our open line was ended to let another stream through. Its rest gets a new label.
    pub(super) fn interrupt(&mut self) {
        (self.open, self.after_return, self.interrupted) = (false, false, true);
    }

    fn release(&mut self, piece: &[u8], out: &mut Vec<u8>) {
        self.due = None;
        if std::mem::take(&mut self.interrupted) && self.held.is_empty() && piece == b"\n" {
            return;
        }
        let held = std::mem::take(&mut self.held);
        let is_return = |&byte: &u8| self.to_terminal && byte == b'\r';
        for part in held
            .split_inclusive(is_return)
            .chain(piece.split_inclusive(is_return))
        {
            if !self.open || self.after_return && !matches!(part, b"\r" | b"\n") {
                let _ = write!(out, "{}: ", self.rank);
            }
            out.extend_from_slice(part);
            self.open = !part.ends_with(b"\n");
            self.after_return = part.last().is_some_and(is_return);
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    proptest! {
        #[test]
        fn how_the_bytes_arrive_makes_no_difference(
            bytes in prop::collection::vec(prop::sample::select(&b"a\n\r\0\xff"[..]), 0..40),
            chunk in 1..8usize,
            slowly: bool,
        ) {
            let (mut labeller, mut out) = (Labeller::new(12, SECOND, false), Vec::new());
            for bytes in bytes.chunks(chunk) {
                labeller.push(bytes, Instant::now(), &mut out);
                if slowly {
                    labeller.flush(&mut out);
                }
            }
            labeller.finish(&mut out);

            let lines = bytes.split_inclusive(|&byte| byte == b'\n');
            let lines = lines.map(|line| line.strip_suffix(b"\n").unwrap_or(line));
            let expected: Vec<_> = lines.flat_map(|line| [b"12: ", line, b"\n"].concat()).collect();
            prop_assert_eq!(out, expected);
        }
    }

    #[test]
    fn an_unfinished_line_falls_due_unless_a_full_buffer_cut_it() {
        let (mut labeller, start) = (Labeller::new(0, SECOND, false), Instant::now());
        let mut due_after = |bytes: &[u8], seconds| {
            labeller.push(bytes, start + seconds * SECOND, &mut Vec::new());
            labeller.due().map(|due| (due - start).as_secs())
        };
        assert_eq!(due_after(b"\r1%", 0), Some(1));
        assert_eq!(due_after(b"\r2%", 1), Some(1));
        assert_eq!(due_after(b"\nname? ", 2), Some(3));
        assert_eq!(due_after(b"\n", 3), None);
        assert_eq!(due_after(&[b'x'; 4096], 4), None);
    }

    #[test]
    fn a_terminal_gets_the_label_again_after_a_carriage_return() {
        let (mut labeller, mut out) = (Labeller::new(3, SECOND, true), Vec::new());
        labeller.push(b"1%\r2%\r", Instant::now(), &mut out);
        labeller.flush(&mut out);
        labeller.push(b"3%\r\ndone\n", Instant::now(), &mut out);
        assert_eq!(out, b"3: 1%\r3: 2%\r3: 3%\r\n3: done\n");
    }

    #[test]
    fn the_rest_of_an_interrupted_line_is_labelled_unless_it_is_empty() {
        for (rest, expected) in [("y\nz\n", "0: y\n0: z\n"), ("\nz\n", "0: z\n")] {
            let (mut labeller, mut out) = (Labeller::new(0, SECOND, false), Vec::new());
            labeller.push(&vec![b'x'; MAX_HELD_BYTES + 1], Instant::now(), &mut out);
            assert!(labeller.is_open());
            labeller.interrupt();
            out.clear();
            labeller.push(rest.as_bytes(), Instant::now(), &mut out);
            assert_eq!(out, expected.as_bytes());
        }
    }
}
