use super::*;
use crate::ErrorClass;
use crate::link::testing::Star;
use crate::memory::HostBlock;
use crate::part::testing::{block, contents};
use crate::wire::{Record, ToOrigin};

const ENVELOPE: Envelope = Envelope { context: 1, source: 1, tag: 0 };
const ANY: Pattern = Pattern { context: 1, source: None, tag: None };

struct Rig {
    star: Star,
    peers: [PeerId; 2],
    matcher: Matcher,
}

impl Rig {
    fn new() -> Self {
        let (star, peers) = Star::new(1 << 20);
        Self { star, peers, matcher: Matcher::default() }
    }

    fn handle(&mut self, head: ToMatcher, payload: &[u8]) -> Result<Delivery, Malformed> {
        self.matcher.handle(
            self.peers[0],
            head,
            payload,
            &LayoutCache::default(),
            &mut self.star.links,
        )
    }

    fn arrive(&mut self, Envelope { context, source, tag }: Envelope, bytes: &[u8]) {
        assert!(matches!(
            self.handle(ToMatcher::Eager { context, source, tag }, bytes),
            Ok(Delivery::Done)
        ));
    }

    fn receive(&mut self, pattern: Pattern, len: usize) -> (Request, HostBlock, Delivery) {
        let (request, sink) = (Request::pending(), block(&vec![0; len]));
        let delivery = self.matcher.receive(pattern, sink.into(), &request, &mut self.star.links);
        (request, sink, delivery)
    }

    fn offer(&mut self, bytes: &[u8]) -> (Request, SendId) {
        let (data, layouts) = (block(bytes).into(), &mut LayoutCache::default());
        let request =
            self.matcher.offer(self.peers[0], ENVELOPE, data, None, layouts, &mut self.star.links);
        let [Record::Matcher(ToMatcher::Offer { send, .. })] = self.star.heads(self.peers[0])[..]
        else {
            panic!()
        };
        (request, send)
    }
}

#[test]
fn a_receive_takes_the_first_message_that_matches_whichever_came_first() {
    let envelopes = [
        Envelope { context: 2, ..ENVELOPE },
        ENVELOPE,
        Envelope { tag: 5, ..ENVELOPE },
        Envelope { source: 2, ..ENVELOPE },
        ENVELOPE,
    ];
    let patterns =
        [Pattern { source: Some(2), ..ANY }, Pattern { tag: Some(5), ..ANY }, ANY, ANY, ANY];
    for early in 0..=envelopes.len() {
        let mut rig = Rig::new();
        let mut messages = (0..).zip(envelopes);
        messages
            .by_ref()
            .take(early)
            .for_each(|(number, envelope)| rig.arrive(envelope, &[number]));
        let receives = patterns.map(|pattern| rig.receive(pattern, 1));
        messages.for_each(|(number, envelope)| rig.arrive(envelope, &[number]));
        let got =
            receives.map(|(request, sink, _)| request.is_complete().then(|| contents(sink)[0]));
        assert_eq!(got, [Some(3), Some(2), Some(1), Some(4), None]);
    }
}

#[test]
fn a_message_that_is_too_long_fills_its_buffer_and_is_an_error() {
    let mut rig = Rig::new();
    rig.arrive(ENVELOPE, b"abcdef");
    assert_eq!(rig.matcher.probe(ANY).map(|status| status.bytes), Some(6));
    let (request, sink, _) = rig.receive(ANY, 4);
    assert_eq!(request.result().unwrap().unwrap_err().class(), ErrorClass::Truncate);
    assert_eq!((contents(sink), rig.matcher.probe(ANY)), (b"abcd".into(), None));
}

#[test]
fn eager_messages_stop_at_the_credit_until_the_receiver_returns_some() {
    let (mut sender, mut receiver, bytes) = (Rig::new(), Rig::new(), [0; 30_000]);
    let (peer, mut sent) = (sender.peers[0], 0);
    let is_eager = |rig: &mut Rig| {
        rig.matcher.is_eager(peer, bytes.len(), SendMode::Standard, &rig.star.links)
    };
    while is_eager(&mut sender) {
        sender.matcher.send(peer, ENVELOPE, bytes.len(), &mut sender.star.links, |to| to.fill(0));
        receiver.arrive(ENVELOPE, &bytes);
        sent += 1;
    }
    assert_eq!((sent, receiver.star.heads(peer)), (CREDIT / (bytes.len() + OVERHEAD), vec![]));
    (0..sent / 3).for_each(|_| _ = receiver.receive(ANY, bytes.len()));
    let [Record::Matcher(credit)] = receiver.star.heads(peer)[..] else { panic!() };
    assert!(sender.handle(credit, &[]).is_ok() && is_eager(&mut sender));
}

#[test]
fn an_offer_is_pulled_in_order_by_its_receiver_alone_and_no_further_than_its_end() {
    let mut rig = Rig::new();
    let (request, send) = rig.offer(b"abcde");
    let pull = |len| ToMatcher::Pull { send, reply: OpId(3), len };
    assert!(
        rig.matcher
            .handle(rig.peers[1], pull(1), &[], &LayoutCache::default(), &mut rig.star.links)
            .is_err()
    );
    assert_eq!([2, 4, 3].map(|len| rig.handle(pull(len), &[]).is_ok()), [true, false, true]);
    let reply = |bytes: &[u8]| (Record::Origin(ToOrigin::Reply { op: OpId(3) }), bytes.to_vec());
    assert_eq!(rig.star.sent(rig.peers[0]), [reply(b"ab"), reply(b"cde")]);
    assert!(!request.is_complete());
    assert!(rig.handle(ToMatcher::Taken { send }, &[]).is_ok() && request.is_complete());
}

#[test]
fn a_send_is_cancelled_only_if_no_receive_has_matched_it() {
    for is_matched in [false, true] {
        let (mut sender, mut receiver) = (Rig::new(), Rig::new());
        let ((request, send), peer) = (sender.offer(b"abc"), sender.peers[0]);
        assert!(
            receiver
                .handle(ToMatcher::Offer { context: 1, source: 1, tag: 0, send, len: 3 }, &[])
                .is_ok()
        );
        assert!(
            !is_matched
                || matches!(receiver.receive(ANY, 3).2, Delivery::Fetch(fetch) if fetch.len == 3)
        );
        sender.matcher.cancel(&request, &mut sender.star.links);
        let [Record::Matcher(withdrawal)] = sender.star.heads(peer)[..] else { panic!() };
        assert!(receiver.handle(withdrawal, &[]).is_ok());
        if let [Record::Matcher(answer)] = receiver.star.heads(peer)[..] {
            assert!(sender.handle(answer, &[]).is_ok());
        }
        assert_eq!(
            request.result().map(|status| status.unwrap().cancelled),
            (!is_matched).then_some(true)
        );
    }
}
