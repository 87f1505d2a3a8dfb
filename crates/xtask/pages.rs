//! Lists the pages of the manual, for the build script, the C tests and `tests/cli/docs`.

use std::io;
use std::path::{Path, PathBuf};

/// The README, and the Markdown files at any depth of `docs/`.
pub(crate) fn pages(root: &Path) -> io::Result<Vec<PathBuf>> {
    let (docs, mut pages) = (root.join("docs"), Vec::new());
    let mut directories = vec![root.to_owned()];
    while let Some(directory) = directories.pop() {
        for entry in directory.read_dir()? {
            let path = entry?.path();
            if path.is_dir() && path.starts_with(&docs) {
                directories.push(path);
            } else if path.starts_with(&docs) && path.extension() == Some("md".as_ref())
                || path == root.join("README.md")
            {
                pages.push(path);
            }
        }
    }
    pages.sort();
    Ok(pages)
}
