//! Finding the limits that one of systemd's cgroups sets.

use std::path::Path;

use pinfold_backend::kernel::OsResult;
use pinfold_topo_model::cgroup::finite_limit;

use super::manager::Properties;
use crate::files;

/// The limits that no control file shows: BPF filters, and a time limit.
pub(super) const PROPERTIES: &[&str] = &[
    "BPFProgram",
    "DeviceAllow",
    "DevicePolicy",
    "IPAddressDeny",
    "IPEgressFilterPath",
    "IPIngressFilterPath",
    "NFTSet",
    "RestrictNetworkInterfaces",
    "RuntimeMaxUSec",
    "SocketBindDeny",
];

pub(super) fn in_properties(properties: &Properties) -> Option<String> {
    PROPERTIES
        .iter()
        .find_map(|name| match properties.get(name) {
            // A tilde starts a list of what is denied.
            "" | "~" | "auto" | "infinity" => None,
            value => Some(format!("{name}={value}")),
        })
}

/// The control files that set a limit, with their text.
pub(super) fn in_files(cgroup: &Path) -> OsResult<Vec<(String, String)>> {
    let mut limits = Vec::new();
    for entry in files::list(cgroup)? {
        let name = entry.file_name().to_string_lossy().into_owned();
        if let Some(is_limit) = limit_test(&name).filter(|_| entry.path().is_file()) {
            let text = files::read(entry.path())?;
            limits.extend(is_limit(&text).then_some((name, text)));
        }
    }
    limits.sort();
    Ok(limits)
}

/// A test of whether a file's text sets a limit; `None` for a file that cannot. It goes by the
/// kernel's naming conventions, so it covers controllers that systemd does not know, such as
/// `hugetlb` and `rdma`.
fn limit_test(file: &str) -> Option<fn(&str) -> bool> {
    Some(match file {
        "cpuset.cpus" | "cpuset.mems" => |list| !list.is_empty(),
        "cpu.idle" => |flag| flag == "1",
        "cpu.max" => |quota| !quota.starts_with("max"),
        _ => match file.rsplit_once('.')?.1 {
            "max" | "high" => |text| values(text).any(|value| finite_limit(value as u64).is_some()),
            "weight" => |text| values(text).any(|weight| weight < 100.0),
            _ => return None,
        },
    })
}

/// The numbers in `VALUE`, `KEY VALUE` and `KEY NAME=VALUE ...` lines.
fn values(text: &str) -> impl Iterator<Item = f64> {
    text.split([' ', '=', '\n'])
        .filter_map(|word| word.parse().ok())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_limits_only_if_it_is_below_its_default() {
        let cases = [
            ("memory.max", "max", "67108864"),
            ("memory.swap.high", "max", "0"),
            ("hugetlb.2MB.max", "9223372036854771712", "2097152"),
            ("cpu.max", "max 100000", "50000 100000"),
            ("cpu.uclamp.max", "max", "50.00"),
            ("cpu.weight", "200", "30"),
            ("io.weight", "default 100", "default 100\n8:0 10"),
            ("io.max", "", "8:0 rbps=max wbps=1048576"),
            ("rdma.max", "mlx4_0 hca_handle=max", "mlx4_0 hca_handle=2"),
            ("cpuset.cpus", "", "0-3"),
        ];
        for (file, free, limited) in cases {
            let is_limit = limit_test(file).unwrap();
            assert!(!is_limit(free) && is_limit(limited), "{file}");
        }
        for file in ["memory.current", "cpu.max.burst", "cpuset.cpus.effective"] {
            assert!(limit_test(file).is_none(), "{file}");
        }
    }
}
