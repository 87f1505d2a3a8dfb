//! What each published package must have, and what it must not pull in.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use serde::Deserialize;

use super::output;

/// A package, and a crate that it must not depend on, however indirectly.
const FORBIDDEN_DEPENDENCIES: [(&str, &str); 4] = [
    ("pinfold", "clap"),
    ("pinfold-topo-model", "libc"),
    ("pinfold-placement", "libc"),
    ("pinfold-os-sim", "libc"),
];

#[derive(Deserialize)]
struct Workspace {
    packages: Vec<Package>,
}

#[derive(Deserialize)]
pub(super) struct Package {
    pub(super) name: String,
    pub(super) version: String,
    description: Option<String>,
    license: Option<String>,
    rust_version: Option<String>,
    /// The registries that it is limited to; `publish = false` gives an empty list.
    publish: Option<Vec<String>>,
    manifest_path: PathBuf,
}

/// The packages to publish, if all of them keep to the rules.
pub(super) fn packages() -> Result<Vec<Package>> {
    let metadata = output(crate::cargo().args(["metadata", "--no-deps", "--format-version=1"]))?;
    let Workspace { mut packages } = serde_json::from_str(&metadata)?;
    packages.retain(|package| package.publish.is_none());

    let mut violations: Vec<_> = packages.iter().flat_map(Package::violations).collect();
    for (package, unwanted) in FORBIDDEN_DEPENDENCIES {
        if depends_on(package, unwanted)? {
            violations.push(format!("{package} pulls in {unwanted}"));
        }
    }
    ensure!(violations.is_empty(), "{}", violations.join("\n"));
    Ok(packages)
}

fn depends_on(package: &str, dependency: &str) -> Result<bool> {
    let tree = [
        "tree",
        "--edges=no-dev",
        "--prefix=none",
        "--package",
        package,
    ];
    let tree = output(crate::cargo().args(tree))?;
    Ok(tree
        .lines()
        .any(|line| line.split(' ').next() == Some(dependency)))
}

impl Package {
    /// The name of its archive, and of the directory in it.
    pub(super) fn stem(&self) -> String {
        format!("{}-{}", self.name, self.version)
    }

    pub(super) fn is_library(&self) -> bool {
        self.file("src/lib.rs").exists()
    }

    fn file(&self, path: impl AsRef<Path>) -> PathBuf {
        self.manifest_path.with_file_name("").join(path)
    }

    fn violations(&self) -> impl Iterator<Item = String> {
        let front_page = fs::read_to_string(self.file("src/lib.rs"));
        let has_example = front_page.map_or(true, |text| text.contains("\n//! ```\n"));
        let needs = [
            ("description", self.description.is_some()),
            ("license", self.license.is_some()),
            ("rust-version", self.rust_version.is_some()),
            ("LICENSE-MIT", self.file("LICENSE-MIT").exists()),
            ("LICENSE-APACHE", self.file("LICENSE-APACHE").exists()),
            ("example on its front page", has_example),
        ];
        let lacking = needs.into_iter().filter(|(_, has)| !has);
        lacking.map(|(what, _)| format!("{} has no {what}", self.name))
    }
}

#[test]
fn a_dependency_is_found_however_indirect() {
    assert!(depends_on("pinfold", "libc").unwrap());
    assert!(!depends_on("pinfold-topo-model", "pinfold").unwrap());
}
