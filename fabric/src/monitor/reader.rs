//! The thread that reads the kernel's reports into the log.
//!
//! A call that changes a watched mapping waits until its report has been read, or until every copy of the
//! descriptor is closed. So the thread never allocates, closes the descriptor before it ends, and lets no
//! forked child keep a copy.
#![allow(unsafe_code)]

use std::io;
use std::ops::Range;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicI32};
use std::sync::{Arc, Once};
use std::thread::JoinHandle;

use linux_raw_sys::general::UFFD_EVENT_REMAP;
use rustix::event::{PollFd, PollFlags, poll};

use super::EVERYTHING;
use super::log::LOG;
use crate::signals;

/// The descriptor that is being read, or -1.
static READ: AtomicI32 = AtomicI32::new(-1);

extern "C" fn in_parent() {
    // Before Linux 5.12, the parent's next store may move a page away from its registration.
    LOG.write(|record| record(EVERYTHING));
}

extern "C" fn in_child() {
    LOG.mute();
    // SAFETY: the thread that owns it is not in the child.
    unsafe { libc::close(READ.swap(-1, SeqCst)) };
}

pub struct Reader {
    /// Whether it is to go on after the next report.
    reads: Arc<AtomicBool>,
    thread: JoinHandle<()>,
}

impl Reader {
    /// Nothing is watched yet but memory that nobody changes, since a thread allocates as it starts.
    pub fn start(reports: OwnedFd) -> io::Result<Self> {
        static HANDLERS: Once = Once::new();
        HANDLERS.call_once(|| {
            // SAFETY: the handlers only store, and write to or close a descriptor.
            unsafe { libc::pthread_atfork(None, Some(in_parent), Some(in_child)) };
        });
        let reads = Arc::new(AtomicBool::new(false));
        let thread = std::thread::Builder::new().name("farside-pages".into()).stack_size(64 << 10);
        let theirs = Arc::clone(&reads);
        let thread = signals::blocked_for(|| thread.spawn(move || serve(reports, &theirs)))?;
        while !reads.load(SeqCst) {
            std::thread::yield_now();
        }
        Ok(Self { reads, thread })
    }

    /// Ends the thread, for which `change` makes a last report.
    pub fn stop(self, change: impl FnOnce()) {
        self.reads.store(false, SeqCst);
        change();
        let _ = self.thread.join();
    }
}

fn serve(reports: OwnedFd, reads: &AtomicBool) {
    READ.store(reports.as_raw_fd(), SeqCst);
    reads.store(true, SeqCst);
    while reads.load(SeqCst) {
        let mut descriptors = [PollFd::new(&reports, PollFlags::IN)];
        let _ = poll(&mut descriptors, None);
        if descriptors[0].revents().contains(PollFlags::NVAL) {
            return std::mem::forget(reports);
        }
        // The reading lets the caller go on, so it must be announced.
        LOG.write(|record| next_report(&reports).into_iter().for_each(record));
    }
    let _ = READ.compare_exchange(reports.as_raw_fd(), -1, SeqCst, SeqCst);
}

fn next_report(reports: &OwnedFd) -> Option<Range<usize>> {
    let mut message = [0_u64; 4];
    rustix::io::read(reports, bytemuck::bytes_of_mut(&mut message)).ok()?;
    let event = u32::from(message[0].to_ne_bytes()[0]);
    let [_, start, end, len] = message.map(|word| word as usize);
    Some(if event == UFFD_EVENT_REMAP { start..start + len } else { start..end })
}
