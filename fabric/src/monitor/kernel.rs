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
    UFFD_FEATURE_EVENT_UNMAP, UFFD_USER_MODE_ONLY, uffdio_api, uffdio_range, uffdio_register,
    uffdio_writeprotect,
};
use linux_raw_sys::ioctl::{UFFDIO_API, UFFDIO_REGISTER, UFFDIO_WRITEPROTECT};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous};
use rustix::param::page_size;

use super::EVERYTHING;
use super::log::LOG;
use crate::{signals, stdio};

const UFFDIO_REGISTER_MODE_WP: u64 = 2;

static KERNEL: OnceLock<Result<&Kernel, String>> = OnceLock::new();

pub struct Kernel {
    reports: OwnedFd,
    /// A watched page that is never touched.
    page: Range<usize>,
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
        let kernel = Self { reports, page: page..page + page_size(), is_served: false.into() };
        let events =
            UFFD_FEATURE_EVENT_UNMAP | UFFD_FEATURE_EVENT_REMOVE | UFFD_FEATURE_EVENT_REMAP;
        let api = uffdio_api { api: UFFD_API.into(), features: events.into(), ioctls: 0 };
        // SAFETY: the argument is that of the request.
        unsafe { kernel.request(UFFDIO_API, api) }?;
        kernel.register(kernel.page.clone())?;
        kernel.unprotect_page()?;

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

    /// Whether a change has begun whose report is unread. Another thread may have its addresses already.
    pub fn is_changing() -> bool {
        matches!(KERNEL.get(), Some(Ok(kernel)) if kernel.unprotect_page().is_err())
    }

    fn register(&self, bytes: Range<usize>) -> io::Result<()> {
        let request =
            uffdio_register { range: range(bytes), mode: UFFDIO_REGISTER_MODE_WP, ioctls: 0 };
        // SAFETY: the argument is that of the request.
        unsafe { self.request(UFFDIO_REGISTER, request) }
    }

    /// It has no effect, and the kernel refuses it during a change.
    fn unprotect_page(&self) -> io::Result<()> {
        let request = uffdio_writeprotect { range: range(self.page.clone()), mode: 0 };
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
