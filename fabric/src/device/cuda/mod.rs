//! NVIDIA's driver API, from CUDA 11.4 on.
//!
//! Every call runs in the device's primary context, which the CUDA runtime uses too, and on a
//! stream that does not wait for the program's kernels.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_int, c_void};
use std::ops::Range;
use std::ptr;
use std::sync::{Mutex, OnceLock, PoisonError};

use cudarc::driver::sys::{
    self, CUdevice_attribute as Attribute, CUmemorytype as MemoryType,
    CUpointer_attribute as Pointer,
};

use super::files::Files;
use super::{Abilities, Driver, End, FileCopy, Grid, Handle, Kind, Vendor};
use crate::transport::Interface;
use crate::{Error, Result};

mod api;

use api::{LIBRARY, Status};

const CPU: sys::CUdevice = -1;

pub(super) static VENDOR: Vendor = Vendor {
    name: "cuda",
    libraries: &[LIBRARY],
    is_offered: || true,
    load: Cuda::load,
    driver: OnceLock::new(),
};
static FILES: Files = Files::new("cuFile", "libcufile.so.0");

#[derive(Clone, Copy)]
struct Context {
    device: sys::CUdevice,
    context: sys::CUcontext,
    copies: sys::CUstream,
    /// A stream of their own keeps prefetches from holding up copies.
    prefetches: sys::CUstream,
}

// SAFETY: any thread may use a context and its streams.
unsafe impl Send for Context {}

/// The contexts of the devices that have been used.
#[derive(Default)]
struct Cuda(Mutex<Vec<(u32, Context)>>);

fn check(status: Status, action: &str) -> Result<()> {
    let message = || {
        let mut name = ptr::null();
        // SAFETY: the call takes any number, and on success stores a string in static memory.
        let name = unsafe {
            (api::cuGetErrorName(status, &raw mut name) == api::SUCCESS)
                .then(|| CStr::from_ptr(name))
        };
        format!(
            "CUDA cannot {action}: {} ({status})",
            name.unwrap_or(c"an error").to_string_lossy()
        )
    };
    match status {
        api::SUCCESS => Ok(()),
        api::OUT_OF_MEMORY => Err(Error::Memory(message())),
        _ => Err(Error::Unavailable(message())),
    }
}

/// The value that `call` stores.
fn result_of<T>(mut value: T, action: &str, call: impl FnOnce(*mut T) -> Status) -> Result<T> {
    check(call(&raw mut value), action).map(|()| value)
}

fn device_of(index: u32) -> Result<sys::CUdevice> {
    // SAFETY: the calls only store a number.
    unsafe {
        check(api::cuInit(0), "start")?;
        result_of(0, "find the device", |device| api::cuDeviceGet(device, index as c_int))
    }
}

fn within<T>(context: sys::CUcontext, work: impl FnOnce() -> Result<T>) -> Result<T> {
    // SAFETY: the context is retained for good, and the pop undoes the push.
    unsafe {
        check(api::cuCtxPushCurrent_v2(context), "enter the device's context")?;
        let result = work();
        result_of(ptr::null_mut(), "leave a context", |left| api::cuCtxPopCurrent_v2(left))?;
        result
    }
}

impl Context {
    fn open(index: u32) -> Result<Self> {
        let (device, flags) = (device_of(index)?, sys::CUstream_flags::CU_STREAM_NON_BLOCKING);
        // SAFETY: each call stores one handle.
        unsafe {
            let retain = |context| api::cuDevicePrimaryCtxRetain(context, device);
            let context = result_of(ptr::null_mut(), "open the device", retain)?;
            let create = |stream| api::cuStreamCreate(stream, flags as u32);
            let stream = || within(context, || result_of(ptr::null_mut(), "make a stream", create));
            Ok(Self { device, context, copies: stream()?, prefetches: stream()? })
        }
    }
}

impl Cuda {
    /// This does not start the driver: until the program does, it has no device memory.
    fn load() -> Result<Box<dyn Driver>> {
        api::load().map_err(|cause| {
            Error::Unavailable(format!(
                "NVIDIA's driver cannot be loaded ({cause}); install it, or add the folder of \
                 libcuda.so.1 to LD_LIBRARY_PATH"
            ))
        })?;
        Ok(Box::new(Self::default()))
    }

    fn on<T>(&self, index: u32, work: impl FnOnce(Context) -> Result<T>) -> Result<T> {
        let mut open = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let context = match open.iter().find(|(known, _)| *known == index) {
            Some(&(_, context)) => context,
            None => Context::open(index).inspect(|&context| open.push((index, context)))?,
        };
        drop(open);
        within(context.context, || work(context))
    }
}

/// Whether the program's synchronous copies to the allocation at `address` are complete on return.
fn has_synchronous_copies(address: usize) -> bool {
    let (mut attribute, mut is_set) = (Pointer::CU_POINTER_ATTRIBUTE_SYNC_MEMOPS, 0_u32);
    let mut value = (&raw mut is_set).cast();
    // SAFETY: the call stores one number, or nothing.
    unsafe { api::cuPointerGetAttributes(1, &raw mut attribute, &raw mut value, address as u64) };
    is_set != 0
}

/// Makes that so from now on.
fn set_synchronous_copies(address: usize) -> Status {
    let (attribute, on) = (Pointer::CU_POINTER_ATTRIBUTE_SYNC_MEMOPS, 1_u32);
    // SAFETY: the call checks the address, and reads one number.
    unsafe { api::cuPointerSetAttribute((&raw const on).cast(), attribute, address as u64) }
}

fn wait_for_default_streams() -> Result<()> {
    // SAFETY: every context has these streams.
    let wait = |stream| unsafe { api::cuStreamSynchronize(stream) };
    api::DEFAULT_STREAMS.into_iter().try_for_each(|stream| check(wait(stream), "finish a copy"))
}

/// The 2-D copy may refuse pitches that the driver did not choose, so the 3-D one serves for both.
fn describe(&Grid { to, from, width, height, depth }: &Grid) -> sys::CUDA_MEMCPY3D {
    let memory = |end: End| match end.on_host {
        true => MemoryType::CU_MEMORYTYPE_HOST,
        false => MemoryType::CU_MEMORYTYPE_UNIFIED,
    };
    sys::CUDA_MEMCPY3D {
        srcXInBytes: 0,
        srcY: 0,
        srcZ: 0,
        srcLOD: 0,
        srcMemoryType: memory(from),
        srcHost: ptr::with_exposed_provenance(from.address),
        srcDevice: from.address as u64,
        srcArray: ptr::null_mut(),
        reserved0: ptr::null_mut(),
        srcPitch: from.pitch,
        srcHeight: from.rows,
        dstXInBytes: 0,
        dstY: 0,
        dstZ: 0,
        dstLOD: 0,
        dstMemoryType: memory(to),
        dstHost: ptr::with_exposed_provenance_mut(to.address),
        dstDevice: to.address as u64,
        dstArray: ptr::null_mut(),
        reserved1: ptr::null_mut(),
        dstPitch: to.pitch,
        dstHeight: to.rows,
        WidthInBytes: width,
        Height: height,
        Depth: depth,
    }
}

impl Driver for Cuda {
    fn name(&self) -> &'static str {
        VENDOR.name
    }

    fn count(&self) -> Result<u32> {
        // SAFETY: the calls only store a number.
        unsafe {
            check(api::cuInit(0), "start")?;
            Ok(result_of(0, "count its devices", |count| api::cuDeviceGetCount(count))? as u32)
        }
    }

    fn current(&self) -> u32 {
        // SAFETY: the call only stores a number. It fails on a thread without a context.
        let current = result_of(0, "tell", |device| unsafe { api::cuCtxGetDevice(device) });
        let mut indices = 0..self.count().unwrap_or(0);
        indices.find(|&index| current.is_ok() && device_of(index) == current).unwrap_or(0)
    }

    fn abilities(&self, index: u32) -> Result<Abilities> {
        let (device, action, mut name) = (device_of(index)?, "describe the device", [0; 256]);
        // SAFETY: each call stores a number, or a name that leaves the last zero in place.
        unsafe {
            let has = |attribute| {
                result_of(0, action, |value| api::cuDeviceGetAttribute(value, attribute, device))
            };
            check(
                api::cuDeviceGetName(name.as_mut_ptr(), name.len() as c_int - 1, device),
                action,
            )?;
            Ok(Abilities {
                name: CStr::from_ptr(name.as_ptr()).to_string_lossy().into_owned(),
                memory: result_of(0, action, |bytes| api::cuDeviceTotalMem_v2(bytes, device))?,
                managed: has(Attribute::CU_DEVICE_ATTRIBUTE_MANAGED_MEMORY)? != 0,
                oversubscribes: has(Attribute::CU_DEVICE_ATTRIBUTE_CONCURRENT_MANAGED_ACCESS)? != 0,
            })
        }
    }

    fn available(&self, device: u32) -> Result<usize> {
        // SAFETY: the call stores two numbers.
        let ask = |free| unsafe { api::cuMemGetInfo_v2(free, &mut 0) };
        self.on(device, |_| result_of(0, "tell its free memory", ask))
    }

    fn allocate(&self, device: u32, kind: Kind, len: usize) -> Result<usize> {
        let everywhere = sys::CUmemAttach_flags::CU_MEM_ATTACH_GLOBAL as u32;
        // SAFETY: each call stores one 64-bit address.
        let allocate = |address: *mut u64| unsafe {
            match kind {
                Kind::Device => api::cuMemAlloc_v2(address, len),
                Kind::Managed => api::cuMemAllocManaged(address, len, everywhere),
                Kind::Pinned => {
                    api::cuMemHostAlloc(address.cast(), len, sys::CU_MEMHOSTALLOC_PORTABLE)
                }
            }
        };
        self.on(device, |_| Ok(result_of(0, "allocate", allocate)? as usize))
    }

    unsafe fn free(&self, device: u32, kind: Kind, address: usize) -> Result<()> {
        // SAFETY: as the caller promises.
        let free = || unsafe {
            match kind {
                Kind::Pinned => api::cuMemFreeHost(ptr::with_exposed_provenance_mut(address)),
                Kind::Device | Kind::Managed => api::cuMemFree_v2(address as u64),
            }
        };
        self.on(device, |_| check(free(), "free memory"))
    }

    fn locate(&self, address: usize) -> Option<(u32, Kind, Range<usize>)> {
        let mut attributes = [
            Pointer::CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
            Pointer::CU_POINTER_ATTRIBUTE_IS_MANAGED,
            Pointer::CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
            Pointer::CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
            Pointer::CU_POINTER_ATTRIBUTE_RANGE_SIZE,
        ];
        let (mut memory, mut managed, mut index) = (0_u32, 0_u32, 0_i32);
        let (mut start, mut len) = (0_usize, 0_usize);
        let mut values: [*mut c_void; 5] = [
            (&raw mut memory).cast(),
            (&raw mut managed).cast(),
            (&raw mut index).cast(),
            (&raw mut start).cast(),
            (&raw mut len).cast(),
        ];
        // SAFETY: each value has room for its attribute. The call needs no context, gives zeros for
        // an address that it does not know, and fails if the driver has not been started.
        let status = unsafe {
            let (count, attributes) = (attributes.len() as u32, attributes.as_mut_ptr());
            api::cuPointerGetAttributes(count, attributes, values.as_mut_ptr(), address as u64)
        };
        let kind = match status {
            api::SUCCESS if managed != 0 => Kind::Managed,
            api::SUCCESS if memory == MemoryType::CU_MEMORYTYPE_DEVICE as u32 => Kind::Device,
            _ => return None,
        };
        let known = Some(start..start + len).filter(|range| range.contains(&address));
        Some((index.max(0) as u32, kind, known.unwrap_or(0..usize::MAX)))
    }

    /// It waits the first time, and has the driver finish later copies before they return.
    fn await_program(&self, device: u32, address: usize) -> Result<()> {
        if has_synchronous_copies(address) {
            return Ok(());
        }
        self.on(device, |_| {
            // SAFETY: the call only stores a number.
            let flags = result_of(0, "tell", |flags| unsafe { api::cuCtxGetFlags(flags) });
            if flags.as_ref().is_ok_and(|flags| flags & api::CU_CTX_SYNC_MEMOPS != 0) {
                return Ok(());
            }
            // Other threads trust the setting as soon as they see it, so one wait comes before it.
            wait_for_default_streams()?;
            // Memory of the virtual memory API refuses. A driver without the flag means a wait each time.
            if set_synchronous_copies(address) != api::SUCCESS
                && let Ok(flags) = flags
            {
                // SAFETY: the call changes only how the context's copies complete.
                unsafe { api::cuCtxSetFlags(flags | api::CU_CTX_SYNC_MEMOPS) };
            }
            wait_for_default_streams()
        })
    }

    unsafe fn zero(&self, device: u32, address: usize, len: usize) -> Result<()> {
        // SAFETY: as the caller promises.
        let zero = |stream| unsafe { api::cuMemsetD8Async(address as u64, 0, len, stream) };
        self.on(device, |context| check(zero(context.copies), "clear memory"))
    }

    unsafe fn copy(&self, device: u32, grid: &Grid) -> Result<()> {
        let (to, from) = (grid.to.address as u64, grid.from.address as u64);
        // SAFETY: as the caller promises.
        let start = |stream| unsafe {
            match grid.is_row() {
                true => api::cuMemcpyAsync(to, from, grid.width, stream),
                false => api::cuMemcpy3DAsync_v2(&describe(grid), stream),
            }
        };
        self.on(device, |context| check(start(context.copies), "start a copy"))
    }

    fn wait(&self, device: u32) -> Result<()> {
        // SAFETY: the stream is never destroyed.
        let wait = |stream| unsafe { api::cuStreamSynchronize(stream) };
        self.on(device, |context| check(wait(context.copies), "finish a copy"))
    }

    fn export(&self, device: u32, address: usize) -> Result<Handle> {
        // SAFETY: the call checks the address, and stores a handle, which is 64 bytes.
        let export = |to: *mut Handle| unsafe { api::cuIpcGetMemHandle(to.cast(), address as u64) };
        self.on(device, |_| result_of([0; 64], "share memory", export))
    }

    fn import(&self, device: u32, handle: &Handle) -> Result<usize> {
        let handle = sys::CUipcMemHandle { reserved: bytemuck::cast(*handle) };
        let flags = sys::CUipcMem_flags::CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS as u32;
        // SAFETY: the call checks the handle, and stores an address.
        let import = |address| unsafe { api::cuIpcOpenMemHandle_v2(address, handle, flags) };
        self.on(device, |_| Ok(result_of(0, "open a neighbour's memory", import)? as usize))
    }

    unsafe fn close(&self, device: u32, address: usize) -> Result<()> {
        // SAFETY: as the caller promises.
        let close = || unsafe { api::cuIpcCloseMemHandle(address as u64) };
        self.on(device, |_| check(close(), "close a neighbour's memory"))
    }

    fn open_to_nics(&self, device: u32, address: usize) -> Result<(Interface, usize)> {
        // Otherwise a copy of the program's may return before a NIC can see its bytes.
        self.on(device, |context| {
            check(set_synchronous_copies(address), "ready memory for RDMA")
                .map(|()| (Interface::Cuda(context.device), address))
        })
    }

    fn lend_thread(&self, device: u32, work: &mut dyn FnMut()) -> Result<()> {
        self.on(device, |_| {
            work();
            Ok(())
        })
    }

    fn prefetch(&self, device: u32, bytes: Range<usize>, to_host: bool) -> Result<()> {
        self.on(device, |Context { device, prefetches, .. }| {
            let (start, to) = (bytes.start as u64, if to_host { CPU } else { device });
            // SAFETY: the call checks the range, and changes no byte.
            check(
                unsafe { api::cuMemPrefetchAsync(start, bytes.len(), to, prefetches) },
                "prefetch",
            )
        })
    }

    fn map_remotely(&self, device: u32, bytes: Range<usize>) -> Result<()> {
        let advice = sys::CUmem_advise::CU_MEM_ADVISE_SET_ACCESSED_BY;
        // SAFETY: the call checks the range, and changes no byte.
        let advise = |by| unsafe { api::cuMemAdvise(bytes.start as u64, bytes.len(), advice, by) };
        self.on(device, |context| {
            [context.device, CPU].into_iter().try_for_each(|by| check(advise(by), "take advice"))
        })
    }

    fn storage_library(&self) -> Result<&'static str> {
        FILES.name()
    }

    unsafe fn copy_file(&self, device: u32, copy: FileCopy<'_>) -> Result<()> {
        // SAFETY: as the caller promises, in the device's context.
        self.on(device, |_| unsafe { FILES.copy(copy) })
    }
}
