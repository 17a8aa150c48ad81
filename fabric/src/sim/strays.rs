//! The writes that have failed and may still land.
//!
//! One that lands after a later write is found only by luck. So it is a violation to write the same
//! bytes at all while it could.

use std::ops::Range;

use super::port::{Action, Request};

struct Stray {
    origin: u64,
    target: u64,
    connection: u32,
    addresses: Range<usize>,
}

#[derive(Default)]
pub(super) struct Strays(Vec<Stray>);

impl Strays {
    /// Adds `request` if it is a write. Its region is at `base` in the memory of the rail `target`.
    pub fn add(&mut self, request: &Request, target: u64, base: usize) {
        let (origin, connection) = (request.origin.id, request.connection);
        let stray = |addresses| Stray { origin, target, connection, addresses };
        self.0.extend(written(request, base).map(stray));
    }

    pub fn could_undo(&self, request: &Request, base: usize) -> bool {
        written(request, base).is_some_and(|new| {
            self.0.iter().any(|it| it.addresses.start < new.end && new.start < it.addresses.end)
        })
    }

    pub fn shut_out(&mut self, origin: u64, target: u64, before: u32) {
        self.0.retain(|it| (it.origin, it.target) != (origin, target) || it.connection >= before);
    }

    pub fn close(&mut self, rail: u64) {
        self.0.retain(|it| it.origin != rail && it.target != rail);
    }
}

fn written(request: &Request, base: usize) -> Option<Range<usize>> {
    let Action::Write(data) = &request.action else { return None };
    Some(base + request.offset..base + request.offset + data.len())
}
