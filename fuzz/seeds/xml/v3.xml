<topology version="3.0">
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
</topology>
