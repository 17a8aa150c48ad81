//! The handles of requests. Each thread keeps some vacant ones, so making and freeing a request takes no lock.
#![allow(unsafe_code)]

use std::cell::UnsafeCell;

use super::Started;
use crate::abi::*;
use crate::error::Result;
use crate::handle::{Handle, Vacancy};

/// A thread borrows and returns so many at a time, and keeps at most four times as many.
const BATCH: usize = 128;

pub struct Vacancies(UnsafeCell<Vec<Vacancy>>);

thread_local! {
    static OWN: Vacancies = const { Vacancies(UnsafeCell::new(Vec::new())) };
}

impl Vacancies {
    /// Runs `work` with those of this thread. It may call the program, and that may come back here.
    #[inline(always)]
    pub fn with<R>(work: impl FnOnce(&Self) -> R) -> R {
        match OWN.try_with(std::ptr::from_ref) {
            // SAFETY: they last until this thread runs its destructors, which it does not during a call.
            Ok(own) => work(unsafe { &*own }),
            // An exit handler runs after those destructors.
            Err(_) => work(&Self(UnsafeCell::default())),
        }
    }

    /// Gives a handle to what it will `make`, in its place.
    #[inline(always)]
    pub fn fill(&self, make: impl FnOnce() -> Started) -> Result<Request> {
        // SAFETY: no other thread has the list, and only the table is called while this is in use.
        let own = unsafe { &mut *self.0.get() };
        let vacancy = own.pop().map_or_else(|| Self::borrow_more(own), Ok)?;
        Ok(Request::table().fill(vacancy, make).into())
    }

    #[cold]
    fn borrow_more(own: &mut Vec<Vacancy>) -> Result<Vacancy> {
        Request::table().lend(Request::KIND, BATCH, own);
        own.pop().ok_or_else(Request::exhaustion)
    }

    /// Frees a request, after a `last_look` at it.
    #[inline(always)]
    pub fn vacate(&self, request: Request, last_look: impl FnOnce(&Started) -> Result) -> Result {
        // SAFETY: MPI forbids two threads to complete or free the same request, and it is dropped once.
        let found = unsafe {
            Request::table().vacate(
                request.into(),
                #[inline(always)]
                |started| {
                    let outcome = last_look(&*started);
                    started.read().dispose();
                    outcome
                },
            )
        };
        let Some((outcome, vacancy)) = found else { return Err(request.refusal()) };
        // SAFETY: as in `fill`.
        let own = unsafe { &mut *self.0.get() };
        if own.len() == 4 * BATCH {
            Self::return_some(own);
        }
        own.push(vacancy);
        outcome
    }

    #[cold]
    fn return_some(own: &mut Vec<Vacancy>) {
        Request::table().take_back(own.drain(3 * BATCH..));
    }
}

impl Drop for Vacancies {
    fn drop(&mut self) {
        Request::table().take_back(self.0.get_mut().drain(..));
    }
}
