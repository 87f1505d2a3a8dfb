//! hwloc's XML, in its three versions.

use pinfold_topo_model::{Level, MemoryKind, NodeId, Topology};

use crate::support::{fixtures, joined, level, set};

const VERSION_1: &str = r#"<?xml version="1.0"?>
<!DOCTYPE topology SYSTEM "hwloc.dtd">
<topology>
<object type="Machine" cpuset="0x1,,0x3" allowed_cpuset="0x3" allowed_nodeset="0xf...f">
  <distances nbobjs="3" relative_depth="2" latency_base="10.0">
    <latency value="1"/><latency value="1.3"/><latency value="2.1"/>
    <latency value="1.3"/><latency value="1"/><latency value="3.1"/>
    <latency value="2.1"/><latency value="3.1"/><latency value="1"/>
  </distances>
  <object type="Group" cpuset="0x3">
    <object type="NUMANode" os_index="8" cpuset="0x3" local_memory="8192">
      <page_type size="4096" count="2"/><page_type size="2097152" count="5"/>
      <object type="Socket" os_index="-1" cpuset="0x3">
        <object type="Cache" depth="2" cache_size="1024" cache_type="0" cpuset="0x3">
          <object type="Cache" depth="1" cache_type="2" cpuset="0x3">
            <object type="PU" os_index="1" cpuset="0x2"/>
            <object type="PU" os_index="0" cpuset="0x1"/>
          </object>
        </object>
      </object>
    </object>
    <object type="NUMANode" os_index="4" cpuset="0x0"><info name="Type" value="MCDRAM"/></object>
  </object>
  <object type="NUMANode" os_index="0" cpuset="0x1,,0x0" nodeset="0x0">
    <object type="PU" os_index="64" cpuset="0x1,,0x0"/>
  </object>
</object>
</topology>"#;

pub(crate) const VERSION_3: &str = r#"<topology version="3.0">
<object type="Machine" cpuset="0xf" complete_cpuset="0xff">
  <object type="Die" os_index="7" cpuset="0x3">
    <object type="MemCache" cpuset="0x3">
      <object type="NUMANode" os_index="2" cpuset="0x3" subtype="DRAM" local_memory="4096"/>
    </object>
    <object type="NUMANode" os_index="1" cpuset="0x3" subtype="HBM"/>
    <object type="PU" os_index="0" cpuset="0x1"/>
    <object type="PU" os_index="1" cpuset="0x2"/>
    <object type="Bridge" bridge_type="0-1">
      <object type="Bridge" pci_busid="0000:00:01.0">
        <object type="PCIDev" pci_busid="0000:02:00.0" pci_type="1200 [1002:74a0] [0000:0000] 00">
          <object type="OSDev" name="rsmi1"/>
          <object type="OSDev" name="rsmi0"><info name="AMDUUID" value="beef"/></object>
        </object>
      </object>
    </object>
  </object>
  <object type="Group" subtype="Cluster" kind="222" cpuset="0xc">
    <object type="PU" os_index="2" cpuset="0x4"/>
    <object type="PU" os_index="3" cpuset="0x8"/>
    <object type="Misc" name="note"/>
  </object>
  <object type="PCIDev" pci_busid="0000:03:00.0" pci_type="0302 [10de:2330] [0000:0000] 00">
    <object type="OSDev" name="cuda0"/>
    <object type="OSDev" name="nvml3"><info name="NVIDIAUUID" value="GPU-a&amp;b"/></object>
  </object>
  <object type="PCIDev" pci_busid="0000:04:00.0" pci_type="0380 [8086:0bd5] [0000:0000] 00">
    <object type="OSDev" name="ze1">
      <object type="OSDev" name="ze1.0"/><object type="OSDev" name="ze1.1"/>
    </object>
  </object>
</object>
<distances2 type="NUMANode" nbobjs="2" kind="9" indexing="os">
  <indexes>1 2</indexes><u64values>9 9 9 9</u64values>
</distances2>
<distances2 type="NUMANode" nbobjs="2" kind="5" indexing="os">
  <indexes>2 </indexes><indexes>1 </indexes>
  <u64values>10 13 17 </u64values><u64values>10 </u64values>
</distances2>
<cpukind cpuset="0xc"><info name="FrequencyMaxMHz" value="2000"/></cpukind>
<cpukind cpuset="0x1"><info name="FrequencyMaxMHz" value="3438"/></cpukind>
<cpukind cpuset="0x2"><info name="FrequencyMaxMHz" value="3447"/></cpukind>
<support name="discovery.pu"/>
</topology>"#;

#[test]
fn version_1_nests_cpus_in_nodes() {
    let machine = Topology::from_xml(VERSION_1).unwrap();
    assert_eq!(joined(machine.order()), "1 0 64");
    assert_eq!(
        (machine.allowed_cpus(), machine.allowed_nodes().to_string()),
        (&set("0-1"), "0,4,8".into())
    );
    assert_eq!(
        [Level::Package, Level::L2, Level::L1].map(|which| level(&machine, which)),
        ["0-1", "0-1", ""]
    );
    let [memoryless, hbm, dram] = machine.nodes() else {
        panic!("three nodes")
    };
    assert_eq!(
        [memoryless.bytes, hbm.bytes, dram.bytes],
        [Some(0), None, Some(8192)]
    );
    assert_eq!(
        (hbm.kind, &hbm.cpus, &hbm.home_cpus),
        (Some(MemoryKind::Hbm), &set("0-1"), &set(""))
    );
    assert_eq!(joined(dram.huge_pages.iter().map(|pool| pool.total)), "5");
    assert_eq!(machine.distance(NodeId(4), NodeId(0)), Some(31));
    assert_eq!(machine.devices(), None);
}

#[test]
fn a_file_without_nodes_has_the_memory_of_its_root() {
    let xml = r#"<topology><object type="Machine" cpuset="0x1" local_memory="512">
        <object type="PU" os_index="0" cpuset="0x1"/></object></topology>"#;
    assert_eq!(Topology::from_xml(xml).unwrap().nodes()[0].bytes, Some(512));
}

#[test]
fn later_versions_attach_memory_and_devices_beside_cpus() {
    let machine = Topology::from_xml(VERSION_3).unwrap();
    assert_eq!(
        [Level::Die, Level::Cluster].map(|which| level(&machine, which)),
        ["0-1", "2-3"]
    );
    assert_eq!(
        machine.domains(Level::Numa)[0].os_id,
        Some(2),
        "DRAM is the home, though HBM has the lower id"
    );
    assert_eq!(machine.distance(NodeId(1), NodeId(2)), Some(17));
    assert_eq!(joined(machine.cpu_kinds()), "2-3 0-1");
    let devices = machine.devices().unwrap();
    assert_eq!(
        joined(devices.iter().map(|device| &device.cpus)),
        "0-1 0-3 0-3"
    );
    assert_eq!(joined(&devices[0].bridges), "0000:00:01.0");
    let gpus = devices.iter().flat_map(|device| &device.partitions);
    let gpus = gpus.map(|gpu| {
        format!(
            "{}={}",
            gpu.index.unwrap(),
            gpu.uuid.as_deref().unwrap_or("?")
        )
    });
    assert_eq!(joined(gpus), "0=GPU-000000000000beef 1=? 0=GPU-a&b 2=? 3=?");
    assert_eq!(
        Topology::from_xml(&machine.to_xml()).unwrap().description(),
        machine.description()
    );
}

#[test]
fn a_byte_order_mark_and_crlf_change_nothing() {
    let saved = format!("\u{feff}{}\r\n\r\n", VERSION_1.replace('\n', "\r\n"));
    assert_eq!(saved.parse::<Topology>(), Topology::from_xml(VERSION_1));
}

#[test]
fn exported_fixtures_keep_all_that_xml_can_hold() {
    let portable = |machine: &Topology| {
        let mut facts = machine.description();
        let devices = facts.devices.take().unwrap_or_default();
        let devices = devices
            .into_iter()
            .map(|device| (device.pci, device.kind, device.cpus, device.bridges));
        (devices.collect::<Vec<_>>(), facts)
    };
    for (name, machine) in fixtures() {
        let again = Topology::from_xml(&machine.to_xml()).unwrap();
        assert_eq!(portable(&again), portable(&machine), "{name}");
        let gpus = |machine: &Topology| {
            Vec::from_iter(
                machine
                    .devices()
                    .iter()
                    .flat_map(|all| *all)
                    .map(|device| device.partitions.clone()),
            )
        };
        assert_eq!(gpus(&again), gpus(&machine), "{name}");
    }
}

#[test]
fn an_error_names_its_line() {
    let error = |from, to| {
        Topology::from_xml(&VERSION_3.replacen(from, to, 1))
            .unwrap_err()
            .to_string()
    };
    assert_eq!(
        error(r#""1" cpuset="0x2""#, r#""1" cpuset="0x1""#),
        "line 9: PU 1 is described twice, or is not in its own cpuset"
    );
    assert_eq!(
        error("</topology>", "</topology><topology/>"),
        "line 45: a second machine starts here"
    );
    assert_eq!(
        error(r#""1" cpuset="0x3""#, r#""2" cpuset="0x3""#),
        "line 7: node 2 is described twice"
    );
    assert_eq!(
        error(r#"os_index="0""#, r#"os_index="70000""#),
        "line 8: CPU 70000 is past the limit: ids must be below 65536"
    );
    assert_eq!(
        error("10 13 17", "10 13"),
        "line 40: the distances are not 2 by 2"
    );
    assert_eq!(
        error("3.0", "4.0"),
        "line 1: version 4.0 is not known: 1, 2 and 3 are"
    );
    assert_eq!(
        error("</topology>", ""),
        "line 44: the file ends before </topology>"
    );
    let deep = format!("<topology>{}", "<a>".repeat(100_000));
    assert_eq!(
        Topology::from_xml(&deep).unwrap_err().to_string(),
        "line 1: the nesting is past the limit of 128"
    );
}

#[test]
fn entities_are_never_expanded() {
    let xml = VERSION_3.replace("cuda0", "&a;");
    let xml = format!(r#"<!DOCTYPE topology [<!ENTITY a "&b;"><!ENTITY b "&a;">]>{xml}"#);
    assert!(
        Topology::from_xml(&xml)
            .unwrap_err()
            .to_string()
            .starts_with("line 25: name: ")
    );
}

#[test]
fn in_version_1_only_hbm_is_local_to_its_group() {
    let local = |xml: &str| {
        let machine = Topology::from_xml(xml).unwrap();
        machine.node(NodeId(4)).unwrap().cpus.to_string()
    };
    assert_eq!(local(VERSION_1), "0-1");
    assert_eq!(local(&VERSION_1.replace("MCDRAM", "")), "");
}

#[test]
fn variants_that_lstopo_accepts_give_the_same_machine() {
    let machine = "pack:2 [numa] l2:2 core:1 pu:2"
        .parse::<Topology>()
        .unwrap();
    let xml = machine.to_xml();
    for (from, to) in [
        ("topology", "root"),
        (r#""Package""#, r#""socket""#),
        (r#""NUMANode""#, r#""Node""#),
        (r#""L2Cache""#, r#""L2" cache_size="-1""#),
        (r#""PU""#, r#""pu""#),
        // A core and its cache that claim a CPU of the other package.
        (r#" cpuset="0x00000003""#, r#" cpuset="0x00000013""#),
        // A package and its node that do.
        (r#" cpuset="0x000000f0""#, r#" cpuset="0x000001f0""#),
    ] {
        assert!(xml.contains(from), "{from}");
        let read = Topology::from_xml(&xml.replace(from, to));
        assert_eq!(read.as_ref(), Ok(&machine), "{to}");
    }
}

#[test]
fn malformed_pci_functions_are_dropped_and_the_rest_kept() {
    let xml = r#"<topology version="2.0"><object type="Machine" cpuset="0x1">
      <object type="PU" os_index="0" cpuset="0x1"/>
      <object type="PCIDev" pci_busid="0000:01:00.0" pci_type="0200">
        <object type="OSDev" name="outer"/>
        <object type="PCIDev" pci_busid="0000:01:00.1" pci_type="0200">
          <object type="OSDev" name="inner"/>
        </object>
      </object>
      <object type="PCIDev" pci_busid="0000:01:00.0" pci_type="0108"/>
      <object type="PCIDev" pci_busid="0000:02:00.0"/>
      <object type="PCIDev" pci_busid="?" pci_type="0200"/>
    </object></topology>"#;
    let machine = Topology::from_xml(xml).unwrap();
    let devices = machine.devices().unwrap().iter();
    assert_eq!(
        joined(devices.map(|device| format!("{}={}", device.pci, joined(&device.names)))),
        "0000:01:00.0=outer 0000:01:00.1=inner"
    );
    assert!(machine.dropped()[0].ends_with(": 3"));
}
