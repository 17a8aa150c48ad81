//! What Farside has to see to on UCX, which checks little itself.

use farside_fabric::Error;
use farside_fabric::transport::*;

use crate::network::{between_hosts, rails, side};
use crate::side::{Memory, Side, Work, pair, part, pattern, wait};

#[test]
fn a_transfer_past_the_end_of_a_region_is_refused_at_the_origin() {
    let Some(rails) = rails("ucx") else { return };
    let [here, there] = [1, 2].map(|seed| Memory::new(&pattern(seed, 256)));
    let (mut a, mut b) = pair(&rails);
    let whole = a.link(&here, &mut b, &there);
    for offset in [1, 256, usize::MAX] {
        let outcome = a.run(&mut b, Work::Write(Rdma { offset, ..whole }));
        assert!(matches!(outcome, Err(Error::Violation(_))), "{outcome:?}");
    }
    assert_eq!(there.get(), pattern(2, 256));
}

#[test]
fn an_address_that_both_hosts_have_fails_at_once() {
    between_hosts(&["ucx"], |hosts, fabric| {
        let [mut a, b] = hosts.each_ref().map(|host| side(host, fabric, "lo"));
        let to = a.connect(&b);
        let token = a.offer(Work::Send(to, b"hello", b"")).unwrap();
        assert!(matches!(&a.ended[&token], Err(Error::Link(text)) if text.contains("127.0.0.1")));
    });
}

fn settle(sides: &mut [Side]) {
    wait(|| {
        sides.iter_mut().for_each(Side::poll);
        sides.iter().all(Side::is_idle)
    });
}

/// Three rails connect to each other all at once and trade random work. Then one closes.
#[test]
fn every_operation_ends_when_a_peer_closes_in_mid_stream() {
    const LEN: usize = 1 << 20;
    let Some(rails) = rails("ucx") else { return };
    let memory = [1, 2, 3].map(|seed| Memory::new(&pattern(seed, LEN)));
    let message = pattern(4, 100_000);
    for seed in 0..8 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut sides: Vec<_> = (0..3).map(|_| Side::new(rails())).collect();
        let mut links = Vec::new();
        for (from, to) in [(0, 1), (1, 0), (0, 2), (2, 0), (1, 2), (2, 1)] {
            let [origin, target] = sides.get_disjoint_mut([from, to]).unwrap();
            let link = origin.link(&memory[from], target, &memory[to]);
            origin.offer(Work::Read(part(link, 0, 1)));
            links.push((from, to, link));
        }
        settle(&mut sides);

        let mut between_survivors = Vec::new();
        for step in 0..100 {
            let (from, to, whole) = *random.choice(&links).unwrap();
            let len = LEN >> random.usize(..20);
            let (head, tail) = message[..len.min(message.len())].split_at(1);
            let (rdma, send) = (part(whole, 0, len), Work::Send(whole.endpoint, head, tail));
            // UCX aborts a target whose answer meets a closed connection. A closing rail waits
            // for its answers, but here nobody could poll the others meanwhile.
            let work = [send, Work::Write(rdma), Work::Read(rdma)]
                [random.usize(..if from == 2 { 1 } else { 3 })];
            let token = sides[from].offer(work).filter(|_| from != 2 && to != 2);
            between_survivors.extend(token.map(|token| (from, token)));
            random.choice(&mut sides).unwrap().poll();
            if step == 50 {
                sides.pop();
                links.retain(|(from, ..)| *from != 2);
            }
        }
        settle(&mut sides);
        for (from, token) in between_survivors {
            assert_eq!(sides[from].ended[&token], Ok(0), "seed {seed}");
        }
    }
}

#[test]
fn a_closing_rail_waits_for_the_answers_to_its_reads() {
    let Some(rails) = rails("ucx") else { return };
    let [here, there] = [1, 2].map(|seed| Memory::new(&pattern(seed, 64)));
    let (mut a, mut b) = pair(&rails);
    let whole = a.link(&here, &mut b, &there);
    a.run(&mut b, Work::Read(part(whole, 0, 32))).unwrap();
    a.post(&mut b, Work::Read(part(whole, 32, 32)));
    // The answer then lies in the closing rail's socket.
    wait(|| b.rail().arm() == Armed::Busy);
    b.poll();
    drop(a);
    assert_eq!(here.get(), there.get());
}
