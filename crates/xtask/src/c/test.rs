//! Uses the installed library as a C programmer would: through pkg-config, a compiler and valgrind.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, ensure};

use super::install::{self, SONAME};
use crate::{output, root};

#[path = "../../pages.rs"]
mod pages;

const STRICT: &str = "-g -Wall -Wextra -Werror -pedantic";
const SHARED: &str = "$(pkg-config --cflags --libs pinfold)";
/// libpinfold.a beside the shared libc, whose `malloc` valgrind can follow.
const ARCHIVE: &str =
    "$(pkg-config --cflags --libs --static pinfold | sed 's/-lpinfold/-l:libpinfold.a/')";
const STATIC: &str = "-static $(pkg-config --cflags --libs --static pinfold)";
const VALGRIND: &str =
    "valgrind -q --error-exitcode=99 --leak-check=full --errors-for-leak-kinds=definite,indirect";

/// A scratch directory that was the `DESTDIR` of an installation.
struct Staged<'a> {
    directory: &'a Path,
    lib: PathBuf,
}

pub(super) fn run(profile: String) -> Result<()> {
    let scratch = tempfile::tempdir()?;
    let args = install::Args {
        prefix: "/opt/pinfold".into(),
        libdir: "lib64".into(),
        profile,
    };
    args.install(scratch.path())?;
    symlink(root().join("fixtures"), scratch.path().join("fixtures"))?;
    let staged = Staged {
        directory: scratch.path(),
        lib: scratch.path().join("opt/pinfold/lib64"),
    };
    staged.check_header_and_symbols()?;
    eprintln!("c: the header is C99 and C++, and the library exports its functions and no more");
    staged.run_tests()?;
    eprintln!("c: the tests pass under valgrind");
    staged.run_scheduler()?;
    eprintln!("c: the scheduler runs on both backends, shared and static");
    staged.run_manual()?;
    eprintln!("c: the manual's programs print what it says");
    Ok(())
}

impl Staged<'_> {
    fn shell(&self, script: &str) -> Result<String> {
        let mut shell = Command::new("sh");
        // Variables such as CUDA_VISIBLE_DEVICES or PINFOLD_* would change the programs' plans.
        shell
            .env_clear()
            .envs(std::env::var_os("PATH").map(|path| ("PATH", path)));
        output(
            shell
                .args(["-ec", script])
                .current_dir(self.directory)
                .env("ROOT", root())
                .env("LD_LIBRARY_PATH", &self.lib)
                .env("PKG_CONFIG_LIBDIR", self.lib.join("pkgconfig"))
                .env("PKG_CONFIG_SYSROOT_DIR", self.directory),
        )
    }

    /// Builds `./program`.
    fn compile(&self, source: &str, flags: &str) -> Result<()> {
        let command = format!("cc -std=c99 {STRICT} -o program \"{source}\" {flags}");
        self.shell(&command).map(drop)
    }

    fn check_header_and_symbols(&self) -> Result<()> {
        let source = "#include <pinfold.h>\nint main(void) { return pinfold_error_kind(NULL); }\n";
        fs::write(self.directory.join("bare.c"), source)?;
        self.shell(&format!("c++ {STRICT} -x c++ bare.c {SHARED} && ./a.out"))?;
        self.compile("bare.c", SHARED)?;
        let dynamic = self.shell("readelf --dynamic program")?;
        let needs_soname = dynamic.contains(&format!("[{SONAME}]"));
        ensure!(needs_soname, "a program does not need {SONAME}:\n{dynamic}");

        let header = fs::read_to_string(super::header())?;
        let words = header.split([' ', '*', '\n']);
        let declared: BTreeSet<_> = words
            .filter_map(|word| Some(word.split_once('(')?.0))
            .filter(|name| name.starts_with("pinfold_"))
            .collect();
        let symbols = self.shell("nm -Dj --defined-only \"$LD_LIBRARY_PATH/libpinfold.so\"")?;
        let exported: BTreeSet<_> = symbols.lines().collect();
        let mismatched: Vec<_> = exported.symmetric_difference(&declared).collect();
        ensure!(
            mismatched.is_empty(),
            "only exported or only declared: {mismatched:?}"
        );
        Ok(())
    }

    fn run_tests(&self) -> Result<()> {
        self.compile("$ROOT/crates/c/tests/api.c", &format!("-pthread {SHARED}"))?;
        self.shell(&format!("{VALGRIND} ./program")).map(drop)
    }

    fn run_scheduler(&self) -> Result<()> {
        for (flags, runner) in [(SHARED, VALGRIND), (ARCHIVE, VALGRIND), (STATIC, "")] {
            self.compile("$ROOT/examples/c/scheduler.c", flags)?;
            let is_shared = self.shell("readelf --dynamic program")?.contains(SONAME);
            ensure!(
                is_shared == (flags == SHARED),
                "{flags} links the other library"
            );

            // This machine may have any number of CPUs, but it has room for the first job.
            let log = self.shell(&format!("{runner} ./program"))?;
            ensure!(log.contains("a: done\n"), "on this machine:\n{log}");
            let log = self.shell(&format!("{runner} ./program 'pack:1 core:2 pu:1'"))?;
            let expected = "a: rank 0 on CPUs 0\na: done\n\
                b: rank 0 on CPUs 0\nb: rank 1 on CPUs 1\nb: done\n\
                c: rank 0 on CPUs 0\nc: done\n";
            ensure!(log == expected, "on the simulator:\n{log}");
        }
        Ok(())
    }

    /// Each `c` block is a whole program. A `text` block right after it is what it prints.
    fn run_manual(&self) -> Result<()> {
        let mut programs = 0;
        for page in pages::pages(root())? {
            for block in fs::read_to_string(&page)?.split("\n```c\n").skip(1) {
                let (source, rest) = block.split_once("```\n").unwrap_or((block, ""));
                fs::write(self.directory.join("manual.c"), source)?;
                self.compile("manual.c", SHARED)?;
                let printed = self.shell("./program")?;
                if let Some(shown) = rest.strip_prefix("\n```text\n") {
                    let is_shown = shown.starts_with(&format!("{printed}```"));
                    ensure!(is_shown, "{}: a program prints\n{printed}", page.display());
                }
                programs += 1;
            }
        }
        ensure!(programs > 0, "the manual has no C");
        Ok(())
    }
}
