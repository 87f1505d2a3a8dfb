<?xml version="1.0"?>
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
</topology>
