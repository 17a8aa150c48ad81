//! Tells a peer about the RDMA on its memory, which it cannot see, for its counters.

use std::time::Duration;

use smallvec::SmallVec;

use crate::link::{Links, PeerId};
use crate::wire::ToPath;

/// How long news may wait, so that reporting costs next to nothing.
const DELAY: Duration = Duration::from_millis(20);
/// The window of the reads of a message. No window has this number.
pub const NO_WINDOW: u64 = 0;

/// What one peer has not been told.
#[derive(Default)]
pub struct UnreportedRdma {
    since: Option<Duration>,
    /// Transactions by window, and bytes written and read by the peer's rail.
    windows: SmallVec<[(u64, u32); 1]>,
    rails: SmallVec<[(u16, [u64; 2]); 1]>,
}

fn entry<K: PartialEq, V: Default>(list: &mut SmallVec<[(K, V); 1]>, key: K) -> &mut V {
    let index = list.iter().position(|(known, _)| *known == key).unwrap_or_else(|| {
        list.push((key, V::default()));
        list.len() - 1
    });
    &mut list[index].1
}

impl UnreportedRdma {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.windows.is_empty()
    }

    #[inline]
    pub fn add(
        &mut self,
        window: u64,
        transactions: u32,
        peer_rail: u16,
        [written, read]: [u64; 2],
    ) {
        *entry(&mut self.windows, window) += transactions;
        let bytes = entry(&mut self.rails, peer_rail);
        *bytes = [bytes[0] + written, bytes[1] + read];
    }

    pub fn tick(&mut self, peer: PeerId, now: Duration, links: &mut Links) {
        if !self.is_empty() && now >= *self.since.get_or_insert(now) + DELAY {
            self.send(peer, links);
        }
    }

    pub fn send(&mut self, peer: PeerId, links: &mut Links) {
        let Self { windows, rails, .. } = std::mem::take(self);
        for (window, transactions) in windows {
            links.send(peer, ToPath::WindowRdma { window, transactions }, false);
        }
        for (rail, [written, read]) in rails {
            links.send(peer, ToPath::RailRdma { rail, written, read }, false);
        }
    }
}
