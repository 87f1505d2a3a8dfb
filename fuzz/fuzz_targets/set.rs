//! Cpulists and masks.

#![no_main]

use pinfold::machine::MaskStyle;
use pinfold::{CpuSet, NodeSet};

libfuzzer_sys::fuzz_target!(|text: &str| {
    for set in [text.parse(), CpuSet::from_mask(text)]
        .into_iter()
        .flatten()
    {
        assert_eq!(set.to_string().parse().as_ref(), Ok(&set));
    }
    for set in [text.parse(), NodeSet::from_mask(text)]
        .into_iter()
        .flatten()
    {
        for style in [MaskStyle::Kernel, MaskStyle::Taskset, MaskStyle::Hwloc] {
            assert_eq!(NodeSet::from_mask(&set.to_mask(style)).as_ref(), Ok(&set));
        }
    }
});
