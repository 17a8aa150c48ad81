//! What a program asks of the runtime besides waiting: messages between ranks of the job, tasks and memory.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::sync::Arc;
use std::thread::JoinHandle;

use farside_datatype::Buffer;
use farside_fabric::shm::{Block, Share};

use super::tasks::{IS_WORKER, Task, poll};
use super::thread::job_cpus;
use super::{AbortOnPanic, Locked, Pollers, Runtime};
use crate::background;
use crate::error::{Error, Result, error};
use crate::link::BULK;
use crate::memory::{AllocRequest, Allocation, HostBlock, Residence, ValidBuffer};
use crate::path::Role;
use crate::protocol::{Claimed, Envelope, Pattern, Request, SendMode, Status};

/// What has come of a receive whose caller will wait.
pub enum Receipt {
    /// It is complete.
    Received(Status),
    /// It is pending.
    Posted(Request),
}

#[inline(always)]
fn checked(buffer: ValidBuffer<'_>) -> Result<ValidBuffer<'_>> {
    #[cold]
    fn overflow(Buffer { count, layout, .. }: Buffer<'_>) -> Error {
        error!(Count, "{count} copies of {layout} overflow 64-bit offsets")
    }
    let Buffer { count, layout, .. } = buffer.raw();
    if layout.span(count).is_some() { Ok(buffer.located()) } else { Err(overflow(buffer.raw())) }
}

impl Runtime {
    /// The fast path of a send. Returns whether it has sent `block`.
    #[inline(always)]
    pub(crate) fn try_send(
        &self,
        rank: u32,
        envelope: Envelope,
        block: HostBlock,
        mode: SendMode,
    ) -> bool {
        let mut held = self.hold_engine();
        let must_settle = held.engine.try_send(rank, envelope, block, mode);
        if must_settle.is_some_and(|must| must || block.len() >= BULK) {
            self.end_send(Locked::from(held), block.len());
        }
        must_settle.is_some()
    }

    /// Two neighbours that send each other many long messages must read as they write, or only one ring would flow.
    #[inline(never)]
    fn end_send(&self, mut engine: Locked<'_>, len: usize) {
        let reads =
            len >= BULK && engine.matcher().has_receives() && self.node().inbox.has_letter();
        drop(engine);
        if reads {
            self.step_briefly(false, |_| true);
        }
    }

    /// The fast path of a receive.
    #[inline(always)]
    pub(crate) fn try_recv(&self, pattern: Pattern, sink: HostBlock) -> Option<Request> {
        self.hold_engine().engine.matcher().try_post(pattern, sink)
    }

    /// The fast path of a receive whose caller will wait. If it is the only one, and the next letter comes soon
    /// and is a short message for it, that is taken straight from the ring: with no request, and no queue.
    #[inline(always)]
    pub(crate) fn try_recv_at_once(&self, pattern: Pattern, sink: HostBlock) -> Option<Receipt> {
        let (node, looks) = (self.node(), self.patience().eager.looks);
        if looks == 0 || self.owes_step() {
            return self.try_recv(pattern, sink).map(Receipt::Posted);
        }
        self.attend(
            #[inline(always)]
            || {
                let mut held = self.hold_engine();
                let engine = &mut *held.engine;
                if engine.awaits_no_message()
                    && (0..looks).any(|_| node.inbox.has_letter())
                    && let Some(status) = engine.take_lone_message(pattern, sink)
                {
                    if engine.settle() || engine.needs_step() {
                        drop(Locked::from(held));
                    }
                    return Some(Receipt::Received(status));
                }
                engine.matcher().try_post(pattern, sink).map(Receipt::Posted)
            },
        )
    }

    /// Starts to send `data` to `rank`, which is one of the job.
    pub(crate) fn send(
        &self,
        rank: u32,
        envelope: Envelope,
        data: ValidBuffer<'_>,
        mode: SendMode,
    ) -> Result<Request> {
        let data = checked(data)?;
        let mut engine = self.engine();
        let peer = engine.peer(rank)?;
        if engine.lacks_room(peer, data.len(), mode) {
            let is_patient = !*engine.is_behind(peer);
            drop(engine);
            let has_room =
                self.step_briefly(is_patient, |it| !it.lacks_room(peer, data.len(), mode));
            engine = self.engine();
            *engine.is_behind(peer) = !has_room;
        }
        let packs = data.needs_driver() && engine.is_eager(peer, data.len(), mode);
        let mut packed = packs.then(|| engine.unlocked(|| data.to_vec(0..data.len())));
        if packs == data.needs_driver() && engine.is_eager(peer, data.len(), mode) {
            let packed =
                packed.as_mut().map(|bytes| Buffer::bytes(bytes.as_mut_ptr(), bytes.len()));
            // SAFETY: an eager send is complete when it returns.
            let packed = packed.map(|it| unsafe { ValidBuffer::new(it) }.residing(Residence::Host));
            engine.send(peer, envelope, packed.unwrap_or(data), mode);
            self.end_send(engine, data.len());
            return Ok(Request::DONE);
        }
        let is_read = engine.would_be_read(peer, data);
        let local = is_read.then(|| engine.local(data, data.len(), Role::Offer)).transpose()?;
        Ok(engine.offer(peer, envelope, data, local))
    }

    /// Starts to receive the first message that matches `pattern`.
    pub(crate) fn recv(&self, pattern: Pattern, sink: ValidBuffer<'_>) -> Result<Request> {
        let (sink, mut held) = (checked(sink)?, self.hold_engine());
        Ok(match held.engine.matcher().claim(pattern) {
            Some(message) => Locked::from(held).recv_claimed(message, sink),
            None => held.engine.matcher().post(pattern, sink),
        })
    }

    /// Describes the first message that has arrived and matches `pattern`. This makes no progress.
    pub fn probe(&self, pattern: Pattern) -> Option<Status> {
        self.engine().matcher().probe(pattern)
    }

    /// Takes the message that [`probe`](Self::probe) would describe.
    pub fn claim(&self, pattern: Pattern) -> Option<Claimed> {
        self.engine().matcher().claim(pattern)
    }

    /// Starts to receive a claimed message.
    ///
    /// # Safety
    /// `sink` stays valid, and is not used otherwise, until the request is complete.
    pub unsafe fn recv_claimed(&self, message: Claimed, sink: Buffer<'_>) -> Result<Request> {
        // SAFETY: as the caller promises.
        let sink = checked(unsafe { ValidBuffer::new(sink) })?;
        self.await_deferred_lock()?;
        Ok(self.engine().recv_claimed(message, sink))
    }

    /// Cancels a receive or a send, unless it has been matched. Its status says whether it was.
    ///
    /// A send is complete once its receiver has answered, which needs no call there. One to this rank itself is
    /// cancelled when this returns.
    pub fn cancel(&self, request: &Request) -> Result<()> {
        self.await_deferred_lock()?;
        self.engine().cancel(request);
        if !request.is_complete() {
            self.step_briefly(false, |_| request.is_complete());
        }
        self.wake_waiters();
        Ok(())
    }

    /// Has every thread that waits look again, after this one has made its condition true.
    pub fn wake_waiters(&self) {
        self.node().inbox.wake_sleepers();
    }

    /// Starts `future`, and has every later wait and test poll it, on the thread that calls them.
    pub fn spawn(&self, future: impl Future<Output = Result<()>> + Send + 'static) -> Request {
        self.spawn_for(Pollers::Program, future)
    }

    /// As [`spawn`](Self::spawn), and with [`Pollers::Any`] it goes on while the program computes.
    pub(crate) fn spawn_for(
        &self,
        pollers: Pollers,
        future: impl Future<Output = Result<()>> + Send + 'static,
    ) -> Request {
        let request = Request::pending();
        let outcome = request.clone();
        let mut task: Task =
            Box::pin(async move { outcome.complete(future.await.map(|()| Status::default())) });
        if let Err(error) = self.await_deferred_lock() {
            request.complete(Err(error));
        } else if self.abort_on_panic(|| poll(task.as_mut())).is_none() {
            match pollers {
                Pollers::Program => self.0.tasks.program.push(task),
                Pollers::Any => {
                    self.0.tasks.any.push(task);
                    let _locked = self.hold_engine();
                    self.node().wakeups.rouse(self.node());
                }
            }
        }
        request
    }

    /// Starts a thread of the library that may communicate and wait, on any of the job's CPUs. It runs none of the
    /// program's code but wakers, and a panic on it ends the job. It waits for no [lock](Self::await_deferred_lock) of the
    /// program's, so whoever hands it work must.
    pub fn spawn_worker(
        &self,
        name: &str,
        work: impl FnOnce() + Send + 'static,
    ) -> Result<JoinHandle<()>> {
        let runtime = self.clone();
        let started = background::spawn(std::thread::Builder::new().name(name.into()), move || {
            IS_WORKER.set(true);
            let _ = rustix::thread::sched_setaffinity(None, &job_cpus());
            runtime.abort_on_panic(work);
        });
        started.map_err(|cause| error!(Other, "cannot start the thread {name}: {cause}"))
    }

    /// Allocates zeroed memory over which a window is mapped by its neighbours.
    pub fn alloc_mem(&self, len: usize) -> Result<*mut u8> {
        Ok(self.0.allocations.hand_out(self.node().program_heap.zeroed(len)?))
    }

    /// Allocates the memory that `hints` ask for. Unless they name its kind, it may hold anything.
    pub fn alloc_mem_with(&self, len: usize, hints: &BTreeMap<String, String>) -> Result<*mut u8> {
        let AllocRequest { align, from_driver, contents } = AllocRequest::parse(hints)?;
        Ok(match from_driver {
            Some(request) => request.allocate(len, align)?.lend(),
            None => self
                .0
                .allocations
                .hand_out(self.node().program_heap.allocate(len, align, contents)?),
        })
    }

    /// Frees what [`alloc_mem`](Self::alloc_mem) returned, once no window lies over it.
    ///
    /// # Safety
    /// The caller does not use that memory again.
    pub unsafe fn free_mem(&self, base: *mut u8) -> Result<()> {
        let freed = self.0.allocations.take_back(base).is_some() || Allocation::take_back(base);
        freed
            .then_some(())
            .ok_or_else(|| error!(Base, "{base:p} is not the start of allocated memory"))
    }

    /// The allocation that holds all `len` bytes from `base`, and how a neighbour maps them.
    pub(crate) fn shareable(&self, base: *mut u8, len: usize) -> Option<(Arc<Block>, Share)> {
        self.0.allocations.shareable(base, len)
    }
}
