//! The collectives. Each function here serves the blocking, nonblocking and persistent call, as its [`Form`] says.
//!
//! Arguments that MPI says a rank ignores are not looked at. Arrays are read during the call, and layouts are
//! kept, so the program may free its datatypes while a collective runs.

mod blocks;
pub mod moving;
pub mod neighbours;
pub mod reducing;

use std::ffi::c_int;

use farside::raw;
use farside::raw::collective::{Collective, Root};

use crate::abi::*;
use crate::argument::{Integer, Out};
use crate::errhandler::Scope;
use crate::error::Result;
use crate::request::{self, Purpose, Started};

/// What a call does with its collective.
pub trait Form {
    /// Does that with the collective that it will `make` for the communicator.
    fn apply<C: Collective>(self, comm: Comm, make: impl FnOnce(&raw::Comm) -> Result<C>)
    -> Result;
}

pub struct Blocking();
pub struct Nonblocking(pub Out<Request>);
pub struct Persistent(pub Info, pub Out<Request>);

impl Form for Blocking {
    #[inline(always)]
    fn apply<C: Collective>(
        self,
        comm: Comm,
        make: impl FnOnce(&raw::Comm) -> Result<C>,
    ) -> Result {
        let comm = comm.raw()?;
        Ok(comm.run(&make(&comm)?)?)
    }
}

impl Form for Nonblocking {
    fn apply<C: Collective>(
        self,
        comm: Comm,
        make: impl FnOnce(&raw::Comm) -> Result<C>,
    ) -> Result {
        let raw = comm.raw()?;
        hand_over(raw.start(make(&raw)?)?, comm, self.0)
    }
}

impl Form for Persistent {
    fn apply<C: Collective>(
        self,
        comm: Comm,
        make: impl FnOnce(&raw::Comm) -> Result<C>,
    ) -> Result {
        let (Self(info, request), raw) = (self, comm.raw()?);
        info.hints()?;
        let prepared = raw.prepare(make(&raw)?)?;
        let start = move || Ok(prepared.start());
        request::persistent::create(Purpose::Collective, Scope::Comm(comm), start, request)
    }
}

fn hand_over(started: raw::Request, comm: Comm, request: Out<Request>) -> Result {
    Started::new(started, Purpose::Collective, Scope::Comm(comm)).hand_over(request)
}

/// The handle is given at once, with the attributes of this moment.
pub fn idup(comm: Comm, new: Out<Comm>, request: Out<Request>) -> Result {
    let (copy, started) = comm.raw()?.start_dup()?;
    new.set(comm.duplicate(copy)?);
    hand_over(started, comm, request)
}

pub fn idup_with_info(comm: Comm, info: Info, new: Out<Comm>, request: Out<Request>) -> Result {
    info.hints()?;
    idup(comm, new, request)
}

#[inline(always)]
fn root_of(comm: &raw::Comm, root: c_int) -> Result<Root> {
    Ok(match root {
        ROOT if comm.is_inter() => Root::Here,
        PROC_NULL if comm.is_inter() => Root::Beside,
        _ => Root::Rank(root.natural(ERR_ROOT, "root")? as u32),
    })
}
