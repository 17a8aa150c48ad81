//! Epochs and flushes. A call that names `MPI_PROC_NULL` does nothing.

use std::ffi::c_int;

use farside::raw::{Assert, LockKind};

use crate::abi::*;
use crate::argument::{self, Out};
use crate::error::{Error, Result, bail, error};
use crate::handle::Handle;
use crate::op::advance_collectives;

const MODES: [(c_int, &str); 5] = [
    (MODE_NOCHECK, "MPI_MODE_NOCHECK"),
    (MODE_NOSTORE, "MPI_MODE_NOSTORE"),
    (MODE_NOPUT, "MPI_MODE_NOPUT"),
    (MODE_NOPRECEDE, "MPI_MODE_NOPRECEDE"),
    (MODE_NOSUCCEED, "MPI_MODE_NOSUCCEED"),
];

/// The assertions in `bits`, of which the call takes those in `allowed`.
#[inline(always)]
fn assertions(bits: c_int, allowed: c_int) -> Result<Assert> {
    if bits & !allowed != 0 {
        return Err(refusal(bits, allowed));
    }
    let [no_check, no_store, no_put, no_precede, no_succeed] =
        MODES.map(|(mode, _)| bits & mode != 0);
    Ok(Assert { no_check, no_store, no_put, no_precede, no_succeed })
}

#[cold]
#[inline(never)]
fn refusal(bits: c_int, allowed: c_int) -> Error {
    let names: Vec<_> =
        MODES.iter().filter(|(mode, _)| allowed & mode != 0).map(|&(_, name)| name).collect();
    error!(ERR_ASSERT, "assert is {bits:#x}, but this call takes only 0 or {}", names.join(" | "))
}

#[inline]
pub fn fence(assert: c_int, win: Win) -> Result {
    let allowed = MODE_NOSTORE | MODE_NOPUT | MODE_NOPRECEDE | MODE_NOSUCCEED;
    Ok(win.window()?.fence(assertions(assert, allowed)?)?)
}

#[inline]
pub fn post(group: Group, assert: c_int, win: Win) -> Result {
    Ok(win
        .window()?
        .post(group.get()?, assertions(assert, MODE_NOCHECK | MODE_NOSTORE | MODE_NOPUT)?)?)
}

#[inline]
pub fn start(group: Group, assert: c_int, win: Win) -> Result {
    Ok(win.window()?.start(group.get()?, assertions(assert, MODE_NOCHECK)?)?)
}

pub fn test(win: Win, flag: Out<c_int>) -> Result {
    flag.give(win.window()?.test()?)
}

#[inline(always)]
pub fn lock(kind: c_int, rank: c_int, assert: c_int, win: Win) -> Result {
    let (window, assert) = (win.window()?, assertions(assert, MODE_NOCHECK)?);
    let kind = match kind {
        LOCK_EXCLUSIVE => LockKind::Exclusive,
        LOCK_SHARED => LockKind::Shared,
        other => bail!(
            ERR_LOCKTYPE,
            "lock_type is {other}, but must be MPI_LOCK_EXCLUSIVE or MPI_LOCK_SHARED"
        ),
    };
    argument::peer(rank)?.map_or(Ok(()), |rank| Ok(window.lock(kind, rank, assert)?))
}

#[inline]
pub fn lock_all(assert: c_int, win: Win) -> Result {
    Ok(win.window()?.lock_all(assertions(assert, MODE_NOCHECK)?)?)
}

macro_rules! on_one_target {
    ($($name:ident)+) => {$(
        #[inline(always)]
        pub fn $name(rank: c_int, win: Win) -> Result {
            advance_collectives()?;
            let window = win.window()?;
            let Some(rank) = argument::peer(rank)? else { return Ok(()) };
            Ok(window.$name(rank)?)
        }
    )+};
}

macro_rules! on_the_window {
    ($($name:ident)+) => {$(
        #[inline(always)]
        pub fn $name(win: Win) -> Result {
            advance_collectives()?;
            Ok(win.window()?.$name()?)
        }
    )+};
}

on_one_target!(unlock flush flush_local);
on_the_window!(complete wait unlock_all flush_all flush_local_all sync);
