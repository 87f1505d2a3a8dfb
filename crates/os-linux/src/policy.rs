//! Memory policies in the kernel's encoding.

use std::ffi::{c_int, c_ulong};
use std::io;

use pinfold_placement::{Memory, MemoryPolicy};
use pinfold_topo_model::{Id, NodeId, NodeSet};

use crate::{mask, sys};

const DEFAULT: c_int = 0;
const PREFERRED: c_int = 1;
const BIND: c_int = 2;
const INTERLEAVE: c_int = 3;
const LOCAL: c_int = 4;
const PREFERRED_MANY: c_int = 5;
const WEIGHTED_INTERLEAVE: c_int = 6;
const MODE: c_int = 0xff;
const RELATIVE_NODES: c_int = 1 << 14;
const STATIC_NODES: c_int = 1 << 15;

const OF_ADDRESS: c_ulong = 1 << 1;
const MEMS_ALLOWED: c_ulong = 1 << 2;

pub(crate) const NODE_WORDS: usize = NodeId::LIMIT as usize / mask::WORD_BITS;
pub(crate) type NodeMask = [c_ulong; NODE_WORDS];

pub(crate) fn node_mask(nodes: &NodeSet) -> io::Result<NodeMask> {
    let mask = mask::from_set(nodes, NODE_WORDS).try_into();
    mask.map_err(|_| nix::Error::EINVAL.into())
}

pub(crate) fn allowed_nodes() -> io::Result<NodeMask> {
    let mut allowed = [0; NODE_WORDS];
    sys::get_mempolicy(&mut allowed, 0, MEMS_ALLOWED).map(|_| allowed)
}

/// A mode with its flags, and a mask.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Policy {
    pub(crate) mode: c_int,
    pub(crate) nodes: NodeMask,
}

impl Policy {
    /// No flag is set, since libnuma and hwloc cannot read a mode that has one. So when a cpuset's
    /// nodes change, the kernel remaps a bind or an interleave by position.
    pub(crate) fn encode(memory: &Memory) -> io::Result<Self> {
        let mode = match memory.policy {
            MemoryPolicy::FirstTouch => DEFAULT,
            MemoryPolicy::Local => LOCAL,
            MemoryPolicy::Bind => BIND,
            // PREFERRED keeps only the lowest of several nodes, and takes none to mean local.
            MemoryPolicy::Prefer if memory.nodes.len() == 1 => PREFERRED,
            MemoryPolicy::Prefer => PREFERRED_MANY,
            MemoryPolicy::Interleave => INTERLEAVE,
            MemoryPolicy::Weighted => WEIGHTED_INTERLEAVE,
            _ => return Err(nix::Error::ENOSYS.into()),
        };
        let nodes = if memory.policy.takes_nodes() {
            node_mask(&memory.nodes)?
        } else {
            [0; NODE_WORDS]
        };
        Ok(Self { mode, nodes })
    }

    /// The policy in force for the calling thread, or at an address. It does not allocate.
    pub(crate) fn read(address: Option<usize>) -> io::Result<Self> {
        let mut nodes = [0; NODE_WORDS];
        let flags = address.map_or(0, |_| OF_ADDRESS);
        let mode = sys::get_mempolicy(&mut nodes, address.unwrap_or(0), flags)?;
        let mut policy = Self { mode, nodes };
        if mode & (STATIC_NODES | RELATIVE_NODES) != 0 {
            policy.nodes = policy.nodes_in_force(&allowed_nodes()?);
        }
        // Linux before 5.14 keeps the local policy as a preference for no node.
        if mode == PREFERRED && nodes == [0; NODE_WORDS] {
            policy.mode = LOCAL;
        }
        Ok(policy)
    }

    /// The nodes that a static or relative policy really uses. For those the kernel reports the
    /// requested nodes instead.
    fn nodes_in_force(&self, allowed: &NodeMask) -> NodeMask {
        let ones = |mask| mask::bits(mask).iter_ones();
        let mut nodes: NodeMask = std::array::from_fn(|word| self.nodes[word] & allowed[word]);
        if self.mode & RELATIVE_NODES != 0 {
            nodes.fill(0);
            let count = ones(allowed).count().max(1);
            for node in ones(&self.nodes).filter_map(|place| ones(allowed).nth(place % count)) {
                mask::bits_mut(&mut nodes).set(node, true);
            }
        }
        if nodes == [0; NODE_WORDS] {
            *allowed
        } else {
            nodes
        }
    }

    pub(crate) fn decode(&self) -> io::Result<Memory> {
        let policy = match self.mode & MODE {
            DEFAULT => MemoryPolicy::FirstTouch,
            LOCAL => MemoryPolicy::Local,
            BIND => MemoryPolicy::Bind,
            PREFERRED | PREFERRED_MANY => MemoryPolicy::Prefer,
            INTERLEAVE => MemoryPolicy::Interleave,
            WEIGHTED_INTERLEAVE => MemoryPolicy::Weighted,
            _ => return Err(nix::Error::ENOSYS.into()),
        };
        let nodes = mask::to_set(&self.nodes);
        Ok(Memory { policy, nodes })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn in_force(flag: c_int, asked: &str, allowed: &str) -> String {
        let mask = |list: &str| node_mask(&list.parse().unwrap()).unwrap();
        let policy = Policy {
            mode: BIND | flag,
            nodes: mask(asked),
        };
        mask::to_set::<NodeId>(&policy.nodes_in_force(&mask(allowed))).to_string()
    }

    #[test]
    fn an_echoed_request_becomes_the_nodes_in_force() {
        assert_eq!(in_force(STATIC_NODES, "1-2,64", "0-1,64"), "1,64");
        assert_eq!(in_force(STATIC_NODES, "3", "0-1"), "0-1");
        assert_eq!(in_force(RELATIVE_NODES, "0,4", "2,5,70"), "2,5");
    }
}
