//! The collectives as methods of a communicator: each checks its arguments and runs an algorithm.
//!
//! Where a call takes a block for every rank, it takes either the `first` of equal blocks that lie
//! one after another, or a slice with each rank's own (MPI's `v` and `w` forms). A buffer given as
//! `None` is MPI's "in place", or is one that only the root has.
//!
//! # Safety
//! Every `unsafe fn` here needs its buffers to be readable or writable, as their roles say, and
//! otherwise unused, until it returns or its request completes.

#![allow(unsafe_code)]

use std::ops::Range;
use std::pin::Pin;
use std::task::{Context, Poll};

use bytemuck::Pod;
use farside_datatype::{Buffer, Element, Op};
use smallvec::SmallVec;

use super::data::Blocks;
use super::meeting::Sum;
use super::{Reduction, Tiers, data};
use crate::comm::{Among, Comm};
use crate::error::{Result, ensure};
use crate::memory::ValidBuffer;
use crate::progress::Pollers;
use crate::protocol::Request;

// These turn the caller's promise into types. Each is called only where that promise covers its result.

unsafe fn valid(buffer: Buffer<'_>) -> ValidBuffer<'_> {
    // SAFETY: see above.
    unsafe { ValidBuffer::new(buffer) }
}

unsafe fn each<'a>(buffers: &[Buffer<'a>]) -> SmallVec<[ValidBuffer<'a>; 8]> {
    // SAFETY: see above.
    buffers.iter().map(|&buffer| unsafe { valid(buffer) }).collect()
}

/// A buffer like `model`, from `base` if that is given.
unsafe fn like(model: Buffer<'_>, base: Option<*const u8>) -> ValidBuffer<'_> {
    // SAFETY: see above.
    unsafe { valid(Buffer { base: base.map_or(model.base, <*const u8>::cast_mut), ..model }) }
}

/// A block for each rank of `comm`, from the `first` on.
unsafe fn blocks<'a>(comm: &Comm, first: Buffer<'a>) -> Blocks<'a> {
    let count = first.count.saturating_mul(comm.size() as usize);
    // SAFETY: see above.
    Blocks { all: unsafe { valid(Buffer { count, ..first }) }, each: first.count }
}

impl Reduction {
    /// Replaces `right` with `left ∘ right`.
    ///
    /// # Safety
    /// The buffers are disjoint and have the same count and layout, which
    /// [`check`](Self::check) has accepted. `left` is readable and `right` writable.
    pub unsafe fn apply(&self, left: Buffer, right: Buffer) {
        // SAFETY: as the caller promises.
        unsafe { self.combine(valid(left), valid(right)) }
    }
}

/// Declares a blocking collective within a communicator, whose body knows its name as `call`.
macro_rules! blocking {
    ($(#[$doc:meta])* fn $name:ident(&$comm:ident, $($argument:ident: $type:ty),*) |$call:ident| $body:block) => {
        $(#[$doc])*
        ///
        /// # Safety
        /// The buffers are usable as their roles say, and otherwise unused, during the call.
        #[inline]
        pub unsafe fn $name(&$comm, $($argument: $type),*) -> Result<()> {
            let $call = stringify!($name);
            $comm.ensure_intra($call)?;
            // SAFETY: the caller keeps the buffers until the algorithm has ended.
            unsafe { $body }
        }
    };
}

impl Comm {
    /// Returns when every rank has called it.
    pub fn barrier(&self) -> Result<()> {
        if self.is_inter() {
            return self.block_on("barrier", self.barrier_across());
        }
        self.run(
            "barrier",
            #[inline(always)]
            |meeting| meeting.barrier(),
            async |tiers| tiers.barrier().await,
        )
    }

    /// Gives every rank the root's `values`.
    pub fn broadcast_pod<T: Pod>(&self, values: &mut [T], root: u32) -> Result<()> {
        self.broadcast_valid(data::of_mut(values), root)
    }

    /// Copies the root's `buffer` into every other rank's.
    ///
    /// # Safety
    /// The buffer is usable as its role says, and otherwise unused, during the call.
    #[inline]
    pub unsafe fn broadcast(&self, buffer: Buffer, root: u32) -> Result<()> {
        // SAFETY: as the caller promises.
        self.broadcast_valid(unsafe { valid(buffer) }, root)
    }

    #[inline(always)]
    fn broadcast_valid(&self, buffer: ValidBuffer<'_>, root: u32) -> Result<()> {
        let call = "broadcast";
        self.ensure_intra(call)?;
        self.check_root(root)?;
        self.run(
            call,
            |meeting| meeting.broadcast(buffer, root),
            async |tiers| tiers.broadcast(buffer, root).await,
        )
    }

    /// Every rank's `mine`, which are equally long, in rank order.
    pub fn allgather_pod<T: Pod>(&self, mine: &[T]) -> Result<Vec<T>> {
        self.gather_values("allgather", mine, Among::All, None)
    }

    /// The `mine` of each of [`neighbours`](Self::neighbours). Collective over them only.
    pub fn allgather_neighbours<T: Pod>(&self, mine: T) -> Result<Vec<T>> {
        self.gather_values("allgather on this host", &[mine], Among::Neighbours, None)
    }

    /// The `mine` of each rank `among` some. Its messages have the `label` of a context and a tag, if one is given.
    pub(in crate::comm) fn gather_values<T: Pod>(
        &self,
        call: &str,
        mine: &[T],
        among: Among,
        label: Option<(u64, i32)>,
    ) -> Result<Vec<T>> {
        self.ensure_intra(call)?;
        // This rank's are in place, wherever that is.
        let mut values = mine.repeat(self.group_among(among).len() as usize);
        let all = Blocks { all: data::of_mut(&mut values), each: size_of_val(mine) };
        let by_tiers = async |tiers: Tiers<'_>| {
            let tiers = if among == Among::All { tiers } else { self.among_neighbours(tiers) };
            label
                .map_or(tiers, |(context, tag)| tiers.labelled(context, tag))
                .allgather(None, all)
                .await
        };
        self.run(call, |meeting| meeting.allgather(None, all), by_tiers)?;
        Ok(values)
    }

    /// Replaces each of `values` with its reduction over all ranks.
    pub fn allreduce_pod<T: Element>(&self, values: &mut [T], op: Op) -> Result<()> {
        let values = data::of_elements(values);
        self.reduce_valid(values, values, &Reduction::Predefined(op), None)
    }

    /// Leaves the reduction of every rank's input in `result`. `mine` is the base of a buffer like `result`.
    ///
    /// # Safety
    /// The buffers are usable as their roles say, and otherwise unused, during the call.
    #[inline]
    pub unsafe fn allreduce(
        &self,
        mine: Option<*const u8>,
        result: Buffer,
        op: &Reduction,
    ) -> Result<()> {
        // SAFETY: as the caller promises.
        unsafe { self.reduce_valid(like(result, mine), valid(result), op, None) }
    }

    /// Leaves the reduction of every rank's input in the root's `result`, the base of a buffer like `mine`. A
    /// root that works in place gives the base of `mine`.
    ///
    /// # Safety
    /// As for [`allreduce`](Self::allreduce).
    #[inline]
    pub unsafe fn reduce(
        &self,
        mine: Buffer,
        result: *mut u8,
        op: &Reduction,
        root: u32,
    ) -> Result<()> {
        // SAFETY: as the caller promises.
        unsafe { self.reduce_valid(valid(mine), like(mine, Some(result)), op, Some(root)) }
    }

    /// Without a `root`, every rank gets the result.
    #[inline(always)]
    fn reduce_valid(
        &self,
        mine: ValidBuffer<'_>,
        result: ValidBuffer<'_>,
        op: &Reduction,
        root: Option<u32>,
    ) -> Result<()> {
        let call = if root.is_some() { "reduce" } else { "allreduce" };
        self.ensure_intra(call)?;
        root.map(|root| self.check_root(root)).transpose()?;
        op.check(mine.raw().layout)?;
        let sum = Sum::new(op, mine, root.is_none_or(|root| root == self.rank()).then_some(result));
        let by_tiers = async |tiers: Tiers<'_>| match root {
            Some(root) => tiers.reduce(mine, result, op, root).await,
            None => tiers.allreduce(mine, result, op).await,
        };
        sum.and_then(|sum| self.try_meeting(call, |meeting| meeting.reduce(sum, root.is_none())))
            .unwrap_or_else(|| self.meet(call, by_tiers))
    }

    blocking! {
        /// Collects every rank's `mine` in the root's blocks.
        fn gather(&self, mine: Option<Buffer>, first: Option<Buffer>, root: u32) |call| {
            self.check_rooted(root, mine.is_some(), first.is_some())?;
            let (mine, all) = (mine.map(|mine| valid(mine)), first.map(|first| blocks(self, first)));
            let block = |rank| all.expect("the root has its blocks").one(rank);
            self.run(call, |it| it.gather(mine, block, root), async |it| it.all.gather(mine, all, root).await)
        }
    }

    blocking! {
        /// Collects every rank's `mine` in the root's blocks. Only the root needs `all`.
        fn gatherv(&self, mine: Option<Buffer>, all: &[Buffer], root: u32) |call| {
            self.check_rooted(root, mine.is_some(), all.len() == self.size() as usize)?;
            let (mine, all) = (mine.map(|mine| valid(mine)), each(all));
            let block = |rank| all[rank as usize];
            self.run(call, |it| it.gather(mine, block, root), async |it| it.all.gatherv(mine, &all, root).await)
        }
    }

    blocking! {
        /// Deals the root's blocks out to every rank's `mine`.
        fn scatter(&self, first: Option<Buffer>, mine: Option<Buffer>, root: u32) |call| {
            self.check_rooted(root, mine.is_some(), first.is_some())?;
            let all = first.filter(|_| self.rank() == root).map(|first| blocks(self, first));
            let mine = mine.map(|mine| valid(mine));
            self.run(call, |it| it.scatter(all, mine, root), async |it| it.all.scatter(all, mine, root).await)
        }
    }

    blocking! {
        /// Deals the root's blocks out to every rank's `mine`. Only the root needs `all`.
        fn scatterv(&self, all: &[Buffer], mine: Option<Buffer>, root: u32) |call| {
            self.check_rooted(root, mine.is_some(), all.len() == self.size() as usize)?;
            let (all, mine) = (each(all), mine.map(|mine| valid(mine)));
            self.by_messages(call, async |team| team.scatterv(&all, mine, root).await)
        }
    }

    blocking! {
        /// Collects every rank's `mine` in every rank's blocks.
        fn allgather(&self, mine: Option<Buffer>, first: Buffer) |call| {
            let (mine, all) = (mine.map(|mine| valid(mine)), blocks(self, first));
            self.run(call, |it| it.allgather(mine, all), async |it| it.allgather(mine, all).await)
        }
    }

    blocking! {
        /// Collects every rank's `mine` in every rank's blocks.
        fn allgatherv(&self, mine: Option<Buffer>, all: &[Buffer]) |call| {
            self.check_one_each(all.len())?;
            let (mine, all) = (mine.map(|mine| valid(mine)), each(all));
            self.run(call, |it| it.allgatherv(mine, &all), async |it| it.allgatherv(mine, &all).await)
        }
    }

    blocking! {
        /// Copies block `j` of rank `i`'s `send` to block `i` of rank `j`'s `recv`. Each is the
        /// first of its blocks.
        fn alltoall(&self, send: Option<Buffer>, recv: Buffer) |call| {
            let (send, recv) = (send.map(|first| blocks(self, first)), blocks(self, recv));
            self.run(call, |it| it.alltoall(send.unwrap_or(recv), recv), async |it| it.all.alltoall(send, recv).await)
        }
    }

    blocking! {
        /// Copies block `j` of rank `i`'s `send` to block `i` of rank `j`'s `recv`.
        fn alltoallv(&self, send: Option<&[Buffer]>, recv: &[Buffer]) |call| {
            self.check_one_each(recv.len())?;
            self.check_one_each(send.unwrap_or(recv).len())?;
            let (send, recv) = (send.map(|send| each(send)), each(recv));
            self.by_messages(call, async |team| team.alltoallv(send.as_deref(), &recv).await)
        }
    }

    blocking! {
        /// Reduces every rank's `mine`, and leaves each rank's `part` of the elements at its `result`, which is the
        /// base of `mine` for a rank that works in place. The parts follow each other, from the first element to the last.
        fn reduce_scatter(&self, mine: Buffer, part: impl Fn(u32) -> Range<usize>, result: *mut u8, op: &Reduction) |call| {
            op.check(mine.layout)?;
            let (mine, result) = (valid(mine), valid(Buffer::new(result, part(self.rank()).len(), mine.layout)));
            self.meet(call, async |tiers| tiers.reduce_scatter(mine, part, result, op).await)
        }
    }

    blocking! {
        /// Leaves in `result` the reduction over the lower ranks, and over this one if `inclusive`.
        /// `mine` is the base of a buffer like `result`. An exclusive scan leaves rank 0's alone.
        fn scan(&self, mine: Option<*const u8>, result: Buffer, op: &Reduction, inclusive: bool) |call| {
            op.check(result.layout)?;
            let (mine, result) = (like(result, mine), valid(result));
            self.by_messages(call, async |team| team.scan(mine, result, op, inclusive).await)
        }
    }

    /// Starts a [`barrier`](Self::barrier).
    pub fn ibarrier(&self) -> Result<Request> {
        self.start("a nonblocking barrier", Pollers::Any, async |tiers| tiers.barrier().await)
    }

    /// Starts a [`broadcast`](Self::broadcast).
    ///
    /// # Safety
    /// The buffer is usable, and otherwise unused, until the request completes.
    pub unsafe fn ibroadcast(&self, buffer: Buffer, root: u32) -> Result<Request> {
        self.check_root(root)?;
        // SAFETY: the caller keeps the buffer until the request completes.
        let buffer = unsafe { valid(buffer) }.hold();
        self.start("a nonblocking broadcast", Pollers::Any, async move |tiers| {
            tiers.broadcast(buffer.get(), root).await
        })
    }

    /// Starts an [`allreduce`](Self::allreduce).
    ///
    /// # Safety
    /// The buffers are usable, and otherwise unused, until the request completes.
    pub unsafe fn iallreduce(
        &self,
        mine: Option<*const u8>,
        result: Buffer,
        op: &Reduction,
    ) -> Result<Request> {
        op.check(result.layout)?;
        // SAFETY: the caller keeps the buffers until the request completes.
        let (mine, result, op) =
            unsafe { (like(result, mine).hold(), valid(result).hold(), op.clone()) };
        self.start("a nonblocking allreduce", op.pollers(), async move |tiers| {
            tiers.allreduce(mine.get(), result.get(), &op).await
        })
    }

    fn start(
        &self,
        call: &str,
        pollers: Pollers,
        algorithm: impl AsyncFnOnce(Tiers) -> Result<()> + 'static,
    ) -> Result<Request> {
        self.ensure_intra(call)?;
        let (comm, tag) = (self.clone(), self.next_collective_tag());
        let run = async move { algorithm(comm.tiers(comm.team().tagged(tag))).await };
        Ok(self.runtime().spawn_for(pollers, Detached(Box::pin(run))))
    }

    fn check_root(&self, root: u32) -> Result<()> {
        let size = self.size();
        ensure!(
            root < size,
            Root,
            "the root is rank {root}, but the communicator has {size} ranks"
        );
        Ok(())
    }

    fn check_rooted(&self, root: u32, has_own: bool, has_all: bool) -> Result<()> {
        self.check_root(root)?;
        if self.rank() == root {
            ensure!(has_all, Buffer, "the root needs a block for each of {} ranks", self.size());
        } else {
            ensure!(has_own, Buffer, "only the root, rank {root}, may work in place");
        }
        Ok(())
    }

    fn check_one_each(&self, blocks: usize) -> Result<()> {
        let size = self.size();
        ensure!(blocks == size as usize, Count, "there are {blocks} blocks for {size} ranks");
        Ok(())
    }
}

/// A nonblocking collective, which may pass from one thread to another.
struct Detached(Pin<Box<dyn Future<Output = Result<()>>>>);

// SAFETY: only `Comm::start` makes one, from the algorithms of this module. All that keeps those
// from being `Send` is pointers to staging areas that they own and to buffers lent to them.
unsafe impl Send for Detached {}

impl Future for Detached {
    type Output = Result<()>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<Result<()>> {
        self.0.as_mut().poll(context)
    }
}
