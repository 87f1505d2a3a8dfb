//! Lists the manual's pages for `lib.rs`, and compiles the peers' inline C functions.

mod pages;

use std::path::Path;
use std::{env, fs, io};

fn main() -> io::Result<()> {
    let root = Path::new("../..");
    println!("cargo::rerun-if-changed=../../docs");
    let mut modules = String::new();
    for page in pages::pages(root)? {
        let name = page.strip_prefix(root).unwrap_or(&page).to_string_lossy();
        let name = name.replace(|c: char| !c.is_ascii_alphanumeric(), "_");
        let path = format!(r#"concat!(env!("CARGO_MANIFEST_DIR"), "/", {page:?})"#);
        modules += &format!("#[doc = include_str!({path})] mod {name} {{}}\n");
    }
    let out = env::var_os("OUT_DIR").expect("cargo sets it");
    fs::write(Path::new(&out).join("pages.rs"), modules)?;

    println!("cargo::rerun-if-changed=src/bin/bench/hwloc.c");
    #[cfg(feature = "peers")]
    cc::Build::new()
        .file("src/bin/bench/hwloc.c")
        .compile("hwloc_inline");
    Ok(())
}
