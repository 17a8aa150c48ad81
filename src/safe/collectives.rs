//! The collectives that move data. Those that give each rank a block of its own length find the lengths themselves.

#![allow(unsafe_code)]

use bytemuck::Pod;
use farside_datatype::Buffer;

use super::{Comm, Sink};
use crate::comm;
use crate::comm::collective::{Allgather, Alltoall, Broadcast, Gather, Parts, Root, Scatter};
use crate::error::{Result, ensure, error};
use crate::memory::HeldBuffer;

impl Comm {
    /// Returns when every rank has called it. Collective.
    pub fn barrier(&self) -> Result<()> {
        self.collectively("barrier", comm::Comm::barrier)
    }

    /// Copies the root's `buffer` into every other rank's, which holds as much data. Collective.
    pub fn broadcast<'a, T: Pod>(&self, mut buffer: impl Sink<'a, T>, root: u32) -> Result<()> {
        let buffer = buffer.describe()?;
        // SAFETY: the sink is borrowed for the call.
        let buffer = unsafe { HeldBuffer::new(buffer) };
        self.collectively("broadcast", |comm| {
            comm.run(&Broadcast { buffer, root: Root::Rank(root) })
        })
    }

    /// Every rank's `mine`, which are equally long, end to end in rank order. Collective.
    pub fn allgather<T: Pod>(&self, mine: &[T]) -> Result<Vec<T>> {
        self.collectively("allgather", |comm| comm.allgather_pod(mine))
    }

    /// As [`allgather`](Self::allgather) at the `root`. The other ranks get `None`.
    pub fn gather<T: Pod>(&self, mine: &[T], root: u32) -> Result<Option<Vec<T>>> {
        self.collectively("gather", |comm| gather(comm, mine, root))
    }

    /// Deals `all` of the root out in rank order, in blocks that fill each rank's `mine`. The other ranks'
    /// `all` is ignored. Collective.
    pub fn scatter<'a, T: Pod>(
        &self,
        all: &[T],
        mut mine: impl Sink<'a, T>,
        root: u32,
    ) -> Result<()> {
        let mine = mine.describe()?;
        // SAFETY: the sink is borrowed for the call.
        self.collectively("scatter", |comm| unsafe { scatter(comm, all, mine, root) })
    }

    /// Cuts `blocks` into one for each rank, and returns those that all ranks have for this one, end to end. All
    /// blocks are equally long. Collective.
    pub fn alltoall<T: Pod>(&self, blocks: &[T]) -> Result<Vec<T>> {
        self.collectively("alltoall", |comm| alltoall(comm, blocks))
    }

    /// Every rank's `mine`, of any length, in rank order. Collective.
    pub fn allgatherv<T: Pod>(&self, mine: &[T]) -> Result<Vec<Vec<T>>> {
        self.collectively("allgatherv", |comm| {
            let mut blocks = room(&comm.allgather_pod(&[mine.len()])?)?;
            // SAFETY: both are borrowed for the call.
            let (mine, all) = unsafe { (Some(HeldBuffer::new(source(mine))), sinks(&mut blocks)) };
            comm.run(&Allgather { mine, all }).map(|()| blocks)
        })
    }

    /// As [`allgatherv`](Self::allgatherv) at the `root`. The other ranks get `None`.
    pub fn gatherv<T: Pod>(&self, mine: &[T], root: u32) -> Result<Option<Vec<Vec<T>>>> {
        self.collectively("gatherv", |comm| {
            let mut blocks = room(&gather(comm, &[mine.len()], root)?.unwrap_or_default())?;
            // SAFETY: both are borrowed for the call.
            let (mine, all) = unsafe { (Some(HeldBuffer::new(source(mine))), sinks(&mut blocks)) };
            comm.run(&Gather { mine, all, root: Root::Rank(root) })?;
            Ok((comm.rank() == root).then_some(blocks))
        })
    }

    /// Returns the root's block for this rank. The root has `blocks` of any lengths, one for each rank, and
    /// the other ranks' are ignored. Collective.
    pub fn scatterv<T: Pod>(&self, blocks: &[impl AsRef<[T]>], root: u32) -> Result<Vec<T>> {
        let (blocks, lens) = self.one_for_each(Some(blocks).filter(|_| self.rank() == root))?;
        self.collectively("scatterv", |comm| {
            let mut len = [0];
            // SAFETY: the sink is borrowed for the call.
            unsafe { scatter(comm, &lens, sink(&mut len), root) }?;
            let mut block = zeroed(len[0])?;
            // SAFETY: both are borrowed for the call.
            let (all, mine) =
                unsafe { (sources(&blocks), Some(HeldBuffer::new(sink(&mut block)))) };
            comm.run(&Scatter { all, mine, root: Root::Rank(root) }).map(|()| block)
        })
    }

    /// Sends each rank its own of `blocks`, of any length, and returns the block from each. Collective.
    ///
    /// ```
    /// farside::run(|world| {
    ///     let for_each = Vec::from_iter((0..world.size()).map(|to| vec![world.rank(); to as usize]));
    ///     for (from, block) in (0..).zip(world.alltoallv(&for_each)?) {
    ///         assert_eq!(block, vec![from; world.rank() as usize]);
    ///     }
    ///     Ok(())
    /// });
    /// ```
    pub fn alltoallv<T: Pod>(&self, blocks: &[impl AsRef<[T]>]) -> Result<Vec<Vec<T>>> {
        let (blocks, lens) = self.one_for_each(Some(blocks))?;
        self.collectively("alltoallv", |comm| {
            let mut received = room(&alltoall(comm, &lens)?)?;
            // SAFETY: both are borrowed for the call.
            let (send, recv) = unsafe { (Some(sources(&blocks)), sinks(&mut received)) };
            comm.run(&Alltoall { send, recv }).map(|()| received)
        })
    }

    /// The `blocks`, if this rank has any, and their lengths.
    fn one_for_each<'b, T>(
        &self,
        blocks: Option<&'b [impl AsRef<[T]>]>,
    ) -> Result<(Vec<&'b [T]>, Vec<usize>)> {
        let (count, size) = (blocks.map(<[_]>::len), self.size() as usize);
        if let Some(count) = count {
            ensure!(count == size, Count, "there are {count} blocks for {size} ranks");
        }
        Ok(blocks
            .into_iter()
            .flatten()
            .map(AsRef::as_ref)
            .map(|block| (block, block.len()))
            .unzip())
    }
}

fn gather<T: Pod>(comm: &comm::Comm, mine: &[T], root: u32) -> Result<Option<Vec<T>>> {
    let ranks = if comm.rank() == root { comm.size() } else { 0 };
    let mut blocks = zeroed(mine.len().saturating_mul(ranks as usize))?;
    // SAFETY: both are borrowed for the call.
    let (mine, all) =
        unsafe { (Some(HeldBuffer::new(source(mine))), equal(sink(&mut blocks), ranks)) };
    comm.run(&Gather { mine, all, root: Root::Rank(root) })?;
    Ok((ranks > 0).then_some(blocks))
}

/// # Safety
/// `mine` is writable, and otherwise unused, during the call.
unsafe fn scatter<T: Pod>(comm: &comm::Comm, all: &[T], mine: Buffer<'_>, root: u32) -> Result<()> {
    let (all, ranks) = if comm.rank() == root { (all, comm.size()) } else { (&[][..], 0) };
    let (bytes, each) = (size_of_val(all), mine.len());
    ensure!(
        each.checked_mul(ranks as usize) == Some(bytes),
        Count,
        "the root has {bytes} bytes to scatter, but {ranks} ranks each take {each}"
    );
    // SAFETY: as the caller promises, and the source is borrowed for the call.
    let (all, mine) = unsafe { (equal(source(all), ranks), Some(HeldBuffer::new(mine))) };
    comm.run(&Scatter { all, mine, root: Root::Rank(root) })
}

fn alltoall<T: Pod>(comm: &comm::Comm, blocks: &[T]) -> Result<Vec<T>> {
    let (len, size) = (blocks.len(), comm.size());
    ensure!(
        len.is_multiple_of(size as usize),
        Count,
        "{len} elements do not divide among {size} ranks"
    );
    let mut received = zeroed(len)?;
    // SAFETY: both are borrowed for the call.
    let (send, recv) =
        unsafe { (Some(equal(source(blocks), size)), equal(sink(&mut received), size)) };
    comm.run(&Alltoall { send, recv }).map(|()| received)
}

fn source<T: Pod>(elements: &[T]) -> Buffer<'static> {
    Buffer::bytes(elements.as_ptr().cast_mut().cast(), size_of_val(elements))
}

fn sink<T: Pod>(elements: &mut [T]) -> Buffer<'static> {
    let len = size_of_val(elements);
    Buffer::bytes(elements.as_mut_ptr().cast(), len)
}

/// The `bytes` in equal blocks for so many `ranks`.
///
/// # Safety
/// As for [`HeldBuffer::new`]. So it is for the next two.
unsafe fn equal(bytes: Buffer<'_>, ranks: u32) -> Parts {
    // SAFETY: the blocks lie within the bytes.
    unsafe { Parts::equal(Buffer { count: bytes.count / ranks.max(1) as usize, ..bytes }, ranks) }
}

unsafe fn sources<T: Pod>(blocks: &[&[T]]) -> Parts {
    // SAFETY: as the caller promises.
    Parts::listed(blocks.iter().map(|block| unsafe { HeldBuffer::new(source(block)) }).collect())
}

unsafe fn sinks<T: Pod>(blocks: &mut [Vec<T>]) -> Parts {
    // SAFETY: as the caller promises.
    Parts::listed(blocks.iter_mut().map(|block| unsafe { HeldBuffer::new(sink(block)) }).collect())
}

/// A length from a peer may be anything, if that peer is in another collective.
fn zeroed<T: Pod>(len: usize) -> Result<Vec<T>> {
    bytemuck::try_zeroed_vec(len).map_err(|()| {
        error!(NoMemory, "a collective cannot allocate {len} elements of {} bytes", size_of::<T>())
    })
}

fn room<T: Pod>(lens: &[usize]) -> Result<Vec<Vec<T>>> {
    lens.iter().map(|&len| zeroed(len)).collect()
}
