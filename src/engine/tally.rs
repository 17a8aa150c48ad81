//! Keeps the counters, and tells targets about the RDMA that they cannot see.
#![allow(unsafe_code)]

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use smallvec::SmallVec;

use super::access::AccessId;
use super::core::PeerId;
use super::{Core, WindowKey};
use crate::stats::{Moved, Traffic};
use crate::wire::{Header, Kind, Malformed, Record};
use crate::{Path, Stats};

/// How long news of RDMA may wait, so that telling costs next to nothing.
const DELAY: Duration = Duration::from_millis(20);
/// The rows of counters that threads other than a window's maker share.
const ROWS: usize = 16;

/// A number that no other live thread has. It costs one instruction, even in a shared library.
#[inline(always)]
fn thread_token() -> usize {
    let token: usize;
    // SAFETY: each arm only reads the thread pointer, which the platform's ABI defines.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        std::arch::asm!("mov {}, fs:0", out(reg) token, options(nostack, readonly, pure, preserves_flags));
        #[cfg(target_arch = "aarch64")]
        std::arch::asm!("mrs {}, tpidr_el0", out(reg) token, options(nostack, nomem, pure, preserves_flags));
        #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
        {
            token = libc::pthread_self() as usize;
        }
    }
    token
}

#[derive(Debug, Default)]
struct Counter {
    operations: AtomicU64,
    bytes: AtomicU64,
}

/// Counts a window's mapped operations by target, without a lock.
///
/// The thread that made the window counts with plain stores. Others add atomically, each in one
/// of several rows that lie cache lines apart.
#[derive(Debug)]
pub struct MappedTally {
    maker: usize,
    own: Box<[Counter]>,
    others: OnceLock<Box<[Counter]>>,
    /// The job rank of each target.
    ranks: Box<[u32]>,
    pub(crate) moved: Moved,
}

impl MappedTally {
    pub fn new(ranks: Box<[u32]>) -> Self {
        let own = ranks.iter().map(|_| Counter::default()).collect();
        Self { maker: thread_token(), own, others: OnceLock::new(), ranks, moved: Moved::default() }
    }

    fn row_len(&self) -> usize {
        self.own.len() + 128 / size_of::<Counter>()
    }

    #[cold]
    fn count_elsewhere(&self, target: usize, bytes: usize) {
        let rows = self
            .others
            .get_or_init(|| (0..ROWS * self.row_len()).map(|_| Counter::default()).collect());
        let row =
            thread_token().wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (usize::BITS - ROWS.ilog2());
        let counter = &rows[row * self.row_len() + target];
        counter.operations.fetch_add(1, Relaxed);
        counter.bytes.fetch_add(bytes as u64, Relaxed);
    }

    fn add_to(&self, stats: &mut Stats) {
        self.moved.add_to(stats);
        let others = self.others.get().into_iter().flat_map(|rows| rows.chunks(self.row_len()));
        for row in others.chain([&*self.own]) {
            for (counter, &rank) in row.iter().zip(&self.ranks) {
                let (operations, bytes) =
                    (counter.operations.load(Relaxed), counter.bytes.load(Relaxed));
                stats.add(Path::Mapped, rank, Traffic { operations, bytes });
            }
        }
    }
}

/// One target's place in a [`MappedTally`], with all that counting needs in one cache line.
#[derive(Debug)]
pub struct Meter {
    maker: usize,
    own: *const Counter,
    tally: Arc<MappedTally>,
    target: usize,
}

// SAFETY: the pointer leads into the tally, which is kept alive and is all atomic.
unsafe impl Send for Meter {}
// SAFETY: as above.
unsafe impl Sync for Meter {}

impl Meter {
    pub fn new(tally: &Arc<MappedTally>, target: usize) -> Self {
        Self {
            maker: tally.maker,
            own: &raw const tally.own[target],
            tally: Arc::clone(tally),
            target,
        }
    }

    /// Whether this thread counts with plain stores.
    #[inline(always)]
    pub fn is_own(&self) -> bool {
        thread_token() == self.maker
    }

    #[inline(always)]
    pub fn count(&self, bytes: usize) {
        if self.is_own() {
            self.count_own(bytes)
        } else {
            self.tally.count_elsewhere(self.target, bytes)
        }
    }

    /// Counts for a thread that [`is_own`](Self::is_own).
    #[inline(always)]
    pub fn count_own(&self, bytes: usize) {
        // SAFETY: see above.
        let own = unsafe { &*self.own };
        own.operations.store(own.operations.load(Relaxed) + 1, Relaxed);
        own.bytes.store(own.bytes.load(Relaxed) + bytes as u64, Relaxed);
    }
}

/// The RDMA that one peer has not been told about.
#[derive(Debug, Default)]
pub struct Untold {
    since: Option<Instant>,
    /// Transactions by window, and bytes written and read by the peer's rail.
    windows: SmallVec<[(u64, u32); 1]>,
    rails: SmallVec<[(usize, [u64; 2]); 1]>,
}

impl Untold {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.windows.is_empty()
    }
}

fn entry<K: PartialEq, V: Default>(list: &mut SmallVec<[(K, V); 1]>, key: K) -> &mut V {
    let index = list.iter().position(|(known, _)| *known == key).unwrap_or_else(|| {
        list.push((key, V::default()));
        list.len() - 1
    });
    &mut list[index].1
}

impl Core {
    /// Counts a completed write or read between the local and the remote one of `rails`.
    pub(super) fn count_rdma(
        &mut self,
        id: AccessId,
        rails: (usize, usize),
        writes: bool,
        len: usize,
    ) {
        let (access, len) = (&mut self.accesses[id.0], len as u64);
        access.rdma_out += 1;
        self.totals.largest_message = self.totals.largest_message.max(len);
        let traffic = &mut self.net.rails[rails.0].traffic;
        *(if writes { &mut traffic.bytes_out } else { &mut traffic.bytes_in }) += len;
        let untold = &mut self.peers[access.peer.0].untold;
        *entry(&mut untold.windows, access.window_id) += 1;
        entry(&mut untold.rails, rails.1)[usize::from(!writes)] += len;
    }

    pub(super) fn tick_tallies(&mut self, peer: PeerId, now: Instant) {
        let untold = &mut self.peers[peer.0].untold;
        if !untold.is_empty() && now >= *untold.since.get_or_insert(now) + DELAY {
            self.tell(peer);
        }
    }

    /// Tells `peer` about its RDMA, and returns whether there was any.
    pub(super) fn tell(&mut self, peer: PeerId) -> bool {
        let Untold { windows, rails, .. } = std::mem::take(&mut self.peers[peer.0].untold);
        for &(window, len) in &windows {
            self.send_record(
                peer,
                Header { len, ..Header::new(Kind::WindowTally, window, 0) },
                &[],
                false,
            );
        }
        for (rail, [written, read]) in rails {
            let header = Header::new(Kind::RailTally, read, rail as u32);
            self.send_record(peer, Header { offset: written as i64, ..header }, &[], false);
        }
        !windows.is_empty()
    }

    /// Tells every peer what it has not been told, and asks for every missing acknowledgement.
    pub(super) fn settle(&mut self) {
        for peer in (0..self.peers.len()).map(PeerId) {
            self.tell(peer);
            if !self.peers[peer.0].link.is_ring() {
                self.ask_receipt(peer, self.peers[peer.0].link.mark());
            }
        }
    }

    /// Has the next flush of `window` cover the news of its RDMA.
    pub(crate) fn settle_window(&mut self, window: WindowKey) {
        for id in self.windows[window].accesses.values().copied().collect::<Vec<_>>() {
            if self.accesses[id.0].rdma_out > 0 {
                let peer = self.accesses[id.0].peer;
                self.tell(peer);
                self.accesses[id.0].mark = self.peers[peer.0].link.mark();
                self.soil(id);
            }
        }
    }

    pub(super) fn take_tally(&mut self, record: &Record<'_>) -> Result<(), Malformed> {
        let Header { window, offset, id, len, .. } = record.header;
        if record.kind == Kind::RailTally {
            let traffic =
                &mut self.net.rails.get_mut(id as usize).ok_or(Malformed("no such rail"))?.traffic;
            traffic.bytes_in = traffic.bytes_in.saturating_add(offset as u64).min(u64::MAX / 2);
            traffic.bytes_out = traffic.bytes_out.saturating_add(window).min(u64::MAX / 2);
        } else if let Some(key) = self.windows.find(window) {
            self.windows[key].rdma_in += u64::from(len);
        } else {
            self.totals.rdma_in += u64::from(len);
        }
        Ok(())
    }

    /// Adds the counters of one window to `stats`.
    pub(crate) fn add_window_stats(&self, window: WindowKey, stats: &mut Stats) {
        let state = &self.windows[window];
        state.exposure.tally.add_to(stats);
        stats.rdma_in += state.rdma_in;
        for access in state.accesses.values().map(|id| &self.accesses[id.0]) {
            stats.rdma_out += access.rdma_out;
            for (&path, &traffic) in Path::ALL.iter().zip(&access.traffic) {
                stats.add(path, self.peers[access.peer.0].rank, traffic);
            }
        }
    }

    pub(super) fn stats(&self) -> Stats {
        let mut stats = Stats { device: crate::memory::COUNTERS.read(), ..self.totals.clone() };
        self.windows.keys().for_each(|window| self.add_window_stats(window, &mut stats));
        for rail in &self.net.rails {
            let nic = stats.nics.entry(rail.info.nic.clone()).or_default();
            nic.bytes_out += rail.traffic.bytes_out;
            nic.bytes_in += rail.traffic.bytes_in;
        }
        stats
    }
}
