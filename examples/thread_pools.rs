//! rayon on a task's main CPUs, and tokio on those that it keeps for communication.
//!
//! ```sh
//! cargo build --example thread_pools
//! pinfold run -n 2 --role comm=1 -- target/debug/examples/thread_pools
//! ```

use pinfold::Workers;

pub(crate) fn main() -> Result<(), Box<dyn std::error::Error>> {
    let (main, comm) = (Workers::of_role("main")?, Workers::of_role("comm")?);

    let compute = rayon::ThreadPoolBuilder::new()
        .num_threads(main.count())
        .start_handler(main.pin_each())
        .build()?;
    let network = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(comm.count())
        .on_thread_start(comm.pin_together())
        .build()?;

    let backend = pinfold::backend()?;
    let own_cpus = move || backend.affinity(backend.current_thread());
    for cpus in compute.broadcast(|_| own_cpus()) {
        println!("a rayon thread runs on CPU {}", cpus?);
    }
    let cpus = network.block_on(network.spawn(async move { own_cpus() }))??;
    println!("tokio runs on CPUs {cpus}");
    Ok(main.check().and(comm.check())?)
}
