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

/// Rails connect to each other all at once, and one closes at a random moment.
#[test]
fn every_operation_ends_however_a_peer_goes_away() {
    const LEN: usize = 2 << 20;
    let Some(rails) = rails("ucx") else { return };
    let memory = [1, 2, 3].map(|seed| Memory::new(&pattern(seed, LEN)));
    let message = pattern(4, 100_000);
    for seed in 0..12 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut sides: Vec<_> = (0..3).map(|_| Side::new(rails())).collect();
        let mut links = Vec::new();
        for (from, to) in [(0, 1), (1, 0), (0, 2), (2, 0), (1, 2), (2, 1)] {
            let [origin, target] = sides.get_disjoint_mut([from, to]).unwrap();
            links.push((from, to, origin.link(&memory[from], target, &memory[to])));
        }
        // UCX 1.13 fails an assertion of its own if a peer closes in the midst of a handshake.
        if farside_fabric::ucx::version().unwrap().starts_with("1.13.") {
            let hello =
                |(from, _, link): &(usize, usize, Rdma)| (*from, Work::Read(part(*link, 0, 1)));
            for (from, work) in links.iter().map(hello) {
                sides[from].offer(work);
            }
            settle(&mut sides);
        }
        let (closing, mut between_survivors) = (random.usize(..1 << (seed % 8 + 1)), Vec::new());
        for step in 0..closing + 60 {
            if step == closing {
                sides.pop();
                links.retain(|(from, ..)| *from != 2);
            }
            let (from, to, whole) = *random.choice(&links).unwrap();
            let len = LEN >> random.usize(..20);
            let (head, tail) = message[..len.min(message.len())].split_at(1);
            let work = [
                Work::Write(part(whole, 0, len)),
                Work::Read(part(whole, 0, len)),
                Work::Send(whole.endpoint, head, tail),
            ];
            let token = sides[from].offer(work[random.usize(..3)]);
            between_survivors
                .extend(token.filter(|_| from != 2 && to != 2).map(|token| (from, token)));
            random.choice(&mut sides).unwrap().poll();
        }
        settle(&mut sides);
        for (from, token) in between_survivors {
            assert_eq!(sides[from].ended[&token], Ok(0), "seed {seed}");
        }
    }
}
