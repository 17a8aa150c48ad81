//! The kernel's reports of `munmap`, `mmap` over a mapping, `mremap`, `madvise` and `brk`.
//!
//! They come through a `userfaultfd`. Mappings are registered for write protection, and no page is
//! ever protected, so nothing faults.
#![allow(unsafe_code)]

use std::io;
use std::ops::Range;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};

use linux_raw_sys::general::{
    UFFD_API, UFFD_FEATURE_EVENT_REMAP, UFFD_FEATURE_EVENT_REMOVE, UFFD_FEATURE_EVENT_UNMAP,
    UFFD_USER_MODE_ONLY, uffdio_api, uffdio_continue, uffdio_range, uffdio_register,
    uffdio_writeprotect,
};
use linux_raw_sys::ioctl::{UFFDIO_API, UFFDIO_CONTINUE, UFFDIO_REGISTER, UFFDIO_WRITEPROTECT};
use rustix::param::page_size;
use rustix::process::{Pid, getpid};

use super::reader::Reader;
use crate::pages::Pages;
use crate::stdio;

const UFFDIO_REGISTER_MODE_WP: u64 = 2;

/// What the kernel says about some addresses. Of several, the greatest tells.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum State {
    Watched,
    /// Not all of them are, or no longer: `shmat` replaces a mapping without a report.
    Unwatched,
    /// A change has begun whose report is unread. Another thread may have its addresses already.
    Changing,
}

/// All watching ends when it is dropped.
pub struct Kernel {
    /// The reader owns it.
    reports: RawFd,
    /// With a watched page that is never touched.
    reader: Option<(Reader, Pages)>,
    page: Range<usize>,
    /// Whether [`is_in_one_mapping`](Self::is_in_one_mapping) tells watched memory from other.
    has_quick_check: bool,
    process: Pid,
}

impl Drop for Kernel {
    fn drop(&mut self) {
        match self.reader.take() {
            Some((reader, page)) if getpid() == self.process => reader.stop(|| drop(page)),
            // A forked child has neither.
            reader => std::mem::forget(reader),
        }
    }
}

impl Kernel {
    pub fn start() -> io::Result<Self> {
        stdio::occupy_closed();
        // It is unmapped only after the descriptor has closed, or has a reader.
        let page = Pages::new(page_size())?;
        let flags = libc::O_CLOEXEC | libc::O_NONBLOCK;
        // Since Linux 5.11, that flag spares the need for a privilege. Before, it is unknown.
        let reports = open(flags | UFFD_USER_MODE_ONLY as i32).or_else(|_| open(flags))?;
        let mut kernel = Self {
            reports: reports.as_raw_fd(),
            reader: None,
            page: page.addresses(),
            has_quick_check: false,
            process: getpid(),
        };
        let events =
            UFFD_FEATURE_EVENT_UNMAP | UFFD_FEATURE_EVENT_REMOVE | UFFD_FEATURE_EVENT_REMAP;
        let api = uffdio_api { api: UFFD_API.into(), features: events.into(), ioctls: 0 };
        // SAFETY: the argument is that of the request.
        unsafe { kernel.request(UFFDIO_API, api) }?;
        let before = kernel.is_in_one_mapping(kernel.page.clone());
        kernel.register(kernel.page.clone())?;
        kernel.unprotect(kernel.page.clone())?;
        kernel.has_quick_check = !before && kernel.is_in_one_mapping(kernel.page.clone());
        kernel.reader = Some((Reader::start(reports)?, page));
        Ok(kernel)
    }

    /// Returns whether the changes to these whole mappings will be reported.
    pub fn watch(&self, bytes: Range<usize>) -> bool {
        self.register(bytes.clone())
            .inspect_err(|cause| tracing::debug!(%cause, "{bytes:x?} cannot be watched"))
            .is_ok()
    }

    /// The state of `bytes`, which are anonymous memory. Without them, only whether anything is changing.
    /// To an older kernel, such as 6.1, bytes in more than one mapping are unwatched.
    pub fn state(&self, bytes: Option<Range<usize>>) -> State {
        let Range { start, end } = bytes.unwrap_or_else(|| self.page.clone());
        let pages = start - start % page_size()..end.next_multiple_of(page_size());
        if self.has_quick_check && self.is_in_one_mapping(pages.clone()) {
            return State::Watched;
        }
        match self.unprotect(pages) {
            Ok(()) => State::Watched,
            Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => State::Changing,
            Err(_) => State::Unwatched,
        }
    }

    /// Whether anonymous `pages` lie in one watched mapping, and nothing is changing. The kernel checks
    /// both before it finds that this request is not for such memory, and it visits no page.
    fn is_in_one_mapping(&self, pages: Range<usize>) -> bool {
        let request = uffdio_continue { range: range(pages), mode: 0, mapped: 0 };
        // SAFETY: the argument is that of the request.
        let outcome = unsafe { self.request(UFFDIO_CONTINUE, request) };
        outcome.is_err_and(|cause| cause.raw_os_error() == Some(libc::EINVAL))
    }

    fn register(&self, bytes: Range<usize>) -> io::Result<()> {
        let request =
            uffdio_register { range: range(bytes), mode: UFFDIO_REGISTER_MODE_WP, ioctls: 0 };
        // SAFETY: the argument is that of the request.
        unsafe { self.request(UFFDIO_REGISTER, request) }
    }

    /// It has no effect, and the kernel refuses it during a change or for pages that are not watched.
    fn unprotect(&self, pages: Range<usize>) -> io::Result<()> {
        let request = uffdio_writeprotect { range: range(pages), mode: 0 };
        // SAFETY: the argument is that of the request.
        unsafe { self.request(UFFDIO_WRITEPROTECT, request) }
    }

    /// # Safety
    /// `request` takes a pointer to a `T`.
    unsafe fn request<T>(&self, request: u32, mut argument: T) -> io::Result<()> {
        // SAFETY: as the caller promises.
        let status = unsafe { libc::ioctl(self.reports, request as _, &raw mut argument) };
        if status == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
    }
}

fn open(flags: i32) -> io::Result<OwnedFd> {
    // SAFETY: the call takes only flags, and returns a new descriptor or -1.
    unsafe {
        match libc::syscall(libc::SYS_userfaultfd, flags) {
            -1 => Err(io::Error::last_os_error()),
            descriptor => Ok(OwnedFd::from_raw_fd(descriptor as i32)),
        }
    }
}

fn range(bytes: Range<usize>) -> uffdio_range {
    uffdio_range { start: bytes.start as u64, len: bytes.len() as u64 }
}
