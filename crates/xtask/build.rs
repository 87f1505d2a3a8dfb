//! Compiles the peers' inline C functions, for the benchmarks only.

fn main() {
    println!("cargo::rerun-if-changed=src/bin/bench/hwloc.c");
    #[cfg(feature = "peers")]
    cc::Build::new()
        .file("src/bin/bench/hwloc.c")
        .compile("hwloc_inline");
}
