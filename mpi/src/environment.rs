//! The life of the library in a process, and what the process can ask about its surroundings.
#![allow(unsafe_code)]

use std::ffi::{c_char, c_int, c_void};
use std::sync::OnceLock;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::thread::{self, ThreadId};

use farside::raw::bootstrap::{self, Abort};
use farside::raw::{self, Runtime, Session};

use crate::abi::*;
use crate::argument::{Integer, Out};
use crate::error::{Error, Result, bail, ensure, error};
use crate::handle::Handle;
use crate::{attribute, comm, datatype, group, info, message};

const LIBRARY_VERSION: &str = concat!("Farside ", env!("CARGO_PKG_VERSION"));

struct Process {
    session: Session,
    /// That of the session, a few loads nearer.
    runtime: Runtime,
    thread_level: c_int,
    main_thread: ThreadId,
}

static PROCESS: OnceLock<Process> = OnceLock::new();
static FINALIZED: AtomicBool = AtomicBool::new(false);
static IS_TIMED: AtomicBool = AtomicBool::new(false);

/// As [`Runtime::is_timed`], in one load. Every call asks.
#[inline(always)]
pub fn is_timed() -> bool {
    IS_TIMED.load(Relaxed)
}

fn process() -> Result<&'static Process> {
    match PROCESS.get() {
        None => Err(not_initialised()),
        Some(_) if FINALIZED.load(SeqCst) => bail!(ERR_OTHER, "MPI_Finalize has been called"),
        Some(process) => Ok(process),
    }
}

#[cold]
fn not_initialised() -> Error {
    let hint = match bootstrap::is_taken() {
        true => {
            ". A Rust program that calls MPI needs the crate farside-mpi, and must export its functions"
        }
        false => "",
    };
    error!(ERR_OTHER, "MPI is not initialised; call MPI_Init first{hint}")
}

pub fn runtime() -> Result<&'static Runtime> {
    Ok(&process()?.runtime)
}

pub fn init(_argc: Option<Out<c_int>>, _argv: *mut *mut *mut c_char) -> Result {
    start("MPI_Init", THREAD_SINGLE)
}

pub fn init_thread(
    _argc: Option<Out<c_int>>,
    _argv: *mut *mut *mut c_char,
    required: c_int,
    provided: Out<c_int>,
) -> Result {
    let levels = [THREAD_SINGLE, THREAD_FUNNELED, THREAD_SERIALIZED];
    let level = levels.into_iter().find(|&level| level >= required).unwrap_or(THREAD_MULTIPLE);
    start("MPI_Init_thread", level)?;
    provided.give(level)
}

/// Every level is as thread-safe as `MPI_THREAD_MULTIPLE`.
pub fn start(call: &'static str, thread_level: c_int) -> Result {
    static STARTED: AtomicBool = AtomicBool::new(false);
    ensure!(
        !STARTED.swap(true, SeqCst),
        ERR_OTHER,
        "MPI can be initialised only once in a process"
    );
    let session = Session::join(call, thread_level == THREAD_MULTIPLE)?;
    let runtime = session.world().runtime().clone();
    datatype::predefined::define()?;
    group::define();
    info::define();
    comm::define(session.world())?;
    IS_TIMED.store(runtime.is_timed(), Relaxed);
    PROCESS.get_or_init(|| Process {
        session,
        runtime,
        thread_level,
        main_thread: thread::current().id(),
    });
    Ok(())
}

pub fn finalize() -> Result {
    let session = &process()?.session;
    attribute::delete_all(COMM_SELF)?;
    attribute::delete_all(COMM_WORLD)?;
    let has_finished = session.leave()?;
    FINALIZED.store(true, SeqCst);
    if !has_finished {
        // The Rust program goes on, and so does the engine, which may still use the objects that were not freed.
        Win::remove_all().for_each(std::mem::forget);
        Comm::remove_all().for_each(std::mem::forget);
        return COMM_SELF.remove().and(COMM_WORLD.remove()).map(std::mem::forget);
    }
    // With these handles gone, no later call can reach the engine.
    message::buffered::release();
    Win::remove_all().for_each(drop);
    Comm::remove_all().for_each(drop);
    COMM_SELF.remove().and(COMM_WORLD.remove()).map(drop)
}

/// Ends every rank of the job, or only this process if it is not part of one.
fn end_job(cause: Abort<'_>) -> ! {
    match runtime().cloned().ok().or_else(Session::runtime) {
        Some(runtime) => runtime.abort_with(cause),
        None => raw::abort_alone(cause),
    }
}

/// Ends the job for an error in the call that this thread is in.
pub fn fail(status: c_int, reason: &str) -> ! {
    end_job(Abort { status, reason, stack: &raw::call_stack() })
}

pub fn abort(_comm: Comm, status: c_int) -> Result {
    end_job(Abort { status, reason: &format!("MPI_Abort with error code {status}"), stack: "" })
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
