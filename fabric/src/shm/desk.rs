//! What one member of a [board](super::Board) tells the others.
//!
//! All members count the same *steps*, from 1. In each, a member may post one slot, and read those that
//! others post in that step. A slot is filled again [`SLOTS`] steps later, once every member has passed
//! the step that had it. Only its member writes to a desk.

use std::cell::UnsafeCell;

use crossbeam_utils::CachePadded;

use super::atomic::AtomicU64;
use super::atomic::Ordering::{Acquire, Relaxed, Release};

/// The steps by which a member can be ahead of the slowest.
pub const SLOTS: usize = 4;
/// A post of up to so many bytes lies beside its stamp.
pub const INLINE: usize = 112;

#[derive(Debug, Default)]
#[repr(C, align(128))]
struct Post {
    /// The step in which it was made.
    stamp: AtomicU64,
    label: AtomicU64,
    inline: UnsafeCell<[u64; INLINE / 8]>,
}

/// All zeros is its initial state.
#[derive(Debug, Default)]
#[repr(C)]
pub struct Desk {
    posts: [Post; SLOTS],
    /// Its member reads nothing of any earlier step.
    reached: CachePadded<AtomicU64>,
}

impl Desk {
    /// The step that every member must have [reached](Self::reached) before a slot is filled for `step`.
    #[inline(always)]
    pub fn clearance(step: u64) -> u64 {
        step.saturating_sub(SLOTS as u64 - 1)
    }

    /// Hands over the slot of `step`, with a `label` that says what it is part of.
    #[inline(always)]
    pub fn post(&self, step: u64, label: u64) {
        let post = &self.posts[step as usize % SLOTS];
        post.label.store(label, Relaxed);
        post.stamp.store(step, Release);
    }

    /// The label of the post of `step`, once it has been made.
    #[inline(always)]
    pub fn posted(&self, step: u64) -> Option<u64> {
        let post = &self.posts[step as usize % SLOTS];
        (post.stamp.load(Acquire) == step).then(|| post.label.load(Relaxed))
    }

    /// Gives up all posts before `step`.
    #[inline(always)]
    pub fn reach(&self, step: u64) {
        self.reached.store(step, Release);
    }

    /// The first step whose posts its member may still read.
    #[inline(always)]
    pub fn reached(&self) -> u64 {
        self.reached.load(Acquire)
    }

    /// Where a short post of `step` lies.
    #[inline(always)]
    pub fn inline(&self, step: u64) -> *mut u8 {
        self.posts[step as usize % SLOTS].inline.get().cast()
    }
}
