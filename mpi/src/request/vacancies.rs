//! The handles of requests. Each thread keeps some vacant ones, so making and freeing a request takes no lock.
#![allow(unsafe_code)]

use std::cell::RefCell;

use super::Started;
use crate::abi::*;
use crate::error::Result;
use crate::handle::{Handle, Vacancy};

/// A thread borrows and returns so many at a time, and keeps at most four times as many.
const BATCH: usize = 128;

pub struct Vacancies(Vec<Vacancy>);

thread_local! {
    static OWN: RefCell<Vacancies> = const { RefCell::new(Vacancies(Vec::new())) };
}

impl Vacancies {
    /// Runs `work`, which calls none of the program's code, with those of this thread.
    #[inline(always)]
    pub fn with<R>(work: impl FnOnce(&mut Self) -> R) -> R {
        match OWN.try_with(std::ptr::from_ref) {
            // SAFETY: they last until this thread runs its destructors, which it does not during a call.
            Ok(own) => work(&mut unsafe { &*own }.borrow_mut()),
            // An exit handler runs after those destructors.
            Err(_) => work(&mut Self(Vec::new())),
        }
    }

    /// Gives a handle to what it will `make`, in its place.
    #[inline(always)]
    pub fn fill(&mut self, make: impl FnOnce() -> Started) -> Result<Request> {
        let vacancy = self.0.pop().map_or_else(|| self.borrow_more(), Ok)?;
        Ok(Request::table().fill(vacancy, make).into())
    }

    #[cold]
    fn borrow_more(&mut self) -> Result<Vacancy> {
        Request::table().lend(Request::CLASS as u8, BATCH, &mut self.0);
        self.0.pop().ok_or_else(Request::exhaustion)
    }

    /// Frees a request, after a `last_look` at it.
    #[inline(always)]
    pub fn vacate(
        &mut self,
        request: Request,
        last_look: impl FnOnce(&Started) -> Result,
    ) -> Result {
        // SAFETY: MPI forbids two threads to complete or free the same request, and it is dropped once.
        let found = unsafe {
            Request::table().vacate(
                request.into(),
                #[inline(always)]
                |started| {
                    let outcome = last_look(&*started);
                    started.drop_in_place();
                    outcome
                },
            )
        };
        let Some((outcome, vacancy)) = found else { return Err(request.refusal()) };
        if self.0.len() == 4 * BATCH {
            self.return_some();
        }
        self.0.push(vacancy);
        outcome
    }

    #[cold]
    fn return_some(&mut self) {
        Request::table().take_back(self.0.drain(3 * BATCH..));
    }
}

impl Drop for Vacancies {
    fn drop(&mut self) {
        Request::table().take_back(self.0.drain(..));
    }
}
