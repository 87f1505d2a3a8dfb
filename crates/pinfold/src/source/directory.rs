//! A directory as a file tree.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read};
use std::path::PathBuf;

use pinfold_topo_model::{FileTree, limits};

/// A directory that holds `sys/` and `proc/`.
#[derive(Debug)]
pub(crate) struct Directory(pub(crate) PathBuf);

fn present<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::OutOfMemory => Err(error),
        result => Ok(result.ok()),
    }
}

impl FileTree for Directory {
    fn read(&self, path: &str) -> io::Result<Option<String>> {
        let mut text = String::new();
        let file = File::open(self.0.join(path));
        let read = file.and_then(|file| {
            file.take(limits::SYSFS_FILE_BYTES as u64)
                .read_to_string(&mut text)
        });
        Ok(present(read)?.map(|_| text))
    }

    fn list(&self, path: &str) -> io::Result<Option<Vec<String>>> {
        let name =
            |entry: io::Result<fs::DirEntry>| Ok(entry?.file_name().to_string_lossy().into_owned());
        present(fs::read_dir(self.0.join(path)).and_then(|entries| entries.map(name).collect()))
    }

    fn link(&self, path: &str) -> Option<String> {
        fs::read_link(self.0.join(path))
            .ok()?
            .into_os_string()
            .into_string()
            .ok()
    }
}
