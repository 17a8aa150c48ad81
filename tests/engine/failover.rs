//! Rails that go down, peers that vanish, and peers that are only stopped.

use std::time::Duration;

use farside::ErrorClass;
use farside::raw::{Assert, Comm, Simulation};

use crate::support::{Job, Words};
use crate::traffic::{Traffic, shell};

/// Each of two ranks streams every kind of transfer to the other, and calls `cut` in mid-flight.
fn stream_through(comm: &Comm, cut: impl Fn()) {
    let mut traffic = Traffic::between_halves(comm);
    (0..24).for_each(|round| traffic.round(|| (round == 11).then(&cut).unwrap_or_default()));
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
    shell(&format!("ip link set {nic} down"));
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

crate::on_both_fabrics!(a_target_that_is_stopped_is_not_declared_dead);

/// It is stopped for longer than the kernel keeps a connection that takes no data.
fn a_target_that_is_stopped_is_not_declared_dead(fabric: &str) {
    let job = Job::on_hosts(&[1, 1]).rails(2).setting("FARSIDE_FABRIC", fabric);
    let output =
        job.setting("FARSIDE_RAIL_TIMEOUT", 1).setting("FARSIDE_PEER_TIMEOUT", 4).output(|comm| {
            stream_through(comm, || {
                if comm.rank() == 1 {
                    shell(&format!("kill -STOP {0}; sleep 11; kill -CONT {0}", std::process::id()));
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
