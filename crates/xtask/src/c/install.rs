//! Builds the C library, and installs it under a prefix.

use std::fs::{self, Permissions};
use std::io::Write;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{self, Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::cargo;

/// Raise its number when a program that was linked against an earlier release would no longer work.
pub(super) const SONAME: &str = "libpinfold.so.0";
const VERSION: &str = env!("CARGO_PKG_VERSION");

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Where the files will be used from
    #[arg(long, default_value = "/usr/local")]
    pub(super) prefix: PathBuf,
    /// The libraries' directory, within the prefix unless it is absolute
    #[arg(long, default_value = "lib")]
    pub(super) libdir: PathBuf,
    /// The cargo profile to build with; it must unwind on a panic
    #[arg(long, default_value = "bindings")]
    pub(super) profile: String,
}

struct Built {
    shared: PathBuf,
    archive: PathBuf,
    /// The flags for the system's libraries that the archive needs.
    system_libraries: String,
}

impl Args {
    /// `staging` goes in front of every path, as `DESTDIR` does. Returns the files.
    pub(super) fn install(&self, staging: &Path) -> Result<Vec<PathBuf>> {
        let prefix = path::absolute(&self.prefix)?;
        let built = build(&self.profile)?;
        let staged = |directory: &Path| {
            let mut path = staging.as_os_str().to_owned();
            path.push(prefix.join(directory));
            PathBuf::from(path)
        };
        let (include, lib) = (staged("include".as_ref()), staged(&self.libdir));
        let versioned = format!("libpinfold.so.{VERSION}");
        let pc = pkg_config_file(&prefix, &self.libdir, &built.system_libraries);

        let files = [
            (include.join("pinfold.h"), fs::read(super::header())?, 0o644),
            (lib.join(&versioned), fs::read(built.shared)?, 0o755),
            (lib.join("libpinfold.a"), fs::read(built.archive)?, 0o644),
            (lib.join("pkgconfig/pinfold.pc"), pc.into_bytes(), 0o644),
        ];
        let failed = |path: &Path| format!("cannot install {}", path.display());
        let mut installed = Vec::new();
        for (path, content, mode) in files {
            replace(&path, &content, mode).with_context(|| failed(&path))?;
            installed.push(path);
        }
        for (name, target) in [(SONAME, &*versioned), ("libpinfold.so", SONAME)] {
            let path = lib.join(name);
            // If an old link cannot be removed, `symlink` reports the error.
            let _ = fs::remove_file(&path);
            symlink(target, &path).with_context(|| failed(&path))?;
            installed.push(path);
        }
        Ok(installed)
    }
}

/// Writes a new file and renames it, since writing into a library crashes the programs that use it.
fn replace(path: &Path, content: &[u8], mode: u32) -> Result<()> {
    let directory = path.parent().context("it is in no directory")?;
    fs::create_dir_all(directory)?;
    let mut file = tempfile::NamedTempFile::new_in(directory)?;
    file.write_all(content)?;
    fs::set_permissions(&file, Permissions::from_mode(mode))?;
    file.persist(path)?;
    Ok(())
}

fn build(profile: &str) -> Result<Built> {
    let output = cargo()
        .args(["rustc", "--locked", "--package=pinfold-c", "--lib"])
        .args(["--crate-type=cdylib,staticlib", "--message-format=json"])
        .args(["--profile", profile, "--", "--print=native-static-libs"])
        .arg(format!("-Clink-arg=-Wl,-soname,{SONAME}"))
        .stderr(std::process::Stdio::inherit())
        .output()?;
    let (mut files, mut libraries) = (Vec::new(), None);
    for line in String::from_utf8(output.stdout)?.lines() {
        let event: Value = line.parse()?;
        let message = &event["message"];
        let text = message["message"].as_str().unwrap_or_default();
        if let Some(flags) = text.strip_prefix("native-static-libs: ") {
            // The C compiler adds these itself, and under `-static` there is no libgcc_s.
            let is_implied = |flag: &&str| ["-lc", "-lgcc_s"].contains(flag);
            let flags = flags.split_whitespace().filter(|flag| !is_implied(flag));
            libraries = Some(flags.collect::<Vec<_>>().join(" "));
        } else if message["level"] != "note" {
            eprint!("{}", message["rendered"].as_str().unwrap_or_default());
        }
        if event["target"]["name"] == "pinfold_c" && event["filenames"].is_array() {
            files = serde_json::from_value::<Vec<PathBuf>>(event["filenames"].clone())?;
        }
    }
    ensure!(output.status.success(), "the library does not build");
    let file = |extension: &str| {
        let file = (files.iter()).find(|file| file.extension() == Some(extension.as_ref()));
        (file.cloned()).with_context(|| format!("cargo built no .{extension} file"))
    };
    Ok(Built {
        shared: file("so")?,
        archive: file("a")?,
        system_libraries: libraries.context("rustc named no libraries for static linking")?,
    })
}

fn pkg_config_file(prefix: &Path, libdir: &Path, system_libraries: &str) -> String {
    let escaped = |path: &Path| {
        let mut text = path.display().to_string();
        for special in ['\\', ' ', '#', '"', '\''] {
            text = text.replace(special, &format!("\\{special}"));
        }
        text
    };
    let base = if libdir.is_absolute() {
        ""
    } else {
        "${prefix}/"
    };
    let (prefix, libdir) = (escaped(prefix), escaped(libdir));
    format!(
        "prefix={prefix}
libdir={base}{libdir}
includedir=${{prefix}}/include

Name: pinfold
Description: Decides which CPUs, memory and devices each task of a job gets
Version: {VERSION}
Cflags: -I${{includedir}}
Libs: -L${{libdir}} -lpinfold
Libs.private: {system_libraries}
"
    )
}
