//! `pinfold._native`: the library's calls and values for the Python package in `../pinfold`, which
//! adds what only Python can do, such as changing `os.environ`.
//!
//! Every call holds the GIL unless it sleeps. Python forks only while it holds the GIL, so no child
//! inherits one of our mutexes in a locked state.

mod admission;
mod error;
mod host;
mod keywords;
mod machine;
mod plan;
mod simulator;
mod values;

#[pyo3::pymodule(gil_used = true)]
mod _native {
    #[pymodule_export]
    use crate::admission::Lease;
    #[pymodule_export]
    use crate::error::panic;
    #[pymodule_export]
    use crate::host::{Host, Placed, Settings};
    #[pymodule_export]
    use crate::machine::{Topology, cpu_set, load};
    #[pymodule_export]
    use crate::plan::{Plan, Task};
    #[pymodule_export]
    use crate::simulator::Sim;

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
}
