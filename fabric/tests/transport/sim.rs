//! The simulator misbehaves as it claims to, and catches every broken rule.

use farside_fabric::Error;
use farside_fabric::sim::{Config, Network};
use farside_fabric::transport::*;

use crate::side::{Memory, Rails, Side, Work, part, pattern};

/// An RDMA NIC with the smallest limit.
pub const HARDWARE: Config = Config {
    max_region: usize::MAX,
    seed: 1,
    max_msg_size: 256,
    local_registration: true,
    emulated: false,
    reorder: true,
    refuse: 0.3,
    lose: 0.0,
    repeat: 0.0,
    fail: 0.0,
    forget: 0.0,
    severs: true,
    first_spare: u32::MAX,
    atomics: true,
};

pub fn rails(config: Config) -> Option<Rails> {
    let network = Network::new(config);
    Some(Box::new(move || Box::new(network.rail(0))))
}

fn pair(config: Config) -> (Network, Side, Side) {
    let network = Network::new(config);
    let [a, b] = [0, 0].map(|index| Side::new(Box::new(network.rail(index))));
    (network, a, b)
}

/// Gives both sides more polls than any delay lasts.
fn settle(a: &mut Side, b: &mut Side) {
    for _ in 0..10_000 {
        a.poll();
        b.poll();
    }
}

#[test]
fn every_broken_rule_is_a_violation() {
    let [here, there] = [1, 2].map(|seed| Memory::new(&pattern(seed, 512)));
    let (network, mut a, mut b) = pair(HARDWARE);
    let good = a.link(&here, &mut b, &there);
    let source = Some(a.register(&here, Access::Source));
    let (endpoint, local) = (a.connect(&b), here.base.wrapping_add(257));
    let (offset, region) = (257, None);
    let misaligned = Atomic {
        endpoint: good.endpoint,
        remote: good.remote,
        offset: 4,
        width: 8,
        op: AtomicOp::Add(1),
    };
    let mut into_source = good;
    into_source.region = source;
    let broken = [
        Work::Write(part(good, 0, 257)),
        Work::Write(part(good, 0, 0)),
        Work::Write(Rdma { offset, ..good }),
        Work::Write(Rdma { local, ..good }),
        Work::Write(Rdma { region, ..good }),
        Work::Write(Rdma { endpoint, ..good }),
        Work::Read(into_source),
        Work::Atomic(misaligned),
        Work::Send(endpoint, &[0; 200], &[0; 57]),
    ];
    for work in broken {
        assert!(matches!(a.run(&mut b, work), Err(Error::Violation(_))));
    }
    assert_eq!(network.violations().len(), broken.len());
    assert_eq!([here.get(), there.get()], [1, 2].map(|it| pattern(it, 512)));
}

#[test]
fn letting_go_of_a_region_in_use_is_a_violation() {
    let [here, there] = [1, 2].map(|seed| Memory::new(&pattern(seed, 256)));
    let (network, mut a, mut b) = pair(Config::default());
    let write = a.link(&here, &mut b, &there);
    let token = a.post(&mut b, Work::Write(write));
    a.rail().deregister(write.region.unwrap());
    a.rail().forget(write.remote);
    b.rail().deregister(Region(1));
    settle(&mut a, &mut b);
    assert!(matches!(a.ended[&token], Err(Error::Violation(_))));
    assert_eq!(network.violations().len(), 3);
    assert_eq!(there.get(), pattern(2, 256));
}

#[test]
fn messages_overtake_each_other_only_when_asked_to() {
    for reorder in [false, true] {
        let (network, mut a, mut b) = pair(Config { reorder, ..HARDWARE });
        let (to, numbers) = (a.connect(&b), Vec::from_iter(0..100u8));
        for number in numbers.chunks(1) {
            a.post(&mut b, Work::Send(to, number, b""));
        }
        settle(&mut a, &mut b);
        assert_eq!((network.messages(), b.received.len()), (100, 100));
        assert_eq!(b.received.is_sorted(), !reorder);
    }
}

#[test]
fn an_emulated_write_reads_its_source_late_and_waits_for_the_target() {
    let [here, there] = [1, 2].map(|seed| Memory::new(&pattern(seed, 256)));
    let (_, mut a, mut b) = pair(Config::default());
    let write = a.link(&here, &mut b, &there);
    a.post(&mut b, Work::Write(write));
    here.set(&pattern(3, 256));
    (0..1000).for_each(|_| a.poll());
    assert!(!a.is_idle());
    settle(&mut a, &mut b);
    assert_eq!(there.get(), pattern(3, 256));
}

#[test]
fn a_cut_loses_some_writes_and_lands_others_until_an_end_closes() {
    for origin_closes in [false, true] {
        let (here, there) = (Memory::new(&[1; 64]), Memory::new(&[0; 64]));
        let (network, mut a, mut b) = pair(Config { refuse: 0.0, ..Config::default() });
        let whole = a.link(&here, &mut b, &there);
        for offset in 0..64 {
            a.offer(Work::Write(part(whole, offset, 1))).unwrap();
        }
        network.cut(0);
        (0..100).for_each(|_| a.poll());
        let verdicts = [(); 2].map(|()| a.rail().host_answers(whole.endpoint));
        assert!(matches!(verdicts, [None, Some(Err(_))]));
        if origin_closes {
            a = Side::new(Box::new(network.rail(0)));
        }
        settle(&mut a, &mut b);
        let landed = there.get().iter().filter(|&&byte| byte == 1).count();
        assert!(if origin_closes { 0..1 } else { 1..64 }.contains(&landed));
    }
}

#[test]
fn rails_of_different_networks_never_reach_each_other() {
    let network = Network::new(Config::default());
    let [mut a, mut b] = [0, 1].map(|index| Side::new(Box::new(network.rail(index))));
    let to = a.connect(&b);
    assert!((0..100).all(|_| a.offer(Work::Send(to, b"hello", b"")).is_none()));
    assert_eq!(a.rail().arm(), Armed::Nap);

    network.inject(&network.addresses()[1], b"raw").unwrap();
    settle(&mut a, &mut b);
    assert_eq!(b.received, [b"raw"]);
}
