//! The datatypes of Rust's own types. Nothing here is trusted: a buffer is checked against its layout.

use bytemuck::Pod;

use crate::{Datatype, Element, Primitive};

/// A type that knows its datatype: a number, or a struct with `#[derive(Record)]`.
///
/// A reference to one record is a buffer, as a slice of them is. Records whose numbers all have one
/// type are reduced and accumulated number by number.
///
/// A record is [`Pod`], so it has no padding, and moves as one block. If the compiler finds some,
/// fill it with a field.
#[diagnostic::on_unimplemented(note = "a struct needs `#[derive(Pod, Zeroable, Record)]`")]
pub trait Record: Pod {
    /// The primitive of all its numbers, if they have only one.
    #[doc(hidden)]
    const UNIFORM: Option<Primitive> = None;

    /// The datatype of one value, whose extent is the type's size.
    fn datatype() -> Datatype;
}

impl<T: Element> Record for T {
    const UNIFORM: Option<Primitive> = Some(T::PRIMITIVE);

    fn datatype() -> Datatype {
        Datatype::of(T::PRIMITIVE)
    }
}

/// A record, or an array of members. Were arrays records, `&[1, 2]` could be one element or two.
#[doc(hidden)]
#[diagnostic::on_unimplemented(
    message = "`{Self}` is neither a `Record` nor an array of them",
    note = "a struct needs `#[derive(Pod, Zeroable, Record)]`"
)]
pub trait Member: Pod {
    /// As [`Record::UNIFORM`].
    const ELEMENTS: Option<Primitive>;

    fn member_type() -> Datatype;
}

impl<T: Record> Member for T {
    const ELEMENTS: Option<Primitive> = T::UNIFORM;

    fn member_type() -> Datatype {
        T::datatype()
    }
}

impl<T: Member, const N: usize> Member for [T; N] {
    const ELEMENTS: Option<Primitive> = T::ELEMENTS;

    fn member_type() -> Datatype {
        Datatype::contiguous(N, &T::member_type()).expect("an array fits in memory")
    }
}

/// The [`Datatype`] of some fields of a struct, in the order given. Its extent is the struct's size, so `count`
/// copies are those fields of `count` structs.
///
/// A field may be nested, as in `Body { position.x }`. Its type is a [`Record`], or an array of them.
#[macro_export]
macro_rules! fields {
    ($record:ty { $($($field:tt).+),+ $(,)? }) => {
        $crate::fields_of::<$record>(
            &[$(::core::mem::offset_of!($record, $($field).+)),+],
            &[$($crate::type_of_field(|record: &$record| record.$($field).+)),+],
        )
    };
}

/// The one primitive of all `members`, if there is one.
#[doc(hidden)]
pub const fn uniform(members: &[Option<Primitive>]) -> Option<Primitive> {
    match *members {
        [only] => only,
        [Some(first), ref rest @ ..] => match uniform(rest) {
            Some(other) if other.code() == first.code() => Some(first),
            _ => None,
        },
        _ => None,
    }
}

/// The datatype of the field that `select` reads.
#[doc(hidden)]
pub fn type_of_field<S, F: Member>(_select: fn(&S) -> F) -> Datatype {
    F::member_type()
}

/// The fields with these `offsets` and `types`, in each of an array of `S`.
#[doc(hidden)]
pub fn fields_of<S>(offsets: &[usize], types: &[Datatype]) -> Datatype {
    Datatype::structure(&vec![1; types.len()], offsets, types)
        .and_then(|fields| Datatype::resized(0, size_of::<S>(), &fields))
        .expect("the fields of a struct fit in memory")
}
