//! A collective whose buffer is a copy of the program's. The copy is filled at each start, and is
//! handed back as soon as any call sees the operation complete.

use super::{Kind, Started};
use crate::abi::*;
use crate::argument::Out;
use crate::handle::Handle;

pub trait Staging: Send + Sync {
    fn copy_in(&self);
    /// Does nothing the second time.
    fn copy_out(&self);
}

pub struct Staged {
    pub(super) inner: Started,
    staging: Option<Box<dyn Staging>>,
}

impl Staged {
    #[inline(never)]
    pub(super) fn settle(&self) -> bool {
        let is_complete = self.inner.is_complete();
        // Before its first start, a persistent collective has changed nothing.
        self.staging.iter().filter(|_| is_complete).for_each(|it| it.copy_out());
        is_complete
    }

    /// The request that this one wraps, at any depth, once `visit` has seen each staging on the way.
    #[inline(never)]
    pub(super) fn innermost(&self, visit: fn(&dyn Staging)) -> &Started {
        self.staging.as_deref().map(visit);
        match self.inner.kind.as_deref() {
            Some(Kind::Staged(next)) => next.innermost(visit),
            _ => &self.inner,
        }
    }
}

impl Drop for Staged {
    /// MPI forbids freeing an active collective. If a program does, the operation keeps the copy.
    fn drop(&mut self) {
        if !self.inner.is_complete() {
            std::mem::forget(self.staging.take());
        }
    }
}

/// Adds `staging` to a new request, which the program has not seen yet.
pub fn attach(request: Out<Request>, staging: Box<dyn Staging>) {
    let wrap = |inner @ Started { purpose, scope, .. }| {
        let staged = Staged { inner, staging: Some(staging) };
        Started::of(Kind::Staged(staged), purpose, scope).hand_over(request)
    };
    request.get().remove().and_then(wrap).expect("the request is live, and leaves its place");
}
