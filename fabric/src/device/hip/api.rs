//! What Farside uses of `hip_runtime_api.h`, under the header's own names.
//!
//! The macros also keep each declaration as text, from which a test writes C++ assertions and
//! compiles them against the header.
#![allow(unsafe_code)]
#![allow(non_camel_case_types, non_snake_case, non_upper_case_globals)]

use std::ffi::{c_char, c_int, c_uint, c_void};

use libloading::Library;

pub type hipError_t = c_int;
pub type hipStream_t = *mut c_void;
pub type hipArray_t = *mut c_void;
pub type hipDeviceAttribute_t = c_int;
pub type hipMemcpyKind = c_int;
pub type hipMemoryAdvise = c_int;
pub type hipMemoryType = c_int;

/// From ROCm 6 on, this replaces [`hipMemoryTypeDevice`].
pub const DEVICE_MEMORY_FROM_6: hipMemoryType = 2;

macro_rules! constants {
    ($($name:ident: $type:ty = $value:literal;)*) => {
        $(pub const $name: $type = $value;)*

        #[cfg(test)]
        const CONSTANTS: &[(&str, i64)] = &[$((stringify!($name), $name as i64)),*];
    };
}

macro_rules! structs {
    ($($name:ident { $($field:ident: $type:ty),* })*) => {
        $(
            #[derive(Clone, Copy)]
            #[repr(C)]
            pub struct $name { $(pub $field: $type),* }
        )*

        /// The name and size of each, and the name, offset and size of its fields.
        #[cfg(test)]
        const STRUCTS: &[(&str, usize, &[(&str, usize, usize)])] = &[$((
            stringify!($name),
            size_of::<$name>(),
            &[$((stringify!($field), std::mem::offset_of!($name, $field), size_of::<$type>())),*],
        )),*];
    };
}

macro_rules! functions {
    ($($name:ident($($argument:ty),*) -> $result:ty;)*) => {
        /// The loaded functions.
        pub struct Api {
            $(pub $name: unsafe extern "C" fn($($argument),*) -> $result,)*
        }

        impl Api {
            /// # Safety
            /// `library` is the HIP runtime.
            pub unsafe fn new(library: &'static Library) -> Result<Self, libloading::Error> {
                // SAFETY: the test below holds these types to the header.
                unsafe { Ok(Self { $($name: *library.get(stringify!($name).as_bytes())?,)* }) }
            }
        }

        /// The name of each, then its result and its arguments.
        #[cfg(test)]
        const FUNCTIONS: &[(&str, &[&str])] =
            &[$((stringify!($name), &[stringify!($result), $(stringify!($argument)),*])),*];
    };
}

constants! {
    hipSuccess: hipError_t = 0;
    hipErrorOutOfMemory: hipError_t = 2;
    hipCpuDeviceId: c_int = -1;
    hipStreamNonBlocking: c_uint = 1;
    hipHostMallocPortable: c_uint = 1;
    hipMemAttachGlobal: c_uint = 1;
    hipMemcpyDefault: hipMemcpyKind = 4;
    hipMemAdviseSetAccessedBy: hipMemoryAdvise = 5;
    hipMemoryTypeDevice: hipMemoryType = 1;
    hipDeviceAttributeConcurrentManagedAccess: hipDeviceAttribute_t = 9;
    hipDeviceAttributeManagedMemory: hipDeviceAttribute_t = 24;
}

structs! {
    hipIpcMemHandle_t { reserved: [u8; 64] }
    hipPos { x: usize, y: usize, z: usize }
    hipExtent { width: usize, height: usize, depth: usize }
    hipPitchedPtr { ptr: *mut c_void, pitch: usize, xsize: usize, ysize: usize }
    hipMemcpy3DParms {
        srcArray: hipArray_t, srcPos: hipPos, srcPtr: hipPitchedPtr,
        dstArray: hipArray_t, dstPos: hipPos, dstPtr: hipPitchedPtr,
        extent: hipExtent, kind: hipMemcpyKind
    }
    hipPointerAttribute_t {
        memoryType: hipMemoryType, device: c_int, devicePointer: *mut c_void,
        hostPointer: *mut c_void, isManaged: c_int, allocationFlags: c_uint
    }
}

functions! {
    hipRuntimeGetVersion(*mut c_int) -> hipError_t;
    hipGetErrorString(hipError_t) -> *const c_char;
    hipGetLastError() -> hipError_t;
    hipGetDeviceCount(*mut c_int) -> hipError_t;
    hipGetDevice(*mut c_int) -> hipError_t;
    hipSetDevice(c_int) -> hipError_t;
    hipDeviceGetName(*mut c_char, c_int, c_int) -> hipError_t;
    hipDeviceGetAttribute(*mut c_int, hipDeviceAttribute_t, c_int) -> hipError_t;
    hipDeviceTotalMem(*mut usize, c_int) -> hipError_t;
    hipMemGetInfo(*mut usize, *mut usize) -> hipError_t;
    hipStreamCreateWithFlags(*mut hipStream_t, c_uint) -> hipError_t;
    hipStreamSynchronize(hipStream_t) -> hipError_t;
    hipMalloc(*mut *mut c_void, usize) -> hipError_t;
    hipMallocManaged(*mut *mut c_void, usize, c_uint) -> hipError_t;
    hipHostMalloc(*mut *mut c_void, usize, c_uint) -> hipError_t;
    hipFree(*mut c_void) -> hipError_t;
    hipHostFree(*mut c_void) -> hipError_t;
    hipPointerGetAttributes(*mut hipPointerAttribute_t, *const c_void) -> hipError_t;
    hipMemGetAddressRange(*mut *mut c_void, *mut usize, *mut c_void) -> hipError_t;
    hipMemsetAsync(*mut c_void, c_int, usize, hipStream_t) -> hipError_t;
    hipMemcpyAsync(*mut c_void, *const c_void, usize, hipMemcpyKind, hipStream_t) -> hipError_t;
    hipMemcpy2DAsync(
        *mut c_void, usize, *const c_void, usize, usize, usize, hipMemcpyKind, hipStream_t
    ) -> hipError_t;
    hipMemcpy3DAsync(*const hipMemcpy3DParms, hipStream_t) -> hipError_t;
    hipIpcGetMemHandle(*mut hipIpcMemHandle_t, *mut c_void) -> hipError_t;
    hipIpcOpenMemHandle(*mut *mut c_void, hipIpcMemHandle_t, c_uint) -> hipError_t;
    hipIpcCloseMemHandle(*mut c_void) -> hipError_t;
    hipMemPrefetchAsync(*const c_void, usize, c_int, hipStream_t) -> hipError_t;
    hipMemAdvise(*const c_void, usize, hipMemoryAdvise, c_int) -> hipError_t;
}

#[cfg(test)]
mod tests;
