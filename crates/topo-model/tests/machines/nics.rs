//! Which NICs are on a fabric, and which are down.

use pinfold_topo_model::{Device, Topology};

use crate::support::{Tree, joined};

fn describe(nic: &Device) -> String {
    let ports = nic.rdma_ports.iter().filter(|port| !port.down);
    let ports = ports.map(|port| format!("{}:{}", port.device, port.port));
    let kind = if nic.is_fabric() { "fabric" } else { "plain" };
    let words = [kind.to_owned()].into_iter().chain(ports);
    joined(words.chain(nic.down.then(|| "down".to_owned())))
}

/// A NIC with these ids and files, which a capture, JSON and XML must all keep.
fn nic(ids: &str, files: &[(&str, &str)]) -> String {
    let path = "pci0000:00/0000:01:00.0";
    let tree = Tree::online("0").device(path, ids);
    let tree = files.iter().fold(tree, |tree, (name, text)| {
        tree.file(&format!("sys/devices/{path}/{name}"), text)
    });
    let machine = tree.read();
    let from_xml: Topology = machine.to_xml().parse().unwrap();
    assert_eq!(from_xml.devices(), machine.devices());
    describe(&machine.devices().unwrap()[0])
}

#[test]
fn a_fabric_is_known_by_its_function_or_its_ids() {
    let ethernet = "020000 14e4 1750";
    assert_eq!(nic(ethernet, &[("net/eth0/operstate", "up")]), "plain");
    assert_eq!(nic("020000 1d0f ec20", &[]), "plain");
    let renamed = [("infiniband/rail0/ports/1/state", "4: ACTIVE")];
    assert_eq!(nic(ethernet, &renamed), "fabric rail0:1");
    assert_eq!(nic("020000 1590 0371", &[("cxi/cxi0/dev", "")]), "fabric");
    for ids in ["020000 1d0f efa2", "020000 17db 0501", "020800 8086 24f0"] {
        assert_eq!(nic(ids, &[]), "fabric");
    }
}

#[test]
fn a_nic_is_down_when_no_port_is_up() {
    let (connectx, ethernet) = ("020700 15b3 1003", "020000 8086 1521");
    let first = |state| ("infiniband/mlx4_0/ports/1/state", state);
    let second = ("infiniband/mlx4_0/ports/2/state", "4: ACTIVE");
    let interface = |state| ("net/if0/operstate", state);
    assert_eq!(nic(connectx, &[first("1: DOWN")]), "fabric down");
    assert_eq!(nic(connectx, &[first("2: INIT")]), "fabric down");
    assert_eq!(
        nic(connectx, &[first("1: DOWN"), second, interface("down")]),
        "fabric mlx4_0:2"
    );
    assert_eq!(nic(ethernet, &[interface("down")]), "plain down");
    assert_eq!(nic(ethernet, &[interface("unknown")]), "plain");
    let virtio = [("virtio1/net/eth0/operstate", "down")];
    assert_eq!(nic("020000 1af4 1041", &virtio), "plain down");
}

#[test]
fn json_may_give_an_rdma_device_by_its_name_alone() {
    let json = r#"{"version": 1, "cpus": "0", "devices": [
        {"pci": "0000:01:00.0", "kind": "nic", "cpus": "0", "names": ["eth0", "bnxt_re0"]},
        {"pci": "0000:02:00.0", "kind": "nic", "cpus": "0", "names": ["rdmap2s0"], "down": true}]}"#;
    let machine = Topology::from_json(json).unwrap();
    let nics: Vec<_> = machine.devices().unwrap().iter().map(describe).collect();
    assert_eq!(nics, ["fabric bnxt_re0:1", "fabric down"]);
}

/// Which of these NICs are on the fabric, each given by its port's rate in Gb/s and its state.
fn fabric(ports: &[(&str, &str)]) -> String {
    let mut tree = Tree::online("0");
    for (bus, &(rate, state)) in ports.iter().enumerate() {
        let path = format!("pci0000:00/0000:{bus:02x}:01.0");
        let port = format!("sys/devices/{path}/infiniband/mlx5_{bus}/ports/1");
        tree = match rate {
            "slingshot" => tree.device(&path, "020000 17db 0501"),
            _ => tree
                .device(&path, "020000 15b3 1021")
                .file(&format!("{port}/rate"), &format!("{rate} Gb/sec (4X)"))
                .file(&format!("{port}/state"), state),
        };
    }
    let machine = tree.read();
    let from_xml: Topology = machine.to_xml().parse().unwrap();
    assert_eq!(from_xml.devices(), machine.devices());
    let nics = machine.devices().unwrap().iter().zip(ports);
    let usable = nics.filter(|(nic, _)| nic.is_fabric() && !nic.down);
    joined(usable.map(|(_, (rate, _))| rate.to_string()))
}

#[test]
fn a_slow_rdma_port_beside_the_fabric_is_plain() {
    let up = |rates: &str| fabric(&Vec::from_iter(rates.split(' ').map(|rate| (rate, "4"))));
    assert_eq!(up("25 25 200"), "200");
    assert_eq!(up("2.5 slingshot"), "slingshot");
    assert_eq!(up("100 100 400 400 200"), "400 400");
    assert_eq!(up("200 200 200 400"), "200 200 200 400");
    assert_eq!(up("100 56 ?"), "100 56 ?");
    assert_eq!(fabric(&[("25", "4"), ("200", "1")]), "25");
}

#[test]
fn a_nic_that_is_passed_through_is_down() {
    let path = "pci0000:00/0000:01:00.0";
    let tree = Tree::online("0").device(path, "020700 15b3 101c").link(
        &format!("sys/devices/{path}/driver"),
        "../../../bus/pci/drivers/vfio-pci",
    );
    let machine = tree.read();
    assert_eq!(describe(&machine.devices().unwrap()[0]), "fabric down");
    let from_xml: Topology = machine.to_xml().parse().unwrap();
    assert_eq!(from_xml.devices(), machine.devices());
}
