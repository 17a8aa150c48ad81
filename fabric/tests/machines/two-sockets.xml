<?xml version="1.0" encoding="UTF-8"?>
<!DOCTYPE topology SYSTEM "hwloc2.dtd">
<topology version="2.0">
  <object type="Machine" os_index="0" cpuset="0xff" complete_cpuset="0xff" nodeset="0x3" complete_nodeset="0x3">
    <object type="Package" os_index="0" cpuset="0x33" complete_cpuset="0x33" nodeset="0x1" complete_nodeset="0x1">
      <object type="NUMANode" os_index="0" cpuset="0x33" complete_cpuset="0x33" nodeset="0x1" complete_nodeset="0x1"/>
      <object type="Core" cpuset="0x11" complete_cpuset="0x11" nodeset="0x1" complete_nodeset="0x1">
        <object type="PU" os_index="0" cpuset="0x1" complete_cpuset="0x1" nodeset="0x1" complete_nodeset="0x1"/>
        <object type="PU" os_index="4" cpuset="0x10" complete_cpuset="0x10" nodeset="0x1" complete_nodeset="0x1"/>
      </object>
      <object type="Core" cpuset="0x22" complete_cpuset="0x22" nodeset="0x1" complete_nodeset="0x1">
        <object type="PU" os_index="1" cpuset="0x2" complete_cpuset="0x2" nodeset="0x1" complete_nodeset="0x1"/>
        <object type="PU" os_index="5" cpuset="0x20" complete_cpuset="0x20" nodeset="0x1" complete_nodeset="0x1"/>
      </object>
      <object type="Bridge" bridge_type="0-1" depth="0" bridge_pci="0000:[00-01]">
        <object type="Bridge" bridge_type="1-1" depth="1" bridge_pci="0000:[01-01]" pci_busid="0000:00:00.0" pci_type="0604 [0000:0000] [0000:0000] 00">
          <object type="PCIDev" pci_busid="0000:01:00.0" pci_type="0200 [0000:0000] [0000:0000] 00"/>
        </object>
      </object>
      <object type="Bridge" bridge_type="0-1" depth="0" bridge_pci="0000:[3a-3b]">
        <object type="Bridge" bridge_type="1-1" depth="1" bridge_pci="0000:[3b-3b]" pci_busid="0000:3a:00.0" pci_type="0604 [0000:0000] [0000:0000] 00">
          <object type="PCIDev" pci_busid="0000:3b:00.0" pci_type="0207 [0000:0000] [0000:0000] 00"/>
        </object>
      </object>
    </object>
    <object type="Package" os_index="1" cpuset="0xcc" complete_cpuset="0xcc" nodeset="0x2" complete_nodeset="0x2">
      <object type="NUMANode" os_index="1" cpuset="0xcc" complete_cpuset="0xcc" nodeset="0x2" complete_nodeset="0x2"/>
      <object type="Core" cpuset="0x44" complete_cpuset="0x44" nodeset="0x2" complete_nodeset="0x2">
        <object type="PU" os_index="2" cpuset="0x4" complete_cpuset="0x4" nodeset="0x2" complete_nodeset="0x2"/>
        <object type="PU" os_index="6" cpuset="0x40" complete_cpuset="0x40" nodeset="0x2" complete_nodeset="0x2"/>
      </object>
      <object type="Core" cpuset="0x88" complete_cpuset="0x88" nodeset="0x2" complete_nodeset="0x2">
        <object type="PU" os_index="3" cpuset="0x8" complete_cpuset="0x8" nodeset="0x2" complete_nodeset="0x2"/>
        <object type="PU" os_index="7" cpuset="0x80" complete_cpuset="0x80" nodeset="0x2" complete_nodeset="0x2"/>
      </object>
      <object type="Bridge" bridge_type="0-1" depth="0" bridge_pci="0000:[d7-d8]">
        <object type="Bridge" bridge_type="1-1" depth="1" bridge_pci="0000:[d8-d8]" pci_busid="0000:d7:00.0" pci_type="0604 [0000:0000] [0000:0000] 00">
          <object type="PCIDev" pci_busid="0000:d8:00.0" pci_type="0207 [0000:0000] [0000:0000] 00"/>
        </object>
      </object>
    </object>
  </object>
</topology>
