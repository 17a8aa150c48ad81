use std::sync::atomic::Ordering::Relaxed;

use farside_fabric::shm::{Heap, Mailbox, OnFork};

use super::*;
use crate::link::testing::Star;
use crate::memory::HostBlock;
use crate::part::gate::Demand;
use crate::part::testing::{self, block, contents};
use crate::part::{LockKind, Verb};
use crate::wire::{OpId, Record};

const WINDOW: u64 = 3;

/// The server of rank 0, which has a part of 8 bytes and is the root of the hosts.
struct Rig {
    star: Star,
    server: Server,
    memory: HostBlock,
}

impl Rig {
    fn new(is_dynamic: bool) -> (Self, [PeerId; 2]) {
        let ((star, peers), memory) = (Star::new(256), block(b"........"));
        let (part, mailbox) = (
            testing::part(memory, is_dynamic),
            Mailbox::create(&Heap::new(OnFork::Share).unwrap(), 1),
        );
        let neighbours =
            [Neighbour { control: *part.control(), mailbox: mailbox.unwrap().into() }].into();
        let mut server = Server::new(0, 3, Duration::from_millis(1));
        server.expose(
            WINDOW,
            Exposure {
                part,
                is_dynamic,
                descriptor: crate::protocol::Descriptor { extent: part.extent(), keys: [].into() },
                neighbours,
                leader: 0,
                parent: None,
                declare: None,
            },
        );
        (Self { star, server, memory }, peers)
    }

    /// Returns whether the record was well formed.
    fn handle(&mut self, peer: PeerId, head: ToServer, payload: &[u8]) -> bool {
        let handled = self.server.handle(
            peer,
            head,
            payload,
            &mut LayoutCache::default(),
            &mut self.star.links,
        );
        (0..2).for_each(|_| _ = self.server.advance(Duration::ZERO, &mut self.star.links));
        handled.is_ok()
    }
}

fn blocks(verb: Verb, len: u32, offset: isize) -> ToServer {
    ToServer::Blocks { verb, len, reply: verb.fetches().then_some(OpId(5)), window: WINDOW, offset }
}

fn put(offset: isize, len: usize) -> ToServer {
    ToServer::Piece {
        verb: Verb::Put,
        len: len as u32,
        reply: None,
        window: WINDOW,
        offset,
        count: len,
        position: 0,
        layout: None,
    }
}

#[test]
fn the_blocks_of_one_record_are_applied_in_order_and_get_one_reply() {
    let (mut rig, [peer, _]) = Rig::new(false);
    let at = |offset: isize| offset.to_ne_bytes();
    assert!(rig.handle(
        peer,
        blocks(Verb::Put, 2, 0),
        &[&b"ab"[..], &at(6), b"cd", &at(1), b"ef"].concat()
    ));
    assert_eq!(contents(rig.memory), b"aef...cd");
    assert!(rig.handle(peer, blocks(Verb::Get, 2, 6), &at(0)));
    assert_eq!(
        rig.star.sent(peer),
        [(Record::Origin(ToOrigin::Reply { op: OpId(5) }), b"cdae".into())]
    );
}

#[test]
fn a_record_that_does_not_fit_changes_nothing() {
    let (mut rig, [peer, _]) = Rig::new(false);
    for head in [
        blocks(Verb::Put, 2, 7),
        blocks(Verb::Put, 2, -1),
        blocks(Verb::Put, 3, 0),
        put(0, 3),
        ToServer::Unlock { window: WINDOW },
    ] {
        assert!(!rig.handle(peer, head, b"xx"), "{head:?}");
    }
    rig.server.withdraw(WINDOW);
    assert!(!rig.handle(peer, put(0, 2), b"xx"));
    assert_eq!(contents(rig.memory), b"........");
}

#[test]
fn an_access_beyond_what_is_attached_is_a_fault_that_raises_no_counter() {
    let (mut rig, [peer, _]) = Rig::new(true);
    rig.server.regions(WINDOW).unwrap().attach(2, 4).unwrap();
    for (offset, count) in [(5, 0), (-1, 0), (4, 1)] {
        assert!(rig.handle(peer, put(offset, 2), b"xx"));
        assert!(rig.handle(
            peer,
            ToServer::Notify { window: WINDOW, counter: 0, follows_data: true },
            &[]
        ));
        assert_eq!(rig.server.part(WINDOW).unwrap().control().counters()[0].load(Relaxed), count);
    }
    let fault = |start| {
        Record::Origin(ToOrigin::Fault {
            window: WINDOW,
            verb: Verb::Put,
            start,
            end: start + 2,
            reply: None,
            len: 2,
        })
    };
    assert_eq!(
        (rig.star.heads(peer), contents(rig.memory)),
        (vec![fault(5), fault(-1)], b"....xx..".into())
    );
}

#[test]
fn a_block_beyond_what_is_attached_is_a_fault_between_the_replies_to_the_others() {
    let (mut rig, [peer, _]) = Rig::new(true);
    rig.server.regions(WINDOW).unwrap().attach(2, 4).unwrap();
    let at = |offset: isize| offset.to_ne_bytes();
    assert!(rig.handle(peer, blocks(Verb::Put, 2, 2), &[&b"ab"[..], &at(4), b"cd"].concat()));
    assert!(rig.handle(peer, blocks(Verb::Get, 2, 4), &[at(5), at(2)].concat()));
    let (op, verb) = (OpId(5), Verb::Get);
    let fault = ToOrigin::Fault { window: WINDOW, verb, start: 5, end: 7, reply: Some(op), len: 2 };
    let reply = ToOrigin::Reply { op };
    let expected = [(reply, &b"cd"[..]), (fault, b""), (reply, b"ab")];
    assert_eq!(
        rig.star.sent(peer),
        expected.map(|(head, bytes)| (Record::Origin(head), bytes.into()))
    );
    assert_eq!(contents(rig.memory), b"..abcd..");
}

#[test]
fn what_follows_a_lock_request_waits_for_the_lock() {
    let (mut rig, [first, second]) = Rig::new(false);
    let (unlock, grant) = (
        ToServer::Unlock { window: WINDOW },
        Record::Origin(ToOrigin::Grant { window: WINDOW, was_queued: true }),
    );
    for (peer, bytes) in [(first, b"11"), (second, b"22")] {
        assert!(rig.handle(
            peer,
            ToServer::Lock { window: WINDOW, kind: LockKind::Exclusive, demand: Demand::Plain },
            &[]
        ));
        assert!(rig.handle(peer, put(0, 2), bytes));
    }
    assert!(rig.handle(second, unlock, &[]));
    assert_eq!([first, second].map(|peer| rig.star.heads(peer)), [vec![grant], vec![]]);
    assert_eq!(contents(rig.memory), b"11......");
    assert!(rig.handle(first, unlock, &[]));
    assert_eq!((rig.star.heads(second), contents(rig.memory)), (vec![grant], b"22......".into()));
    assert!(!rig.server.part(WINDOW).unwrap().control().lock().has_writer());
}

#[test]
fn the_root_grants_a_permit_to_the_host_that_wants_it() {
    let (mut rig, [peer, _]) = Rig::new(false);
    let permit = |from, note| ToServer::Permit { window: WINDOW, from, note };
    assert!(!rig.handle(peer, permit(3, Note::Return), &[]));
    assert!(rig.handle(peer, permit(2, Note::Want(Mode::All, Demand::Plain)), &[]));
    let sent = |event| if let Event::Send(rank, head) = event { Some((rank, head)) } else { None };
    let sent: Vec<_> = std::iter::from_fn(|| rig.server.take_event()).filter_map(sent).collect();
    assert_eq!(sent, [(2, permit(0, Note::Grant(Mode::All, Demand::Plain)))]);
    assert!(!rig.server.is_busy());
}
