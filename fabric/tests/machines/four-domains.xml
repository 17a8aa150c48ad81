<?xml version="1.0" encoding="UTF-8"?>
<!DOCTYPE topology SYSTEM "hwloc2.dtd">
<topology version="2.0">
  <object type="Machine" os_index="0" cpuset="0xff" complete_cpuset="0xff" nodeset="0xf" complete_nodeset="0xf">
    <object type="Package" os_index="0" cpuset="0xff" complete_cpuset="0xff" nodeset="0xf" complete_nodeset="0xf">
      <object type="Group" cpuset="0x3" complete_cpuset="0x3" nodeset="0x1" complete_nodeset="0x1">
        <object type="NUMANode" os_index="0" cpuset="0x3" complete_cpuset="0x3" nodeset="0x1" complete_nodeset="0x1"/>
        <object type="Core" cpuset="0x1" complete_cpuset="0x1" nodeset="0x1" complete_nodeset="0x1">
          <object type="PU" os_index="0" cpuset="0x1" complete_cpuset="0x1" nodeset="0x1" complete_nodeset="0x1"/>
        </object>
        <object type="Core" cpuset="0x2" complete_cpuset="0x2" nodeset="0x1" complete_nodeset="0x1">
          <object type="PU" os_index="1" cpuset="0x2" complete_cpuset="0x2" nodeset="0x1" complete_nodeset="0x1"/>
        </object>
        <object type="Bridge" bridge_type="0-1" depth="0" bridge_pci="0000:[00-01]">
          <object type="Bridge" bridge_type="1-1" depth="1" bridge_pci="0000:[01-01]" pci_busid="0000:00:00.0" pci_type="0604 [0000:0000] [0000:0000] 00">
            <object type="PCIDev" pci_busid="0000:01:00.0" pci_type="0200 [0000:0000] [0000:0000] 00"/>
          </object>
        </object>
      </object>
      <object type="Group" cpuset="0xc" complete_cpuset="0xc" nodeset="0x2" complete_nodeset="0x2">
        <object type="NUMANode" os_index="1" cpuset="0xc" complete_cpuset="0xc" nodeset="0x2" complete_nodeset="0x2"/>
        <object type="Core" cpuset="0x4" complete_cpuset="0x4" nodeset="0x2" complete_nodeset="0x2">
          <object type="PU" os_index="2" cpuset="0x4" complete_cpuset="0x4" nodeset="0x2" complete_nodeset="0x2"/>
        </object>
        <object type="Core" cpuset="0x8" complete_cpuset="0x8" nodeset="0x2" complete_nodeset="0x2">
          <object type="PU" os_index="3" cpuset="0x8" complete_cpuset="0x8" nodeset="0x2" complete_nodeset="0x2"/>
        </object>
        <object type="Bridge" bridge_type="0-1" depth="0" bridge_pci="0000:[40-41]">
          <object type="Bridge" bridge_type="1-1" depth="1" bridge_pci="0000:[41-41]" pci_busid="0000:40:00.0" pci_type="0604 [0000:0000] [0000:0000] 00">
            <object type="PCIDev" pci_busid="0000:41:00.0" pci_type="0200 [0000:0000] [0000:0000] 00"/>
          </object>
        </object>
      </object>
      <object type="Group" cpuset="0x30" complete_cpuset="0x30" nodeset="0x4" complete_nodeset="0x4">
        <object type="NUMANode" os_index="2" cpuset="0x30" complete_cpuset="0x30" nodeset="0x4" complete_nodeset="0x4"/>
        <object type="Core" cpuset="0x10" complete_cpuset="0x10" nodeset="0x4" complete_nodeset="0x4">
          <object type="PU" os_index="4" cpuset="0x10" complete_cpuset="0x10" nodeset="0x4" complete_nodeset="0x4"/>
        </object>
        <object type="Core" cpuset="0x20" complete_cpuset="0x20" nodeset="0x4" complete_nodeset="0x4">
          <object type="PU" os_index="5" cpuset="0x20" complete_cpuset="0x20" nodeset="0x4" complete_nodeset="0x4"/>
        </object>
        <object type="Bridge" bridge_type="0-1" depth="0" bridge_pci="0000:[80-81]">
          <object type="Bridge" bridge_type="1-1" depth="1" bridge_pci="0000:[81-81]" pci_busid="0000:80:00.0" pci_type="0604 [0000:0000] [0000:0000] 00">
            <object type="PCIDev" pci_busid="0000:81:00.0" pci_type="0200 [0000:0000] [0000:0000] 00"/>
          </object>
        </object>
      </object>
      <object type="Group" cpuset="0xc0" complete_cpuset="0xc0" nodeset="0x8" complete_nodeset="0x8">
        <object type="NUMANode" os_index="3" cpuset="0xc0" complete_cpuset="0xc0" nodeset="0x8" complete_nodeset="0x8"/>
        <object type="Core" cpuset="0x40" complete_cpuset="0x40" nodeset="0x8" complete_nodeset="0x8">
          <object type="PU" os_index="6" cpuset="0x40" complete_cpuset="0x40" nodeset="0x8" complete_nodeset="0x8"/>
        </object>
        <object type="Core" cpuset="0x80" complete_cpuset="0x80" nodeset="0x8" complete_nodeset="0x8">
          <object type="PU" os_index="7" cpuset="0x80" complete_cpuset="0x80" nodeset="0x8" complete_nodeset="0x8"/>
        </object>
        <object type="Bridge" bridge_type="0-1" depth="0" bridge_pci="0000:[c0-c1]">
          <object type="Bridge" bridge_type="1-1" depth="1" bridge_pci="0000:[c1-c1]" pci_busid="0000:c0:00.0" pci_type="0604 [0000:0000] [0000:0000] 00">
            <object type="PCIDev" pci_busid="0000:c1:00.0" pci_type="0200 [0000:0000] [0000:0000] 00"/>
          </object>
        </object>
      </object>
    </object>
  </object>
</topology>
