//! AMD's HIP runtime, from ROCm 5.2 on.
//!
//! Copies run on a stream that does not wait for the program's kernels.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_int, c_uint, c_void};
use std::ops::Range;
use std::ptr;
use std::sync::{Mutex, OnceLock, PoisonError};

use libloading::os::unix::{Library, RTLD_LAZY};

use super::files::Files;
use super::{Abilities, Driver, End, FileCopy, Grid, Handle, Kind, Vendor};
use crate::transport::Interface;
use crate::{Error, Result};

mod api;

use api::*;

const LIBRARIES: &[&CStr] =
    &[c"libamdhip64.so.7", c"libamdhip64.so.6", c"libamdhip64.so.5", c"libamdhip64.so"];
/// A version is its major number in these, and less.
const MAJOR: c_int = 10_000_000;

pub(super) static VENDOR: Vendor = Vendor {
    name: "rocm",
    libraries: LIBRARIES,
    is_offered: || true,
    load: Hip::load,
    driver: OnceLock::new(),
};
static FILES: Files = Files::new("hipFile", "libhipfile.so.0");

#[derive(Clone, Copy)]
struct Streams {
    copies: hipStream_t,
    /// A stream of their own keeps prefetches from holding up copies.
    prefetches: hipStream_t,
}

// SAFETY: any thread may use a stream.
unsafe impl Send for Streams {}

struct Hip {
    api: Api,
    /// What this version calls device memory.
    device_memory: hipMemoryType,
    streams: Mutex<Vec<(u32, Streams)>>,
}

fn pointer(address: usize) -> *mut c_void {
    ptr::with_exposed_provenance_mut(address)
}

impl Hip {
    fn load() -> Result<Box<dyn Driver>> {
        let unusable = |cause: libloading::Error| {
            Error::Unavailable(format!(
                "AMD's HIP runtime cannot be loaded ({cause}); install ROCm, or add the folder of \
                 libamdhip64.so to LD_LIBRARY_PATH"
            ))
        };
        // SAFETY: loading the runtime has no conditions. It is never unloaded.
        let open = |name: &CStr, flags| unsafe {
            Library::open(Some(&*name.to_string_lossy()), RTLD_LAZY | flags)
        };
        // The version that the program has loaded comes first: another would not know its memory.
        let mut attempts = [libc::RTLD_NOLOAD, 0]
            .into_iter()
            .flat_map(|flags| LIBRARIES.iter().map(move |name| open(name, flags)));
        let library = attempts.find_map(Result::ok).map_or_else(|| open(c"libamdhip64.so", 0), Ok);
        let library = Box::leak(Box::new(library.map_err(unusable)?.into()));
        // SAFETY: it is the HIP runtime.
        let api = unsafe { Api::new(library) }.map_err(unusable)?;
        let mut hip = Self { api, device_memory: hipMemoryTypeDevice, streams: Mutex::default() };
        // SAFETY: the call only stores a number.
        let ask = |version| unsafe { (hip.api.hipRuntimeGetVersion)(version) };
        if hip.result_of(0, "tell its version", ask)? >= 6 * MAJOR {
            hip.device_memory = DEVICE_MEMORY_FROM_6;
        }
        Ok(Box::new(hip))
    }

    /// Whether a call has succeeded. A failure is cleared, or the program would take it for its own.
    fn succeeded(&self, status: hipError_t) -> bool {
        if status != hipSuccess {
            // SAFETY: the call has no conditions.
            unsafe { (self.api.hipGetLastError)() };
        }
        status == hipSuccess
    }

    fn check(&self, status: hipError_t, action: &str) -> Result<()> {
        if self.succeeded(status) {
            return Ok(());
        }
        // SAFETY: the call takes any number, and returns a string in static memory.
        let cause = unsafe { CStr::from_ptr((self.api.hipGetErrorString)(status)) };
        let class = if status == hipErrorOutOfMemory { Error::Memory } else { Error::Unavailable };
        Err(class(format!("HIP cannot {action}: {}", cause.to_string_lossy())))
    }

    /// The value that `call` stores.
    fn result_of<T>(
        &self,
        mut value: T,
        action: &str,
        call: impl FnOnce(*mut T) -> hipError_t,
    ) -> Result<T> {
        self.check(call(&raw mut value), action).map(|()| value)
    }

    /// The streams of `device`, which is the calling thread's.
    fn streams(&self, device: u32) -> Result<Streams> {
        let mut open = self.streams.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(&(_, streams)) = open.iter().find(|(known, _)| *known == device) {
            return Ok(streams);
        }
        // SAFETY: the call stores one handle.
        let create = |to| unsafe { (self.api.hipStreamCreateWithFlags)(to, hipStreamNonBlocking) };
        let stream = || self.result_of(ptr::null_mut(), "make a stream", create);
        let streams = Streams { copies: stream()?, prefetches: stream()? };
        open.push((device, streams));
        Ok(streams)
    }

    fn on<T>(&self, device: u32, work: impl FnOnce(Streams) -> Result<T>) -> Result<T> {
        let before = self.current();
        // SAFETY: the call checks the number.
        let set = |chosen: u32| unsafe { (self.api.hipSetDevice)(chosen as c_int) };
        let choose = |chosen| match before == device {
            true => Ok(()),
            false => self.check(set(chosen), "use a device"),
        };
        choose(device)?;
        let result = self.streams(device).and_then(work);
        choose(before).and(result)
    }

    fn call(
        &self,
        device: u32,
        action: &str,
        call: impl FnOnce(Streams) -> hipError_t,
    ) -> Result<()> {
        self.on(device, |streams| self.check(call(streams), action))
    }
}

fn describe(&Grid { to, from, width, height, depth }: &Grid) -> hipMemcpy3DParms {
    let corner = hipPos { x: 0, y: 0, z: 0 };
    let pitched = |End { address, pitch, rows, .. }| hipPitchedPtr {
        ptr: pointer(address),
        pitch,
        xsize: pitch,
        ysize: rows,
    };
    hipMemcpy3DParms {
        srcArray: ptr::null_mut(),
        srcPos: corner,
        srcPtr: pitched(from),
        dstArray: ptr::null_mut(),
        dstPos: corner,
        dstPtr: pitched(to),
        extent: hipExtent { width, height, depth },
        kind: hipMemcpyDefault,
    }
}

impl Driver for Hip {
    fn name(&self) -> &'static str {
        VENDOR.name
    }

    fn count(&self) -> Result<u32> {
        // SAFETY: the call only stores a number.
        let count = |count| unsafe { (self.api.hipGetDeviceCount)(count) };
        Ok(self.result_of(0, "count its devices", count)? as u32)
    }

    fn current(&self) -> u32 {
        // SAFETY: the call only stores a number.
        let current = |device| unsafe { (self.api.hipGetDevice)(device) };
        self.result_of(0, "tell the device", current).unwrap_or(0) as u32
    }

    fn abilities(&self, device: u32) -> Result<Abilities> {
        let (api, device, action) = (&self.api, device as c_int, "describe the device");
        let mut name = [0; 256];
        // SAFETY: each call stores a number, or a name that leaves the last zero in place.
        unsafe {
            let has = |attribute| {
                self.result_of(0, action, |to| (api.hipDeviceGetAttribute)(to, attribute, device))
            };
            let room = name.len() as c_int - 1;
            self.check((api.hipDeviceGetName)(name.as_mut_ptr(), room, device), action)?;
            Ok(Abilities {
                name: CStr::from_ptr(name.as_ptr()).to_string_lossy().into_owned(),
                memory: self
                    .result_of(0, action, |bytes| (api.hipDeviceTotalMem)(bytes, device))?,
                managed: has(hipDeviceAttributeManagedMemory)? != 0,
                oversubscribes: has(hipDeviceAttributeConcurrentManagedAccess)? != 0,
            })
        }
    }

    fn available(&self, device: u32) -> Result<usize> {
        // SAFETY: the call stores two numbers.
        let ask = |free| unsafe { (self.api.hipMemGetInfo)(free, &mut 0) };
        self.on(device, |_| self.result_of(0, "tell its free memory", ask))
    }

    fn allocate(&self, device: u32, kind: Kind, len: usize) -> Result<usize> {
        // SAFETY: each call stores one address.
        let allocate = |address| unsafe {
            match kind {
                Kind::Device => (self.api.hipMalloc)(address, len),
                Kind::Managed => (self.api.hipMallocManaged)(address, len, hipMemAttachGlobal),
                Kind::Pinned => (self.api.hipHostMalloc)(address, len, hipHostMallocPortable),
            }
        };
        let address = self.on(device, |_| self.result_of(ptr::null_mut(), "allocate", allocate))?;
        Ok(address.expose_provenance())
    }

    unsafe fn free(&self, device: u32, kind: Kind, address: usize) -> Result<()> {
        let free = if kind == Kind::Pinned { self.api.hipHostFree } else { self.api.hipFree };
        // SAFETY: as the caller promises.
        self.call(device, "free memory", |_| unsafe { free(pointer(address)) })
    }

    fn locate(&self, address: usize) -> Option<(u32, Kind, Range<usize>)> {
        let (api, at, mut start, mut len) = (&self.api, pointer(address), ptr::null_mut(), 0);
        // SAFETY: zeros are valid attributes, and the calls take any address.
        unsafe {
            let mut found: hipPointerAttribute_t = std::mem::zeroed();
            let kind = match self.succeeded((api.hipPointerGetAttributes)(&mut found, at)) {
                true if found.isManaged != 0 => Kind::Managed,
                true if found.memoryType == self.device_memory => Kind::Device,
                _ => return None,
            };
            let known = self.succeeded((api.hipMemGetAddressRange)(&mut start, &mut len, at));
            let range = Some(start.addr()..start.addr() + len);
            let range = range.filter(|range| known && range.contains(&address));
            Some((found.device.max(0) as u32, kind, range.unwrap_or(0..usize::MAX)))
        }
    }

    /// HIP heeds `SYNC_MEMOPS` only if both ends of a copy have it, and the other may be any buffer.
    /// So this waits every time.
    fn await_program(&self, device: u32, _: usize) -> Result<()> {
        // SAFETY: null is the default stream.
        self.call(device, "finish a copy", |_| unsafe {
            (self.api.hipStreamSynchronize)(ptr::null_mut())
        })
    }

    unsafe fn zero(&self, device: u32, address: usize, len: usize) -> Result<()> {
        // SAFETY: as the caller promises.
        self.call(device, "clear memory", |streams| unsafe {
            (self.api.hipMemsetAsync)(pointer(address), 0, len, streams.copies)
        })
    }

    unsafe fn copy(&self, device: u32, grid: &Grid) -> Result<()> {
        let (api, &Grid { to, from, width, height, depth }) = (&self.api, grid);
        let (dst, src, kind) = (pointer(to.address), pointer(from.address), hipMemcpyDefault);
        // SAFETY: as the caller promises.
        self.call(device, "start a copy", |Streams { copies, .. }| unsafe {
            match (height, depth) {
                (1, 1) => (api.hipMemcpyAsync)(dst, src, width, kind, copies),
                (_, 1) => {
                    let (dpitch, spitch) = (to.pitch, from.pitch);
                    (api.hipMemcpy2DAsync)(dst, dpitch, src, spitch, width, height, kind, copies)
                }
                _ => (api.hipMemcpy3DAsync)(&describe(grid), copies),
            }
        })
    }

    fn wait(&self, device: u32) -> Result<()> {
        // SAFETY: the stream is never destroyed.
        self.call(device, "finish a copy", |streams| unsafe {
            (self.api.hipStreamSynchronize)(streams.copies)
        })
    }

    fn export(&self, device: u32, address: usize) -> Result<Handle> {
        // SAFETY: the call checks the address, and stores a handle.
        let export = |handle| unsafe { (self.api.hipIpcGetMemHandle)(handle, pointer(address)) };
        let empty = hipIpcMemHandle_t { reserved: [0; 64] };
        Ok(self.on(device, |_| self.result_of(empty, "share memory", export))?.reserved)
    }

    fn import(&self, device: u32, handle: &Handle) -> Result<usize> {
        // The one flag that the call takes, `hipIpcMemLazyEnablePeerAccess`, is 0 or 1 by version.
        let open = |flags: c_uint| {
            let handle = hipIpcMemHandle_t { reserved: *handle };
            // SAFETY: the call checks the handle and the flags, and stores an address.
            let open = |address| unsafe { (self.api.hipIpcOpenMemHandle)(address, handle, flags) };
            self.result_of(ptr::null_mut(), "open a neighbour's memory", open)
        };
        Ok(self.on(device, |_| open(1).or_else(|_| open(0)))?.expose_provenance())
    }

    unsafe fn close(&self, device: u32, address: usize) -> Result<()> {
        // SAFETY: as the caller promises.
        self.call(device, "close a neighbour's memory", |_| unsafe {
            (self.api.hipIpcCloseMemHandle)(pointer(address))
        })
    }

    fn open_to_nics(&self, _: u32, address: usize) -> Result<(Interface, usize)> {
        Ok((Interface::Rocm, address))
    }

    fn lend_thread(&self, device: u32, work: &mut dyn FnMut()) -> Result<()> {
        self.on(device, |_| {
            work();
            Ok(())
        })
    }

    fn prefetch(&self, device: u32, bytes: Range<usize>, to_host: bool) -> Result<()> {
        let to = if to_host { hipCpuDeviceId } else { device as c_int };
        // SAFETY: the call checks the range, and changes no byte.
        self.call(device, "prefetch", |streams| unsafe {
            (self.api.hipMemPrefetchAsync)(
                pointer(bytes.start),
                bytes.len(),
                to,
                streams.prefetches,
            )
        })
    }

    fn map_remotely(&self, device: u32, bytes: Range<usize>) -> Result<()> {
        let (start, len) = (pointer(bytes.start), bytes.len());
        [device as c_int, hipCpuDeviceId].into_iter().try_for_each(|by| {
            // SAFETY: the call checks the range, and changes no byte.
            self.call(device, "take advice", |_| unsafe {
                (self.api.hipMemAdvise)(start, len, hipMemAdviseSetAccessedBy, by)
            })
        })
    }

    fn storage_library(&self) -> Result<&'static str> {
        FILES.name()
    }

    unsafe fn copy_file(&self, device: u32, copy: FileCopy<'_>) -> Result<()> {
        // SAFETY: as the caller promises, with the device chosen.
        self.on(device, |_| unsafe { FILES.copy(copy) })
    }
}
