//! Where this host's cores and NICs are, from hwloc and sysfs.
//!
//! A "cpu" is a hardware thread, under the number that the kernel gives it.

mod nic;
mod resource;

use std::fmt::Display;

use hwlocality::Topology;
use hwlocality::cpu::binding::CpuBindingFlags;
use hwlocality::cpu::cpuset::CpuSet;
use hwlocality::object::TopologyObject;
use hwlocality::object::types::ObjectType;
use hwlocality::topology::builder::{BuildFlags, TopologyBuilder, TypeFilter};

pub use nic::{Kind, Nic, has_rdma_device};
pub use resource::Resource;

use crate::{Error, Result};

/// hwloc components that are slow and say nothing about cores or NICs: they visit every cpu in
/// turn, or start a GPU's driver.
const NEEDLESS: [&str; 7] = ["x86", "gl", "opencl", "cuda", "nvml", "rsmi", "levelzero"];

/// One host's tree of packages, NUMA domains, cores and PCI devices.
pub struct Machine(Topology);

impl Machine {
    /// Discovers this host. That walks the PCI bus, which is slow on a large machine.
    pub fn discover() -> Result<Self> {
        Self::load(Topology::builder(), TypeFilter::KeepAll)
    }

    /// Discovers this host without its devices.
    pub fn discover_cpus() -> Result<Self> {
        Self::load(Topology::builder(), TypeFilter::KeepNone)
    }

    /// Reads a host from hwloc's XML form.
    pub fn from_xml(xml: &str) -> Result<Self> {
        let builder = Topology::builder().from_xml(xml).map_err(unreadable)?;
        Self::load(builder, TypeFilter::KeepAll)
    }

    /// Makes up a host from hwloc's short form, such as `pack:2 core:4 pu:2`.
    pub fn from_synthetic(description: &str) -> Result<Self> {
        let builder = Topology::builder().from_synthetic(description).map_err(unreadable)?;
        Self::load(builder, TypeFilter::KeepNone)
    }

    fn load(mut builder: TopologyBuilder, pci: TypeFilter) -> Result<Self> {
        for component in NEEDLESS {
            // hwloc refuses the name of a component that is not installed, and keeps no builder.
            if Topology::builder().without_component(component).is_ok() {
                builder = builder.without_component(component).map_err(unreadable)?;
            }
        }
        // Distances must not depend on which cpus a batch system has handed out.
        let builder = builder.with_flags(BuildFlags::INCLUDE_DISALLOWED);
        let builder = builder.map_err(unreadable)?;
        let builder = builder.with_type_filter(ObjectType::PCIDevice, pci);
        Ok(Self(builder.map_err(unreadable)?.build().map_err(unreadable)?))
    }

    /// The cpus that this process may run on.
    pub fn binding(&self) -> Vec<usize> {
        match self.0.cpu_binding(CpuBindingFlags::PROCESS) {
            Ok(bound) => numbers(&(bound & self.0.allowed_cpuset())),
            Err(_) => numbers(&self.0.allowed_cpuset()),
        }
    }

    /// Groups `cpus` by core, in hwloc's order.
    pub fn cores(&self, cpus: &[usize]) -> Vec<Vec<usize>> {
        self.parts("Core", cpus)
    }

    /// The cpus nearest to `nic`, if its place is known.
    pub fn cpus_near(&self, nic: &Nic) -> Option<Vec<usize>> {
        self.home(nic).map(cpus_of)
    }

    /// How far `cpu` is from `nic`: the number of cpus in the smallest part of the machine that
    /// holds both. `None` if the place of either is unknown.
    pub fn distance(&self, cpu: usize, nic: &Nic) -> Option<usize> {
        let home = self.home(nic)?;
        std::iter::once(home)
            .chain(home.ancestors())
            .filter_map(TopologyObject::cpuset)
            .find(|cpus| cpus.is_set(cpu))?
            .weight()
    }

    /// The part of the machine that `nic` is attached to.
    fn home(&self, nic: &Nic) -> Option<&TopologyObject> {
        let device = self.0.pci_device_by_bus_id_string(nic.pci.as_deref()?);
        device.ok()??.first_non_io_ancestor()
    }
}

fn cpus_of(object: &TopologyObject) -> Vec<usize> {
    object.cpuset().map_or_else(Vec::new, |cpus| numbers(&cpus))
}

fn numbers(cpus: &CpuSet) -> Vec<usize> {
    cpus.iter_set().map(usize::from).collect()
}

fn unreadable(error: impl Display) -> Error {
    Error::Unavailable(format!("hwloc cannot read this host's topology: {error}"))
}
