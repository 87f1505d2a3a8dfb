//! Which modules of `tests/guest` run on which machine.

use anyhow::{Result, bail};

use super::machine::{Machine, System};

/// A boot costs about 20 s, so add a module to one that fits before adding another.
pub(super) const BOOTS: &[Boot] = &[
    Boot {
        name: "v2",
        set: Set::Smoke,
        machine: Machine {
            qemu_args: NICS_ON_NODES_3_AND_1,
            ..Machine::DEFAULT
        },
        modules: &[
            // This comment makes rustfmt keep one module on each line.
            "agent",
            "audit",
            "backend::contract",
            "backend::differential::short",
            "backend::node::short",
            "backend::pages",
            "backend::v2",
            "devices",
            "discovery",
            "ledger",
            "machine",
            "pool",
            "run",
            "run_cgroup::everywhere",
            "run_cgroup::v2",
        ],
    },
    Boot {
        name: "v1",
        set: Set::Smoke,
        machine: Machine {
            system: System::CgroupV1,
            ..Machine::DEFAULT
        },
        modules: &[
            // This comment makes rustfmt keep one module on each line.
            "agent",
            "audit",
            "backend::contract",
            "backend::differential::short",
            "backend::node::short",
            "discovery",
            "machine",
            "pool",
            "run_cgroup::everywhere",
            "run_cgroup::v1",
        ],
    },
    Boot {
        name: "systemd",
        set: Set::Full,
        machine: Machine {
            system: System::Systemd,
            ..Machine::DEFAULT
        },
        modules: &[
            // This comment makes rustfmt keep one module on each line.
            "backend::systemd",
            "run_cgroup::everywhere",
            "run_cgroup::systemd",
            "under_systemd",
        ],
    },
    Boot {
        name: "v2-long",
        set: Set::Full,
        machine: Machine::DEFAULT,
        modules: &[
            "backend::differential::long",
            "backend::hotplug",
            "backend::node::long",
            "backend::stress",
        ],
    },
    Boot {
        name: "v1-long",
        set: Set::Full,
        machine: Machine {
            system: System::CgroupV1,
            ..Machine::DEFAULT
        },
        modules: &[
            "backend::differential::long",
            "backend::hotplug",
            "backend::node::long",
            "backend::noprefix",
            "backend::stress",
        ],
    },
    Boot {
        name: "launchers",
        set: Set::Full,
        machine: Machine::DEFAULT,
        modules: &["under_mpirun", "under_slurm::smoke", "under_slurm::full"],
    },
    Boot {
        name: "slurm",
        set: Set::Full,
        machine: Machine {
            qemu_args: DISPLAYS_ON_NODES_2_3_0_AND_1,
            debian: &[(
                "trixie",
                &[
                    "slurmctld",
                    "slurmd",
                    "slurm-client",
                    "munge",
                    "libslurm-dev",
                ],
            )],
            ..Machine::DEFAULT
        },
        modules: &["under_slurm::confined"],
    },
    Boot {
        name: "torch",
        set: Set::Full,
        machine: Machine {
            nodes_per_package: 1,
            mib_per_node: 1536,
            conda: Some(("torch-mpich", &["pytorch=*=cpu_generic*", "mpich", "numpy"])),
            python_package: true,
            time_limit: std::time::Duration::from_secs(2400),
            ..Machine::DEFAULT
        },
        modules: &["under_mpich", "under_torch"],
    },
    Boot {
        name: "containerd-1",
        set: Set::Full,
        machine: Machine {
            debian: &[("trixie", &["containerd"]), RUNC],
            ..KUBERNETES_NODE
        },
        modules: &["under_kubelet::containerd_1"],
    },
    Boot {
        name: "containerd-2",
        set: Set::Full,
        machine: Machine {
            debian: &[("sid", &["containerd"]), RUNC],
            ..KUBERNETES_NODE
        },
        modules: &["under_kubelet::containerd_2"],
    },
];

const RUNC: (&str, &[&str]) = ("bookworm", &["runc"]);
const KUBERNETES: &[&str] = &[
    "kubernetes-node=1.34",
    "kubernetes-server=1.34",
    "kubernetes-client=1.34",
    "etcd",
];
const KUBERNETES_NODE: Machine = Machine {
    nodes_per_package: 1,
    cores_per_node: 3,
    mib_per_node: 1536,
    qemu_args: &[
        "-device",
        "pxb-pcie,id=bridge,bus=pcie.0,bus_nr=32,numa_node=1",
        "-device",
        "pcie-root-port,id=port1,bus=bridge,chassis=1",
        "-device",
        "e1000e,bus=port1,romfile=",
    ],
    conda: Some(("kubernetes", KUBERNETES)),
    time_limit: std::time::Duration::from_secs(2400),
    ..Machine::DEFAULT
};

/// Two NICs, each behind an expander bridge. Their PCI order differs from the order of their nodes.
const NICS_ON_NODES_3_AND_1: &[&str] = &[
    "-device",
    "pxb-pcie,id=bridge3,bus=pcie.0,bus_nr=32,numa_node=3",
    "-device",
    "pcie-root-port,id=port3,bus=bridge3,chassis=3",
    "-device",
    "e1000e,bus=port3,romfile=",
    "-device",
    "pxb-pcie,id=bridge1,bus=pcie.0,bus_nr=64,numa_node=1",
    "-device",
    "pcie-root-port,id=port1,bus=bridge1,chassis=1",
    "-device",
    "e1000e,bus=port1,romfile=",
];

/// Four display adapters, which `start-slurm` presents to Slurm as NVIDIA GPUs.
#[rustfmt::skip]
const DISPLAYS_ON_NODES_2_3_0_AND_1: &[&str] = &[
    "-device", "pxb-pcie,id=bridge2,bus=pcie.0,bus_nr=32,numa_node=2",
    "-device", "pcie-root-port,id=port2,bus=bridge2,chassis=3",
    "-device", "bochs-display,bus=port2,romfile=",
    "-device", "pxb-pcie,id=bridge3,bus=pcie.0,bus_nr=64,numa_node=3",
    "-device", "pcie-root-port,id=port3,bus=bridge3,chassis=4",
    "-device", "bochs-display,bus=port3,romfile=",
    "-device", "pxb-pcie,id=bridge0,bus=pcie.0,bus_nr=96,numa_node=0",
    "-device", "pcie-root-port,id=port0,bus=bridge0,chassis=1",
    "-device", "bochs-display,bus=port0,romfile=",
    "-device", "pxb-pcie,id=bridge1,bus=pcie.0,bus_nr=128,numa_node=1",
    "-device", "pcie-root-port,id=port1,bus=bridge1,chassis=2",
    "-device", "bochs-display,bus=port1,romfile=",
];

pub(super) struct Boot {
    pub(super) name: &'static str,
    pub(super) set: Set,
    pub(super) machine: Machine,
    /// Paths of modules, such as `cgroups` or `cgroups::v2`.
    modules: &'static [&'static str],
}

#[derive(PartialEq)]
pub(super) enum Set {
    /// Always run, also by CI.
    Smoke,
    /// Run with `--full`.
    Full,
}

impl Boot {
    pub(super) fn runs(&self, test: &str) -> bool {
        self.modules.iter().any(|module| is_in_module(module, test))
    }
}

fn is_in_module(module: &str, test: &str) -> bool {
    test.strip_prefix(module)
        .is_some_and(|rest| rest.starts_with("::"))
}

/// Fails if a test would never run, or a listed module has no test.
pub(super) fn check_table(boots: &[Boot], tests: &[&str]) -> Result<()> {
    if let Some(test) = tests
        .iter()
        .find(|test| !boots.iter().any(|boot| boot.runs(test)))
    {
        bail!("{test} runs on no boot: list its module in {}", file!());
    }
    let mut modules = boots.iter().flat_map(|boot| boot.modules);
    if let Some(module) =
        modules.find(|module| !tests.iter().any(|test| is_in_module(module, test)))
    {
        bail!("{} lists the module {module}, which has no test", file!());
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_table_and_the_tests_must_cover_each_other() {
        let modules = &["run", "cgroups::v2"];
        let boots = [Boot {
            name: "b",
            set: Set::Smoke,
            machine: Machine::DEFAULT,
            modules,
        }];
        let error = |tests| {
            check_table(&boots, tests)
                .err()
                .map(|error| error.to_string())
        };
        assert_eq!(error(&["run::a", "cgroups::v2::b"]), None);
        assert!(
            error(&["run::a", "cgroups::v2::b", "runs::c"])
                .unwrap()
                .starts_with("runs::c")
        );
        assert!(error(&["run::a"]).unwrap().contains("cgroups::v2"));
    }
}
