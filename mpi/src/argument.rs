//! C's arguments as Rust values: pointers checked for null, and integers checked for range.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_char, c_int};
use std::fmt::Display;
use std::ptr::NonNull;

use crate::abi::*;
use crate::error::{Error, Result, ensure, error};

/// A variable of the program that the call writes, and perhaps reads first.
///
/// It is not a reference, because it may be uninitialised, and two may be the same variable.
#[derive(Clone, Copy)]
pub struct Out<T>(NonNull<T>);

impl<T: Copy> Out<T> {
    /// # Safety
    /// `pointer` is not [given](is_given), or points at a `T` for as long as the result lives.
    #[inline]
    pub unsafe fn optional(pointer: *mut T) -> Option<Self> {
        NonNull::new(pointer).filter(|_| is_given(pointer)).map(Self)
    }

    /// # Safety
    /// As for [`Out::optional`].
    #[inline]
    pub unsafe fn new(pointer: *mut T, name: &str) -> Result<Self> {
        // SAFETY: the same condition.
        unsafe { Self::optional(pointer) }.ok_or_else(|| null(name))
    }

    #[inline]
    pub fn get(self) -> T {
        // SAFETY: the constructors' condition.
        unsafe { self.0.read() }
    }

    #[inline]
    pub fn set(self, value: T) {
        // SAFETY: the constructors' condition.
        unsafe { self.0.write(value) }
    }

    /// Sets the variable as the last step of a call.
    #[inline]
    pub fn give(self, value: impl Into<T>) -> Result {
        self.set(value.into());
        Ok(())
    }

    /// Changes the variable in place.
    pub fn update<R>(self, change: impl FnOnce(&mut T) -> R) -> R {
        // SAFETY: the constructors' condition; no other reference exists while `change` runs.
        change(unsafe { &mut *self.0.as_ptr() })
    }
}

impl Out<c_char> {
    /// Writes as much of `text` as fits, with a terminator. Returns the length written.
    ///
    /// # Safety
    /// The variable is an array of at least `capacity` characters.
    pub unsafe fn set_string(self, text: &[u8], capacity: c_int) -> c_int {
        if capacity <= 0 {
            return 0;
        }
        let length = text.len().min(capacity as usize - 1);
        // SAFETY: `length` is less than the capacity, and `text` is the library's own memory.
        unsafe {
            self.0.as_ptr().copy_from_nonoverlapping(text.as_ptr().cast(), length);
            self.0.add(length).write(0);
        }
        length as c_int
    }
}

/// Whether `pointer` is neither null nor `MPI_STATUS_IGNORE`.
#[inline(always)]
pub fn is_given<T>(pointer: *const T) -> bool {
    pointer.addr() > STATUS_IGNORE.addr()
}

#[cold]
pub fn null(name: &str) -> Error {
    error!(ERR_ARG, "{name} is a null pointer")
}

/// # Safety
/// `pointer` is null or a C string that outlives `'a`.
pub unsafe fn string<'a>(pointer: *const c_char, name: &str) -> Result<&'a CStr> {
    // SAFETY: it is not null, so it is a string.
    (!pointer.is_null()).then(|| unsafe { CStr::from_ptr(pointer) }).ok_or_else(|| null(name))
}

/// # Safety
/// `pointer` is not [given](is_given), or points at a `T`.
pub unsafe fn value<T: Copy>(pointer: *const T, name: &str) -> Result<T> {
    // SAFETY: the condition above.
    Ok(unsafe { Out::new(pointer.cast_mut(), name) }?.get())
}

/// # Safety
/// `pointer` is null or points at `length` values that stay unchanged for `'a`.
pub unsafe fn array<'a, T>(pointer: *const T, length: usize, name: &str) -> Result<&'a [T]> {
    match length {
        0 => Ok(&[]),
        _ if pointer.is_null() => Err(null(name)),
        // SAFETY: the condition above.
        _ => Ok(unsafe { std::slice::from_raw_parts(pointer, length) }),
    }
}

/// # Safety
/// `pointer` is null or points at `length` values that nothing else uses for `'a`.
pub unsafe fn array_mut<'a, T>(pointer: *mut T, length: usize, name: &str) -> Result<&'a mut [T]> {
    match length {
        0 => Ok(&mut []),
        _ if pointer.is_null() => Err(null(name)),
        // SAFETY: the condition above.
        _ => Ok(unsafe { std::slice::from_raw_parts_mut(pointer, length) }),
    }
}

pub fn check_room<T>(pointer: *mut T, capacity: impl Integer, needed: usize, name: &str) -> Result {
    ensure!(
        capacity.wide() >= needed as Count,
        ERR_ARG,
        "{name} has room for {capacity} values, but {needed} are needed"
    );
    if needed > 0 && pointer.is_null() { Err(null(name)) } else { Ok(()) }
}

/// Writes `values` to the start of an array of the program.
///
/// # Safety
/// `pointer` is null or has room for `capacity` values.
pub unsafe fn fill<T: Copy>(
    pointer: *mut T,
    capacity: impl Integer,
    values: &[T],
    name: &str,
) -> Result {
    let needed = values.len();
    check_room(pointer, capacity, needed, name)?;
    if needed > 0 {
        // SAFETY: the array has room, as just checked.
        unsafe { pointer.copy_from(values.as_ptr(), needed) };
    }
    Ok(())
}

/// `int`, `MPI_Aint` or `MPI_Count`: what the plain and large-count forms of a function differ in.
pub trait Integer: Copy + Display + TryFrom<Count> + From<i16> + Send + Sync + 'static {
    fn wide(self) -> Count;

    /// Its value if that is small. A negative one is huge here, or none.
    fn unsigned(self) -> Option<u32>;

    /// `value`, or `MPI_UNDEFINED` if it does not fit.
    fn or_undefined(value: usize) -> Self {
        Count::try_from(value)
            .ok()
            .and_then(|value| value.try_into().ok())
            .unwrap_or((UNDEFINED as i16).into())
    }

    fn exactly(value: usize, name: &str) -> Result<Self> {
        let fitting = Count::try_from(value).ok().and_then(|value| value.try_into().ok());
        fitting.ok_or_else(|| {
            error!(
                ERR_VALUE_TOO_LARGE,
                "{name} is {value}, which needs the _c form of this function"
            )
        })
    }

    /// The value, unless it is negative: then an error of `class`.
    #[inline(always)]
    fn natural(self, class: c_int, name: &str) -> Result<usize> {
        usize::try_from(self.wide()).map_err(|_| negative(class, name, self.wide()))
    }

    #[inline(always)]
    fn count(self, name: &str) -> Result<usize> {
        self.natural(ERR_COUNT, name)
    }
}

#[cold]
#[inline(never)]
fn negative(class: c_int, name: &str, value: Count) -> Error {
    Error::new(class, format_args!("{name} is {value}, but cannot be negative"))
}

macro_rules! integers {
    ($($integer:ty)+) => {$(
        impl Integer for $integer {
            #[inline(always)]
            fn wide(self) -> Count {
                self as Count
            }

            #[inline(always)]
            fn unsigned(self) -> Option<u32> {
                self.cast_unsigned().try_into().ok()
            }
        }
    )+};
}

integers!(c_int Aint Count);

/// A rank, or `None` for `MPI_PROC_NULL`. The layer below checks it against the size of the group.
#[inline(always)]
pub fn peer(rank: c_int) -> Result<Option<u32>> {
    match rank {
        0.. => Ok(Some(rank as u32)),
        PROC_NULL => Ok(None),
        _ => Err(negative(ERR_RANK, "the rank", rank.into())),
    }
}
