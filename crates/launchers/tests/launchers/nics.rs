//! The variables that name a task's NICs to UCX, libfabric and NCCL.

use crate::support::{lookup, plan_job, variables, variables_in, with_devices};

#[test]
fn each_fabric_is_named_as_its_libraries_want() {
    let told = |more: &str| {
        let host = with_devices(&[("01", &format!("'kind': 'nic', {more}"))]);
        variables(&host, &plan_job(&host, "nics=1"), 0).replace(" PINFOLD_NICS=0000:01:00.0", "")
    };
    let ports = "'rdma_ports': [{'device': 'mlx4_0', 'port': 1, 'down': true}, {'device': 'mlx4_0', 'port': 2}]";
    for (nic, variables) in [
        (
            ports,
            "FI_VERBS_DEVICE_NAME=mlx4_0 NCCL_IB_HCA==mlx4_0:2 UCX_NET_DEVICES=mlx4_0:2",
        ),
        (
            "'vendor': '1d0f', 'names': ['rdmap1s0']",
            "FI_EFA_IFACE=rdmap1s0 NCCL_IB_HCA==rdmap1s0:1 UCX_NET_DEVICES=rdmap1s0:1",
        ),
        (
            "'names': ['hsn1', 'cxi0']",
            "FI_CXI_DEVICE_NAME=cxi0 UCX_NET_DEVICES=hsn1",
        ),
        (
            "'names': ['hfi1_1', 'ib0']",
            "FI_OPX_HFI_SELECT=1 NCCL_IB_HCA==hfi1_1:1 UCX_NET_DEVICES=hfi1_1:1",
        ),
        (
            "'names': ['eth0']",
            "FI_TCP_IFACE=eth0 UCX_NET_DEVICES=eth0",
        ),
    ] {
        assert_eq!(told(nic), variables);
    }
}

#[test]
fn nccl_gets_the_jobs_nics_and_only_the_users_own_values_are_kept() {
    let nic = |index| format!("'kind': 'nic', 'names': ['mlx5_{index}']");
    let host = with_devices(&[("01", &nic(0)), ("02", &nic(1)), ("03", &nic(2))]);
    let plan = plan_job(&host, "tasks=2; nics=1");
    let told = |environment, name| lookup(&variables_in(&host, &plan, 1, environment))(name);
    assert_eq!(told("", "NCCL_IB_HCA").unwrap(), "=mlx5_0:1,mlx5_1:1");
    assert_eq!(told("NCCL_IB_HCA=mlx5", "NCCL_IB_HCA"), None);
    assert_eq!(told("UCX_NET_DEVICES=mlx5_2:1", "UCX_NET_DEVICES"), None);
    let of_outer_job = "PINFOLD_NICS=0000:03:00.0 UCX_NET_DEVICES=mlx5_2:1";
    assert_eq!(told(of_outer_job, "UCX_NET_DEVICES").unwrap(), "mlx5_1:1");
}
