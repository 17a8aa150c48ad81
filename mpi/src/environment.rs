//! The life of the library in a process, and what the process can ask about its surroundings.
#![allow(unsafe_code)]

use std::ffi::{c_char, c_int, c_void};
use std::ptr;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread::{self, ThreadId};

use farside::raw::Runtime;

use crate::abi::*;
use crate::argument::{Integer, Out};
use crate::error::{Result, bail, ensure};
use crate::handle::Handle;
use crate::{attribute, comm, datatype, group, info, message};

const LIBRARY_VERSION: &str = concat!("Farside ", env!("CARGO_PKG_VERSION"));

struct Process {
    runtime: Runtime,
    thread_level: c_int,
    main_thread: ThreadId,
}

static PROCESS: OnceLock<Process> = OnceLock::new();
static FINALIZED: AtomicBool = AtomicBool::new(false);

fn process() -> Result<&'static Process> {
    match PROCESS.get() {
        None => bail!(ERR_OTHER, "MPI is not initialised; call MPI_Init first"),
        Some(_) if FINALIZED.load(SeqCst) => bail!(ERR_OTHER, "MPI_Finalize has been called"),
        Some(process) => Ok(process),
    }
}

pub fn runtime() -> Result<&'static Runtime> {
    Ok(&process()?.runtime)
}

pub fn init(_argc: Option<Out<c_int>>, _argv: *mut *mut *mut c_char) -> Result {
    start(THREAD_SINGLE)
}

pub fn init_thread(
    _argc: Option<Out<c_int>>,
    _argv: *mut *mut *mut c_char,
    required: c_int,
    provided: Out<c_int>,
) -> Result {
    let levels = [THREAD_SINGLE, THREAD_FUNNELED, THREAD_SERIALIZED];
    let level = levels.into_iter().find(|&level| level >= required).unwrap_or(THREAD_MULTIPLE);
    start(level)?;
    provided.give(level)
}

/// Every level is as thread-safe as `MPI_THREAD_MULTIPLE`.
fn start(thread_level: c_int) -> Result {
    static STARTED: AtomicBool = AtomicBool::new(false);
    ensure!(
        !STARTED.swap(true, SeqCst),
        ERR_OTHER,
        "MPI can be initialised only once in a process"
    );
    let runtime = Runtime::start()?;
    if thread_level != THREAD_MULTIPLE {
        runtime.promise_serialized_calls();
    }
    datatype::predefined::define()?;
    group::define();
    info::define();
    comm::define(&runtime)?;
    PROCESS.get_or_init(|| Process { runtime, thread_level, main_thread: thread::current().id() });
    Ok(())
}

pub fn finalize() -> Result {
    let runtime = runtime()?;
    attribute::delete_all(COMM_SELF)?;
    attribute::delete_all(COMM_WORLD)?;
    runtime.finish()?;
    FINALIZED.store(true, SeqCst);
    // With these handles gone, no later call can reach the engine.
    message::buffered::release();
    Win::remove_all();
    Comm::remove_all();
    COMM_SELF.remove().and(COMM_WORLD.remove()).map(drop)
}

/// Ends every rank of the job, or only this process if it is not part of one.
pub fn end_job(status: c_int, reason: &str) -> ! {
    if let Ok(runtime) = runtime() {
        runtime.abort(status, reason);
    }
    eprintln!("farside: {reason}");
    // SAFETY: a null stream means all streams. Exit handlers are skipped, because they may call MPI.
    unsafe {
        libc::fflush(ptr::null_mut());
        libc::_exit(status)
    }
}

pub fn abort(_comm: Comm, code: c_int) -> Result {
    end_job(code, &format!("MPI_Abort with error code {code}"))
}

pub fn initialized(flag: Out<c_int>) -> Result {
    flag.give(PROCESS.get().is_some())
}

pub fn finalized(flag: Out<c_int>) -> Result {
    flag.give(FINALIZED.load(SeqCst))
}

pub fn query_thread(level: Out<c_int>) -> Result {
    level.give(process()?.thread_level)
}

pub fn is_thread_main(flag: Out<c_int>) -> Result {
    flag.give(process()?.main_thread == thread::current().id())
}

pub fn alloc_mem(size: Aint, info: Info, base: Out<*mut c_void>) -> Result {
    base.give(runtime()?.alloc_mem_with(size.natural(ERR_SIZE, "size")?, &info.hints()?)?.cast())
}

pub fn free_mem(base: *mut c_void) -> Result {
    let runtime = runtime()?;
    if !base.is_null() {
        // SAFETY: the program is done with the memory.
        unsafe { runtime.free_mem(base.cast()) }?;
    }
    Ok(())
}

/// What `read` says about the monotonic clock.
fn seconds(read: unsafe extern "C" fn(libc::clockid_t, *mut libc::timespec) -> c_int) -> f64 {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: both of the functions that are passed only write to `time`.
    unsafe { read(libc::CLOCK_MONOTONIC, &mut time) };
    time.tv_sec as f64 + time.tv_nsec as f64 * 1e-9
}

pub fn wtime() -> f64 {
    seconds(libc::clock_gettime)
}

pub fn wtick() -> f64 {
    seconds(libc::clock_getres)
}

pub fn get_version(version: Out<c_int>, subversion: Out<c_int>) -> Result {
    version.set(VERSION);
    subversion.give(SUBVERSION)
}

pub unsafe fn get_library_version(version: Out<c_char>, length: Out<c_int>) -> Result {
    // SAFETY: the caller's promise.
    length
        .give(unsafe { version.set_string(LIBRARY_VERSION.as_bytes(), MAX_LIBRARY_VERSION_STRING) })
}

pub unsafe fn get_processor_name(name: Out<c_char>, length: Out<c_int>) -> Result {
    // SAFETY: the caller's promise.
    length.give(unsafe { name.set_string(runtime()?.host().as_bytes(), MAX_PROCESSOR_NAME) })
}

/// MPI defines this to do nothing; it is there for profilers to replace.
pub fn pcontrol(_level: c_int) -> Result {
    Ok(())
}
