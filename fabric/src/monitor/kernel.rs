//! The kernel's reports of `munmap`, `mmap` over a mapping, `mremap`, `madvise` and `brk`.
//!
//! They come through a `userfaultfd`. Mappings are registered for write protection, and no page is
//! ever protected, so nothing faults. A call that changes such a mapping waits until its report has
//! been read. So the thread that reads them lives as long as the process, and never allocates.
#![allow(unsafe_code)]

use std::io;
use std::ops::Range;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::ptr::null_mut;
use std::sync::OnceLock;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};

use linux_raw_sys::general::{
    UFFD_API, UFFD_EVENT_REMAP, UFFD_FEATURE_EVENT_REMAP, UFFD_FEATURE_EVENT_REMOVE,
    UFFD_FEATURE_EVENT_UNMAP, UFFD_USER_MODE_ONLY, uffdio_api, uffdio_continue, uffdio_range,
    uffdio_register, uffdio_writeprotect,
};
use linux_raw_sys::ioctl::{UFFDIO_API, UFFDIO_CONTINUE, UFFDIO_REGISTER, UFFDIO_WRITEPROTECT};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous};
use rustix::param::page_size;

use super::EVERYTHING;
use super::log::LOG;
use crate::{signals, stdio};

const UFFDIO_REGISTER_MODE_WP: u64 = 2;

static KERNEL: OnceLock<Result<&Kernel, String>> = OnceLock::new();

/// What the kernel says about some addresses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    Watched,
    /// Not all of them are, or no longer: `shmat` replaces a mapping without a report.
    Unwatched,
    /// A change has begun whose report is unread. Another thread may have its addresses already.
    Changing,
}

pub struct Kernel {
    reports: OwnedFd,
    /// A watched page that is never touched.
    page: Range<usize>,
    /// Whether [`is_in_one_mapping`](Self::is_in_one_mapping) tells watched memory from other.
    has_quick_check: bool,
    is_served: AtomicBool,
}

impl Kernel {
    /// The first call starts the thread.
    pub fn get() -> Result<&'static Self, &'static str> {
        let start = || Self::start().map_err(|cause| format!("userfaultfd: {cause}"));
        KERNEL.get_or_init(start).as_ref().copied().map_err(String::as_str)
    }

    fn start() -> io::Result<&'static Self> {
        extern "C" fn after_fork() {
            // Before Linux 5.12, the parent's next store may move a page away from its registration.
            LOG.write(|record| record(EVERYTHING));
        }
        stdio::occupy_closed();
        let flags = libc::O_CLOEXEC | libc::O_NONBLOCK;
        // Since Linux 5.11, that flag spares the need for a privilege. Before, it is unknown.
        let reports = open(flags | UFFD_USER_MODE_ONLY as i32).or_else(|_| open(flags))?;
        // SAFETY: the kernel chooses the address.
        let page = unsafe {
            mmap_anonymous(null_mut(), page_size(), ProtFlags::READ, MapFlags::PRIVATE)?.addr()
        };
        let page = page..page + page_size();
        let mut kernel = Self { reports, page, has_quick_check: false, is_served: false.into() };
        let events =
            UFFD_FEATURE_EVENT_UNMAP | UFFD_FEATURE_EVENT_REMOVE | UFFD_FEATURE_EVENT_REMAP;
        let api = uffdio_api { api: UFFD_API.into(), features: events.into(), ioctls: 0 };
        // SAFETY: the argument is that of the request.
        unsafe { kernel.request(UFFDIO_API, api) }?;
        let before = kernel.is_in_one_mapping(kernel.page.clone());
        kernel.register(kernel.page.clone())?;
        kernel.unprotect(kernel.page.clone())?;
        kernel.has_quick_check = !before && kernel.is_in_one_mapping(kernel.page.clone());

        let kernel = &*Box::leak(Box::new(kernel));
        let thread = std::thread::Builder::new().name("farside-pages".into()).stack_size(64 << 10);
        signals::blocked_for(|| thread.spawn(|| kernel.serve()))?;
        // A thread allocates as it starts.
        while !kernel.is_served.load(Acquire) {
            std::thread::yield_now();
        }
        // SAFETY: the handler only stores and writes to a descriptor.
        unsafe { libc::pthread_atfork(None, Some(after_fork), None) };
        Ok(kernel)
    }

    fn serve(&self) {
        self.is_served.store(true, Release);
        loop {
            let mut descriptors = [PollFd::new(&self.reports, PollFlags::IN)];
            let _ = poll(&mut descriptors, None);
            if descriptors[0].revents().contains(PollFlags::NVAL) {
                return;
            }
            // The reading lets the caller go on, so it must be announced.
            LOG.write(|record| self.next_report().into_iter().for_each(record));
        }
    }

    fn next_report(&self) -> Option<Range<usize>> {
        let mut message = [0_u64; 4];
        rustix::io::read(&self.reports, bytemuck::bytes_of_mut(&mut message)).ok()?;
        let event = u32::from(message[0].to_ne_bytes()[0]);
        let [_, start, end, len] = message.map(|word| word as usize);
        Some(if event == UFFD_EVENT_REMAP { start..start + len } else { start..end })
    }

    /// Returns whether the changes to these whole mappings will be reported.
    pub fn watch(&self, bytes: Range<usize>) -> bool {
        self.register(bytes).is_ok()
    }

    /// The state of `bytes`, which are anonymous memory. Without them, only whether anything is changing.
    pub fn state(bytes: Option<Range<usize>>) -> State {
        let Some(Ok(kernel)) = KERNEL.get() else { return State::Watched };
        let Range { start, end } = bytes.unwrap_or_else(|| kernel.page.clone());
        let pages = start - start % page_size()..end.next_multiple_of(page_size());
        if kernel.has_quick_check && kernel.is_in_one_mapping(pages.clone()) {
            return State::Watched;
        }
        match kernel.unprotect(pages) {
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
        let status =
            unsafe { libc::ioctl(self.reports.as_raw_fd(), request as _, &raw mut argument) };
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
