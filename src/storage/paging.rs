//! The thread that prefetches and releases the pages of a file window.
//!
//! It takes declarations in order, so a region is let go before the next one is brought in. All it
//! does is advice to the kernel: a call that fails costs time later, and never a byte.
#![allow(unsafe_code)]

use std::fs::File;
use std::num::NonZero;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{SyncSender, sync_channel};
use std::thread::JoinHandle;

use farside_fabric::shm::Mapping;
use rustix::mm::{Advice, madvise};
use rustix::param::page_size;

use super::Need;

/// The declarations that may wait. More are dropped.
const BACKLOG: usize = 1 << 16;
/// The bytes between two looks at whether the window is gone.
const STEP: usize = 64 << 20;
/// The kernel cuts one request for read-ahead to the device's limit, which is 128 KiB by default.
const READ_AHEAD: usize = 128 << 10;

type Declaration = (Range<usize>, Need);

pub struct PagingThread {
    running: Option<(SyncSender<Declaration>, JoinHandle<()>)>,
    stopped: Arc<AtomicBool>,
    size: usize,
}

impl PagingThread {
    /// `mapping` starts at the first byte of `file`.
    pub fn start(file: File, mapping: Arc<Mapping>) -> Option<Self> {
        let (queue, declarations) = sync_channel::<Declaration>(BACKLOG);
        let (stopped, size) = (Arc::new(AtomicBool::new(false)), mapping.size());
        let stop = Arc::clone(&stopped);
        let work = move || {
            for (pages, need) in declarations {
                for step in steps(pages, STEP).take_while(|_| !stop.load(Relaxed)) {
                    match need {
                        Need::Soon => prefetch(&mapping, step),
                        Need::Done => release(&file, &mapping, step),
                    }
                }
            }
        };
        let thread = std::thread::Builder::new().name("farside-pager".into());
        let thread = crate::background::spawn(thread, work).ok()?;
        Some(Self { running: Some((queue, thread)), stopped, size })
    }

    /// Queues the pages that `bytes` touch, or those that it covers if they are to go. Returns the
    /// bytes that will be prefetched.
    pub fn declare(&self, bytes: Range<usize>, need: Need) -> usize {
        let pages = match need {
            Need::Soon => {
                let page = page_size();
                bytes.start / page * page..bytes.end.next_multiple_of(page).min(self.size)
            }
            Need::Done => covered_pages(bytes, self.size),
        };
        let queued = !pages.is_empty()
            && self.running.iter().all(|(queue, _)| queue.try_send((pages.clone(), need)).is_ok());
        if queued && need == Need::Soon { pages.len() } else { 0 }
    }
}

impl Drop for PagingThread {
    fn drop(&mut self) {
        self.stopped.store(true, Relaxed);
        if let Some((queue, thread)) = self.running.take() {
            drop(queue);
            let _ = thread.join();
        }
    }
}

/// The pages that lie wholly in `bytes` of a mapping of `size` bytes.
fn covered_pages(bytes: Range<usize>, size: usize) -> Range<usize> {
    let page = page_size();
    bytes.start.next_multiple_of(page)..if bytes.end == size {
        size
    } else {
        bytes.end / page * page
    }
}

fn steps(range: Range<usize>, step: usize) -> impl Iterator<Item = Range<usize>> {
    range.clone().step_by(step).map(move |start| start..range.end.min(start + step))
}

/// Takes the pages that `bytes` cover out of this process's view of a file, since the kernel
/// keeps whatever some process has mapped.
///
/// # Safety
/// The `size` bytes at `base` are a shared mapping from the start of a file, and hold `bytes`.
pub unsafe fn unmap_pages(base: *mut u8, size: usize, bytes: Range<usize>) {
    let pages = covered_pages(bytes, size);
    if !pages.is_empty() {
        // SAFETY: the pages of a shared mapping keep their contents, and fault back in when used.
        let _ =
            unsafe { madvise(base.add(pages.start).cast(), pages.len(), Advice::LinuxDontNeed) };
    }
}

/// Starts all the reads, and then maps the pages as they arrive.
fn prefetch(mapping: &Mapping, pages: Range<usize>) {
    let advise = |pages: Range<usize>, advice| {
        // SAFETY: the pages lie in the mapping, and neither advice changes them.
        let _ = unsafe { madvise(mapping.base().add(pages.start).cast(), pages.len(), advice) };
    };
    steps(pages.clone(), READ_AHEAD.max(page_size())).for_each(|run| advise(run, Advice::WillNeed));
    advise(pages, Advice::LinuxPopulateRead);
}

/// Writes the pages back, and then drops them: the kernel drops only clean ones.
fn release(file: &File, mapping: &Mapping, pages: Range<usize>) {
    let flags = libc::SYNC_FILE_RANGE_WAIT_BEFORE
        | libc::SYNC_FILE_RANGE_WRITE
        | libc::SYNC_FILE_RANGE_WAIT_AFTER;
    let (start, len) = (pages.start as u64, pages.len() as u64);
    // SAFETY: the pages lie in the mapping, and the descriptor is open.
    unsafe {
        unmap_pages(mapping.base(), mapping.size(), pages);
        libc::sync_file_range(file.as_raw_fd(), start as i64, len as i64, flags);
    }
    let _ = rustix::fs::fadvise(file, start, NonZero::new(len), rustix::fs::Advice::DontNeed);
}
