//! The ports of a NIC, and whether they are up.

use super::devices::{driver, is_passed_through};
use super::files::Files;
use crate::{Device, RdmaPort};

/// Reads the ports from a NIC's sysfs `directory`. If it has RDMA ports, they alone say whether it
/// is down, since an InfiniBand port works even while its IP interface is unconfigured.
pub(super) fn read_ports(files: &Files<'_>, directory: &str, nic: &mut Device) {
    let list = |path: &str| files.list(path).unwrap_or_default();
    for name in list(&format!("{directory}/infiniband")) {
        let ports = format!("{directory}/infiniband/{name}/ports");
        let mut numbers: Vec<u32> = list(&ports).iter().flat_map(|port| port.parse()).collect();
        if numbers.is_empty() {
            numbers.push(1);
        }
        nic.rdma_ports.extend(numbers.into_iter().map(|port| {
            // As in "4: ACTIVE".
            let state = files.text(&format!("{ports}/{port}/state"));
            let state = state.and_then(|state| state.split(':').next()?.parse().ok());
            let rate = files.text(&format!("{ports}/{port}/rate"));
            RdmaPort {
                mb_per_s: rate.as_deref().and_then(mb_per_s),
                ..RdmaPort::new(&name, port, state)
            }
        }));
    }
    if nic.rdma_ports.is_empty() {
        let virtio = list(directory).into_iter();
        let mut virtio = virtio.filter(|entry| entry.starts_with("virtio"));
        let net = match virtio.next() {
            Some(entry) => format!("{directory}/{entry}/net"),
            None => format!("{directory}/net"),
        };
        // Drivers that do not track the link say "unknown".
        let is_down = |name: &String| {
            let state = files.text(&format!("{net}/{name}/operstate"));
            state.is_some_and(|state| !["up", "unknown"].contains(&state.as_str()))
        };
        let interfaces = list(&net);
        nic.down = !interfaces.is_empty() && interfaces.iter().all(is_down);
        nic.down |= is_passed_through(&driver(files, directory));
    }
}

/// Parses a rate such as "2.5 Gb/sec (1X SDR)".
fn mb_per_s(rate: &str) -> Option<u64> {
    let gigabits: f64 = rate.split(' ').next()?.parse().ok()?;
    Some((gigabits * 125.0) as u64).filter(|&rate| rate > 0)
}
