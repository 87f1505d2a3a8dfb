//! A CPU goes offline and comes back. Linux and the simulator must show the same at each step.

use std::fs;
use std::sync::Arc;

use pinfold::cgroup::Hierarchy;
use pinfold::{Backend, CpuId, Devices, Linux, Place, Placement, Sim, SimFault};

use super::differential::like_this_kernel;
use super::{command, limits, set};

fn run_scenario(backend: Arc<dyn Backend>, plug: impl Fn(bool)) -> Vec<String> {
    let job = Hierarchy::find(backend.clone())
        .unwrap()
        .start_job("ann", "1", &limits("14-15", "3"))
        .unwrap();
    let (emptied, narrowed) = (
        job.start_step("0", &limits("15", "3")).unwrap(),
        job.start_step("1", &limits("14-15", "3")).unwrap(),
    );
    let children = [&emptied, &narrowed].map(|step| {
        backend
            .spawn(Placement::new().cgroup(step), command(&["sleep", "600"]))
            .unwrap()
    });
    let look = || {
        let groups = [job.granted(), emptied.granted(), narrowed.granted()]
            .map(|limits| limits.unwrap().cpus);
        let affinities = children
            .each_ref()
            .map(|child| backend.affinity(child.pid()).unwrap());
        format!(
            "{groups:?} {affinities:?} {}",
            emptied.processes().unwrap().len()
        )
    };
    let mut observations = vec![look()];
    plug(false);
    observations.push(look());
    observations.push(
        backend
            .place_thread(Placement::new().cpus(set("14-15")))
            .unwrap_err()
            .to_string(),
    );
    plug(true);
    observations.push(look());
    job.resize(&limits("14-15", "3")).unwrap();
    emptied.resize(&limits("15", "3")).unwrap();
    backend
        .place_process(children[0].pid(), Placement::new().cgroup(&emptied))
        .unwrap();
    observations.push(look());
    assert_eq!(observations[0], observations[4], "the repair is incomplete");
    drop((emptied, narrowed));
    for child in children {
        child.wait().unwrap();
    }
    observations
}

#[test]
fn a_cpu_goes_offline_and_comes_back_as_simulated() {
    let sim = Sim::with_options(
        Linux::new().topology(Devices::Skip).unwrap(),
        like_this_kernel(),
    );
    let simulated = run_scenario(Arc::new(sim.clone()), |online| {
        sim.inject(if online {
            SimFault::CpuOnline(CpuId(15))
        } else {
            SimFault::CpuOffline(CpuId(15))
        });
    });
    let real = run_scenario(Arc::new(Linux::new()), |online| {
        fs::write(
            "/sys/devices/system/cpu/cpu15/online",
            u8::from(online).to_string(),
        )
        .unwrap();
        // The kernel updates the cpusets later, from a work queue.
        std::thread::sleep(std::time::Duration::from_secs(1));
    });
    assert_eq!(simulated, real);
}
