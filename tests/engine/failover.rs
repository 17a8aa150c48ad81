//! Rails that go down, peers that vanish, and peers that are only stopped.
#![allow(unsafe_code)]

use std::process::Command;
use std::time::Duration;

use farside::raw::{Assert, Buffer, Comm, Simulation, Target};
use farside::{Datatype, ErrorClass, Layout, Op, Primitive};

use crate::support::{Job, Words, word_at};

const ROUNDS: u64 = 24;
/// The words of a dense put, and of each of the strided put and the accumulate.
const DENSE: usize = 40_000;
const SPARSE: usize = 10_000;
const STRIDED_AT: usize = DENSE;
const SUMS_AT: usize = STRIDED_AT + 2 * SPARSE;
const TICKET_AT: usize = SUMS_AT + SPARSE;

fn words(data: &mut [u64]) -> Buffer<'static> {
    Buffer::new(data.as_mut_ptr().cast(), data.len(), Layout::of(Primitive::U64))
}

/// Each of two ranks streams every kind of transfer to the other, and calls `cut` in mid-flight.
fn stream_through(comm: &Comm, cut: impl Fn()) {
    let (window, peer) = (Words::allocate(comm, TICKET_AT + 1), 1 - comm.rank());
    let every_other = Datatype::vector(SPARSE, 1, 2, &Datatype::of(Primitive::U64));
    let every_other = every_other.unwrap().commit();
    let strided = Target { layout: &every_other, ..word_at(peer, STRIDED_AT, 1) };
    let value = |round: u64, index: usize| round << 32 | index as u64;
    window.lock_all(Assert::default()).unwrap();
    for round in 1..=ROUNDS {
        let mut data: Vec<_> = (0..DENSE).map(|index| value(round, index)).collect();
        let (mut ones, mut back) = (vec![1; SPARSE], vec![0; DENSE]);
        // SAFETY: each buffer outlives the flush that follows its operation.
        unsafe {
            window.put(words(&mut data), word_at(peer, 0, DENSE)).unwrap();
            window.put(words(&mut data[..SPARSE]), strided).unwrap();
            window.accumulate(words(&mut ones), word_at(peer, SUMS_AT, SPARSE), Op::Sum).unwrap();
            if round == ROUNDS / 2 {
                cut();
            }
            assert_eq!(window.fetch(Op::Sum, 1, peer, TICKET_AT), round - 1);
            window.get(words(&mut back), word_at(peer, 0, DENSE)).unwrap();
        }
        window.flush(peer).unwrap();
        assert!(back == data, "round {round} read back other data");
    }
    window.unlock_all().unwrap();
    comm.barrier().unwrap();

    assert!((0..DENSE).all(|index| window.load(index) == value(ROUNDS, index)));
    for index in 0..SPARSE {
        assert_eq!(window.load(STRIDED_AT + 2 * index), value(ROUNDS, index));
        assert_eq!(window.load(STRIDED_AT + 2 * index + 1), 0);
        assert_eq!(window.load(SUMS_AT + index), ROUNDS, "every accumulate is applied once");
    }
    assert_eq!(window.load(TICKET_AT), ROUNDS);
}

fn impatient(rails: u32, seed: u64) -> Simulation {
    let mut simulation = Simulation::new(vec![0, 1]);
    (simulation.rails, simulation.config.seed) = (rails, seed);
    simulation.config.max_msg_size = 16 << 10;
    simulation.settings.rail_timeout = Duration::from_millis(200);
    simulation.settings.peer_timeout = Duration::from_millis(600);
    simulation
}

#[test]
fn a_simulated_rail_that_is_cut_loses_nothing_and_repeats_nothing() {
    for seed in 0..6 {
        impatient(3, seed).run(|runtime, network| {
            stream_through(&Comm::world(&runtime), || network.cut(seed as u32 % 3));
        });
    }
}

#[test]
fn with_every_simulated_rail_cut_the_error_names_the_peer() {
    impatient(2, 0).run(|runtime, network| {
        let (comm, peer) = (Comm::world(&runtime), 1 - runtime.rank());
        // It can never be freed.
        let window = std::mem::ManuallyDrop::new(Words::allocate(&comm, 1));
        window.lock_all(Assert::default()).unwrap();
        let error = loop {
            window.add(&1, peer, 0);
            match window.flush(peer) {
                Ok(()) if window.load(0) > 0 => (0..2).for_each(|rail| network.cut(rail)),
                Ok(()) => {}
                Err(error) => break error,
            }
        };
        assert_eq!(error.class(), ErrorClass::PeerLost);
        assert!(
            error.to_string().starts_with(&format!("rank {peer} cannot be reached")),
            "{error}"
        );
    });
}

/// Takes down an interface of the namespace host that this rank runs on.
fn unplug(nic: &str) {
    assert!(Job::is_running());
    assert!(Command::new("ip").args(["link", "set", nic, "down"]).status().unwrap().success());
}

fn cut_a_real_rail(fabric: &str, nic: &'static str) {
    let job = Job::on_hosts(&[1, 1]).rails(3).setting("FARSIDE_FABRIC", fabric);
    let output = job.setting("FARSIDE_RAIL_TIMEOUT", 1).output(|comm| {
        stream_through(comm, || {
            if comm.rank() == 1 {
                unplug(nic);
            }
        });
    });
    let Some(output) = output else { return };
    let errors = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{errors}");
    for rank in ["rank 0 on host1", "rank 1 on host2"] {
        let warning = format!("{rank}: {nic} is taken out");
        assert_eq!(errors.matches(&warning).count(), 1, "{errors}");
    }
}

#[test]
fn the_rail_of_small_messages_goes_down_on_libfabric() {
    cut_a_real_rail("ofi", "rail0");
}

#[test]
fn another_rail_goes_down_on_libfabric() {
    cut_a_real_rail("ofi", "rail2");
}

#[test]
fn a_rail_goes_down_on_ucx() {
    cut_a_real_rail("ucx", "rail1");
}

#[test]
fn with_the_only_rail_down_the_error_names_the_peer() {
    let job = Job::on_hosts(&[1, 1]).setting("FARSIDE_PEER_TIMEOUT", 4);
    let output = job.output(|comm| {
        let window = Words::allocate(comm, 1);
        window.lock_all(Assert::default()).unwrap();
        if comm.rank() == 1 {
            while window.load(0) == 0 {
                std::thread::yield_now();
            }
            unplug("rail0");
            std::thread::sleep(Duration::from_secs(120));
        }
        loop {
            window.add(&1, 1, 0);
            if let Err(error) = window.flush(1) {
                comm.runtime().abort(7, &error.to_string());
            }
        }
    });
    let Some(output) = output else { return };
    let errors = String::from_utf8_lossy(&output.stderr);
    assert_eq!(output.status.code(), Some(7), "{errors}");
    assert!(errors.contains("rank 1 cannot be reached over rail0"), "{errors}");
}

#[test]
fn a_target_that_is_stopped_is_not_declared_dead() {
    let job = Job::on_hosts(&[1, 1]).rails(2).setting("FARSIDE_RAIL_TIMEOUT", 1);
    let output = job.setting("FARSIDE_PEER_TIMEOUT", 4).output(|comm| {
        stream_through(comm, || {
            if comm.rank() == 1 {
                let pause = format!("kill -STOP {0}; sleep 7; kill -CONT {0}", std::process::id());
                assert!(Command::new("sh").args(["-c", &pause]).status().unwrap().success());
            }
        });
    });
    let Some(output) = output else { return };
    let errors = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success() && !errors.contains("taken out"), "{errors}");
}

#[test]
fn a_stranger_cannot_disturb_a_stream() {
    impatient(1, 0).run(|runtime, network| {
        stream_through(&Comm::world(&runtime), || {
            let mut rng = fastrand::Rng::with_seed(runtime.rank().into());
            for address in network.addresses().iter().cycle().take(400) {
                // Mostly zeros, which is the nearest to a valid frame that a stranger gets.
                let bytes: Vec<u8> = (0..rng.usize(..200)).map(|_| rng.u8(..9) / 8).collect();
                network.inject(address, &bytes).unwrap();
            }
        });
    });
}
