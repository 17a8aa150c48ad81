//! A contiguous copy of an array section, for a call that cannot take the section's layout.
//!
//! Only what the call has changed goes back. The program may be using the rest of the section meanwhile.

use std::sync::Mutex;

use farside::Layout;
use farside::raw::{self, Buffer, Cursor};

use crate::abi::*;
use crate::argument::Out;
use crate::request::staged::{self, Staging};
use crate::{environment, lock};

pub struct Stage {
    section: *mut u8,
    layout: Layout,
    /// Whether the call writes all of the copy if it writes any.
    is_dense: bool,
    /// It is of `u128`, to be aligned for any element.
    copy: *mut [u128],
    /// What the section held when the operation started. It is empty while there is none.
    original: Mutex<Vec<u8>>,
}

// SAFETY: both pointers are followed only under the lock, or by the operation between two such times.
unsafe impl Send for Stage {}
// SAFETY: as above.
unsafe impl Sync for Stage {}

fn with_room<T>(count: usize) -> Vec<T> {
    let mut room = Vec::new();
    if room.try_reserve_exact(count).is_err() {
        let bytes = count * size_of::<T>();
        environment::fail(
            ERR_NO_MEM,
            &format!("no memory to copy an array section of {bytes} bytes"),
        );
    }
    room
}

impl Stage {
    /// # Safety
    /// `layout` at `section` is a buffer of the call, and of the request that the stage may be left with.
    pub unsafe fn new(section: *mut u8, layout: Layout, is_dense: bool) -> Self {
        let (mut copy, original) =
            (with_room(layout.size() / 16 + 1), with_room(layout.size()).into());
        copy.resize(layout.size() / 16 + 1, 0);
        let stage = Self { section, layout, is_dense, copy: Box::into_raw(copy.into()), original };
        stage.copy_in();
        stage
    }

    pub fn address(&self) -> *mut u8 {
        self.copy.cast()
    }

    fn buffer(&self) -> Buffer<'_> {
        Buffer::new(self.section, 1, &self.layout)
    }
}

impl Staging for Stage {
    fn copy_in(&self) {
        let (mut original, size) = (lock(&self.original), self.layout.size());
        original.clear();
        // SAFETY: the constructor's condition; the copy has `size` bytes, and no operation is using it.
        original.extend_from_slice(unsafe {
            raw::pack(self.buffer(), 0, self.address(), size);
            std::slice::from_raw_parts(self.address(), size)
        });
    }

    fn copy_out(&self) {
        let mut original = lock(&self.original);
        // SAFETY: the original is no longer than the copy, with which the operation has finished.
        let copy = unsafe { std::slice::from_raw_parts(self.address(), original.len()) };
        if *copy == **original {
        } else if self.is_dense {
            // SAFETY: the constructor's condition, and the call has written to this buffer.
            unsafe { raw::unpack(self.buffer(), 0, copy.as_ptr(), copy.len()) };
        } else {
            let (mut cursor, mut bytes) =
                (Cursor::new(&self.layout, 1), copy.iter().zip(&*original));
            while let Some((start, len)) = cursor.next_block(usize::MAX) {
                let places = (start..start + len as isize).zip(&mut bytes);
                for (offset, (&byte, _)) in places.filter(|(_, (new, old))| new != old) {
                    // SAFETY: the constructor's condition, and the call has written to this byte.
                    unsafe { self.section.offset(offset).write(byte) };
                }
            }
        }
        original.clear();
    }
}

impl Drop for Stage {
    fn drop(&mut self) {
        // SAFETY: the constructor made it from a box.
        drop(unsafe { Box::from_raw(self.copy) });
    }
}

/// Ends the call that used `stage`. If it has made a `request`, that takes the stage over.
#[unsafe(no_mangle)]
unsafe extern "C" fn farside_fortran_unstage(stage: Box<Stage>, request: *mut Request) {
    // SAFETY: the Fortran library passes null or its own variable, which is 0 if the call has failed.
    match unsafe { Out::optional(request) }.filter(|request| request.get().bits() != 0) {
        Some(request) => staged::attach(request, stage),
        None => stage.copy_out(),
    }
}
