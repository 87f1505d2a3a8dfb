//! Finds the CPUs near a container's devices, in a made-up `/sys` and `/proc`.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;

use pinfold_nri::{api, near_devices};

fn write(path: &Path, text: &str) {
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path, text).unwrap();
}

fn machine() -> tempfile::TempDir {
    let directory = tempfile::tempdir().unwrap();
    let root = directory.path();
    for (pci, class, cpus) in [
        ("0000:10:00.0", "0x030200", "0-3"),
        ("0000:90:00.0", "0x030200", "4-7"),
        ("0000:a0:00.0", "0x120000", "8-11"),
        ("0000:b0:00.2", "0x020700", "12-15"),
        ("0000:c0:00.0", "0x010802", "0-3"),
    ] {
        let device = root.join("sys/bus/pci/devices").join(pci);
        write(&device.join("class"), &format!("{class}\n"));
        write(&device.join("local_cpulist"), &format!("{cpus}\n"));
    }
    // The minor numbers are not in the order of the addresses.
    for (pci, uuid, minor) in [("0000:10:00.0", "GPU-aa", 1), ("0000:90:00.0", "GPU-bb", 0)] {
        let file = root.join(format!("proc/driver/nvidia/gpus/{pci}/information"));
        write(
            &file,
            &format!("GPU UUID: \t {uuid}\nDevice Minor: \t {minor}\n"),
        );
    }
    write(
        &root.join("sys/kernel/iommu_groups/7/devices/0000:b0:00.2"),
        "",
    );
    fs::create_dir_all(root.join("sys/dev/char")).unwrap();
    for (numbers, below) in [
        ("226:128", "0000:a0:00.0/drm/renderD128"),
        ("231:192", "0000:b0:00.2/infiniband_verbs/uverbs0"),
        ("240:0", "0000:c0:00.0/nvme/nvme0"),
    ] {
        let target = format!("../../devices/pci0000:00/0000:00:01.0/{below}");
        symlink(target, root.join("sys/dev/char").join(numbers)).unwrap();
    }
    directory
}

#[test]
fn device_nodes() {
    let root = machine();
    let (nvidia0, uverbs0) = (("nvidia0", 195, 0), ("infiniband/uverbs0", 231, 192));
    for (nodes, cpus) in [
        (&[nvidia0, ("nvidiactl", 195, 255)][..], "4-7"),
        (&[nvidia0, ("nvidia1", 195, 1)], "0-7"),
        (&[("dri/renderD128", 226, 128)], "8-11"),
        (&[uverbs0], "12-15"),
        (&[("vfio/7", 242, 0), ("vfio/vfio", 10, 196)], "12-15"),
        (&[nvidia0, uverbs0], "4-7"),
        (&[("nvme0", 240, 0), ("fuse", 10, 229)], ""),
        (&[nvidia0, ("kmsg", 1, 11)], ""),
    ] {
        let mut container = api::Container::default();
        let node = |&(name, major, minor)| api::DeviceNode {
            path: format!("/dev/{name}"),
            kind: "c".into(),
            major,
            minor,
        };
        container.linux.devices = nodes.iter().map(node).collect();
        assert_eq!(
            near_devices(root.path(), &container).to_string(),
            cpus,
            "{nodes:?}"
        );
    }
}

#[test]
fn variables() {
    let root = machine();
    for (variable, cpus) in [
        ("NVIDIA_VISIBLE_DEVICES=GPU-bb", "4-7"),
        ("NVIDIA_VISIBLE_DEVICES=0", "0-3"),
        ("NVIDIA_VISIBLE_DEVICES=GPU-aa, 1:0", "0-7"),
        ("NVIDIA_VISIBLE_DEVICES=MIG-GPU-bb/1/0", "4-7"),
        ("NVIDIA_VISIBLE_DEVICES=nvidia.com/gpu=1", "4-7"),
        ("NVIDIA_VISIBLE_DEVICES=all", ""),
        ("NVIDIA_VISIBLE_DEVICES=9,GPU-cc,../0000:10:00.0,", ""),
        ("PCIDEVICE_EXAMPLE_COM_NIC=0000:b0:00.2", "12-15"),
        ("PCIDEVICE_EXAMPLE_COM_NIC=0", ""),
        ("OTHER=0000:b0:00.2", ""),
    ] {
        let container = api::Container {
            env: vec![b"BINARY=\xff".into(), variable.into()],
            ..api::Container::default()
        };
        assert_eq!(
            near_devices(root.path(), &container).to_string(),
            cpus,
            "{variable}"
        );
    }
}

#[test]
fn cdi_names_in_their_field_or_an_annotation() {
    let root = machine();
    for (name, cpus) in [
        ("nvidia.com/gpu=1", "4-7"),
        ("k8s.device-plugin.nvidia.com/gpu=GPU-aa", "0-3"),
        ("example.com/nic=0000:b0:00.2", "12-15"),
        ("example.com/nic=1", ""),
    ] {
        let (mut listed, mut annotated) = (api::Container::default(), api::Container::default());
        listed
            .cdi_devices
            .push(api::CdiDevice { name: name.into() });
        annotated
            .annotations
            .insert("cdi.k8s.io/plugin".into(), name.into());
        for container in [listed, annotated] {
            assert_eq!(
                near_devices(root.path(), &container).to_string(),
                cpus,
                "{name}"
            );
        }
    }
}
