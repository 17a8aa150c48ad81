//! Operations that have passed the checks of their origin.

use super::{Place, Verb};
use crate::memory::{HostBlock, ValidBuffer};

/// An operation of any size and shape.
#[derive(Clone, Copy)]
pub struct Transfer<'a> {
    pub verb: Verb,
    /// What is sent, and what is fetched into. Either may be empty.
    pub source: ValidBuffer<'a>,
    pub sink: ValidBuffer<'a>,
    /// It is in bounds, unless the window is dynamic: then the target checks it.
    pub place: Place<'a>,
    /// The packed bytes of the target that it reads or writes.
    pub len: usize,
    /// The counter to raise at the target afterwards.
    pub notify: Option<u32>,
    pub wants_request: bool,
}

impl<'a> Transfer<'a> {
    /// The transfer that has a dynamic window check all of `place`, of `len` bytes.
    pub fn check(place: Place<'a>, len: usize) -> Self {
        let (source, sink) = (ValidBuffer::empty(), ValidBuffer::empty());
        Self { verb: Verb::Check, source, sink, place, len, notify: None, wants_request: false }
    }

    /// The origin's buffer of a put or a get.
    #[inline]
    pub fn local(&self) -> ValidBuffer<'a> {
        if self.verb == Verb::Get { self.sink } else { self.source }
    }
}

/// An operation on one block of at least a byte, whose buffers the CPU can touch. Its bounds are
/// still to be checked.
#[derive(Clone, Copy)]
pub struct SmallOp {
    pub verb: Verb,
    pub source: HostBlock,
    pub sink: HostBlock,
    pub displacement: isize,
    pub len: usize,
}

impl SmallOp {
    /// The same operation, once it is known to be in bounds at `offset`.
    #[inline]
    pub fn at(self, offset: usize) -> Transfer<'static> {
        let Self { verb, source, sink, len, .. } = self;
        let (source, sink, place) = (source.into(), sink.into(), Place::bytes(offset, len));
        Transfer { verb, source, sink, place, len, notify: None, wants_request: false }
    }
}
