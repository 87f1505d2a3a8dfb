//! The record of calls, in a form for people to read.

use std::collections::BTreeMap;
use std::fmt;
use std::path::PathBuf;

use pinfold_backend::kernel::{Call, Errno, Membership, Mount, NodeMemory};
use pinfold_backend::{Exit, Pid};
use pinfold_placement::Memory;
use pinfold_topo_model::{CpuSet, NodeId, NodeSet};

/// One call to the simulated kernel. It prints as `[101] sched_getaffinity 101 -> 0-3`.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct LoggedCall {
    /// The thread that made it.
    pub caller: Pid,
    /// Its kind.
    pub call: Call,
    /// Its arguments.
    pub arguments: String,
    /// Its result. The text is empty for a call that returns nothing.
    pub result: Result<String, Errno>,
}

impl fmt::Display for LoggedCall {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "[{}] {}", self.caller, self.call)?;
        if !self.arguments.is_empty() {
            write!(f, " {}", self.arguments)?;
        }
        match &self.result {
            Ok(answer) if answer.is_empty() => Ok(()),
            Ok(answer) => write!(f, " -> {answer}"),
            Err(errno) => write!(f, " -> {errno:?}"),
        }
    }
}

/// What a call returns, as the log shows it.
pub(crate) trait Loggable {
    fn show(&self) -> String;
}

macro_rules! loggable {
    ($($($kind:ty),+ => |$value:pat_param| $text:expr;)*) => {$($(
        impl Loggable for $kind {
            fn show(&self) -> String {
                let $value = self;
                $text
            }
        }
    )+)*};
}

fn spaced(words: impl Iterator<Item = String>) -> String {
    words.collect::<Vec<_>>().join(" ")
}

loggable! {
    (), u64 => |_| String::new();
    bool, u8, Pid, CpuSet, NodeSet, Memory => |value| value.to_string();
    String => |text| format!("{text:?}");
    Option<Exit> => |exit| exit.map_or("running".to_owned(), |exit| exit.to_string());
    Vec<Pid> => |ids| spaced(ids.iter().map(Pid::to_string));
    Vec<PathBuf> => |paths| spaced(paths.iter().filter_map(|path| Some(path.file_name()?.display().to_string())));
    Vec<Mount> => |mounts| spaced(mounts.iter().map(|mount| mount.point.display().to_string()));
    Vec<Membership> => |trees| spaced(trees.iter().map(|tree| tree.path.display().to_string()));
    BTreeMap<NodeId, u64> => |bytes| spaced(bytes.iter().map(|(node, bytes)| format!("N{node}={bytes}")));
    NodeMemory => |memory| memory.available_bytes.map_or("unknown".to_owned(), |bytes| format!("{bytes} bytes"));
    Vec<Option<NodeId>> => |pages| {
        let mut counts = BTreeMap::<NodeId, u64>::new();
        pages.iter().flatten().for_each(|&node| *counts.entry(node).or_default() += 1);
        counts.show()
    };
}
