//! The shared file pointer: one word in a window on rank 0, which need not help.
#![allow(unsafe_code)]

use std::sync::Mutex;

use farside::raw::{Assert, Comm, Hints, LockKind, Window};
use farside::{Op, Primitive};

use crate::{Result, lock};

pub struct SharedPointer {
    window: Window,
    /// Whether this rank has moved it since the ranks last set it to 0. One thread at a time may lock the window.
    has_moved: Mutex<bool>,
}

impl SharedPointer {
    /// A pointer at 0. Collective.
    pub fn new(comm: &Comm) -> Result<Self> {
        let size = if comm.rank() == 0 { size_of::<u64>() } else { 0 };
        Ok(Self {
            window: Window::allocate(comm, size, 1, &Hints::new())?,
            has_moved: false.into(),
        })
    }

    /// Applies `op` with `operand`, and returns where the pointer was.
    pub fn update(&self, op: Op, operand: usize) -> Result<usize> {
        let (mut has_moved, mut before) = (lock(&self.has_moved), Box::new(0_usize));
        *has_moved |= operand > 0;
        self.window.lock(LockKind::Shared, 0, Assert::default())?;
        let (operand, result) = ((&raw const operand).cast(), (&raw mut *before).cast());
        // SAFETY: both are words. The first is read at once, and the second outlives the operation.
        let fetched =
            unsafe { self.window.fetch_and_op(operand, result, Primitive::U64, 0, 0, op) };
        if let Err(error) = self.window.unlock(0).and(fetched) {
            Box::leak(before);
            return Err(error.into());
        }
        Ok(*before)
    }

    pub fn get(&self) -> Result<usize> {
        self.update(Op::NoOp, 0)
    }

    /// If no rank has moved it, it is at 0.
    pub fn has_moved(&self) -> bool {
        *lock(&self.has_moved)
    }

    /// Notes that the ranks are setting it to 0.
    pub fn forget_moves(&self) {
        *lock(&self.has_moved) = false;
    }

    /// Collective.
    pub fn free(&self) -> Result {
        Ok(self.window.free()?)
    }
}
