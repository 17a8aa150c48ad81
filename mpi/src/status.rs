//! Statuses. The hidden fields hold the number of bytes received, and whether the request was cancelled.

use std::ffi::c_int;

use farside::raw;

use crate::abi::*;
use crate::argument::{Integer, Out};
use crate::error::{Result, error};

/// The status of a request that received nothing.
pub const EMPTY: raw::Status =
    raw::Status { source: ANY_SOURCE as u32, tag: ANY_TAG, bytes: 0, cancelled: false };
/// The status of a receive from `MPI_PROC_NULL`.
pub const FROM_NOBODY: raw::Status = raw::Status { source: PROC_NULL as u32, ..EMPTY };

/// The bit of the hidden fields that says so. The others count bytes.
const CANCELLED: usize = 1 << 63;

impl Status {
    /// All of it but `MPI_ERROR`.
    pub(crate) fn get(&self) -> raw::Status {
        let hidden = (self.hidden[1] as usize) << 32 | self.hidden[0] as usize;
        let (bytes, cancelled) = (hidden & !CANCELLED, hidden & CANCELLED != 0);
        raw::Status { source: self.source as u32, tag: self.tag, bytes, cancelled }
    }

    #[inline(always)]
    pub(crate) fn set(&mut self, raw::Status { source, tag, bytes, cancelled }: raw::Status) {
        let hidden = bytes | if cancelled { CANCELLED } else { 0 };
        (self.source, self.tag) = (source as c_int, tag);
        self.hidden = [hidden as u32, (hidden >> 32) as u32];
    }
}

/// Fills in a status, unless it is `MPI_STATUS_IGNORE`. As MPI asks, `MPI_ERROR` keeps its value.
pub fn report(status: Option<Out<Status>>, outcome: raw::Status) {
    if let Some(status) = status {
        status.update(|status| status.set(outcome));
    }
}

pub fn report_error(status: Option<Out<Status>>, code: c_int) {
    if let Some(status) = status {
        status.update(|status| status.error = code);
    }
}

pub fn get_count<N: Integer>(status: Status, datatype: Datatype, count: Out<N>) -> Result {
    let (bytes, size) = (status.get().bytes, datatype.definition()?.size());
    count.give(N::or_undefined(if bytes.is_multiple_of(size) {
        bytes / size.max(1)
    } else {
        usize::MAX
    }))
}

pub fn get_elements<N: Integer>(status: Status, datatype: Datatype, count: Out<N>) -> Result {
    let received = datatype.definition()?.prefix(status.get().bytes, |length| length.bytes);
    count.give(N::or_undefined(received.map_or(usize::MAX, |length| length.elements)))
}

pub fn set_elements(status: Out<Status>, datatype: Datatype, count: impl Integer) -> Result {
    let length = datatype.definition()?.prefix(count.count("count")?, |length| length.elements);
    let bytes = length.map(|length| length.bytes).filter(|&bytes| bytes < CANCELLED);
    let bytes = bytes.ok_or_else(|| {
        error!(ERR_COUNT, "no number of copies of the datatype has {count} elements")
    })?;
    status.update(|status| status.set(raw::Status { bytes, ..status.get() }));
    Ok(())
}

pub fn test_cancelled(status: Status, flag: Out<c_int>) -> Result {
    flag.give(status.get().cancelled)
}

pub fn set_cancelled(status: Out<Status>, flag: c_int) -> Result {
    status.update(|status| status.set(raw::Status { cancelled: flag != 0, ..status.get() }));
    Ok(())
}

macro_rules! accessors {
    ($($field:ident: $get:ident $set:ident),+) => {$(
        pub fn $get(status: Status, value: Out<c_int>) -> Result {
            value.give(status.$field)
        }

        pub fn $set(status: Out<Status>, value: c_int) -> Result {
            status.update(|status| status.$field = value);
            Ok(())
        }
    )+};
}

accessors!(source: get_source set_source, tag: get_tag set_tag, error: get_error set_error);
