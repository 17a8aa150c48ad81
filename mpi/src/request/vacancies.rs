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

    #[inline(always)]
    pub fn fill(&mut self, started: Started) -> Result<Request> {
        if self.0.is_empty() {
            Request::table().lend(Request::CLASS as u8, BATCH, &mut self.0);
        }
        let vacancy = self.0.pop().ok_or_else(Request::exhaustion)?;
        Ok(Request::table().fill(vacancy, started).into())
    }

    #[inline(always)]
    pub fn vacate(&mut self, request: Request) -> Result<Started> {
        // SAFETY: MPI forbids two threads to complete or free the same request.
        let found = unsafe { Request::table().vacate(request.into()) };
        let (started, vacancy) = found.ok_or_else(|| request.refusal())?;
        if self.0.len() == 4 * BATCH {
            Request::table().take_back(self.0.drain(3 * BATCH..));
        }
        self.0.push(vacancy);
        Ok(started)
    }
}

impl Drop for Vacancies {
    fn drop(&mut self) {
        Request::table().take_back(self.0.drain(..));
    }
}
