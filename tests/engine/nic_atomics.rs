//! Windows whose atomics are applied by the NIC.
#![allow(unsafe_code)]

use std::time::Duration;

use farside::raw::{Assert, Buffer, Comm, Hints, Simulation, Target, Window, sim};
use farside::{Datatype, ErrorClass, Layout, Op, Path, Primitive};

use crate::support::{Job, word_at};

const HINT: &str = "farside_nic_atomics";
const TURNS: u64 = 50;

/// Every rank, rank 0 and its neighbour included, updates rank 0's words.
fn contend(comm: &Comm, on_nic: bool) {
    let hints = Hints::from([(HINT.into(), "true".into())]);
    let window = Window::allocate(comm, 64, 8, &hints).unwrap();
    assert_eq!(window.hints()[HINT], on_nic.to_string());
    let every_other = Datatype::vector(2, 1, 2, &Datatype::of(Primitive::I32)).unwrap().commit();
    let (mut tickets, mut won, mut steps) = (0, 0, [3_i32, -1]);
    window.lock_all(Assert::default()).unwrap();
    for turn in 0..TURNS {
        let (one, next, mut ticket, mut old) = (1_u64, turn + 1, 0_u64, 0_u64);
        let steps = Buffer::new(steps.as_mut_ptr().cast(), 2, Layout::of(Primitive::I32));
        // SAFETY: every buffer outlives the flush.
        unsafe {
            let (one, next, turn) =
                ((&raw const one).cast(), (&raw const next).cast(), (&raw const turn).cast());
            window
                .fetch_and_op(one, (&raw mut ticket).cast(), Primitive::U64, 0, 0, Op::Sum)
                .unwrap();
            window
                .compare_and_swap(next, turn, (&raw mut old).cast(), Primitive::U64, 0, 1)
                .unwrap();
            window
                .accumulate(steps, Target { layout: &every_other, ..word_at(0, 2, 1) }, Op::Sum)
                .unwrap();
            if on_nic {
                let refusal = window.accumulate(
                    steps,
                    Target { layout: steps.layout, ..word_at(0, 2, 2) },
                    Op::Max,
                );
                assert_eq!(refusal.unwrap_err().class(), ErrorClass::Op);
            }
        }
        window.flush(0).unwrap();
        (tickets, won) = (tickets + ticket, won + u64::from(old == turn));
    }
    window.unlock_all().unwrap();

    let (mut sums, all) = ([tickets, won], TURNS * u64::from(comm.size()));
    comm.allreduce_pod(&mut sums, Op::Sum).unwrap();
    assert_eq!(sums, [all * (all - 1) / 2, TURNS], "each ticket is drawn, and each swap won, once");
    if comm.rank() == 0 {
        // SAFETY: the part has 64 bytes, and every epoch is closed.
        let words: [i32; 8] = unsafe { window.base().cast::<[i32; 8]>().read() };
        assert_eq!(words, [all as i32, 0, TURNS as i32, 0, 3 * all as i32, 0, -(all as i32), 0]);
    }
    assert_eq!(window.stats().path(Path::Rdma).operations, if on_nic { 3 * TURNS } else { 0 });
    window.free().unwrap();
}

#[test]
fn every_rank_goes_through_the_nic() {
    let config = sim::Config { atomics: true, emulated: false, ..sim::Config::default() };
    Job::simulated(&[2, 2], config).rails(2).run(|comm| contend(comm, true));
}

#[test]
fn without_them_the_hint_is_ignored() {
    let config = sim::Config { atomics: false, ..sim::Config::default() };
    Job::simulated(&[2, 2], config).run(|comm| contend(comm, false));
}

#[test]
fn a_real_provider_applies_them() {
    let job = Job::on_hosts(&[2, 1]).setting("FARSIDE_FABRIC", "ofi:tcp;ofi_rxm");
    job.run(|comm| contend(comm, true));
}

#[test]
fn once_their_rail_is_lost_a_new_window_ignores_the_hint() {
    let mut simulation = Simulation::new(vec![0, 1]);
    simulation.config = sim::Config { atomics: true, emulated: false, ..sim::Config::default() };
    (simulation.rails, simulation.settings.rail_timeout) = (2, Duration::from_millis(200));
    simulation.run(|runtime, network| {
        let (comm, mut words) = (Comm::world(&runtime), vec![0_u64; 1 << 16]);
        // Each of these uses both rails.
        comm.allreduce_pod(&mut words, Op::Sum).unwrap();
        comm.barrier().unwrap();
        network.cut(0);
        (0..4).for_each(|_| comm.allreduce_pod(&mut words, Op::Sum).unwrap());
        contend(&comm, false);
    });
}
