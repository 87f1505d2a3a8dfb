//! Puts a task's rank before each line of its output.

/// An unfinished line is held back until it is this long.
pub(super) const LONGEST_HELD: usize = 1 << 20;

/// Cuts one stream of one task into labelled lines. Bytes pass as they are, whatever their encoding.
pub(super) struct Labeller {
    label: String,
    held: Vec<u8>,
    /// The start of the current line has gone out, and nothing else since.
    open: bool,
    /// Another stream has ended the current line for us.
    interrupted: bool,
}

impl Labeller {
    pub(super) fn new(rank: u32) -> Self {
        Self {
            label: format!("{rank}: "),
            held: Vec::new(),
            open: false,
            interrupted: false,
        }
    }

    /// Appends to `out` what `bytes` make ready: whole lines, and at times part of a very long one.
    pub(super) fn push(&mut self, bytes: &[u8], out: &mut Vec<u8>) {
        for piece in bytes.split_inclusive(|&byte| byte == b'\n') {
            if piece.ends_with(b"\n") || self.held.len() + piece.len() > LONGEST_HELD {
                self.release(piece, out);
            } else {
                self.held.extend_from_slice(piece);
            }
        }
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
        (self.open, self.interrupted) = (false, true);
    }

    fn release(&mut self, piece: &[u8], out: &mut Vec<u8>) {
        if std::mem::take(&mut self.interrupted) && self.held.is_empty() && piece == b"\n" {
            return;
        }
        if !self.open {
            out.extend_from_slice(self.label.as_bytes());
        }
        out.append(&mut self.held);
        out.extend_from_slice(piece);
        self.open = !piece.ends_with(b"\n");
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn how_the_bytes_arrive_makes_no_difference(
            bytes in prop::collection::vec(prop::sample::select(&b"a\n\r\0\xff"[..]), 0..40),
            chunk in 1..8usize,
        ) {
            let (mut labeller, mut out) = (Labeller::new(12), Vec::new());
            bytes.chunks(chunk).for_each(|bytes| labeller.push(bytes, &mut out));
            labeller.finish(&mut out);

            let lines = bytes.split_inclusive(|&byte| byte == b'\n');
            let lines = lines.map(|line| line.strip_suffix(b"\n").unwrap_or(line));
            let expected: Vec<_> = lines.flat_map(|line| [b"12: ", line, b"\n"].concat()).collect();
            prop_assert_eq!(out, expected);
        }
    }

    #[test]
    fn the_rest_of_an_interrupted_line_is_labelled_unless_it_is_empty() {
        for (rest, expected) in [("y\nz\n", "0: y\n0: z\n"), ("\nz\n", "0: z\n")] {
            let (mut labeller, mut out) = (Labeller::new(0), Vec::new());
            labeller.push(&vec![b'x'; LONGEST_HELD + 1], &mut out);
            assert!(labeller.is_open());
            labeller.interrupt();
            out.clear();
            labeller.push(rest.as_bytes(), &mut out);
            assert_eq!(out, expected.as_bytes());
        }
    }
}
