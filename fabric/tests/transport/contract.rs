//! What every transport promises. Memory is declared before rails, so that it outlives them.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use farside_fabric::Error;
use farside_fabric::transport::*;
use rustix::event::{PollFd, PollFlags};

use crate::side::{Memory, PATIENCE, Rails, Side, Work, bytes, pair, part, pattern, wait};

/// Sizes on both sides of every power of two up to `most`, and `most` itself.
fn sizes(most: usize) -> impl Iterator<Item = usize> {
    let around = (1..usize::BITS - 1).flat_map(|bit| [(1 << bit) - 1, 1 << bit, (1 << bit) + 1]);
    around.take_while(move |&size| size < most).chain([most])
}

pub fn messages_of_every_size_arrive_whole(rails: &Rails) {
    let (mut a, mut b) = pair(rails);
    let to = a.connect(&b);
    assert!(a.limits().max_send >= 256);
    for len in sizes(a.limits().max_send) {
        for split in [0, len.min(40), len] {
            let mut message = pattern(len as u64, len);
            let (head, tail) = message.split_at(split);
            a.run(&mut b, Work::Send(to, head, tail)).unwrap();
            message.fill(0);
            a.until(&mut b, |_, b| !b.received.is_empty());
            let expected = [pattern(len as u64, len)];
            assert!(b.received == expected, "{len} bytes, split at {split}");
            b.received.clear();
        }
    }
}

pub fn a_flood_is_held_back_and_then_arrives_once(rails: &Rails) {
    /// More than the largest socket buffers hold, at either size.
    const UNBOUNDED: usize = 64 << 20;
    for len in [100, 12_000] {
        let tail = pattern(1, len);
        let heads: Vec<_> = (0..(UNBOUNDED / len) as u32).map(u32::to_be_bytes).collect();
        let (mut a, mut b) = pair(rails);
        let (to, tail) = (a.connect(&b), &tail[..len.min(a.limits().max_send - 4)]);
        a.run(&mut b, Work::Send(to, &heads[0], tail)).unwrap();

        let (mut sent, mut refusals) = (1, 0);
        while refusals < 200 {
            let head = heads.get(sent).expect("a rail's queue is bounded");
            match a.offer(Work::Send(to, head, tail)) {
                Some(_) => (sent, refusals) = (sent + 1, 0),
                None => refusals += 1,
            }
            a.poll();
        }
        b.until(&mut a, |b, a| b.received.len() >= sent && a.is_idle());
        assert!(a.all_succeeded());
        b.received.sort();
        let expected = heads[..sent].iter().map(|head| [head, tail].concat());
        assert!(b.received.into_iter().eq(expected));
    }
}

pub fn messages_that_are_held_do_not_stop_others(rails: &Rails) {
    let (mut a, mut b) = pair(rails);
    let to = a.connect(&b);
    let mut held = Vec::new();
    a.run(&mut b, Work::Send(to, b"hello", b"")).unwrap();
    a.until(&mut b, |_, b| b.received.len() == 1);
    for seed in 0..200 {
        let message = pattern(seed, 200);
        let mut token = None;
        wait(|| {
            token = token.or_else(|| a.offer(Work::Send(to, &message, b"")));
            a.poll();
            if let Some(Event::Received(message)) = b.rail().poll().unwrap() {
                held.push(message);
            }
            held.len() as u64 > seed && a.is_idle()
        });
    }
    for (message, seed) in held.into_iter().zip(0..) {
        assert_eq!(bytes(&message), pattern(seed, 200));
        b.rail().recycle(message);
    }
}

pub fn a_completed_write_is_in_the_targets_memory(rails: &Rails) {
    let (mut a, mut b) = pair(rails);
    let most = a.limits().max_rdma.min(4 << 20);
    let source = Memory::new(&pattern(1, most + 6));
    let target = Memory::new(&vec![0; most + 6]);
    let whole = a.link(&source, &mut b, &target);
    let mut expected = target.get();
    for len in sizes(most) {
        let data = pattern(len as u64, len + 3);
        source.set(&data);
        expected[3..3 + len].copy_from_slice(&data[3..]);
        a.run(&mut b, Work::Write(part(whole, 3, len))).unwrap();
        assert!(target.get() == expected, "a write of {len} bytes");
    }
    drop((a, b));
}

pub fn writes_and_reads_in_both_directions_move_the_right_bytes(rails: &Rails) {
    const LEN: usize = 2 << 20;
    let memory = [0, 1, 2, 3].map(|seed| Memory::new(&pattern(seed, LEN)));
    let mut expected = memory.each_ref().map(Memory::get);
    let (mut a, mut b) = pair(rails);
    let from_a = a.link(&memory[0], &mut b, &memory[1]);
    let from_b = b.link(&memory[2], &mut a, &memory[3]);

    let mut random = fastrand::Rng::with_seed(1);
    let mut offset = 0;
    while offset < LEN {
        let most = (1 << random.usize(..17)).min(from_a.len).min(LEN - offset);
        let len = random.usize(1..=most);
        let (origin, target, whole, here) = match random.bool() {
            true => (&mut a, &mut b, from_a, 0),
            false => (&mut b, &mut a, from_b, 2),
        };
        let (work, from, to) = match random.bool() {
            true => (Work::Write(part(whole, offset, len)), here, here + 1),
            false => (Work::Read(part(whole, offset, len)), here + 1, here),
        };
        origin.post(target, work);
        let moved = expected[from][offset..offset + len].to_vec();
        expected[to][offset..offset + len].copy_from_slice(&moved);
        offset += len + random.usize(..9);
    }
    a.until(&mut b, |a, b| a.is_idle() && b.is_idle());
    assert!(a.all_succeeded() && b.all_succeeded());
    assert!(memory.each_ref().map(Memory::get) == expected);
}

/// A real NIC also takes the whole burst without a poll, and a message behind it.
pub fn each_write_of_a_burst_has_landed_when_it_completes(rails: &Rails) {
    const WORDS: usize = 512;
    let [source, first, second] = [1, 2, 3].map(|seed| Memory::new(&pattern(seed, 8 * WORDS)));
    let (mut a, mut b) = pair(rails);
    let whole = a.link(&source, &mut b, &first);
    let exposed = b.register(&second, Access::Remote);
    let key = b.rail().export(exposed).unwrap();
    let other = Rdma { remote: a.rail().import(whole.endpoint, &key).unwrap(), ..whole };
    a.run(&mut b, Work::Write(part(whole, 0, 1))).unwrap();
    let is_deep = !a.limits().emulated && a.rail().info().provider != "sim";

    let regions = [(whole, &first), (other, &second)];
    let mut awaited = Vec::new();
    for (offset, (region, target)) in (0..8 * WORDS).step_by(8).zip(regions.into_iter().cycle()) {
        let write = Work::Write(part(region, offset, 8));
        let token = if is_deep { a.offer(write) } else { Some(a.post(&mut b, write)) };
        awaited.push((token.expect("the rail has room"), target, offset));
    }
    assert!(!is_deep || a.offer(Work::Send(whole.endpoint, b"too", b"")).is_some());
    let sent = source.get();
    a.until(&mut b, |a, _| {
        for (_, target, at) in awaited.extract_if(.., |(token, ..)| a.ended.contains_key(token)) {
            assert_eq!(target.get()[at..at + 8], sent[at..at + 8], "the write at {at}");
        }
        a.is_idle()
    });
    assert!(a.all_succeeded());
}

pub fn read_only_memory_can_be_a_source(rails: &Rails) {
    let [source, scratch, target] = [1, 2, 3].map(|seed| Memory::new(&pattern(seed, 256)));
    source.make_read_only();
    let (mut a, mut b) = pair(rails);
    let write = Rdma {
        local: source.base,
        region: Some(a.register(&source, Access::Source)),
        ..a.link(&scratch, &mut b, &target)
    };
    a.run(&mut b, Work::Write(write)).unwrap();
    assert_eq!(target.get(), source.get());
}

pub fn a_reused_address_is_registered_afresh(rails: &Rails) {
    let [mut source, mut target] = [0, 0].map(|_| Memory::new(&[0; 256]));
    let (mut a, mut b) = pair(rails);
    let endpoint = a.connect(&b);
    for seed in 0..4 {
        source.set(&pattern(seed, 256));
        let local = a.register(&source, Access::Local);
        let exposed = b.register(&target, Access::Remote);
        let key = b.rail().export(exposed).unwrap();
        let write = Rdma {
            endpoint,
            local: source.base,
            region: Some(local),
            remote: a.rail().import(endpoint, &key).unwrap(),
            offset: 0,
            len: 256,
        };
        a.run(&mut b, Work::Write(write)).unwrap();
        assert_eq!(target.get(), pattern(seed, 256));
        a.rail().forget(write.remote);
        a.rail().deregister(local);
        b.rail().deregister(exposed);
        source.replace_pages();
        target.replace_pages();
    }
}

pub fn atomics_fetch_and_update_words(rails: &Rails) {
    let [scratch, target] = [0, 0].map(|_| Memory::new(&[0; 32]));
    let (mut a, mut b) = pair(rails);
    let link = a.link(&scratch, &mut b, &target);
    let offered = a.limits().atomics;
    let mut apply = |offset, width, op| {
        let atomic = Atomic { endpoint: link.endpoint, remote: link.remote, offset, width, op };
        a.run(&mut b, Work::Atomic(atomic))
    };
    if !offered {
        let refused = apply(8, 8, AtomicOp::Add(1));
        return assert!(matches!(refused, Err(Error::Violation(_))));
    }
    let swap_if = |expected, new| AtomicOp::CompareSwap { expected, new };
    for (offset, width, largest) in [(8, 8, u64::MAX), (20, 4, u32::MAX.into())] {
        assert_eq!(apply(offset, width, AtomicOp::Swap(largest)), Ok(0));
        assert_eq!(apply(offset, width, AtomicOp::Add(6)), Ok(largest));
        assert_eq!(apply(offset, width, swap_if(4, 8)), Ok(5));
        assert_eq!(apply(offset, width, swap_if(5, 9)), Ok(5));
    }
    let (long, short) = (9u64.to_ne_bytes(), 9u32.to_ne_bytes());
    let expected = [&[0; 8][..], &long, &[0; 4], &short, &[0; 8]].concat();
    assert_eq!(target.get(), expected);
}

/// Polls, and sleeps whenever the rail allows it, until `done`.
fn sleep_until(side: &mut Side, mut done: impl FnMut(&mut Side) -> bool) {
    wait(|| {
        side.poll();
        if done(side) {
            return true;
        }
        match side.rail().arm() {
            Armed::Busy => {}
            Armed::Nap => std::thread::sleep(Duration::from_micros(200)),
            Armed::Sleep => {
                let descriptor = side.rail().descriptor().unwrap();
                let mut watched = [PollFd::new(&descriptor, PollFlags::IN)];
                let patience = (PATIENCE / 2).try_into().unwrap();
                let woken = rustix::event::poll(&mut watched, Some(&patience));
                assert_ne!(woken, Ok(0), "a wake-up was lost");
            }
        }
        false
    });
}

fn sleep_through(side: &mut Side, work: Work) {
    let mut token = None;
    sleep_until(side, |side| {
        token = token.or_else(|| side.offer(work));
        token.is_some() && side.is_idle()
    });
}

pub fn a_sleeping_rail_is_woken(rails: &Rails) {
    const ROUNDS: usize = 20;
    // More than a socket takes at once, so that the sender too must be woken halfway.
    let [source, target] = [1, 2].map(|seed| Memory::new(&pattern(seed, 6 << 20)));
    let (mut a, mut b) = pair(rails);
    let whole = a.link(&source, &mut b, &target);
    let (back, large) = (b.connect(&a), pattern(3, a.limits().max_send));
    let finished = AtomicBool::new(false);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            for round in 0..ROUNDS {
                sleep_until(&mut b, |b| b.received.len() > round);
                sleep_through(&mut b, Work::Send(back, b"pong", b""));
            }
            sleep_until(&mut b, |b| b.received.len() > ROUNDS);
            finished.store(true, SeqCst);
        });
        for round in 0..ROUNDS {
            let len = if round % 10 == 0 { whole.len } else { 8 };
            sleep_through(&mut a, Work::Write(part(whole, 0, len)));
            sleep_through(&mut a, Work::Read(part(whole, 0, len)));
            let ping = if round % 2 == 0 { &large } else { &large[..8] };
            sleep_through(&mut a, Work::Send(whole.endpoint, ping, b""));
            sleep_until(&mut a, |a| a.received.len() > round);
        }
        sleep_through(&mut a, Work::Send(whole.endpoint, b"end", b""));
        wait(|| {
            a.poll();
            finished.load(SeqCst)
        });
    });
    assert!(a.all_succeeded() && b.all_succeeded());
    assert!(target.get()[..whole.len] == source.get()[..whole.len]);
}

pub fn a_closed_peer_does_not_hurt_the_others(rails: &Rails) {
    for was_connected in [false, true] {
        let [source, target, lost] = [1, 2, 3].map(|seed| Memory::new(&pattern(seed, 256)));
        let (mut a, mut b) = pair(rails);
        let mut closed = Side::new(rails());
        let to_closed = a.link(&source, &mut closed, &lost);
        if was_connected {
            a.run(&mut closed, Work::Read(to_closed)).unwrap();
        }
        drop(closed);

        let to_open = a.link(&source, &mut b, &target);
        let mut doomed = Vec::new();
        for seed in 10..30 {
            doomed.extend(a.offer(Work::Write(to_closed)));
            a.offer(Work::Send(to_closed.endpoint, b"anyone?", b""));
            source.set(&pattern(seed, 256));
            a.run(&mut b, Work::Write(to_open)).unwrap();
            assert_eq!(target.get(), pattern(seed, 256));
        }
        let outcomes = doomed.iter().filter_map(|token| a.ended.get(token));
        for outcome in outcomes {
            assert!(matches!(outcome, Err(Error::Link(_))), "{outcome:?}");
        }
        assert_eq!(lost.get(), pattern(3, 256));
    }
}

pub fn closing_with_work_in_flight_leaves_memory_alone(rails: &Rails) {
    const LEN: usize = 8 << 20;
    for origin_closes in [false, true] {
        let [here, there] = [1, 2].map(|seed| Memory::new(&pattern(seed, LEN)));
        let (mut a, mut b) = pair(rails);
        let whole = a.link(&here, &mut b, &there);
        let len = whole.len.min(LEN / 8);
        // UCX 1.13 aborts if a rail closes in the handshake that its first write or read begins.
        a.run(&mut b, Work::Read(part(whole, 0, 1))).unwrap();
        for piece in 0..8 {
            let work = [Work::Write, Work::Read][piece % 2];
            a.post(&mut b, work(part(whole, piece * len, len)));
        }
        b.poll();
        a.poll();
        let (closing, mut staying, memory) = match origin_closes {
            true => (a, b, &here),
            false => (b, a, &there),
        };
        drop(closing);
        let before = memory.get();
        (0..1000).for_each(|_| staying.poll());
        assert!(memory.get() == before);
    }
}

pub fn a_rail_closes_with_messages_unread(rails: &Rails) {
    let (mut a, mut b) = pair(rails);
    let to = a.connect(&b);
    a.run(&mut b, Work::Send(to, b"read", b"")).unwrap();
    for _ in 0..100 {
        a.offer(Work::Send(to, b"unread", b""));
        a.poll();
    }
    drop(b);
    (0..100).for_each(|_| a.poll());
    assert!(a.ended.values().all(|outcome| matches!(outcome, Ok(_) | Err(Error::Link(_)))));
}

pub fn a_rail_outlives_a_peer_whose_messages_are_unread(rails: &Rails) {
    let (mut a, mut b) = pair(rails);
    let to = a.connect(&b);
    a.run(&mut b, Work::Send(to, b"first", b"")).unwrap();
    for _ in 0..100 {
        a.offer(Work::Send(to, b"parting", b""));
        a.poll();
    }
    drop(a);
    let mut c = Side::new(rails());
    let to = c.connect(&b);
    c.run(&mut b, Work::Send(to, b"later", b"")).unwrap();
    c.until(&mut b, |_, b| b.received.contains(&b"later".to_vec()));
    assert!(b.received.iter().all(|it| matches!(&it[..], b"first" | b"parting" | b"later")));
}

pub fn an_oversized_message_and_a_bad_address_are_errors(rails: &Rails) {
    let (mut a, mut b) = pair(rails);
    let to = a.connect(&b);
    let most = vec![0; a.limits().max_send];
    let outcome = a.run(&mut b, Work::Send(to, b"x", &most));
    assert!(matches!(outcome, Err(Error::Violation(_))), "{outcome:?}");
    assert!(a.rail().connect(b"").is_err());

    a.run(&mut b, Work::Send(to, b"still here", b"")).unwrap();
    a.until(&mut b, |_, b| !b.received.is_empty());
    assert_eq!(b.received, [b"still here"]);
}
