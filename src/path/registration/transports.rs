//! This rank's transports, and the registrations that span them all.
#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use farside_fabric::transport::{Access, Interface, Region, Transport};
use smallvec::SmallVec;

use crate::mutex::lock;
use crate::path::rails::pack_keys;

/// One region for each rail, but for those that have been taken out. It may also be empty.
pub type Regions = SmallVec<[Option<Region>; 4]>;

/// Memory that every rail knows. Once it is dropped, an errand deregisters it.
pub struct Registration {
    /// Its addresses, as the NICs know them.
    pub(super) bytes: Range<usize>,
    regions: Regions,
    /// Empty unless peers may reach it.
    keys: Box<[u8]>,
    retired: Arc<Retired>,
}

impl Registration {
    #[inline]
    pub fn region(&self, rail: u16) -> Option<Region> {
        *self.regions.get(usize::from(rail))?
    }

    pub fn keys(&self) -> &[u8] {
        &self.keys
    }

    /// Where peers find `address` under those keys.
    pub fn offset_of(&self, address: *mut u8) -> isize {
        address.addr().wrapping_sub(self.bytes.start) as isize
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        lock(&self.retired.regions).push(std::mem::take(&mut self.regions));
        self.retired.has_any.store(true, Relaxed);
    }
}

/// What is still to be deregistered.
#[derive(Default)]
struct Retired {
    has_any: AtomicBool,
    regions: Mutex<Vec<Regions>>,
}

pub struct Transports {
    /// By rail. Each is gone once its rail has been taken out.
    all: Vec<Option<Box<dyn Transport>>>,
    retired: Arc<Retired>,
    /// How often the program's memory has been registered, since the count was last taken.
    registrations: u64,
}

impl Transports {
    pub(super) fn new(all: Vec<Box<dyn Transport>>) -> Self {
        Self { all: all.into_iter().map(Some).collect(), retired: Arc::default(), registrations: 0 }
    }

    #[inline(always)]
    pub fn get(&mut self, rail: u16) -> Option<&mut (dyn Transport + 'static)> {
        self.all.get_mut(usize::from(rail))?.as_deref_mut()
    }

    pub(super) fn close_all(&mut self) {
        self.all.fill_with(|| None);
    }

    /// Returns whether it was open.
    pub fn close(&mut self, rail: u16) -> bool {
        self.all[usize::from(rail)].take().is_some()
    }

    pub fn take_registrations(&mut self) -> u64 {
        std::mem::take(&mut self.registrations)
    }

    #[inline(always)]
    pub fn has_retired(&self) -> bool {
        self.retired.has_any.load(Relaxed)
    }

    pub fn deregister_retired(&mut self) {
        self.retired.has_any.store(false, Relaxed);
        let retired = std::mem::take(&mut *lock(&self.retired.regions));
        retired.into_iter().for_each(|regions| self.deregister(regions));
    }

    fn deregister(&mut self, regions: Regions) {
        for pair in self.all.iter_mut().zip(regions) {
            if let (Some(transport), Some(region)) = pair {
                transport.deregister(region);
            }
        }
    }

    /// # Safety
    /// As for [`regions`](Self::regions).
    pub(super) unsafe fn register(
        &mut self,
        interface: Option<Interface>,
        bytes: Range<usize>,
        access: Access,
    ) -> farside_fabric::Result<Arc<Registration>> {
        // SAFETY: as the caller promises.
        let regions = unsafe { self.regions(interface, bytes.clone(), access) }?;
        self.registrations += 1;
        let (keys, retired) = (Box::default(), Arc::clone(&self.retired));
        let mut registration = Registration { bytes, regions, keys, retired };
        if access == Access::Remote {
            let rails = self.all.iter_mut().zip(&registration.regions);
            let keys = rails.map(|(transport, &region)| {
                transport.as_mut().zip(region).map(|(it, region)| it.export(region)).transpose()
            });
            registration.keys = pack_keys(keys.collect::<farside_fabric::Result<Vec<_>>>()?);
        }
        Ok(Arc::new(registration))
    }

    /// Registers `bytes`, which are a device's if it has an `interface`, with all the rails or with none.
    ///
    /// # Safety
    /// They are mapped whenever RDMA uses them.
    pub(super) unsafe fn regions(
        &mut self,
        interface: Option<Interface>,
        bytes: Range<usize>,
        access: Access,
    ) -> farside_fabric::Result<Regions> {
        let (base, len) = (std::ptr::with_exposed_provenance_mut(bytes.start), bytes.len());
        let mut regions = Regions::new();
        let registered = self.all.iter_mut().try_for_each(|transport| {
            // SAFETY: as the caller promises.
            let region = transport.as_mut().map(|transport| unsafe {
                match interface {
                    Some(interface) => transport.register_device(interface, base, len, access),
                    None => transport.register(base, len, access),
                }
            });
            region.transpose().map(|region| regions.push(region))
        });
        if registered.is_err() {
            self.deregister(std::mem::take(&mut regions));
        }
        registered.map(|()| regions)
    }
}
