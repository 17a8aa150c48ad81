//! Fetches a neighbour's long message with one copy, by the kernel. A sender that is waiting *pushes* half of each round.
//!
//! Every such fetch ends as a pull by messages. That brings the whole message if a copy has failed, and otherwise one
//! byte, which shows that the sender had not given up its buffer while that was read.

use farside_fabric::shm::cross_memory::Direction;
use slab::Slab;

use super::cross_memory::{BlockCopy, ROUND};
use crate::link::{Links, PeerId};
use crate::memory::HostBlock;
use crate::protocol::Fetch;
use crate::wire::{MAX_HEAD, Malformed, OpId, ToPath};

struct CrossFetch {
    fetch: Fetch,
    /// What no round has covered yet, and where the whole message lies in the sender's process.
    rest: HostBlock,
    source: usize,
    is_reading: bool,
    is_pushed: bool,
    has_failed: bool,
}

/// What follows the end of a copy.
pub enum Next {
    /// The other half of its round must end first.
    Wait,
    /// This rank must make this copy, and [report](CrossFetches::end_read) on it.
    Read(OpId, BlockCopy),
    Pull(Fetch),
}

#[derive(Default)]
pub struct CrossFetches(Slab<CrossFetch>);

impl CrossFetches {
    /// Starts to bring a message from the sender's address `source` to `sink`, which has the length of `fetch`.
    pub fn begin(
        &mut self,
        fetch: Fetch,
        source: usize,
        sink: HostBlock,
        links: &mut Links,
    ) -> Next {
        let (is_reading, is_pushed, has_failed) = Default::default();
        let key = self.0.insert(CrossFetch {
            fetch,
            rest: sink,
            source,
            is_reading,
            is_pushed,
            has_failed,
        });
        self.advance(OpId(key as u32), true, links)
    }

    pub fn end_read(&mut self, op: OpId, copied: bool, links: &mut Links) -> Next {
        self.0[op.0 as usize].is_reading = false;
        self.advance(op, copied, links)
    }

    pub fn end_push(
        &mut self,
        peer: PeerId,
        op: OpId,
        copied: bool,
        links: &mut Links,
    ) -> Result<Next, Malformed> {
        let it = self.0.get_mut(op.0 as usize).filter(|it| it.is_pushed && it.fetch.peer == peer);
        it.ok_or(Malformed("a push that was not asked for"))?.is_pushed = false;
        Ok(self.advance(op, copied, links))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Whether a neighbour may be writing to a receive's buffer.
    pub fn are_pushed(&self) -> bool {
        self.0.iter().any(|(_, it)| it.is_pushed)
    }

    fn advance(&mut self, op: OpId, copied: bool, links: &mut Links) -> Next {
        let it = &mut self.0[op.0 as usize];
        it.has_failed |= !copied;
        if it.is_reading || it.is_pushed {
            return Next::Wait;
        }
        if it.has_failed || it.rest.len() == 0 {
            let CrossFetch { fetch, has_failed, .. } = self.0.remove(op.0 as usize);
            return Next::Pull(Fetch { len: if has_failed { fetch.len } else { 1 }, ..fetch });
        }
        let (Fetch { peer, send, len: whole, .. }, left) = (&it.fetch, it.rest.len());
        let mailbox = links[*peer].ring().expect("the sender is a neighbour").mailbox();
        let (pid, start, round) = (mailbox.pid(), whole - left, left.min(ROUND));
        it.is_pushed = mailbox.bell().is_polled() && links[*peer].takes_at_once(MAX_HEAD);
        let ours = if it.is_pushed { round / 2 } else { round };
        if it.is_pushed {
            let (address, len) = (it.rest.slice(ours..round).addresses().start, round - ours);
            links.send_now(
                *peer,
                ToPath::Push { send: *send, reply: op, start: start + ours, len, address },
            );
        }
        let (here, there) = (it.rest.slice(0..ours), it.source + start);
        (it.rest, it.is_reading) = (it.rest.slice(round..left), true);
        Next::Read(op, BlockCopy { direction: Direction::Read, pid, here, there })
    }
}
