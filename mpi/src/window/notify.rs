//! Notified access: a put or get that raises a counter at the target once its data is complete there.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};

use super::transfer::Transfer;
use crate::abi::*;
use crate::argument::{Integer, Out};
use crate::error::Result;

#[inline]
fn index(counter: c_int) -> Result<u32> {
    Ok(counter.natural(ERR_ARG, "counter")? as u32)
}

macro_rules! notified {
    ($($name:ident $method:ident $address:ty;)+) => {$(
        pub unsafe fn $name<N: Integer>(
            address: $address, count: N, datatype: Datatype,
            rank: c_int, displacement: Aint, target_count: N, target_type: Datatype,
            counter: c_int, win: Win,
        ) -> Result {
            let counter = index(counter)?;
            Transfer { origin: (address, count, datatype), target: (rank, displacement, target_count, target_type), win }
                // SAFETY: the caller's promise.
                .run(|window, origin, target| unsafe { window.$method(origin, target, counter) })
                .map(drop)
        }
    )+};
}

notified! {
    put put_notify *const c_void;
    get get_notify *mut c_void;
}

fn report(value: Option<Out<Count>>, reading: u64) -> Result {
    value.map_or(Ok(()), |value| value.give(reading as Count))
}

pub fn test(win: Win, counter: c_int, value: Out<Count>) -> Result {
    report(Some(value), win.window()?.notify_test(index(counter)?)?)
}

pub fn wait(win: Win, counter: c_int, at_least: Count, value: Option<Out<Count>>) -> Result {
    report(value, win.window()?.notify_wait(index(counter)?, at_least.count("at_least")? as u64)?)
}

pub fn reset(win: Win, counter: c_int, value: Option<Out<Count>>) -> Result {
    report(value, win.window()?.notify_reset(index(counter)?)?)
}
