//! Constructors take any integer type, so C's signed counts and Rust's `usize` both need no cast.

use crate::Error;

/// Any of Rust's integers up to 64 bits. The trait is sealed.
pub trait Integer: Copy + sealed::Sealed {}

mod sealed {
    pub trait Sealed {
        fn widen(self) -> i128;
    }
}

macro_rules! integers {
    ($($rust:ty),*) => {$(
        impl Integer for $rust {}
        impl sealed::Sealed for $rust {
            #[inline]
            fn widen(self) -> i128 {
                self as i128
            }
        }
    )*};
}

integers!(i8, i16, i32, i64, isize, u8, u16, u32, u64, usize);

/// The argument `what`, which may have either sign.
#[inline]
pub(super) fn signed(what: &'static str, value: impl Integer) -> Result<isize, Error> {
    let value = value.widen();
    isize::try_from(value).map_err(|_| super::overflow(|| format!("the {what} {value}")))
}

/// The argument `what`, which must not be negative. The result fits in an `isize`.
#[inline]
pub(super) fn unsigned(what: &'static str, value: impl Integer) -> Result<usize, Error> {
    let value = signed(what, value)?;
    usize::try_from(value).map_err(|_| Error::Negative { what, value: value as i64 })
}

/// Checks that a constructor's lists, given by name and length, are equally long.
pub(super) fn same_length(lists: &[(&str, usize)]) -> Result<(), Error> {
    let (first, expected) = lists[0];
    match lists.iter().find(|(_, len)| *len != expected) {
        Some((name, len)) => Err(Error::Argument(format!(
            "there are {expected} {first} but {len} {name}; give the same number of each"
        ))),
        None => Ok(()),
    }
}
