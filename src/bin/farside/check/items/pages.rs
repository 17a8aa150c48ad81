//! A buffer, and the ways in which a program puts other pages at its address.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::io::{self, PipeWriter};
use std::os::fd::AsRawFd;
use std::ptr::null_mut;

use anyhow::{Context, Result, ensure};
use farside::raw::Runtime;
use libc::{MAP_FIXED, MAP_FIXED_NOREPLACE, MREMAP_FIXED, MREMAP_MAYMOVE};

use crate::check::pair::{MIB, WORD};

const BYTES: usize = MIB * WORD;
/// Above this, glibc always maps a block by itself, and unmaps it with a call that no hook sees.
const MAPPED_BY_MALLOC: usize = 33 << 20;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Change {
    Munmap,
    MapOver,
    MremapAway,
    MremapOnto,
    Madvise,
    Brk,
    Fork,
    Free,
    FreeMem,
}

impl Change {
    pub const ALL: [(Self, &str); 9] = [
        (Self::Munmap, "munmap and mmap"),
        (Self::MapOver, "mmap over its middle"),
        (Self::MremapAway, "mremap away from it"),
        (Self::MremapOnto, "mremap onto it"),
        (Self::Madvise, "madvise on its middle"),
        (Self::Brk, "brk"),
        (Self::Fork, "fork"),
        (Self::Free, "free and malloc"),
        (Self::FreeMem, "free_mem and alloc_mem"),
    ];
}

/// One mebibyte. It calls the C library as a program would.
pub struct Pages<'a> {
    runtime: &'a Runtime,
    change: Change,
    base: *mut c_void,
    /// The process of the last fork, which lives until this pipe is closed.
    child: Option<(libc::pid_t, PipeWriter)>,
}

impl<'a> Pages<'a> {
    pub fn new(runtime: &'a Runtime, change: Change) -> Result<Self> {
        let base = match change {
            Change::Brk => grow_heap()?,
            // SAFETY: any size may be asked for.
            Change::Free => unsafe { libc::malloc(MAPPED_BY_MALLOC) },
            Change::FreeMem => runtime.alloc_mem(BYTES)?.cast(),
            // SAFETY: the kernel chooses the place.
            _ => unsafe { map(null_mut(), BYTES, 0)? },
        };
        ensure!(!base.is_null(), "malloc has no memory");
        Ok(Self { runtime, change, base, child: None })
    }

    pub fn words(&mut self) -> &mut [u64] {
        // SAFETY: the bytes are mapped, aligned and this buffer's own.
        unsafe { std::slice::from_raw_parts_mut(self.base.cast(), MIB) }
    }

    /// Makes the change, and returns whether the buffer has kept its address, without which it
    /// proves nothing. The contents are lost.
    pub fn renew(&mut self) -> Result<bool> {
        let (old, middle) = (self.base, self.base.wrapping_byte_add(BYTES / 4));
        // SAFETY: every range is this buffer's own or has just been mapped, and no slice of it lives.
        unsafe {
            match self.change {
                Change::Munmap | Change::MremapAway => {
                    let gone = match self.change {
                        Change::Munmap => old,
                        _ => remap(old, map(null_mut(), BYTES, 0)?)?,
                    };
                    succeeded(libc::munmap(gone, BYTES), "munmap")?;
                    // Another thread may have been given the place.
                    let again = map(old, BYTES, MAP_FIXED_NOREPLACE);
                    self.base = again.or_else(|_| map(null_mut(), BYTES, 0))?;
                }
                Change::MapOver => drop(map(middle, BYTES / 2, MAP_FIXED)?),
                Change::MremapOnto => drop(remap(map(null_mut(), BYTES, 0)?, old)?),
                Change::Madvise => {
                    succeeded(libc::madvise(middle, BYTES / 2, libc::MADV_DONTNEED), "madvise")?;
                }
                Change::Fork => self.fork()?,
                Change::Brk | Change::Free | Change::FreeMem => {
                    self.release()?;
                    self.base = Self::new(self.runtime, self.change)?.base;
                }
            }
        }
        Ok(self.base == old)
    }

    /// While the child lives, the parent's next write to a page may give it a copy.
    fn fork(&mut self) -> Result<()> {
        self.end_child();
        let (reader, writer) = io::pipe()?;
        // SAFETY: the child makes only calls that are allowed after a fork, on descriptors that it has.
        let pid = unsafe {
            let pid = libc::fork();
            if pid == 0 {
                libc::close(writer.as_raw_fd());
                libc::read(reader.as_raw_fd(), [0_u8].as_mut_ptr().cast(), 1);
                libc::_exit(0);
            }
            pid
        };
        succeeded(pid, "fork")?;
        self.child = Some((pid, writer));
        Ok(())
    }

    fn end_child(&mut self) {
        if let Some((pid, writer)) = self.child.take() {
            drop(writer);
            // SAFETY: no status is asked for.
            unsafe { libc::waitpid(pid, null_mut(), 0) };
        }
    }

    pub fn free(mut self) -> Result<()> {
        self.end_child();
        // SAFETY: the buffer ends here.
        unsafe { self.release() }
    }

    /// # Safety
    /// `base` is not used again.
    unsafe fn release(&mut self) -> Result<()> {
        // SAFETY: each call undoes the one that `new` made.
        unsafe {
            match self.change {
                // Once malloc has grown the heap past the buffer, it has to stay.
                Change::Brk if libc::sbrk(0) != self.base.wrapping_byte_add(BYTES) => {}
                Change::Brk => succeeded(libc::brk(self.base), "brk")?,
                Change::Free => libc::free(self.base),
                Change::FreeMem => self.runtime.free_mem(self.base.cast())?,
                _ => succeeded(libc::munmap(self.base, BYTES), "munmap")?,
            }
        }
        Ok(())
    }
}

/// Takes whole pages from the top of the heap. malloc allows for others who do that.
fn grow_heap() -> Result<*mut c_void> {
    // SAFETY: the heap only grows.
    let (padding, old) = unsafe {
        let padding = libc::sbrk(0).align_offset(rustix::param::page_size());
        (padding, libc::sbrk((padding + BYTES) as isize))
    };
    Ok(mapped(old, "sbrk")?.wrapping_byte_add(padding))
}

/// # Safety
/// With `MAP_FIXED`, what is at `address` may be replaced.
unsafe fn map(address: *mut c_void, bytes: usize, flags: i32) -> Result<*mut c_void> {
    let (access, kind) = (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANON);
    // SAFETY: as the caller promises.
    mapped(unsafe { libc::mmap(address, bytes, access, kind | flags, -1, 0) }, "mmap")
}

/// # Safety
/// Both are mappings of [`BYTES`]. The first may be moved, and the second replaced.
unsafe fn remap(from: *mut c_void, to: *mut c_void) -> Result<*mut c_void> {
    // SAFETY: as the caller promises.
    mapped(unsafe { libc::mremap(from, BYTES, BYTES, MREMAP_MAYMOVE | MREMAP_FIXED, to) }, "mremap")
}

fn mapped(address: *mut c_void, call: &'static str) -> Result<*mut c_void> {
    succeeded(-i32::from(address == libc::MAP_FAILED), call).map(|()| address)
}

fn succeeded(status: i32, call: &'static str) -> Result<()> {
    if status < 0 { Err(io::Error::last_os_error()).context(call) } else { Ok(()) }
}
