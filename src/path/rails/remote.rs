//! The memory of peers that RDMA can reach: a window's part, an offered message or a leased region.

use farside_fabric::transport::{Endpoint, RemoteRegion};
use slab::Slab;
use smallvec::SmallVec;

use super::{Fault, Rails};
use crate::link::{Lane, PeerId};
use crate::protocol::RemoteId;

/// Joins the keys of all rails, each behind its length. A rail that has none gets an empty one.
pub fn pack_keys(keys: Vec<Option<Vec<u8>>>) -> Box<[u8]> {
    let with_length = |key: Vec<u8>| (key.len() as u16).to_ne_bytes().into_iter().chain(key);
    keys.into_iter().map(Option::unwrap_or_default).flat_map(with_length).collect()
}

fn unpack_keys(mut packed: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        let (len, rest) = packed.split_first_chunk()?;
        let key;
        (key, packed) = rest.split_at_checked(u16::from_ne_bytes(*len).into())?;
        Some(key)
    })
}

struct RemoteMemory {
    keys: Box<[u8]>,
    imported: SmallVec<[(Lane, Endpoint, RemoteRegion); 2]>,
}

#[derive(Default)]
pub struct RemoteMemories {
    all: Slab<RemoteMemory>,
    /// The keys that their rails have yet to forget.
    unused: Vec<(u16, RemoteRegion)>,
}

impl RemoteMemories {
    fn add(&mut self, keys: &[u8]) -> RemoteId {
        RemoteId(
            self.all.insert(RemoteMemory { keys: keys.into(), imported: SmallVec::new() }) as u32
        )
    }

    fn remove(&mut self, RemoteId(id): RemoteId) {
        let imported = self.all.remove(id as usize).imported.into_iter();
        self.unused.extend(imported.map(|(lane, _, region)| (lane.rail, region)));
    }

    fn take_unused(&mut self) -> impl Iterator<Item = (u16, RemoteRegion)> {
        self.unused.drain(..)
    }

    /// Its key for the peer's `rail`. It has none for a rail that the peer had closed.
    fn key(&self, RemoteId(id): RemoteId, rail: u16) -> Option<&[u8]> {
        unpack_keys(&self.all[id as usize].keys).nth(rail.into()).filter(|key| !key.is_empty())
    }

    #[inline(always)]
    fn imported(&self, RemoteId(id): RemoteId, lane: Lane) -> Option<(Endpoint, RemoteRegion)> {
        let found = self.all[id as usize].imported.iter().find(|&&(its, ..)| its == lane);
        found.map(|&(_, endpoint, region)| (endpoint, region))
    }

    fn note_import(&mut self, RemoteId(id): RemoteId, lane: Lane, to: Endpoint, it: RemoteRegion) {
        self.all[id as usize].imported.push((lane, to, it));
    }
}

impl Rails {
    /// Names memory of a peer by its `keys`, until it is [removed](Self::remove_remote).
    pub fn add_remote(&mut self, keys: &[u8]) -> RemoteId {
        self.memories.add(keys)
    }

    pub fn remove_remote(&mut self, memory: RemoteId) {
        self.memories.remove(memory);
        self.forget_unused_keys();
    }

    pub(super) fn forget_unused_keys(&mut self) {
        let Some(nics) = &mut self.nics else { return };
        for (rail, remote) in self.memories.take_unused() {
            nics.transports.get(rail).into_iter().for_each(|transport| transport.forget(remote));
        }
    }

    /// The endpoint of a lane, and the peer's `memory` as that lane knows it. The watchdog will find a
    /// lane silent for whose rail the peer has no key.
    #[inline(always)]
    pub fn reach(
        &mut self,
        peer: PeerId,
        memory: RemoteId,
        lane: Lane,
    ) -> Option<(Endpoint, RemoteRegion)> {
        self.memories.imported(memory, lane).or_else(|| self.import(peer, memory, lane))
    }

    #[inline(never)]
    fn import(
        &mut self,
        peer: PeerId,
        memory: RemoteId,
        lane: Lane,
    ) -> Option<(Endpoint, RemoteRegion)> {
        let (_, endpoint) = self.connection(peer, lane)?;
        let key = self.memories.key(memory, lane.peer_rail)?;
        let remote = (self.nics.as_mut()?.transports.get(lane.rail)?)
            .import(endpoint, key)
            .map_err(|cause| self.faults.push_back(Fault::Rail(lane.rail, cause.to_string())))
            .ok()?;
        self.memories.note_import(memory, lane, endpoint, remote);
        Some((endpoint, remote))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_rail_finds_its_own_key_and_none_in_keys_that_are_cut_short() {
        let keys = pack_keys(vec![Some(vec![1; 300]), None, Some(vec![2, 3])]);
        let mut memories = RemoteMemories::default();
        let [whole, cut] = [keys.len(), keys.len() - 1].map(|len| memories.add(&keys[..len]));
        let found = [0, 1, 2, 3].map(|rail| memories.key(whole, rail));
        assert_eq!(found, [Some(&[1; 300][..]), None, Some(&[2, 3]), None]);
        assert_eq!(memories.key(cut, 2), None);
    }
}
