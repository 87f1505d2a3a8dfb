//! Typed reads from a [`FileTree`].

use std::cell::{Cell, OnceCell};
use std::fmt::Display;
use std::str::FromStr;

use super::{FileTree, NvmlGpu};
use crate::{CpuSet, Id, IdSet, PciAddress, ReadError};

/// Nearly every file is optional, so reads return an `Option`. The first error is kept for
/// [`finish`](Self::finish), and after it no file is read.
pub(super) struct Files<'a> {
    tree: &'a dyn FileTree,
    error: OnceCell<ReadError>,
}

impl<'a> Files<'a> {
    pub(super) fn new(tree: &'a dyn FileTree) -> Self {
        Self {
            tree,
            error: OnceCell::new(),
        }
    }

    pub(super) fn finish(self) -> Result<(), ReadError> {
        self.error.into_inner().map_or(Ok(()), Err)
    }

    pub(super) fn fail(&self, error: ReadError) {
        self.error.get_or_init(|| error);
    }

    /// Records an error as a problem of the file at `path`.
    pub(super) fn check<T>(&self, path: &str, result: Result<T, impl Display>) -> Option<T> {
        result
            .map_err(|error| self.fail(ReadError::invalid(path, error)))
            .ok()
    }

    pub(super) fn text(&self, path: &str) -> Option<String> {
        if self.error.get().is_some() {
            return None;
        }
        let mut text = self.check(path, self.tree.read(path))??;
        // Some old kernels end a file with a NUL.
        text.truncate(text.trim_end_matches(['\0', '\n', '\r', ' ']).len());
        Some(text)
    }

    /// Anything but a number is `None`, not an error: drivers write `-1` or `<unknown>` too.
    pub(super) fn number<T: FromStr>(&self, path: &str) -> Option<T> {
        self.text(path)?.parse().ok()
    }

    pub(super) fn hexadecimal(&self, path: &str) -> Option<u64> {
        u64::from_str_radix(self.text(path)?.trim_start_matches("0x"), 16).ok()
    }

    pub(super) fn cpulist<I: Id>(&self, path: &str) -> Option<IdSet<I>> {
        self.check(path, self.text(path)?.parse())
    }

    /// A set in `proc/self/status`.
    pub(super) fn status<I: Id>(&self, key: &str) -> Option<IdSet<I>> {
        self.check(STATUS, field(&self.text(STATUS)?, key)?.parse())
    }

    /// The names in a directory, sorted.
    pub(super) fn list(&self, path: &str) -> Option<Vec<String>> {
        let mut names = self.check(path, self.tree.list(path))??;
        names.sort_unstable();
        Some(names)
    }

    /// Every `N` for which a directory has an entry `{prefix}N`.
    pub(super) fn numbered<I: Id>(&self, path: &str, prefix: &str) -> Option<IdSet<I>> {
        let mut ids = IdSet::new();
        for name in self.check(path, self.tree.list(path))?? {
            match name
                .strip_prefix(prefix)
                .and_then(|digits| digits.parse::<u64>().ok())
            {
                Some(id) if id < I::LIMIT.into() => _ = ids.insert(I::new(id as u32)),
                Some(_) => self.fail(ReadError::too_large(
                    format!("{path}/{name}"),
                    I::LIMIT as usize,
                    "ids",
                )),
                None => {}
            }
        }
        Some(ids)
    }

    pub(super) fn may_open(&self, path: &str) -> bool {
        self.tree.may_open(path)
    }

    pub(super) fn ask_nvml(&self, gpus: &[PciAddress]) -> Option<Vec<NvmlGpu>> {
        self.tree.ask_nvml(gpus)
    }

    /// Where the link `name` in `directory` leads, or its own path if it is no link.
    pub(super) fn follow(&self, directory: &str, name: &str) -> String {
        let path = format!("{directory}/{name}");
        let Some(target) = self.tree.link(&path) else {
            return path;
        };
        let mut parts: Vec<_> = directory
            .split('/')
            .filter(|_| !target.starts_with('/'))
            .collect();
        for part in target.split('/') {
            match part {
                "" | "." => {}
                ".." => _ = parts.pop(),
                _ => parts.push(part),
            }
        }
        parts.join("/")
    }
}

pub(super) const STATUS: &str = "proc/self/status";

/// What follows `key` on its line, in files of `key: value` or `key value` lines.
pub(super) fn field<'a>(text: &'a str, key: &str) -> Option<&'a str> {
    text.lines()
        .find_map(|line| Some(line.strip_prefix(key)?.strip_prefix([':', ' '])?.trim()))
}

/// A file that holds a set of CPUs. Its name differs between kernels. If the name ends in `list`,
/// the set is a cpulist, and otherwise a mask.
pub(super) struct SetFile {
    names: &'static [&'static str],
    /// The name that worked last time is tried first.
    last_used: Cell<usize>,
}

impl SetFile {
    pub(super) fn new(names: &'static [&'static str]) -> Self {
        Self {
            names,
            last_used: Cell::new(0),
        }
    }

    /// Whether the set is there under the name that worked last time.
    pub(super) fn is_in(&self, files: &Files<'_>, directory: &str) -> bool {
        files
            .text(&[directory, self.names[self.last_used.get()]].join("/"))
            .is_some()
    }

    pub(super) fn read(&self, files: &Files<'_>, directory: &str) -> Option<CpuSet> {
        let last_used = self.last_used.get();
        let others = (0..self.names.len()).filter(|&index| index != last_used);
        [last_used].into_iter().chain(others).find_map(|index| {
            let path = [directory, self.names[index]].join("/");
            let text = files.text(&path)?;
            self.last_used.set(index);
            let list = path.ends_with("list");
            files.check(
                &path,
                if list {
                    text.parse()
                } else {
                    CpuSet::from_mask(&text)
                },
            )
        })
    }
}
