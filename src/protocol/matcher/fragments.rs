//! Puts together an eager message that comes in several records.

use super::{Arrival, Body, CREDIT, Claimed, Delivery, Matcher, Receive, takes_at_once};
use crate::link::{Links, PeerId};
use crate::wire::Malformed;

/// An eager message of which `filled` bytes are here. They go straight to its `receive` if it has
/// one that can take them, and otherwise to `bytes`. Without a receive, it is matched once it is whole.
pub struct Partial {
    arrival: Arrival,
    filled: usize,
    receive: Option<Receive>,
    bytes: Vec<u8>,
}

impl Matcher {
    /// An eager message begins with a fragment of `first` bytes.
    pub(super) fn begin(&mut self, arrival: Arrival, first: usize) -> Result<(), Malformed> {
        if !(first..=CREDIT).contains(&arrival.len)
            || self.senders.entry(arrival.peer).partial.is_some()
        {
            return Err(Malformed("a message that cannot begin"));
        }
        let receive = self.take_receive(arrival.envelope);
        self.senders.entry(arrival.peer).partial =
            Some(Partial { arrival, filled: 0, receive, bytes: Vec::new() });
        Ok(())
    }

    pub(super) fn take_fragment(
        &mut self,
        peer: PeerId,
        fragment: &[u8],
        links: &mut Links,
    ) -> Result<Delivery, Malformed> {
        let slot = &mut self.senders.entry(peer).partial;
        let partial = slot.as_mut().filter(|it| it.filled + fragment.len() <= it.arrival.len);
        let Partial { arrival: Arrival { len, .. }, filled, receive, bytes } =
            partial.ok_or(Malformed("a fragment of no message"))?;
        match receive.as_ref().map(|it| it.sink.get()).filter(|&sink| takes_at_once(sink, *len)) {
            Some(sink) => sink.write(*filled, fragment),
            None => {
                bytes.reserve_exact(*len - *filled);
                bytes.extend_from_slice(fragment);
            }
        }
        *filled += fragment.len();
        Ok(match slot.take_if(|it| it.filled == it.arrival.len) {
            None => Delivery::Done,
            Some(Partial { arrival, receive: Some(receive), bytes, .. }) if bytes.is_empty() => {
                self.finish(arrival, receive.request, links);
                Delivery::Done
            }
            Some(Partial { arrival, receive, bytes, .. }) => {
                let receive = receive.or_else(|| self.take_receive(arrival.envelope));
                self.arrive(Claimed { arrival, body: Body::Here(bytes.into()) }, receive, links)
            }
        })
    }
}
