//! Every one-sided operation in every form, as data.
#![allow(unsafe_code)]

use farside::raw::{Buffer, Request, Target, Window};
use farside::{Op, Primitive, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verb {
    Put,
    Get,
    Accumulate,
    GetAccumulate,
    FetchAndOp,
    CompareAndSwap,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Form {
    Plain,
    Request,
    Notified,
}

/// Each verb with each of its forms.
pub const CALLS: [(Verb, Form); 12] = [
    (Verb::Put, Form::Plain),
    (Verb::Put, Form::Request),
    (Verb::Put, Form::Notified),
    (Verb::Get, Form::Plain),
    (Verb::Get, Form::Request),
    (Verb::Get, Form::Notified),
    (Verb::Accumulate, Form::Plain),
    (Verb::Accumulate, Form::Request),
    (Verb::GetAccumulate, Form::Plain),
    (Verb::GetAccumulate, Form::Request),
    (Verb::FetchAndOp, Form::Plain),
    (Verb::CompareAndSwap, Form::Plain),
];

impl Verb {
    pub fn is_atomic(self) -> bool {
        !matches!(self, Self::Put | Self::Get)
    }

    pub fn fetches(self) -> bool {
        !matches!(self, Self::Put | Self::Accumulate)
    }

    /// Whether it takes one element, and no datatype.
    pub fn is_single(self) -> bool {
        matches!(self, Self::FetchAndOp | Self::CompareAndSwap)
    }

    /// Whether it can do `op` on `primitive`. Each verb that takes no operation has one that it is like.
    pub fn takes(self, op: Op, primitive: Primitive) -> bool {
        match self {
            Self::Put => op == Op::Replace,
            Self::Get => op == Op::NoOp,
            Self::Accumulate => op != Op::NoOp && op.fits(primitive),
            Self::GetAccumulate | Self::FetchAndOp => op.fits(primitive),
            Self::CompareAndSwap => op == Op::Replace && primitive.can_compare_and_swap(),
        }
    }
}

/// The arguments of any operation. Each verb ignores those that it does not have.
#[derive(Clone, Copy)]
pub struct Call<'a> {
    pub verb: Verb,
    pub form: Form,
    pub op: Op,
    pub counter: u32,
    /// For compare-and-swap: the new value, and then the one to compare with.
    pub source: Buffer<'a>,
    pub result: Buffer<'a>,
    pub target: Target<'a>,
}

impl<'a> Call<'a> {
    /// The plain form, with one buffer as both source and result, and sum as the operation.
    pub fn new(verb: Verb, buffer: Buffer<'a>, target: Target<'a>) -> Self {
        Self {
            verb,
            form: Form::Plain,
            op: Op::Sum,
            counter: 0,
            source: buffer,
            result: buffer,
            target,
        }
    }

    /// Starts a plain operation that must be accepted.
    #[track_caller]
    pub fn start(self, window: &Window) {
        self.issue(window).unwrap();
    }

    /// Starts the operation. The suite keeps every buffer until its operation has completed.
    pub fn issue(self, window: &Window) -> Result<Option<Request>> {
        use {Form::*, Verb::*};
        let Self { op, counter, source, result, target, .. } = self;
        let (rank, at) = (target.rank, target.displacement);
        let primitive = || target.layout.primitive().unwrap();
        // SAFETY: the buffers lie in a `Memory` that the case holds until the epoch ends.
        unsafe {
            match (self.verb, self.form) {
                (Put, Request) => return window.rput(source, target).map(Some),
                (Get, Request) => return window.rget(result, target).map(Some),
                (Accumulate, Request) => return window.raccumulate(source, target, op).map(Some),
                (GetAccumulate, Request) => {
                    return window.rget_accumulate(source, result, target, op).map(Some);
                }
                (Put, Notified) => window.put_notify(source, target, counter),
                (Get, Notified) => window.get_notify(result, target, counter),
                (Put, _) => window.put(source, target),
                (Get, _) => window.get(result, target),
                (Accumulate, _) => window.accumulate(source, target, op),
                (GetAccumulate, _) => window.get_accumulate(source, result, target, op),
                (FetchAndOp, _) => {
                    window.fetch_and_op(source.base, result.base, primitive(), rank, at, op)
                }
                (CompareAndSwap, _) => {
                    let compare = source.base.wrapping_add(primitive().size());
                    window.compare_and_swap(
                        source.base,
                        compare,
                        result.base,
                        primitive(),
                        rank,
                        at,
                    )
                }
            }
        }
        .map(|()| None)
    }
}
