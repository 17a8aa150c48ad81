//! Names for the ranks that this one has a link to, and tables by those names.

/// A rank that this one has met. The numbers are dense, so they index tables.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PeerId(pub(super) u32);

impl PeerId {
    #[inline(always)]
    pub(super) fn index(self) -> usize {
        self.0 as usize
    }
}

/// A value for each peer, which begins as the default.
#[derive(Default)]
pub struct PerPeer<T>(Vec<T>);

impl<T: Default> PerPeer<T> {
    #[inline(always)]
    pub fn get(&self, peer: PeerId) -> Option<&T> {
        self.0.get(peer.index())
    }

    #[inline(always)]
    pub fn get_mut(&mut self, peer: PeerId) -> Option<&mut T> {
        self.0.get_mut(peer.index())
    }

    #[inline(always)]
    pub fn entry(&mut self, peer: PeerId) -> &mut T {
        if peer.index() >= self.0.len() {
            self.grow(peer);
        }
        &mut self.0[peer.index()]
    }

    #[cold]
    fn grow(&mut self, peer: PeerId) {
        self.0.resize_with(peer.index() + 1, T::default);
    }
}
