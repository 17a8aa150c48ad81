use std::ptr::null_mut;

use farside_datatype::{Datatype, Layout, Primitive};
use farside_fabric::sim::{Config, Network};
use rustix::mm::{self, Advice, MapFlags, ProtFlags};

use super::*;
use crate::part::testing;

const MIB: usize = 1 << 20;

/// The NICs of one rank, and 16 MiB of its memory.
struct Rig {
    nics: Nics,
    memory: *mut u8,
}

impl Rig {
    /// `None` where the test must skip.
    fn new(rails: u32, entries: usize, flags: MapFlags) -> Option<Self> {
        if let Err(cause) = monitor::availability() {
            assert!(std::env::var("CI").as_deref() != Ok("true"), "{cause}");
            eprintln!("skipped: {cause}");
            return None;
        }
        let network = Network::new(Config::default());
        let rails = (0..rails).map(|index| Box::new(network.rail(index)) as Box<dyn Transport>);
        let mut nics = Nics::new(rails.collect(), &Settings::default());
        nics.cache = Cache::new(Budget { entries, bytes: 12 * MIB });
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel chooses the address.
        let memory = unsafe { mm::mmap_anonymous(null_mut(), 16 * MIB, access, flags) }.unwrap();
        Some(Self { nics, memory: memory.cast() })
    }

    /// Says how `count` copies of `layout` at `offset` travel: 'c'opied, by a 'n'ew or an 'o'ld registration.
    fn way(&mut self, offset: usize, count: usize, layout: &Layout, role: Role) -> char {
        let buffer = Buffer::new(self.memory.wrapping_add(offset), count, layout);
        // SAFETY: no byte moves.
        let buffer = unsafe { ValidBuffer::new(buffer) }.residing(Residence::Host);
        let local = self.nics.prepare(buffer, buffer.len(), role).unwrap();
        if let Way::Registered(it) = &local.way {
            let Range { start, end } = span_of(buffer.raw(), role).bytes;
            assert!(it.bytes.start <= start && end <= it.bytes.end);
            assert!(role != Role::Offer || !it.keys().is_empty());
        }
        match (local.is_copied(), self.nics.transports.take_registrations()) {
            (true, 0) => 'c',
            (false, 0) => 'o',
            (false, 1) => 'n',
            other => panic!("{other:?}"),
        }
    }

    /// The same for sources, each with its offset and its length.
    fn ways(&mut self, blocks: &[(usize, usize)]) -> String {
        blocks.iter().map(|&(at, len)| self.way(at, len, Layout::bytes(), Role::Source)).collect()
    }

    fn discard(&self, offset: usize) {
        let page = self.memory.wrapping_add(offset).cast();
        // SAFETY: the page is the rig's.
        unsafe { mm::madvise(page, 1, Advice::LinuxDontNeed) }.unwrap();
    }
}

/// Runs each test in a process of its own, since a fork or a busy monitor in another would empty its cache.
macro_rules! isolated {
    ($($name:ident($rails:expr, $entries:expr, $flags:ident) $body:expr;)+) => {$(
        #[test]
        fn $name() {
            if std::env::var_os("TEST_IS_ALONE").is_some() {
                let body: fn(Rig) = $body;
                return Rig::new($rails, $entries, MapFlags::$flags).into_iter().for_each(body);
            }
            let name = concat!("path::registration::tests::", stringify!($name));
            let mut alone = std::process::Command::new(std::env::current_exe().unwrap());
            let output = alone.args(["--exact", name]).env("TEST_IS_ALONE", "1").output().unwrap();
            let text = String::from_utf8_lossy(&output.stdout);
            assert!(text.contains(" 1 passed"), "{text}");
        }
    )+};
}

isolated! {
    a_buffer_is_registered_once_its_copies_have_cost_as_much(1, 8, PRIVATE) |mut rig| {
        assert_eq!(rig.ways(&[(0, MIB); 3]), "noo");
        assert_eq!(rig.ways(&[(2 * MIB, 64 << 10); 4]), "ccno");
        assert_eq!(rig.ways(&[(0, ALWAYS_COPIED); 40]), "c".repeat(40));
    };

    each_rail_that_pins_adds_to_the_cost(4, 8, PRIVATE) |mut rig| {
        assert_eq!(rig.ways(&[(0, MIB); 4]), "ccno");
    };

    a_registration_serves_what_lies_inside_it_and_nothing_beyond(1, 8, PRIVATE) |mut rig| {
        let blocks = [(MIB, 2 * MIB), (2 * MIB, MIB), (2 * MIB + 1, MIB), (MIB - 1, MIB)];
        assert_eq!(rig.ways(&blocks), "nonn");
        let roles = [Role::Sink, Role::Offer, Role::Offer, Role::Source];
        assert_eq!(roles.map(|role| rig.way(MIB, MIB, Layout::bytes(), role)), ['o', 'n', 'o', 'o']);
    };

    a_change_to_one_page_ends_only_the_registrations_that_have_it(1, 8, PRIVATE) |mut rig| {
        let blocks = [(0, MIB), (MIB, MIB)];
        assert_eq!(rig.ways(&blocks), "nn");
        rig.discard(MIB + MIB / 2);
        assert_eq!(rig.ways(&blocks), "on");
    };

    pages_that_are_given_up_are_unpinned_without_another_transfer(1, 8, PRIVATE) |mut rig| {
        assert_eq!(rig.ways(&[(0, MIB)]), "n");
        let bell = rig.nics.arm().unwrap();
        assert!(!rig.nics.transports.has_retired());
        rig.discard(0);
        let mut ready = [rustix::event::PollFd::new(&bell, rustix::event::PollFlags::IN)];
        let patience = rustix::event::Timespec { tv_sec: 60, tv_nsec: 0 };
        assert_eq!(rustix::event::poll(&mut ready, Some(&patience)), Ok(1));
        rig.nics.sweep();
        assert!(rig.nics.transports.has_retired());
    };

    rows_with_wide_gaps_are_copied_for_long_and_their_registration_serves_no_gap(1, 8, PRIVATE) |mut rig| {
        let rows = Datatype::vector(64, 8 << 10, 128 << 10, &Datatype::of(Primitive::Byte));
        let rows = rows.unwrap().commit();
        let ways = String::from_iter((0..10).map(|_| rig.way(0, 1, &rows, Role::Source)));
        assert_eq!(ways, "ccccccccno");
        assert_eq!(rig.ways(&[(16 << 10, 64 << 10)]), "c");
    };

    the_least_recently_used_makes_room(1, 2, PRIVATE) |mut rig| {
        let [a, b, c] = [0, 1, 2].map(|index| (index * MIB, MIB));
        assert_eq!(rig.ways(&[a, b, a, c, a, b]), "nnonon");
        let (large, too_large) = ((3 * MIB, 12 * MIB), (0, 13 * MIB));
        assert_eq!(rig.ways(&[large, large, b, too_large, too_large, b]), "nonnno");
    };

    memory_that_cannot_be_watched_is_pinned_for_one_transfer_or_copied(1, 8, SHARED) |mut rig| {
        assert_eq!(rig.ways(&[(0, MIB); 2]), "nn");
        assert_eq!(rig.ways(&[(0, 64 << 10); 8]), "cccccccc");
    };

    a_window_is_found_while_it_lives_even_with_no_cache(1, 0, SHARED) |mut rig| {
        // SAFETY: the memory is never unmapped.
        let window = unsafe {
            let block = HostBlock::new(rig.memory, 2 * MIB, Residence::Host).unwrap();
            rig.nics.expose(&testing::part(block, false), false).unwrap().unwrap()
        };
        assert_eq!(rig.nics.transports.take_registrations(), 1);
        assert_eq!(rig.ways(&[(MIB, MIB), (0, 16 << 10)]), "oo");
        rig.nics.release(window);
        assert_eq!(rig.ways(&[(MIB, MIB); 2]), "nn");
    };
}
