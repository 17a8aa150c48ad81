//! Declared access, persistence, and transfers between files and windows.
#![allow(unsafe_code)]

use std::ffi::{CStr, OsStr, c_char, c_int};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use farside::FileRoute;
use farside::raw::{Need, Target};

use crate::abi::*;
use crate::argument::{self, Integer, Out};
use crate::error::Result;

/// The region, unless its rank is `MPI_PROC_NULL`.
fn region<'call>(
    rank: c_int,
    displacement: Aint,
    count: impl Integer,
    datatype: Datatype,
) -> Result<Option<Target<'call>>> {
    let Some(rank) = argument::peer(rank)? else { return Ok(None) };
    let (count, layout) = (count.count("target_count")?, datatype.layout()?);
    Ok(Some(Target { rank, displacement, count, layout }))
}

pub fn persist(win: Win) -> Result {
    Ok(win.window()?.persist()?)
}

macro_rules! declarations {
    ($($name:ident $need:ident;)+) => {$(
        pub fn $name(
            rank: c_int, displacement: Aint, count: impl Integer, datatype: Datatype, win: Win,
        ) -> Result {
            let (window, region) = (win.window()?, region(rank, displacement, count, datatype)?);
            Ok(region.map_or(Ok(()), |region| window.declare(region, Need::$need))?)
        }
    )+};
}

declarations! {
    will_need Soon;
    done_with Done;
}

macro_rules! file_transfers {
    ($($name:ident)+) => {$(
        pub unsafe fn $name(
            path: &CStr, offset: i64,
            rank: c_int, displacement: Aint, count: impl Integer, datatype: Datatype, win: Win,
            bytes: Option<Out<Count>>, route: Option<Out<c_int>>, reason: Option<Out<c_char>>,
        ) -> Result {
            let (window, region) = (win.window()?, region(rank, displacement, count, datatype)?);
            let offset = offset.natural(ERR_ARG, "offset")? as u64;
            let path = Path::new(OsStr::from_bytes(path.to_bytes()));
            let done = region.map(|region| window.$name(path, offset, region)).transpose()?;
            let (code, why) = match done.map(|done| done.route) {
                Some(FileRoute::Direct) => (X_ROUTE_DIRECT, String::new()),
                Some(FileRoute::Staged(why)) => (X_ROUTE_STAGED, why.to_string()),
                _ => (X_ROUTE_UNKNOWN, String::new()),
            };
            bytes.inspect(|bytes| bytes.set(done.map_or(0, |done| done.bytes as Count)));
            route.inspect(|route| route.set(code));
            if let Some(reason) = reason {
                // SAFETY: the caller gives an array of this length.
                unsafe { reason.set_string(why.as_bytes(), MAX_ERROR_STRING) };
            }
            Ok(())
        }
    )+};
}

file_transfers!(read_file write_file);
