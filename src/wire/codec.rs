//! How the fields of records become bytes. Every code is written out here, so no value on the wire
//! follows from the order of an enum.

use bytemuck::Pod;
use farside_datatype::{Op, Primitive};
use farside_fabric::shm::cross_memory::Direction;

use super::{FrameKind, Malformed, Note, OpId, SendId, Slot, Step};
use crate::part::gate::{Demand, Mode, Recall};
use crate::part::{LockKind, Reduction, Verb};
use crate::storage::Need;

/// A value that a record can hold.
pub trait Field: Sized {
    type Raw: Pod;
    fn to_raw(self) -> Self::Raw;
    fn from_raw(raw: Self::Raw) -> Option<Self>;
}

/// Writes `value` to the front of `bytes`, and steps past it.
#[inline(always)]
pub fn put<T: Field>(bytes: &mut &mut [u8], value: T) {
    let front =
        bytes.split_off_mut(..size_of::<T::Raw>()).expect("the record has room for its head");
    front.copy_from_slice(bytemuck::bytes_of(&value.to_raw()));
}

/// Takes a value off the front of `bytes`.
#[inline(always)]
pub fn take<T: Field>(bytes: &mut &[u8]) -> Result<T, Malformed> {
    let front = bytes.split_off(..size_of::<T::Raw>()).ok_or(Malformed("cut short"))?;
    T::from_raw(bytemuck::pod_read_unaligned(front)).ok_or(Malformed("a field has no such value"))
}

/// Defines how types convert to their raw forms, and back.
macro_rules! fields {
    ($($type:ty as $raw:ty: |$value:pat_param| $to:expr, |$bits:pat_param| $from:expr;)+) => {$(
        impl Field for $type {
            type Raw = $raw;

            #[inline(always)]
            fn to_raw(self) -> $raw {
                let $value = self;
                $to
            }

            #[inline(always)]
            fn from_raw($bits: $raw) -> Option<Self> {
                $from
            }
        }
    )+};
}

/// Gives each value of a type a code of one byte.
macro_rules! codes {
    ($($type:ty { $($code:literal => $value:path),+ })+) => {
        fields! {$(
            $type as u8:
                |value| match value { $($value => $code,)+ },
                |code| match code { $($code => Some($value),)+ _ => None };
        )+}
    };
}

codes! {
    LockKind { 1 => LockKind::Shared, 2 => LockKind::Exclusive }
    Demand { 1 => Demand::Plain, 2 => Demand::Pressing }
    Mode { 1 => Mode::All, 2 => Mode::Exclusive }
    Recall { 1 => Recall::Lenient, 2 => Recall::Strict }
    Need { 1 => Need::Soon, 2 => Need::Done }
    Direction { 1 => Direction::Write, 2 => Direction::Read }
    Step { 1 => Step::Request, 2 => Step::Reply, 3 => Step::Done }
    FrameKind { 1 => FrameKind::Data, 2 => FrameKind::AwaitedData, 3 => FrameKind::Ack, 4 => FrameKind::Hello, 5 => FrameKind::Welcome }
}

fields! {
    u8 as u8: |number| number, |number| Some(number);
    u16 as u16: |number| number, |number| Some(number);
    u32 as u32: |number| number, |number| Some(number);
    i32 as i32: |number| number, |number| Some(number);
    u64 as u64: |number| number, |number| Some(number);
    usize as usize: |number| number, |number| Some(number);
    isize as isize: |number| number, |number| Some(number);
    bool as u8: |flag| flag.into(), |byte| (byte <= 1).then_some(byte == 1);
    OpId as u32: |OpId(id)| id, |id| Some(OpId(id));
    SendId as u32: |SendId(id)| id, |id| Some(SendId(id));
    Slot as u8: |Slot(slot)| slot, |slot| Some(Slot(slot));
    Option<u32> as u32: |rank| rank.unwrap_or(u32::MAX), |rank| Some((rank != u32::MAX).then_some(rank));
    Option<OpId> as u32: |id| id.map_or(u32::MAX, |OpId(id)| id), |id| Some((id != u32::MAX).then_some(OpId(id)));
    Option<Slot> as u8: |slot| slot.map_or(u8::MAX, |Slot(slot)| slot), |slot| Some((slot != u8::MAX).then_some(Slot(slot)));
    Verb as [u8; 3]:
        |verb| match verb {
            Verb::Put => [1, 0, 0],
            Verb::Get => [2, 0, 0],
            Verb::Accumulate(how) => [3, how.op.code(), how.primitive.code()],
            Verb::GetAccumulate(how) => [4, how.op.code(), how.primitive.code()],
            Verb::CompareSwap => [5, 0, 0],
            Verb::Check => [6, 0, 0],
        },
        |[code, op, primitive]| match code {
            1 => Some(Verb::Put),
            2 => Some(Verb::Get),
            3 => reduction(op, primitive).map(Verb::Accumulate),
            4 => reduction(op, primitive).map(Verb::GetAccumulate),
            5 => Some(Verb::CompareSwap),
            6 => Some(Verb::Check),
            _ => None,
        };
    Note as [u8; 3]:
        |note| match note {
            Note::Want(mode, demand) => [1, mode.to_raw(), demand.to_raw()],
            Note::Return => [2, 0, 0],
            Note::Grant(mode, demand) => [3, mode.to_raw(), demand.to_raw()],
            Note::Recall(recall) => [4, recall.to_raw(), 0],
            Note::Look => [5, 0, 0],
        },
        |[code, first, second]| match code {
            1 => Some(Note::Want(Mode::from_raw(first)?, Demand::from_raw(second)?)),
            2 => Some(Note::Return),
            3 => Some(Note::Grant(Mode::from_raw(first)?, Demand::from_raw(second)?)),
            4 => Recall::from_raw(first).map(Note::Recall),
            5 => Some(Note::Look),
            _ => None,
        };
}

#[inline(always)]
fn reduction(op: u8, primitive: u8) -> Option<Reduction> {
    let (op, primitive) = Op::from_code(op).zip(Primitive::from_code(primitive))?;
    op.fits(primitive).then_some(Reduction { op, primitive })
}

/// The bytes of a head whose fields have so many. Padding keeps long payloads aligned.
#[inline(always)]
pub const fn head_size(fields: usize) -> usize {
    (super::LENGTH + 1 + fields).next_multiple_of(16)
}

/// Defines the enums of records, one for each part that receives them, and [`Record`](super::Record)
/// over them all. Each kind of record is given with its code.
macro_rules! records {
    ($($(#[$about:meta])* $receiver:ident($group:ident) {
        $($(#[$doc:meta])* $code:literal => $kind:ident { $($field:ident: $type:ty),* },)+
    })+) => {
        /// The head of a record, by the part that receives it.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Record {
            $($receiver($group),)+
        }

        impl Record {
            /// Gives `take` the head and the payload of a record, less its length. Each kind has a call
            /// of its own, so once that is inlined, no head is built or matched at run time.
            #[inline(always)]
            fn decode<R>(record: &[u8], mut take: impl FnMut(Self, &[u8]) -> Result<R, Malformed>) -> Result<R, Malformed> {
                match record.first() {
                    $($(Some($code) => {
                        let size = codec::head_size(0 $(+ size_of::<<$type as Field>::Raw>())*);
                        let (head, payload) = record.split_at_checked(size - LENGTH).ok_or(Malformed("cut short"))?;
                        let _fields = &mut &head[1..];
                        take(Self::$receiver($group::$kind { $($field: codec::take(_fields)?),* }), payload)
                    })+)+
                    _ => Err(Malformed("an unknown record")),
                }
            }
        }

        $(
            $(#[$about])*
            #[derive(Clone, Copy, Debug, PartialEq, Eq)]
            pub enum $group {
                $($(#[$doc])* $kind { $($field: $type),* },)+
            }

            impl Head for $group {
                #[inline(always)]
                fn size(&self) -> usize {
                    codec::head_size(match self {
                        $(Self::$kind { .. } => 0 $(+ size_of::<<$type as Field>::Raw>())*,)+
                    })
                }

                #[inline(always)]
                fn write_fields(self, mut bytes: &mut [u8]) {
                    match self {
                        $(Self::$kind { $($field),* } => {
                            codec::put::<u8>(&mut bytes, $code);
                            $(codec::put(&mut bytes, $field);)*
                        })+
                    }
                }
            }
        )+
    };
}

pub(super) use records;
