//! A rank's end of PMIx, for Open MPI's `mpirun` and `srun --mpi=pmix`.
//!
//! The library is loaded only under such a launcher, and never unloaded, since it runs a thread.
//! The declarations follow `pmix_common.h`, whose layouts are part of the ABI of `libpmix.so.2`.

#![allow(unsafe_code)]

use std::ffi::{CStr, CString, c_char, c_int};
use std::ptr::{null, null_mut};
use std::sync::Arc;

use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_NOW};

use super::{Abort, Bootstrap, number_hosts};
use crate::{Error, Result};

pub(super) const LIBRARY: &str = "libpmix.so.2";
const RANK_WILDCARD: u32 = u32::MAX - 1;
const SCOPE_GLOBAL: u8 = 3;
const BOOL: u16 = 1;
const STRING: u16 = 3;
const UINT32: u16 = 14;
const BYTE_OBJECT: u16 = 27;

/// `pmix_proc_t`
#[repr(C)]
#[derive(Clone, Copy)]
struct Proc {
    namespace: [u8; 256],
    rank: u32,
}

/// `pmix_value_t`
#[repr(C)]
struct Value {
    kind: u16,
    data: Data,
}

#[repr(C)]
union Data {
    flag: bool,
    uint32: u32,
    string: *mut c_char,
    bytes: Bytes,
    /// The size of the union's largest member, `pmix_envar_t`.
    whole: [usize; 3],
}

/// `pmix_byte_object_t`
#[repr(C)]
#[derive(Clone, Copy)]
struct Bytes {
    start: *mut u8,
    size: usize,
}

/// `pmix_info_t`
#[repr(C)]
struct Info {
    key: [u8; 512],
    flags: u32,
    value: Value,
}

impl Info {
    fn flag(name: &str) -> Self {
        let mut key = [0; 512];
        key[..name.len()].copy_from_slice(name.as_bytes());
        let mut data = Data { whole: [0; 3] };
        data.flag = true;
        let value = Value { kind: BOOL, data };
        Self { key, flags: 0, value }
    }
}

macro_rules! calls {
    ($($field:ident = $symbol:ident($($argument:ty),*) -> $result:ty;)*) => {
        pub(super) struct Calls {
            $($field: unsafe extern "C" fn($($argument),*) -> $result,)*
        }

        impl Calls {
            pub fn load() -> Result<Self, libloading::Error> {
                // SAFETY: the launcher expects its ranks to load this library. Each type below is
                // the symbol's prototype in `pmix.h`, and the library is never unloaded.
                unsafe {
                    // Its plugins look their symbols up in the global scope.
                    let library = Library::open(Some(LIBRARY), RTLD_NOW | RTLD_GLOBAL)?;
                    let library = std::mem::ManuallyDrop::new(library);
                    Ok(Self { $($field: *library.get(stringify!($symbol).as_bytes())?,)* })
                }
            }
        }
    };
}

calls! {
    init = PMIx_Init(*mut Proc, *const Info, usize) -> c_int;
    finalize = PMIx_Finalize(*const Info, usize) -> c_int;
    abort = PMIx_Abort(c_int, *const c_char, *const Proc, usize) -> c_int;
    put = PMIx_Put(u8, *const c_char, *mut Value) -> c_int;
    commit = PMIx_Commit() -> c_int;
    fence = PMIx_Fence(*const Proc, usize, *const Info, usize) -> c_int;
    get = PMIx_Get(*const Proc, *const c_char, *const Info, usize, *mut *mut Value) -> c_int;
    error_string = PMIx_Error_string(c_int) -> *const c_char;
}

pub(super) struct Client {
    calls: Calls,
    me: Proc,
    size: u32,
    application: u32,
    neighbours: Vec<u32>,
}

impl Client {
    pub fn connect(calls: Calls) -> Result<Self> {
        let mut client = Self {
            calls,
            me: Proc { namespace: [0; 256], rank: 0 },
            size: 0,
            application: 0,
            neighbours: Vec::new(),
        };
        // SAFETY: `me` is writable, and the list of attributes is empty.
        let status = unsafe { (client.calls.init)(&mut client.me, null(), 0) };
        client.check(status, "connect to the launcher")?;

        let rank = client.me.rank;
        client.size = client.number(RANK_WILDCARD, c"pmix.job.size")?;
        client.application = client.number(rank, c"pmix.appnum").unwrap_or(0);
        let peers = client.fetch(RANK_WILDCARD, c"pmix.lpeers", STRING)?;
        let peers = String::from_utf8_lossy(&peers);
        client.neighbours = peers.split(',').filter_map(|n| n.parse().ok()).collect();
        client.neighbours.sort_unstable();
        if !client.neighbours.contains(&rank) {
            return Err(Error::Bootstrap(format!(
                "PMIx lists the ranks of this host as `{peers}`, without this one, {rank}"
            )));
        }
        Ok(client)
    }

    fn check(&self, status: c_int, action: &str) -> Result<()> {
        if status == 0 {
            return Ok(());
        }
        // SAFETY: the call returns a static string for every status.
        let why = unsafe { CStr::from_ptr((self.calls.error_string)(status)) };
        Err(Error::Bootstrap(format!("PMIx cannot {action}: {}", why.to_string_lossy())))
    }

    fn number(&self, rank: u32, key: &CStr) -> Result<u32> {
        let bytes = self.fetch(rank, key, UINT32)?;
        Ok(bytemuck::pod_read_unaligned(&bytes))
    }

    /// The bytes of a value that must be of type `kind`.
    fn fetch(&self, rank: u32, key: &CStr, kind: u16) -> Result<Vec<u8>> {
        let owner = Proc { rank, ..self.me };
        let mut value = null_mut();
        // SAFETY: every pointer is valid for the call, and the list of attributes is empty.
        let status = unsafe { (self.calls.get)(&owner, key.as_ptr(), null(), 0, &mut value) };
        let action = format!("get {key:?} of rank {}", rank as i32);
        self.check(status, &action)?;
        // SAFETY: after success `value` is ours. It and what it points to come from `malloc`,
        // and its `kind` says which member of the union is set.
        let (found, bytes) = unsafe {
            let Value { kind, data } = value.read();
            libc::free(value.cast());
            let (bytes, allocation) = match kind {
                UINT32 => (data.uint32.to_ne_bytes().to_vec(), null_mut()),
                STRING if !data.string.is_null() => {
                    (CStr::from_ptr(data.string).to_bytes().to_vec(), data.string.cast())
                }
                BYTE_OBJECT if !data.bytes.start.is_null() => {
                    let Bytes { start, size } = data.bytes;
                    (std::slice::from_raw_parts(start, size).to_vec(), start.cast())
                }
                _ => (Vec::new(), null_mut()),
            };
            libc::free(allocation);
            (kind, bytes)
        };
        if found != kind {
            return Err(Error::Bootstrap(format!(
                "PMIx cannot {action}: its type is {found}, not {kind}"
            )));
        }
        Ok(bytes)
    }
}

impl Bootstrap for Client {
    fn rank(&self) -> u32 {
        self.me.rank
    }

    fn size(&self) -> u32 {
        self.size
    }

    fn neighbours(&self) -> &[u32] {
        &self.neighbours
    }

    fn hosts(&self) -> Result<Option<Arc<[u32]>>> {
        let name = |rank| self.fetch(rank, c"pmix.hname", STRING);
        name(self.me.rank).is_ok().then(|| number_hosts((0..self.size).map(name))).transpose()
    }

    fn application(&self) -> u32 {
        self.application
    }

    fn put(&mut self, key: &str, value: &[u8]) -> Result<()> {
        let bytes = Bytes { start: value.as_ptr().cast_mut(), size: value.len() };
        let mut value = Value { kind: BYTE_OBJECT, data: Data { bytes } };
        // SAFETY: the key and the bytes outlive the call, which only copies them.
        let status = unsafe { (self.calls.put)(SCOPE_GLOBAL, our_key(key).as_ptr(), &mut value) };
        self.check(status, &format!("put `{key}`"))
    }

    fn fence(&mut self) -> Result<()> {
        // SAFETY: the library is initialised.
        self.check(unsafe { (self.calls.commit)() }, "commit")?;
        let everyone = Proc { rank: RANK_WILDCARD, ..self.me };
        let collect = Info::flag("pmix.collect");
        // SAFETY: each pointer is to the one element that its count says.
        self.check(unsafe { (self.calls.fence)(&everyone, 1, &collect, 1) }, "fence")
    }

    fn get(&mut self, rank: u32, key: &str) -> Result<Vec<u8>> {
        self.fetch(rank, &our_key(key), BYTE_OBJECT)
    }

    fn finalize(&mut self) -> Result<()> {
        // Under `mpirun`, a get from a host whose ranks have all left never returns.
        self.fence()?;
        // SAFETY: the list of attributes is empty.
        self.check(unsafe { (self.calls.finalize)(null(), 0) }, "finalize")
    }

    fn abort(&mut self, abort: Abort<'_>) {
        abort.announce(self.me.rank);
        // SAFETY: the message is a C string, and an empty list of processes means the whole job.
        unsafe { (self.calls.abort)(abort.status, c"aborted by Farside".as_ptr(), null(), 0) };
    }
}

fn our_key(key: &str) -> CString {
    CString::new(format!("farside.{}", key.escape_default())).expect("a NUL is escaped")
}
