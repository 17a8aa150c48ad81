//! The driver's functions, from `libcuda.so.1` and from no other file.
//!
//! `cudarc` would look for `libcuda.so` first, and a toolkit's `stubs` folder has one that knows no
//! address. So only its types are used, and its declarations, to which the compiler holds these.
#![allow(unsafe_code, non_snake_case)]

use std::ffi::{CStr, c_char, c_int, c_uchar, c_uint, c_void};
use std::sync::{LazyLock, OnceLock};

use cudarc::driver::sys::{
    self, CUDA_MEMCPY3D, CUcontext, CUdevice, CUdevice_attribute, CUdeviceptr, CUipcMemHandle,
    CUmem_advise, CUpointer_attribute, CUresult, CUstream,
};
use libloading::Library;

pub const LIBRARY: &CStr = c"libcuda.so.1";
/// From CUDA 12.1 on: the flag of a context in which every allocation has `SYNC_MEMOPS`.
pub const CU_CTX_SYNC_MEMOPS: c_uint = 0x80;
/// The streams of calls that name none. Which it is depends on how the program was compiled.
pub const DEFAULT_STREAMS: [CUstream; 2] =
    [std::ptr::without_provenance_mut(1), std::ptr::without_provenance_mut(2)];

/// A `CUresult`. A newer driver may return one that the enum lacks.
pub type Status = c_uint;
pub const SUCCESS: Status = CUresult::CUDA_SUCCESS as Status;
pub const OUT_OF_MEMORY: Status = CUresult::CUDA_ERROR_OUT_OF_MEMORY as Status;

/// Loads the driver, which is never unloaded.
pub fn load() -> Result<&'static Library, &'static libloading::Error> {
    // SAFETY: loading the driver has no conditions.
    static DRIVER: LazyLock<Result<Library, libloading::Error>> =
        LazyLock::new(|| unsafe { Library::new(&*LIBRARY.to_string_lossy()) });
    DRIVER.as_ref()
}

/// Defines functions that call the driver's, or fail if it is too old to have them.
macro_rules! functions {
    ($($name:ident($($argument:ident: $type:ty),*);)*) => {$(
        pub unsafe fn $name($($argument: $type),*) -> Status {
            static FUNCTION: OnceLock<Option<unsafe extern "C" fn($($type),*) -> Status>> = OnceLock::new();
            // SAFETY: that is the function's type, and the caller keeps its conditions.
            unsafe {
                let find = || load().ok()?.get(stringify!($name).as_bytes()).ok().map(|found| *found);
                let missing = CUresult::CUDA_ERROR_NOT_SUPPORTED as Status;
                FUNCTION.get_or_init(find).map_or(missing, |function| function($($argument),*))
            }
        }
    )*};
}

/// The same, for functions that `cudarc` declares for CUDA 11.4.
macro_rules! checked_functions {
    ($($name:ident($($argument:ident: $type:ty),*);)*) => {
        functions! { $($name($($argument: $type),*);)* }
        $(const _: unsafe fn($($type),*) -> CUresult = sys::$name;)*
    };
}

functions! {
    cuCtxSetFlags(flags: c_uint);
    cuGetErrorName(status: Status, name: *mut *const c_char);
}

checked_functions! {
    cuInit(flags: c_uint);
    cuDeviceGet(device: *mut CUdevice, index: c_int);
    cuDeviceGetCount(count: *mut c_int);
    cuDeviceGetName(name: *mut c_char, len: c_int, device: CUdevice);
    cuDeviceGetAttribute(value: *mut c_int, attribute: CUdevice_attribute, device: CUdevice);
    cuDeviceTotalMem_v2(bytes: *mut usize, device: CUdevice);
    cuDevicePrimaryCtxRetain(context: *mut CUcontext, device: CUdevice);
    cuCtxPushCurrent_v2(context: CUcontext);
    cuCtxPopCurrent_v2(context: *mut CUcontext);
    cuCtxGetDevice(device: *mut CUdevice);
    cuCtxGetFlags(flags: *mut c_uint);
    cuStreamCreate(stream: *mut CUstream, flags: c_uint);
    cuStreamSynchronize(stream: CUstream);
    cuMemGetInfo_v2(free: *mut usize, total: *mut usize);
    cuMemAlloc_v2(address: *mut CUdeviceptr, len: usize);
    cuMemAllocManaged(address: *mut CUdeviceptr, len: usize, flags: c_uint);
    cuMemHostAlloc(address: *mut *mut c_void, len: usize, flags: c_uint);
    cuMemFree_v2(address: CUdeviceptr);
    cuMemFreeHost(address: *mut c_void);
    cuMemsetD8Async(address: CUdeviceptr, byte: c_uchar, len: usize, stream: CUstream);
    cuMemcpyAsync(to: CUdeviceptr, from: CUdeviceptr, len: usize, stream: CUstream);
    cuMemcpy3DAsync_v2(copy: *const CUDA_MEMCPY3D, stream: CUstream);
    cuMemPrefetchAsync(address: CUdeviceptr, len: usize, to: CUdevice, stream: CUstream);
    cuMemAdvise(address: CUdeviceptr, len: usize, advice: CUmem_advise, device: CUdevice);
    cuIpcGetMemHandle(handle: *mut CUipcMemHandle, address: CUdeviceptr);
    cuIpcOpenMemHandle_v2(address: *mut CUdeviceptr, handle: CUipcMemHandle, flags: c_uint);
    cuIpcCloseMemHandle(address: CUdeviceptr);
    cuPointerGetAttributes(
        count: c_uint, attributes: *mut CUpointer_attribute, values: *mut *mut c_void, address: CUdeviceptr
    );
    cuPointerSetAttribute(value: *const c_void, attribute: CUpointer_attribute, address: CUdeviceptr);
}
