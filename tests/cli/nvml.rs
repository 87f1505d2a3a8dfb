//! NVLinks and MIG instances, read through a stub of NVML.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use pinfold::machine::DeviceId;
use pinfold::picture::{gpu_name, machine_text};
use pinfold::{Devices, JobSpec, Topology};
use pinfold_os_linux::Directory;
use pinfold_topo_model::sysfs::{Entry, Snapshot};
use tempfile::TempDir;

use crate::support::Finish;

/// A tree of `sys/` and `proc/`, with the stub and its log beside them.
struct Machine(TempDir);

impl Machine {
    /// With a GPU on each of `buses`, an NVSwitch on bus c0 and a POWER processor's port on d0.
    fn new(buses: &[u8]) -> Self {
        let machine = Self(tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap());
        machine.write("sys/devices/system/cpu/online", "0-7");
        let gpus = buses.iter().map(|&bus| (bus, "0x030200", "0x10de"));
        let others = [(0xc0, "0x068000", "0x10de"), (0xd0, "0x068000", "0x1014")];
        for (bus, class, vendor) in gpus.chain(others) {
            let directory = format!("sys/bus/pci/devices/0000:{bus:02x}:00.0");
            machine.write(&format!("{directory}/class"), class);
            machine.write(&format!("{directory}/vendor"), vendor);
        }
        for (minor, bus) in buses.iter().enumerate() {
            machine.write(
                &format!("proc/driver/nvidia/gpus/0000:{bus:02x}:00.0/information"),
                &format!("Model: \t\t Unknown\nDevice Minor: \t {minor}"),
            );
        }
        machine
    }

    fn with_stub(self) -> Self {
        Command::new(std::env::var_os("RUSTC").unwrap_or("rustc".into()))
            .current_dir(env!("CARGO_MANIFEST_DIR"))
            .args(["--edition=2024", "--crate-type=cdylib", "-Awarnings"])
            .args(["tests/cli/nvml_stub.rs", "-o"])
            .arg(self.path("nvml.so"))
            .env("CALL_LOG", self.path("calls"))
            .succeeds();
        self
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn write(&self, name: &str, text: &str) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), text).unwrap();
    }

    fn tree(&self) -> Directory {
        Directory::open(&self.0)
            .unwrap()
            .with_nvml(self.path("nvml.so"))
    }

    fn read(&self, devices: Devices) -> Topology {
        Topology::from_sysfs(&self.tree(), None, devices).unwrap()
    }

    fn calls(&self) -> String {
        fs::read_to_string(self.path("calls")).unwrap_or_default()
    }
}

#[test]
fn links_and_instances_are_read_and_every_format_keeps_them() {
    let buses = [
        0x10, 0x11, 0x20, 0x21, 0x22, 0x30, 0x31, 0x32, 0x40, 0x41, 0x50,
    ];
    let machine = Machine::new(&buses).with_stub();
    let topology = machine.read(Devices::Read);
    assert_eq!(machine.calls(), "init\nshutdown\n");
    let links = topology.links().iter();
    assert_eq!(
        Vec::from_iter(links.map(|link| (link.between.map(|id| id.pci.bus), link.mb_per_s))),
        [
            ([0x10, 0x11], 50_000),
            ([0x20, 0x21], 150_000),
            ([0x20, 0x22], 100_000),
            ([0x21, 0x22], 100_000)
        ]
    );
    let names = Vec::from_iter(DeviceId::gpus(&topology).map(|(id, _)| gpu_name(&topology, id)));
    assert_eq!(
        names[4..],
        [
            "GPU 4 (NVIDIA Stub, 0000:22:00.0)",
            "GPU 5:0 (NVIDIA Stub MIG 3g.20gb, 0000:30:00.0/0)",
            "GPU 5:1 (NVIDIA Stub MIG 1g.5gb, 0000:30:00.0/1)",
            "GPU 6:0 (NVIDIA Stub MIG 3g.20gb, 0000:31:00.0)",
            "GPU 7 (NVIDIA Stub, 0000:40:00.0)",
            "GPU 8 (NVIDIA Stub, 0000:41:00.0)",
            "GPU 9 (NVIDIA, 0000:50:00.0)",
        ]
    );
    assert!(
        machine_text(&topology).contains("1 x GPU in 2 MIG instances (NVIDIA Stub): 5=30:00.0")
    );
    assert!(machine_text(&topology).contains("1 x hidden GPU (NVIDIA Stub): 32:00.0"));

    let mut facts = topology.description();
    let devices = facts.devices.iter_mut().flatten();
    let partitions = devices.flat_map(|device| &mut device.partitions);
    let uuids = Vec::from_iter(partitions.filter_map(|partition| partition.uuid.take()));
    assert_eq!(uuids, ["MIG-130", "MIG-330", "MIG-131"]);

    assert_eq!(Topology::from_json(&topology.to_json()).unwrap(), topology);
    let exported = Topology::from_xml(&topology.to_xml()).unwrap();
    assert_eq!(exported.devices(), topology.devices());
    assert_eq!(exported.links(), topology.links());

    let capture = Snapshot::capture(&machine.tree(), None).unwrap();
    let captured = Topology::from_sysfs(&capture, None, Devices::Read).unwrap();
    assert_eq!(captured, Topology::new(facts).unwrap());
    let has_uuid =
        |(_, entry): (&str, &Entry)| matches!(entry, Entry::File(text) if text.contains("MIG-"));
    assert!(!capture.entries().any(has_uuid));
    let again = Snapshot::capture(&capture, None).unwrap();
    assert_eq!(
        Topology::from_sysfs(&again, None, Devices::Read).unwrap(),
        captured
    );
}

#[test]
fn it_is_loaded_only_for_links_or_instances() {
    let machine = Machine::new(&[0x30, 0x10]).with_stub();
    for job in ["tasks = 2", "nics = 1", "within = 'nic:0'"] {
        machine.read(JobSpec::parse(job).unwrap().devices());
    }
    for job in ["gpus = 1", "within = 'gpu:1'"] {
        assert_eq!(JobSpec::parse(job).unwrap().devices(), Devices::Read);
    }
    // NVML describes this machine, so it must not be asked about a copy of another.
    pinfold::load(machine.0.path(), Devices::Read).unwrap();
    fs::remove_dir_all(machine.path("proc/driver/nvidia/gpus/0000:10:00.0")).unwrap();
    assert_eq!(DeviceId::gpus(&machine.read(Devices::Read)).count(), 1);
    assert_eq!(machine.calls(), "");

    machine.write("proc/driver/nvidia/capabilities/gpu0/mig/gi1/access", "");
    assert_eq!(DeviceId::gpus(&machine.read(Devices::Read)).count(), 2);
    let capture = Snapshot::capture(&machine.tree(), None).unwrap();
    let captured = Topology::from_sysfs(&capture, None, Devices::Read).unwrap();
    assert_eq!(DeviceId::gpus(&captured).count(), 2);
}

#[test]
fn without_the_library_the_gpus_are_there_and_have_no_links() {
    let machine = Machine::new(&[0x10, 0x11]);
    let absent = machine.read(Devices::Read);
    assert_eq!(
        (DeviceId::gpus(&absent).count(), absent.links()),
        (2, &[][..])
    );
    machine.write("nvml.so", "no library");
    assert_eq!(machine.read(Devices::Read), absent);
}
