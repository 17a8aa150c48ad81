<?xml version="1.0" encoding="UTF-8"?>
<!DOCTYPE topology SYSTEM "hwloc2.dtd">
<topology version="2.0">
  <object type="Machine" os_index="0" cpuset="0xff" complete_cpuset="0xff" nodeset="0xff" complete_nodeset="0xff">
    <object type="Package" os_index="0" cpuset="0xf" complete_cpuset="0xf" nodeset="0xf" complete_nodeset="0xf">
      <object type="Group" cpuset="0x1" complete_cpuset="0x1" nodeset="0x1" complete_nodeset="0x1">
        <object type="NUMANode" os_index="0" cpuset="0x1" complete_cpuset="0x1" nodeset="0x1" complete_nodeset="0x1"/>
        <object type="Core" cpuset="0x1" complete_cpuset="0x1" nodeset="0x1" complete_nodeset="0x1">
          <object type="PU" os_index="0" cpuset="0x1" complete_cpuset="0x1" nodeset="0x1" complete_nodeset="0x1"/>
        </object>
      </object>
      <object type="Group" cpuset="0x2" complete_cpuset="0x2" nodeset="0x2" complete_nodeset="0x2">
        <object type="NUMANode" os_index="1" cpuset="0x2" complete_cpuset="0x2" nodeset="0x2" complete_nodeset="0x2"/>
        <object type="Core" cpuset="0x2" complete_cpuset="0x2" nodeset="0x2" complete_nodeset="0x2">
          <object type="PU" os_index="1" cpuset="0x2" complete_cpuset="0x2" nodeset="0x2" complete_nodeset="0x2"/>
        </object>
        <object type="Bridge" bridge_type="0-1" depth="0" bridge_pci="0000:[10-14]">
          <object type="Bridge" bridge_type="1-1" depth="1" bridge_pci="0000:[11-14]" pci_busid="0000:10:00.0" pci_type="0604 [0000:0000] [0000:0000] 00">
            <object type="Bridge" bridge_type="1-1" depth="2" bridge_pci="0000:[12-14]" pci_busid="0000:11:00.0" pci_type="0604 [0000:0000] [0000:0000] 00">
              <object type="Bridge" bridge_type="1-1" depth="3" bridge_pci="0000:[13-13]" pci_busid="0000:12:00.0" pci_type="0604 [0000:0000] [0000:0000] 00">
                <object type="PCIDev" pci_busid="0000:13:00.0" pci_type="0207 [0000:0000] [0000:0000] 00"/>
              </object>
              <object type="Bridge" bridge_type="1-1" depth="3" bridge_pci="0000:[14-14]" pci_busid="0000:12:01.0" pci_type="0604 [0000:0000] [0000:0000] 00">
                <object type="PCIDev" pci_busid="0000:14:00.0" pci_type="0207 [0000:0000] [0000:0000] 00"/>
              </object>
            </object>
          </object>
        </object>
      </object>
      <object type="Group" cpuset="0x4" complete_cpuset="0x4" nodeset="0x4" complete_nodeset="0x4">
        <object type="NUMANode" os_index="2" cpuset="0x4" complete_cpuset="0x4" nodeset="0x4" complete_nodeset="0x4"/>
        <object type="Core" cpuset="0x4" complete_cpuset="0x4" nodeset="0x4" complete_nodeset="0x4">
          <object type="PU" os_index="2" cpuset="0x4" complete_cpuset="0x4" nodeset="0x4" complete_nodeset="0x4"/>
        </object>
      </object>
      <object type="Group" cpuset="0x8" complete_cpuset="0x8" nodeset="0x8" complete_nodeset="0x8">
        <object type="NUMANode" os_index="3" cpuset="0x8" complete_cpuset="0x8" nodeset="0x8" complete_nodeset="0x8"/>
        <object type="Core" cpuset="0x8" complete_cpuset="0x8" nodeset="0x8" complete_nodeset="0x8">
          <object type="PU" os_index="3" cpuset="0x8" complete_cpuset="0x8" nodeset="0x8" complete_nodeset="0x8"/>
        </object>
        <object type="Bridge" bridge_type="0-1" depth="0" bridge_pci="0000:[40-44]">
          <object type="Bridge" bridge_type="1-1" depth="1" bridge_pci="0000:[41-44]" pci_busid="0000:40:00.0" pci_type="0604 [0000:0000] [0000:0000] 00">
            <object type="Bridge" bridge_type="1-1" depth="2" bridge_pci="0000:[42-44]" pci_busid="0000:41:00.0" pci_type="0604 [0000:0000] [0000:0000] 00">
              <object type="Bridge" bridge_type="1-1" depth="3" bridge_pci="0000:[43-43]" pci_busid="0000:42:00.0" pci_type="0604 [0000:0000] [0000:0000] 00">
                <object type="PCIDev" pci_busid="0000:43:00.0" pci_type="0207 [0000:0000] [0000:0000] 00"/>
              </object>
              <object type="Bridge" bridge_type="1-1" depth="3" bridge_pci="0000:[44-44]" pci_busid="0000:42:01.0" pci_type="0604 [0000:0000] [0000:0000] 00">
                <object type="PCIDev" pci_busid="0000:44:00.0" pci_type="0207 [0000:0000] [0000:0000] 00"/>
              </object>
            </object>
          </object>
        </object>
      </object>
    </object>
    <object type="Package" os_index="1" cpuset="0xf0" complete_cpuset="0xf0" nodeset="0xf0" complete_nodeset="0xf0">
      <object type="Group" cpuset="0x10" complete_cpuset="0x10" nodeset="0x10" complete_nodeset="0x10">
        <object type="NUMANode" os_index="4" cpuset="0x10" complete_cpuset="0x10" nodeset="0x10" complete_nodeset="0x10"/>
        <object type="Core" cpuset="0x10" complete_cpuset="0x10" nodeset="0x10" complete_nodeset="0x10">
          <object type="PU" os_index="4" cpuset="0x10" complete_cpuset="0x10" nodeset="0x10" complete_nodeset="0x10"/>
        </object>
      </object>
      <object type="Group" cpuset="0x20" complete_cpuset="0x20" nodeset="0x20" complete_nodeset="0x20">
        <object type="NUMANode" os_index="5" cpuset="0x20" complete_cpuset="0x20" nodeset="0x20" complete_nodeset="0x20"/>
        <object type="Core" cpuset="0x20" complete_cpuset="0x20" nodeset="0x20" complete_nodeset="0x20">
          <object type="PU" os_index="5" cpuset="0x20" complete_cpuset="0x20" nodeset="0x20" complete_nodeset="0x20"/>
        </object>
        <object type="Bridge" bridge_type="0-1" depth="0" bridge_pci="0000:[80-84]">
          <object type="Bridge" bridge_type="1-1" depth="1" bridge_pci="0000:[81-84]" pci_busid="0000:80:00.0" pci_type="0604 [0000:0000] [0000:0000] 00">
            <object type="Bridge" bridge_type="1-1" depth="2" bridge_pci="0000:[82-84]" pci_busid="0000:81:00.0" pci_type="0604 [0000:0000] [0000:0000] 00">
              <object type="Bridge" bridge_type="1-1" depth="3" bridge_pci="0000:[83-83]" pci_busid="0000:82:00.0" pci_type="0604 [0000:0000] [0000:0000] 00">
                <object type="PCIDev" pci_busid="0000:83:00.0" pci_type="0207 [0000:0000] [0000:0000] 00"/>
              </object>
              <object type="Bridge" bridge_type="1-1" depth="3" bridge_pci="0000:[84-84]" pci_busid="0000:82:01.0" pci_type="0604 [0000:0000] [0000:0000] 00">
                <object type="PCIDev" pci_busid="0000:84:00.0" pci_type="0207 [0000:0000] [0000:0000] 00"/>
              </object>
            </object>
          </object>
        </object>
      </object>
      <object type="Group" cpuset="0x40" complete_cpuset="0x40" nodeset="0x40" complete_nodeset="0x40">
        <object type="NUMANode" os_index="6" cpuset="0x40" complete_cpuset="0x40" nodeset="0x40" complete_nodeset="0x40"/>
        <object type="Core" cpuset="0x40" complete_cpuset="0x40" nodeset="0x40" complete_nodeset="0x40">
          <object type="PU" os_index="6" cpuset="0x40" complete_cpuset="0x40" nodeset="0x40" complete_nodeset="0x40"/>
        </object>
      </object>
      <object type="Group" cpuset="0x80" complete_cpuset="0x80" nodeset="0x80" complete_nodeset="0x80">
        <object type="NUMANode" os_index="7" cpuset="0x80" complete_cpuset="0x80" nodeset="0x80" complete_nodeset="0x80"/>
        <object type="Core" cpuset="0x80" complete_cpuset="0x80" nodeset="0x80" complete_nodeset="0x80">
          <object type="PU" os_index="7" cpuset="0x80" complete_cpuset="0x80" nodeset="0x80" complete_nodeset="0x80"/>
        </object>
        <object type="Bridge" bridge_type="0-1" depth="0" bridge_pci="0000:[c0-c4]">
          <object type="Bridge" bridge_type="1-1" depth="1" bridge_pci="0000:[c1-c4]" pci_busid="0000:c0:00.0" pci_type="0604 [0000:0000] [0000:0000] 00">
            <object type="Bridge" bridge_type="1-1" depth="2" bridge_pci="0000:[c2-c4]" pci_busid="0000:c1:00.0" pci_type="0604 [0000:0000] [0000:0000] 00">
              <object type="Bridge" bridge_type="1-1" depth="3" bridge_pci="0000:[c3-c3]" pci_busid="0000:c2:00.0" pci_type="0604 [0000:0000] [0000:0000] 00">
                <object type="PCIDev" pci_busid="0000:c3:00.0" pci_type="0207 [0000:0000] [0000:0000] 00"/>
              </object>
              <object type="Bridge" bridge_type="1-1" depth="3" bridge_pci="0000:[c4-c4]" pci_busid="0000:c2:01.0" pci_type="0604 [0000:0000] [0000:0000] 00">
                <object type="PCIDev" pci_busid="0000:c4:00.0" pci_type="0207 [0000:0000] [0000:0000] 00"/>
              </object>
            </object>
          </object>
        </object>
      </object>
    </object>
  </object>
</topology>
