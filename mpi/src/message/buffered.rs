//! Buffered sends, and the buffers that the program attaches to the process or to a communicator.
//!
//! An attached buffer only sets how much may be on its way. The copies are the library's own, so no space is lost
//! between them, and a short message that leaves at once needs none.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::ffi::{c_int, c_void};
use std::ptr;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use farside::raw::{self, Buffer, SendMode};

use super::both_forms;
use crate::abi::*;
use crate::argument::{self, Integer, Out};
use crate::datatype::pack;
use crate::errhandler::Scope;
use crate::error::{Result, ensure, error};
use crate::handle::Handle;
use crate::request::{Purpose, Started};
use crate::{environment, lock};

/// What a message counts besides its data. It is less than `MPI_BSEND_OVERHEAD`.
const OVERHEAD: usize = 64;
/// How long a send waits for room. The program may know of a receipt that is still on its way here.
const PATIENCE: Duration = Duration::from_secs(1);
const WHAT: Purpose = Purpose::Flush;

/// The place for a buffer.
#[derive(Default)]
pub struct Attachment(Mutex<State>);

static PROCESS: Attachment = Attachment(Mutex::new(State::EMPTY));

#[derive(Default)]
struct State {
    /// The address and size that the program gave.
    buffer: Option<(usize, usize)>,
    /// The sends that may be incomplete, the oldest first, each with its data.
    sends: VecDeque<(raw::Request, Vec<u8>)>,
    used: usize,
    /// What was used after the last look at all of them.
    swept: usize,
}

impl State {
    const EMPTY: Self = Self { buffer: None, sends: VecDeque::new(), used: 0, swept: 0 };

    fn capacity(&self) -> usize {
        let of = |(base, size)| if base == BUFFER_AUTOMATIC.addr() { usize::MAX } else { size };
        self.buffer.map_or(0, of)
    }

    /// Frees the copies that have been delivered, and takes `room` if there is so much. It looks beyond the
    /// oldest only when that is needed, or the use has doubled.
    fn reserve(&mut self, room: usize) -> bool {
        while let Some((_, copy)) = self.sends.front().filter(|(send, _)| send.is_complete()) {
            self.used -= copy.len() + OVERHEAD;
            self.sends.pop_front();
        }
        self.swept = self.swept.min(self.used);
        if self.used > 2 * self.swept || self.used + room > self.capacity() {
            self.sends.retain(|(send, copy)| {
                let is_complete = send.is_complete();
                self.used -= if is_complete { copy.len() + OVERHEAD } else { 0 };
                !is_complete
            });
            self.swept = self.used;
        }
        let fits = self.used + room <= self.capacity();
        self.used += if fits { room } else { 0 };
        fits
    }
}

impl Attachment {
    /// Sends `data` through this buffer, or else that of the process. It has the length `block` if a fast path may
    /// take it.
    ///
    /// # Safety
    /// `data` is readable.
    pub(super) unsafe fn send(
        &self,
        comm: &raw::Comm,
        data: Buffer,
        block: Option<usize>,
        to: u32,
        tag: c_int,
    ) -> Result {
        comm.pattern(Some(to), Some(tag))?;
        let state = if self.is_attached() { &self.0 } else { &PROCESS.0 };
        let (room, mode) = (data.len() + OVERHEAD, SendMode::Standard);
        let mut is_reserved = lock(state).reserve(room);
        if !is_reserved && room <= lock(state).capacity() {
            let deadline = Instant::now() + PATIENCE;
            comm.runtime().wait_until(&WHAT, || {
                is_reserved = is_reserved || lock(state).reserve(room);
                is_reserved || Instant::now() > deadline
            })?;
        }
        if !is_reserved {
            let (len, State { buffer, sends, used, .. }) = (data.len(), &*lock(state));
            return Err(match buffer {
                None => error!(
                    ERR_BUFFER,
                    "a buffered send needs a buffer; call MPI_Buffer_attach first"
                ),
                Some((_, size)) => error!(
                    ERR_BUFFER,
                    "a message of {len} bytes does not fit in the attached buffer of {size}, where {} others take {used}",
                    sends.len()
                ),
            });
        }
        // SAFETY: `data` is readable, and the copy is kept until its send is complete.
        let sent = unsafe {
            match block {
                Some(len) if comm.try_send(data.base, len, to, tag, mode) => Ok(None),
                _ => pack::packed(data).and_then(|mut copy| {
                    let send =
                        comm.send(Buffer::bytes(copy.as_mut_ptr(), copy.len()), to, tag, mode)?;
                    Ok(Some((send, copy)))
                }),
            }
        };
        let mut state = lock(state);
        if !matches!(sent, Ok(Some(_))) {
            state.used -= room;
        }
        sent.map(|sent| state.sends.extend(sent))
    }

    fn is_attached(&self) -> bool {
        lock(&self.0).buffer.is_some()
    }

    fn attach(&self, base: *mut c_void, size: impl Integer) -> Result {
        environment::runtime()?;
        let size = if base == BUFFER_AUTOMATIC { 0 } else { size.natural(ERR_ARG, "size")? };
        ensure!(
            size == 0 || !base.is_null(),
            ERR_BUFFER,
            "the buffer of {size} bytes is a null pointer"
        );
        let buffer = &mut lock(&self.0).buffer;
        ensure!(buffer.is_none(), ERR_BUFFER, "a buffer is attached already; detach it first");
        *buffer = Some((base.expose_provenance(), size));
        Ok(())
    }

    /// Without a buffer it gives a null pointer, so that a library can set aside whatever the program has attached.
    fn detach<N: Integer>(&self, base: Out<*mut c_void>, size: Out<N>) -> Result {
        let (address, bytes) = lock(&self.0).buffer.unwrap_or_default();
        size.set(N::exactly(bytes, "the size of the buffer")?);
        self.close()?;
        base.give(ptr::with_exposed_provenance_mut(address))
    }

    /// A request for the delivery of all that is in the buffer now.
    fn delivery(&self) -> Result<raw::Request> {
        let sends: Vec<_> = lock(&self.0).sends.iter().map(|(send, _)| send.clone()).collect();
        Ok(environment::runtime()?.spawn(async move {
            for send in sends {
                send.await?;
            }
            Ok(())
        }))
    }

    /// Empties and detaches it. What a persistent request sends later goes through the buffer of the process.
    pub fn close(&self) -> Result {
        self.flush().map(|()| lock(&self.0).buffer = None)
    }

    fn flush(&self) -> Result {
        if !lock(&self.0).sends.is_empty() {
            environment::runtime()?.wait(&WHAT, &self.delivery()?)?;
            lock(&self.0).reserve(0);
        }
        Ok(())
    }
}

/// Frees the copies of the process. Peers have fetched what they wanted while the runtime finished.
pub fn release() {
    *lock(&PROCESS.0) = State::EMPTY;
}

both_forms! {
    bsend ibsend(data: *const c_void, count: N, datatype: Datatype, to: c_int, tag: c_int, comm: Comm) {
        let (object, buffer) = (comm.get()?, datatype.buffer(data, count)?);
        let send = |to| object.attachment.send(&object.comm, buffer, datatype.block(data, count), to, tag);
        argument::peer(to)?.map_or(Ok(()), send).map(|()| {
            Started::new(raw::Request::DONE, Purpose::Send { to, tag }, Scope::Comm(comm))
        })
    }
}

/// Defines each call for the buffer of the process and for that of a communicator.
macro_rules! both_places {
    ($($process:ident $communicator:ident $(<$N:ident>)? ($($argument:ident: $type:ty),*) |$place:ident, $scope:pat_param| $work:block)+) => {$(
        pub fn $process$(<$N: Integer>)?($($argument: $type),*) -> Result {
            let ($place, $scope) = (environment::runtime().map(|_| &PROCESS)?, Scope::Process);
            $work
        }

        pub fn $communicator$(<$N: Integer>)?(comm: Comm, $($argument: $type),*) -> Result {
            let ($place, $scope) = (comm.get()?.attachment.clone(), Scope::Comm(comm));
            $work
        }
    )+};
}

both_places! {
    attach attach_to<N>(base: *mut c_void, size: N) |place, _| { place.attach(base, size) }
    detach detach_from<N>(base: Out<*mut c_void>, size: Out<N>) |place, _| { place.detach(base, size) }
    flush flush_of() |place, _| { place.flush() }
    iflush iflush_of(request: Out<Request>) |place, scope| {
        Started::new(place.delivery()?, WHAT, scope).hand_over(request)
    }
}
