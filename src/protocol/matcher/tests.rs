use super::*;
use crate::ErrorClass;
use crate::link::testing::Star;
use crate::memory::HostBlock;
use crate::part::testing::{block, contents};
use crate::protocol::Handled;
use crate::wire::{OpId, Record, ToOrigin};

const ENVELOPE: Envelope = Envelope { context: 1, source: 1, tag: 0 };
const ANY: Pattern = Pattern { context: 1, source: None, tag: None };

struct Rig {
    star: Star,
    peers: [PeerId; 2],
    matcher: Matcher,
    outbox: Outbox,
}

impl Rig {
    fn new() -> Self {
        let (star, peers) = Star::new(1 << 20);
        Self { star, peers, matcher: Matcher::default(), outbox: Outbox::default() }
    }

    fn answer(&mut self, head: ToOutbox) -> Handled {
        self.outbox.handle(self.peers[0], head, &mut self.star.links)
    }

    fn send(&mut self, len: usize, mode: SendMode) {
        let data = block(&vec![0; len]).into();
        self.outbox.send(self.peers[0], ENVELOPE, data, mode, &mut self.star.links);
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
        let head = ToMatcher::Eager { context, source, tag };
        if !self.matcher.try_deliver(self.peers[0], head, bytes, &mut self.star.links) {
            assert!(matches!(self.handle(head, bytes), Ok(Delivery::Done)));
        }
    }

    fn receive(&mut self, pattern: Pattern, len: usize) -> (Request, HostBlock, Delivery) {
        let sink = block(&vec![0; len]);
        let (request, delivery) = match self.matcher.claim(pattern) {
            Some(message) => {
                self.matcher.receive_claimed(message, sink.into(), &mut self.star.links)
            }
            None => (self.matcher.post(pattern, sink.into()), Delivery::Done),
        };
        (request, sink, delivery)
    }

    fn offer(&mut self, bytes: &[u8]) -> (Request, SendId) {
        let (data, layouts) = (block(bytes).into(), &mut LayoutCache::default());
        let request = self.outbox.offer(
            self.peers[0],
            ENVELOPE,
            data,
            Access::None,
            layouts,
            &mut self.star.links,
        );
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
    let is_eager =
        |rig: &mut Rig| rig.outbox.is_eager(peer, bytes.len(), SendMode::Standard, &rig.star.links);
    while is_eager(&mut sender) {
        sender.send(bytes.len(), SendMode::Standard);
        receiver.arrive(ENVELOPE, &bytes);
        sent += 1;
    }
    assert_eq!((sent, receiver.star.heads(peer)), (CREDIT / (bytes.len() + OVERHEAD), vec![]));
    (0..sent / 3).for_each(|_| _ = receiver.receive(ANY, bytes.len()));
    let [Record::Outbox(credit)] = receiver.star.heads(peer)[..] else { panic!() };
    assert!(sender.answer(credit).is_ok() && is_eager(&mut sender));
}

#[test]
fn an_offer_is_pulled_in_order_by_its_receiver_alone_and_no_further_than_its_end() {
    let mut rig = Rig::new();
    let (request, send) = rig.offer(b"abcde");
    let pull = |len| ToOutbox::Pull { send, reply: OpId(3), len };
    assert!(rig.outbox.handle(rig.peers[1], pull(1), &mut rig.star.links).is_err());
    assert_eq!([2, 4, 3].map(|len| rig.answer(pull(len)).is_ok()), [true, false, true]);
    let reply = |bytes: &[u8]| (Record::Origin(ToOrigin::Reply { op: OpId(3) }), bytes.to_vec());
    assert_eq!(rig.star.sent(rig.peers[0]), [reply(b"ab"), reply(b"cde")]);
    assert!(!request.is_complete());
    assert!(rig.answer(ToOutbox::Taken { send }).is_ok() && request.is_complete());
}

#[test]
fn a_send_is_cancelled_only_if_no_receive_has_matched_it() {
    for is_matched in [false, true] {
        let (mut sender, mut receiver) = (Rig::new(), Rig::new());
        let ((request, send), peer) = (sender.offer(b"abc"), sender.peers[0]);
        assert!(
            receiver
                .handle(
                    ToMatcher::Offer { context: 1, source: 1, tag: 0, send, len: 3, address: 0 },
                    &[]
                )
                .is_ok()
        );
        assert!(
            !is_matched
                || matches!(receiver.receive(ANY, 3).2, Delivery::Fetch(fetch) if fetch.len == 3)
        );
        assert!(sender.outbox.cancel(&request, &mut sender.star.links));
        let [Record::Matcher(withdrawal)] = sender.star.heads(peer)[..] else { panic!() };
        assert!(receiver.handle(withdrawal, &[]).is_ok());
        if let [Record::Outbox(answer)] = receiver.star.heads(peer)[..] {
            assert!(sender.answer(answer).is_ok());
        }
        assert_eq!(
            request.result().map(|status| status.unwrap().cancelled),
            (!is_matched).then_some(true)
        );
    }
}

#[test]
fn fragments_make_one_message_whenever_its_receive_comes_and_however_short_that_is() {
    let begin = ToMatcher::Begin { context: 1, source: 1, tag: 0, len: 7 };
    let next = ToMatcher::Continue {};
    let fragments = [(begin, &b"abc"[..]), (next, b"de"), (next, b"fg")];
    for (early, room) in (0..=3).flat_map(|early| [(early, 9), (early, 7), (early, 4)]) {
        let mut rig = Rig::new();
        let feed = |rig: &mut Rig, fragments: &[(ToMatcher, &[u8])]| {
            assert!(fragments.iter().all(|&(head, bytes)| rig.handle(head, bytes).is_ok()));
        };
        feed(&mut rig, &fragments[..early]);
        let (request, sink, _) = rig.receive(ANY, room);
        assert_eq!(request.is_complete(), early == 3);
        feed(&mut rig, &fragments[early..]);
        let outcome = request.result().unwrap().map(|it| it.bytes).map_err(|it| it.class());
        assert_eq!(outcome, if room < 7 { Err(ErrorClass::Truncate) } else { Ok(7) });
        assert_eq!(contents(sink), b"abcdefg\0\0"[..room]);
    }
}

#[test]
fn fragments_that_make_no_message_are_refused() {
    let begin = |len| ToMatcher::Begin { context: 1, source: 1, tag: 0, len };
    let (mut rig, next) = (Rig::new(), ToMatcher::Continue {});
    let records = [next, begin(u32::MAX), begin(1), begin(3), begin(3), next];
    let accepted = records.map(|head| rig.handle(head, b"ab").is_ok());
    assert_eq!(accepted, [false, false, false, true, false, false]);
}

#[test]
fn only_a_burst_of_nonblocking_sends_shares_frames() {
    let frames = |mode, waits: bool| {
        let mut rig = Rig::new();
        let before = rig.star.links.counts().0;
        for _ in 0..64 {
            rig.send(8, mode);
            if waits {
                rig.outbox.end_burst();
            }
        }
        rig.star.links.counts().0 - before
    };
    assert_eq!(frames(SendMode::Nonblocking, false), crate::plan::UNBATCHED_SENDS);
    assert_eq!([frames(SendMode::Nonblocking, true), frames(SendMode::Standard, false)], [64; 2]);
}

#[test]
fn any_of_many_receives_can_be_cancelled_and_the_rest_keep_their_order() {
    let mut rig = Rig::new();
    let receives: Vec<_> = (0..100).map(|_| rig.receive(ANY, 1)).collect();
    receives.iter().rev().step_by(2).for_each(|(request, ..)| rig.matcher.cancel(request));
    (0..50).for_each(|number| rig.arrive(ENVELOPE, &[number]));
    for (number, (request, sink, _)) in (0..).zip(receives) {
        let got = (request.result().unwrap().unwrap().cancelled, contents(sink)[0]);
        assert_eq!(got, if number % 2 == 1 { (true, 0) } else { (false, number / 2) });
    }
}
