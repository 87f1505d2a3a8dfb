//! Prints the C header. It is a program of its own so that no other task builds cbindgen.

use std::path::Path;

use anyhow::{Error, Result};

fn main() -> Result<()> {
    let directory = Path::new(env!("CARGO_MANIFEST_DIR")).join("../c");
    let config = cbindgen::Config::from_file(directory.join("cbindgen.toml"));
    let header = cbindgen::Builder::new()
        .with_config(config.map_err(Error::msg)?)
        .with_src(directory.join("src/lib.rs"))
        .generate()?;
    header.write(std::io::stdout());
    Ok(())
}
