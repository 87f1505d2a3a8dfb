//! A file tree held in memory.

use std::collections::BTreeMap;
use std::io;

use super::{FileTree, cpus};
use crate::ReadError;

/// As many symbolic links as Linux follows in one path.
const MAX_LINKS: usize = 40;
/// Linux's `PATH_MAX`.
const MAX_PATH_BYTES: usize = 4096;

/// If a snapshot has this file, its `dev/` is meaningful, and a missing device file is forbidden.
pub(super) const NULL_DEVICE: &str = "dev/null";

/// One thing in a [`Snapshot`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Entry {
    /// A file and its text.
    File(String),
    /// A symbolic link and its target.
    Link(String),
    /// A directory. Only an empty one needs an entry.
    Directory,
}

/// A [`FileTree`] in memory: an archive's contents, a captured machine, or a test's own.
///
/// ```
/// use pinfold::{Devices, Topology};
/// use pinfold_topo_model::sysfs::{Entry, Snapshot};
///
/// let mut tree = Snapshot::default();
/// tree.insert("sys/devices/system/cpu/online", Entry::File("0,3-5\n".into()));
/// let machine = Topology::from_sysfs(&tree, None, Devices::Skip)?;
/// assert_eq!(machine.cpus().len(), 4);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Snapshot {
    entries: BTreeMap<String, Entry>,
}

impl Snapshot {
    /// Puts an entry at `path`, in place of any that is there.
    pub fn insert(&mut self, path: &str, entry: Entry) {
        let parts: Vec<_> = path
            .split('/')
            .filter(|part| !["", "."].contains(part))
            .collect();
        if !parts.is_empty() {
            self.entries.insert(parts.join("/"), entry);
        }
    }

    /// Every entry, sorted by path.
    pub fn entries(&self) -> impl Iterator<Item = (&str, &Entry)> {
        self.entries
            .iter()
            .map(|(path, entry)| (path.as_str(), entry))
    }

    /// The part of the tree that holds `sys/`: an archive often wraps it in a directory.
    ///
    /// # Errors
    /// If there are several such parts side by side.
    pub fn into_machine_root(self) -> Result<Self, ReadError> {
        let paths = self.entries.keys();
        let roots = paths.filter_map(|path| Some(&path[..path.find(cpus::DIRECTORY)?]));
        let mut roots = roots.filter(|root| root.is_empty() || root.ends_with('/'));
        let outermost = roots.clone().min_by_key(|root| root.len());
        let root = outermost.unwrap_or_default().to_owned();
        if let Some(other) = roots.find(|other| !other.starts_with(&root)) {
            return Err(ReadError::invalid(
                format_args!("{root:?} and {other:?}"),
                "each holds a machine; unpack the archive and name one",
            ));
        }
        let inside =
            |(path, entry): (String, Entry)| Some((path.strip_prefix(&root)?.to_owned(), entry));
        Ok(Self {
            entries: self.entries.into_iter().filter_map(inside).collect(),
        })
    }

    pub(super) fn contains(&self, path: &str) -> bool {
        self.entries.contains_key(path)
    }

    /// Resolves the symbolic links in `path`. As under chroot, none can lead out of the tree.
    fn resolve(&self, path: &str) -> io::Result<String> {
        let mut pending: Vec<&str> = path.rsplit('/').collect();
        let mut resolved = String::new();
        let mut links = 0;
        while let Some(part) = pending.pop() {
            let parent = resolved.len();
            match part {
                "" | "." => continue,
                ".." => resolved.truncate(resolved.rfind('/').unwrap_or(0)),
                _ => resolved.extend([if parent == 0 { "" } else { "/" }, part]),
            }
            if let Some(Entry::Link(target)) = self.entries.get(&resolved) {
                links += 1;
                if links > MAX_LINKS || resolved.len() + target.len() > MAX_PATH_BYTES {
                    return Err(io::Error::other("its symbolic links form a loop"));
                }
                resolved.truncate(if target.starts_with('/') { 0 } else { parent });
                pending.extend(target.rsplit('/'));
            }
        }
        Ok(resolved)
    }
}

impl FileTree for Snapshot {
    fn read(&self, path: &str) -> io::Result<Option<String>> {
        Ok(match self.entries.get(&self.resolve(path)?) {
            Some(Entry::File(text)) => Some(text.clone()),
            _ => None,
        })
    }

    fn list(&self, path: &str) -> io::Result<Option<Vec<String>>> {
        let path = self.resolve(path)?;
        let prefix = format!("{path}/");
        let below = self.entries.range(prefix.clone()..);
        let below = below.map_while(|(path, _)| path.strip_prefix(&prefix)?.split('/').next());
        let mut names: Vec<&str> = below.collect();
        // `a-b` sorts between `a` and `a/b`, so repeats need not be adjacent.
        names.sort_unstable();
        names.dedup();
        let exists = !names.is_empty() || self.entries.get(&path) == Some(&Entry::Directory);
        Ok(exists.then(|| names.into_iter().map(str::to_owned).collect()))
    }

    fn link(&self, path: &str) -> Option<String> {
        let (directory, name) = path.rsplit_once('/')?;
        match self
            .entries
            .get(&format!("{}/{name}", self.resolve(directory).ok()?))?
        {
            Entry::Link(target) => Some(target.clone()),
            _ => None,
        }
    }

    fn may_open(&self, path: &str) -> bool {
        self.contains(path) || !self.contains(NULL_DEVICE)
    }
}
