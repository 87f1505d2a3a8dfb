//! Sets as the kernel takes them: arrays of `unsigned long`, of any length.

use std::ffi::c_ulong;

use bitvec::order::Lsb0;
use bitvec::slice::BitSlice;
use bitvec::view::BitView;
use pinfold_topo_model::{Id, IdSet};

pub(crate) const WORD_BITS: usize = c_ulong::BITS as usize;

/// The kernel numbers the bits of each word from the least significant, on any byte order.
pub(crate) fn bits(mask: &[c_ulong]) -> &BitSlice<c_ulong, Lsb0> {
    mask.view_bits()
}

pub(crate) fn bits_mut(mask: &mut [c_ulong]) -> &mut BitSlice<c_ulong, Lsb0> {
    mask.view_bits_mut()
}

/// A mask of at least `words` words.
pub(crate) fn from_set<I: Id>(set: &IdSet<I>, words: usize) -> Vec<c_ulong> {
    let needed = set
        .last()
        .map_or(1, |last| last.get() as usize / WORD_BITS + 1);
    let mut mask = vec![0; needed.max(words)];
    let bits = bits_mut(&mut mask);
    set.iter().for_each(|id| bits.set(id.get() as usize, true));
    mask
}

pub(crate) fn to_set<I: Id>(mask: &[c_ulong]) -> IdSet<I> {
    let ids = bits(mask).iter_ones();
    ids.map(|id| I::new(id as u32)).collect()
}

/// The `maxnode` argument for a mask. The kernel reads one bit fewer than it is told to.
pub(crate) fn maxnode(mask: &[c_ulong]) -> c_ulong {
    (bits(mask).len() + 1) as c_ulong
}

/// Calls `fill` with a CPU mask, and doubles the mask for as long as the kernel finds it too short.
pub(crate) fn grow_until_filled(
    mut fill: impl FnMut(&mut [c_ulong]) -> std::io::Result<()>,
) -> std::io::Result<Vec<c_ulong>> {
    let mut bits = 1024;
    loop {
        let mut mask = vec![0; bits / WORD_BITS];
        match fill(&mut mask) {
            Err(error)
                if error.raw_os_error() == Some(nix::Error::EINVAL as i32)
                    && bits < pinfold_topo_model::CpuId::LIMIT as usize =>
            {
                bits *= 2
            }
            filled => return filled.map(|()| mask),
        }
    }
}

#[cfg(test)]
mod tests {
    use pinfold_topo_model::{CpuSet, NodeId, NodeSet};

    use super::*;

    #[test]
    fn the_kernel_reads_the_highest_node_at_a_words_edge() {
        for node in [0, 1, 31, 32, 63, 64, 127, 1023] {
            let mask = from_set(&NodeSet::from(NodeId(node)), 0);
            let bits_read = maxnode(&mask) as usize - 1;
            assert!((node as usize) < bits_read, "node {node} is dropped");
            assert_eq!(
                bits_read,
                mask.len() * WORD_BITS,
                "the kernel reads past the mask"
            );
            assert_eq!(to_set::<NodeId>(&mask), NodeId(node).into());
        }
    }

    #[test]
    fn masks_hold_cpus_past_1024() {
        let cpus: CpuSet = "0,63-64,1023-1025,8191".parse().unwrap();
        let mask = from_set(&cpus, 16);
        assert_eq!(to_set(&mask), cpus);
        assert_eq!(mask[1024 / WORD_BITS], 0b11);
    }

    #[test]
    fn the_mask_grows_until_the_kernel_accepts_it() {
        let cpus: CpuSet = "3,1919".parse().unwrap();
        let kernel_of_1920_cpus = |mask: &mut [c_ulong]| {
            if mask.len() * WORD_BITS < 1920 {
                return Err(nix::Error::EINVAL.into());
            }
            mask.copy_from_slice(&from_set(&cpus, mask.len()));
            Ok(())
        };
        assert_eq!(
            to_set(&grow_until_filled(kernel_of_1920_cpus).unwrap()),
            cpus
        );
        assert!(grow_until_filled(|_| Err(nix::Error::EINVAL.into())).is_err());
    }
}
