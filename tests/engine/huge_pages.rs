//! Memory that neighbours copy again and again becomes huge pages, and long messages between such pages are
//! copied by the kernel. A kernel that makes no huge pages leaves everything as it was.
#![allow(unsafe_code)]

use std::thread::{park, sleep};
use std::time::Duration;

use farside::ErrorClass;
use farside::raw::{Assert, Buffer, Comm, Request, SendMode, Target};
use farside_fabric::shm::huge::{HUGE_PAGE, collapse};
use rustix::process::{Signal, getpid, kill_process};

use crate::disturbed::{filter, has_nftables};
use crate::support::{Job, Words, all_gather, huge_bytes, resident_bytes, word_at};
use crate::traffic::shell;

/// More than two rounds of a fetch, and no whole number of pages.
const LEN: usize = (18 << 20) + 4099;
/// The copies that make a page hot, and one more.
const WARM_UP: usize = 33;

fn bytes(data: &mut [u8]) -> Buffer<'static> {
    Buffer::bytes(data.as_mut_ptr(), data.len())
}

fn makes_huge_pages(world: &Comm) -> bool {
    let memory = vec![1_u8; 3 * HUGE_PAGE];
    all_gather(world, collapse(memory[HUGE_PAGE..].as_ptr().addr()).into()) == [1, 1]
}

/// Two ranks' buffers. Every message has other bytes than the last at each place.
struct Pair<'a> {
    world: &'a Comm,
    pattern: Vec<u8>,
    messages: usize,
    mine: Vec<u8>,
    theirs: Vec<u8>,
}

impl<'a> Pair<'a> {
    fn warm(world: &'a Comm) -> Self {
        let mut pattern = vec![0; LEN + 1000];
        fastrand::Rng::with_seed(7).fill(&mut pattern);
        let mut pair =
            Self { world, pattern, messages: 0, mine: vec![0; LEN], theirs: vec![0; LEN] };
        (0..WARM_UP).for_each(|_| pair.exchange(LEN, LEN, || ()));
        pair
    }

    /// Each rank sends `len` bytes and has `room` for so many. It calls `meanwhile` before it receives.
    fn exchange(&mut self, len: usize, room: usize, meanwhile: impl FnOnce()) {
        self.messages += 1;
        let (world, peer) = (self.world, 1 - self.world.rank());
        let of = |rank: u32| &self.pattern[2 * self.messages + rank as usize..][..len];
        let wait = |request: Request| world.runtime().wait(&"a message", &request);
        self.mine[..len].copy_from_slice(of(world.rank()));
        let (taken, rest) = (len.min(room), self.theirs[len.min(room)..].to_vec());
        // SAFETY: both requests are awaited below.
        let [sent, received] = unsafe {
            let sent = world.send(bytes(&mut self.mine[..len]), peer, 0, SendMode::Synchronous);
            meanwhile();
            [sent, world.recv(bytes(&mut self.theirs[..room]), Some(peer), None)]
                .map(Result::unwrap)
        };
        wait(sent).unwrap();
        self.mine[..len].fill(0);
        let outcome = wait(received).map(|status| status.bytes).map_err(|error| error.class());
        assert_eq!(outcome, if len <= room { Ok(len) } else { Err(ErrorClass::Truncate) });
        assert!(self.theirs[..taken] == of(peer)[..taken] && self.theirs[taken..] == rest);
    }

    /// Whether the next message of `LEN` bytes takes fewer letters than it would fill.
    fn goes_by_kernel(&mut self) -> bool {
        let letters = || self.world.runtime().stats().messages_out;
        let before = letters();
        self.exchange(LEN, LEN, || ());
        self.world.runtime().stats().messages_out - before < (LEN >> 17) as u64
    }

    fn exchange_in_every_way(&mut self) {
        let rank = self.world.rank();
        for (len, room) in [
            (LEN, LEN),
            (LEN, LEN - 1),
            (LEN - 1, LEN),
            ((8 << 20) + 1, LEN),
            (LEN, 5 << 20),
            (LEN, 9),
        ] {
            self.exchange(len, room, || ());
            // One rank has no help with its copy, and the other finds its offer waiting.
            self.exchange(len, room, || sleep(Duration::from_millis(10 * u64::from(rank))));
        }
    }
}

#[test]
fn long_messages_between_hot_buffers_are_copied_by_the_kernel() {
    Job::on_hosts(&[2]).run(|world| {
        let (is_possible, mut pair) = (makes_huge_pages(world), Pair::warm(world));
        assert_eq!(pair.goes_by_kernel(), is_possible);
        pair.exchange_in_every_way();
    });
}

#[test]
fn they_go_through_the_ring_where_the_kernel_refuses() {
    Job::on_hosts(&[2]).without_cross_memory().run(|world| {
        let mut pair = Pair::warm(world);
        assert!(!pair.goes_by_kernel());
        pair.exchange_in_every_way();
    });
}

/// Rank 0 loses another host, before or after it has begun a receive whose sender has stopped in a wait. Its own
/// waits must return the error, unless that sender has been asked to write to its buffer.
fn a_host_is_lost(receives_first: bool) {
    const RETURNED: i32 = 7;
    const PUSHED: &str = "the sender has a share of the copy";
    let job = Job::on_hosts(&[2, 1]).setting("FARSIDE_PEER_TIMEOUT", 2);
    let rank = |world: &Comm| {
        let runtime = world.runtime();
        let host = &world.split(Some(world.rank() / 2), 0).unwrap().unwrap();
        while world.rank() == 2 {
            park();
        }
        let (is_possible, mut pair) = (makes_huge_pages(host), Pair::warm(host));
        let is_waiting = Words::allocate(host, 1);
        is_waiting.lock_all(Assert::default()).unwrap();
        if world.rank() == 1 {
            // SAFETY: this process ends in the wait.
            unsafe { host.send(bytes(&mut pair.mine), 0, 0, SendMode::Standard) }.unwrap();
            let mut looks = 0..3;
            let stop = || {
                while looks.next().is_none() {
                    is_waiting.store(0, 1);
                    kill_process(getpid(), Signal::STOP).unwrap();
                }
                false
            };
            runtime.wait_until(&"the end", stop).unwrap();
        }
        while is_waiting.fetch(farside::Op::NoOp, 0, 1, 0) == 0 {}
        shell(&filter("rail0", "drop"));
        if receives_first && is_possible {
            eprintln!("{PUSHED}");
        }
        // SAFETY: this process ends before the buffer does.
        let mut receive = || unsafe { host.recv(bytes(&mut pair.theirs), Some(1), None) };
        let class = |request: farside::Result<Request>| {
            request.and_then(|it| runtime.wait(&"a message", &it)).map_err(|error| error.class())
        };
        let early = receives_first.then(&mut receive);
        // SAFETY: it has no bytes.
        let lost = class(unsafe { world.send(bytes(&mut []), 2, 0, SendMode::Synchronous) });
        assert_eq!([lost, class(early.unwrap_or_else(receive))], [Err(ErrorClass::PeerLost); 2]);
        runtime.abort(RETURNED, "both waits have returned")
    };
    let Some(output) = has_nftables().then(|| job.output(rank)).flatten() else { return };
    let errors = String::from_utf8(output.stderr).unwrap();
    let is_pushed = errors.contains(PUSHED);
    assert_eq!(output.status.code(), Some(if is_pushed { 1 } else { RETURNED }), "{errors}");
    assert!(!is_pushed || errors.contains("cannot be reached over rail0"), "{errors}");
}

#[test]
fn a_rank_that_fails_while_a_neighbour_may_write_to_its_buffer_ends_the_job() {
    a_host_is_lost(true);
}

#[test]
fn a_rank_that_has_failed_asks_no_neighbour_to_write() {
    a_host_is_lost(false);
}

#[test]
fn the_hot_part_of_a_window_becomes_huge_pages_and_keeps_its_bytes() {
    Job::on_hosts(&[2]).run(|world| {
        const WORDS: usize = 1 << 20;
        let (is_possible, window) = (makes_huge_pages(world), Words::create(world, 2 * WORDS));
        (0..2 * WORDS).for_each(|index| window.store(index, index as u64));
        let mut copy = vec![1_u8; 8 * WORDS];
        let layout = farside::Layout::bytes();
        window.lock_all(Assert::default()).unwrap();
        for _ in 0..WARM_UP {
            world.barrier().unwrap();
            if world.rank() == 0 {
                let target = Target { count: 8 * WORDS, layout, ..word_at(1, 0, 0) };
                // SAFETY: the flush follows.
                unsafe { window.get(bytes(&mut copy), target) }.unwrap();
                window.flush(1).unwrap();
            }
        }
        // This request is read after those for huge pages.
        window.fetch(farside::Op::NoOp, 0, 1 - world.rank(), 0);
        window.unlock_all().unwrap();
        world.barrier().unwrap();
        match world.rank() {
            0 => assert!(copy.chunks(8).eq((0..WORDS as u64).map(u64::to_ne_bytes))),
            _ => assert!(!is_possible || huge_bytes() >= 2 * HUGE_PAGE, "{}", huge_bytes()),
        }
        assert!((0..2 * WORDS).all(|index| window.load(index) == index as u64));
    });
}

#[test]
fn memory_that_is_hardly_used_or_not_there_is_left_alone() {
    Job::on_hosts(&[1]).run(|_| {
        let mut memory = vec![0_u8; 64 * HUGE_PAGE];
        memory.iter_mut().step_by(HUGE_PAGE).for_each(|byte| *byte = 1);
        let before = resident_bytes();
        memory.chunks(HUGE_PAGE).for_each(|page| _ = collapse(page.as_ptr().addr()));
        assert!(resident_bytes() < before + 2 * HUGE_PAGE);
        assert!(!collapse(0) && !collapse(usize::MAX));
    });
}
