//! Links the unwinder into the command. Loading `libgcc_s.so` would be a tenth of what `exec` takes.

fn main() {
    let target = |key: &str| std::env::var(format!("CARGO_CFG_TARGET_{key}")).unwrap_or_default();
    println!("cargo::rerun-if-changed=crates/cli/build.rs");
    if target("OS") == "linux" && target("ENV") == "gnu" {
        println!("cargo::rustc-link-lib=static:-bundle=gcc_eh");
    }
}
