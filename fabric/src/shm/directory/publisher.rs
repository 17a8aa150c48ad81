//! The owner's side of a directory.
#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::fence;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::table::{Entry, Location, Table};
use super::{Front, Seat};
use crate::Result;
use crate::shm::{Block, Heap, Share};

const FIRST_SLOTS: usize = 16;

/// How neighbours may reach a region.
pub enum Exposure {
    /// It lies in this block, and they map it by this share.
    Shared(Arc<Block>, Share),
    /// Through the kernel.
    Private,
    /// Only through its owner.
    Closed,
}

/// The regions that this process has published.
pub struct Publisher {
    pub(super) front: Front,
    block: Block,
    heap: Arc<Heap>,
    books: Mutex<Books>,
}

struct Books {
    table: Table,
    /// The memory of every table so far, since a visitor may be searching an old one. Each is twice
    /// as large as the one before.
    tables: Vec<Block>,
    /// By their start, with the block that each lies in.
    regions: FxHashMap<usize, Option<Arc<Block>>>,
    in_class: [usize; usize::BITS as usize],
    shared: usize,
}

impl Publisher {
    /// An empty directory in `heap`, for so many `neighbours`, among which this process counts.
    pub fn new(heap: &Arc<Heap>, neighbours: usize) -> Result<Self> {
        let block = heap.zeroed(Front::size(neighbours))?;
        // SAFETY: the block is new, and is kept beside the result.
        let front = unsafe { Front::new(block.base(), neighbours) };
        let (table, tables, regions) = Default::default();
        let books = Mutex::new(Books { table, tables, regions, in_class: [0; _], shared: 0 });
        Ok(Self { front, block, heap: Arc::clone(heap), books })
    }

    /// What a neighbour needs to [open](super::Directory::open) it.
    pub fn share(&self) -> Share {
        self.block.share()
    }

    /// Keeps other threads from changing the list.
    pub fn edit(&self) -> Editor<'_> {
        Editor { publisher: self, books: self.books.lock().unwrap_or_else(PoisonError::into_inner) }
    }
}

/// The right to change a directory.
pub struct Editor<'a> {
    publisher: &'a Publisher,
    books: MutexGuard<'a, Books>,
}

impl<'a> Editor<'a> {
    /// Lists `bytes`, which are not empty, end below `isize::MAX` and overlap no listed region.
    ///
    /// # Safety
    /// They stay valid, for visitors to read and write, until their [`Withdrawal`] has ended. A share
    /// names their first byte.
    pub unsafe fn publish(&mut self, bytes: Range<usize>, exposure: Exposure) -> Result<()> {
        if 2 * self.books.regions.len() >= self.books.table.slots() {
            self.grow()?;
        }
        let is_closed = matches!(exposure, Exposure::Closed).into();
        let (block, share) = match exposure {
            Exposure::Shared(block, share) => (Some(block), share),
            Exposure::Private | Exposure::Closed => Default::default(),
        };
        let entry = Entry { start: bytes.start, end: bytes.end, is_closed, share };
        self.books.shared += usize::from(block.is_some());
        self.books.regions.insert(entry.start, block);
        self.books.in_class[entry.class() as usize] += 1;
        self.change(|| {
            self.books.table.insert(entry);
            self.count(entry.class());
        });
        Ok(())
    }

    /// Takes the region that begins at `start` off the list, if it is there.
    pub fn withdraw(&mut self, start: usize) -> Option<Withdrawal<'a>> {
        let (block, front) = (self.books.regions.remove(&start)?, &self.publisher.front);
        let found = self.books.table.find(start, front.header().classes.load(Relaxed));
        let (position, entry) = found.expect("the table has every region");
        self.books.in_class[entry.class() as usize] -= 1;
        self.books.shared -= usize::from(block.is_some());
        self.change(|| {
            self.books.table.remove(position);
            self.count(entry.class());
        });
        fence(SeqCst);
        let seats = front.seats().iter().take(front.header().claimed.load(Relaxed));
        let visits = seats.map(|seat| (seat, seat.0.load(Acquire))).filter(|it| it.1 % 2 == 1);
        Some(Withdrawal { visits: visits.collect(), _block: block })
    }

    fn grow(&mut self) -> Result<()> {
        let slots = FIRST_SLOTS.max(2 * self.books.table.slots());
        let block = self.publisher.heap.zeroed(Table::size(slots))?;
        // SAFETY: the block is new, and the books keep it.
        let table = unsafe { Table::new(block.base(), slots) };
        self.books.table.entries().for_each(|entry| table.insert(entry));
        let location = Location { slots, address: block.base().addr(), share: block.share() };
        self.change(|| self.publisher.front.header().table.set(location));
        self.books.table = table;
        self.books.tables.push(block);
        Ok(())
    }

    /// Publishes the number of shared regions, and whether any has `class`.
    fn count(&self, class: u32) {
        let (header, has_any) =
            (self.publisher.front.header(), self.books.in_class[class as usize] > 0);
        let others = header.classes.load(Relaxed) & !(1 << class);
        header.classes.store(others | usize::from(has_any) << class, Relaxed);
        header.shared.store(self.books.shared, Relaxed);
    }

    /// Has visitors discard whatever they read while `write` runs.
    fn change(&self, write: impl FnOnce()) {
        let version = &self.publisher.front.header().version;
        let before = version.load(Relaxed);
        version.store(before + 1, Relaxed);
        fence(Release);
        write();
        version.store(before + 2, Release);
    }
}

/// The visits that may still touch a region that has been withdrawn. Later ones do not count.
#[must_use = "the region is in use until they have ended"]
pub struct Withdrawal<'a> {
    visits: SmallVec<[(&'a Seat, u32); 4]>,
    _block: Option<Arc<Block>>,
}

impl Withdrawal<'_> {
    /// Whether they are all over.
    pub fn has_ended(&mut self) -> bool {
        self.visits.retain(|(seat, count)| seat.0.load(Acquire) == *count);
        self.visits.is_empty()
    }
}
