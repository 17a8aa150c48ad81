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

impl Status {
    /// All of it but `MPI_ERROR`.
    pub(crate) fn get(&self) -> raw::Status {
        let (source, cancelled) = (self.source as u32, self.cancelled != 0);
        raw::Status { source, tag: self.tag, bytes: self.bytes(), cancelled }
    }

    #[inline(always)]
    pub(crate) fn set(&mut self, raw::Status { source, tag, bytes, cancelled }: raw::Status) {
        (self.source, self.tag, self.cancelled) = (source as c_int, tag, cancelled.into());
        self.set_bytes(bytes);
    }

    fn bytes(&self) -> usize {
        (self.bytes[1] as usize) << 32 | self.bytes[0] as usize
    }

    fn set_bytes(&mut self, bytes: usize) {
        self.bytes = [bytes as u32, (bytes >> 32) as u32];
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
    let (bytes, size) = (status.bytes(), datatype.definition()?.size());
    count.give(N::or_undefined(if bytes.is_multiple_of(size) {
        bytes / size.max(1)
    } else {
        usize::MAX
    }))
}

pub fn get_elements<N: Integer>(status: Status, datatype: Datatype, count: Out<N>) -> Result {
    let received = datatype.definition()?.prefix(status.bytes(), |length| length.bytes);
    count.give(N::or_undefined(received.map_or(usize::MAX, |length| length.elements)))
}

pub fn set_elements(status: Out<Status>, datatype: Datatype, count: impl Integer) -> Result {
    let length = datatype.definition()?.prefix(count.count("count")?, |length| length.elements);
    let length = length.ok_or_else(|| {
        error!(ERR_COUNT, "no number of copies of the datatype has {count} elements")
    })?;
    status.update(|status| status.set_bytes(length.bytes));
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

accessors!(source: get_source set_source, tag: get_tag set_tag, error: get_error set_error, cancelled: test_cancelled set_cancelled);
