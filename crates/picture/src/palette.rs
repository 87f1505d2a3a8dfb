//! The colours of tasks.

/// One task's colour, for SVG and for a terminal.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Hue {
    /// Dark enough for white text.
    pub(crate) strong: &'static str,
    /// Light enough for dark text.
    pub(crate) tint: &'static str,
    /// A light one of a terminal's 256 colours.
    pub(crate) terminal: u8,
}

/// Consecutive colours differ widely. Their number is prime, so that ranks which a cyclic
/// distribution puts side by side, such as 0, 4 and 8, still get different colours.
const HUES: [(&str, &str, u8); 11] = [
    ("#2563c9", "#c9dcfb", 111),
    ("#c2570c", "#fdd9b5", 215),
    ("#1a7f43", "#bfeccd", 114),
    ("#c22f6f", "#fbcfe2", 211),
    ("#6f45c9", "#ddd0fa", 147),
    ("#8f6d00", "#f8e9a1", 221),
    ("#0b7c8a", "#b7ebf0", 80),
    ("#c4312b", "#fccbc7", 209),
    ("#587a0d", "#dbefaa", 149),
    ("#a035ab", "#f1cdf5", 177),
    ("#825a3a", "#e8d5c2", 180),
];

impl Hue {
    pub(crate) fn of(local_rank: u32) -> Self {
        let (strong, tint, terminal) = HUES[local_rank as usize % HUES.len()];
        Self {
            strong,
            tint,
            terminal,
        }
    }
}
