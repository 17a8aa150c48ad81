//! Puts and gets whose two sides the programs of the model do not produce.

use farside::raw::Buffer;
use farside::{Datatype, Op, Primitive};
use farside_datatype::testing::Generator;

use super::super::Run;
use super::super::call::{CALLS, Call, Form, Verb};
use super::super::memory::{Memory, noise};
use super::super::origin::{Placed, words};
use super::super::shape::Shape;
use super::super::window::{Exposed, PLAIN};

/// Random pairs of nested types of mixed primitives. The side that is read may overlap itself.
pub fn nested_pairs(run: &mut Run) {
    const MAX_LEN: usize = 6000;
    const ROOM: usize = 16 * MAX_LEN + 4096;
    let (rank, ranks, kind) = (run.rank(), run.ranks(), run.kinds.origin);
    let mut rng = run.private_rng();
    for _ in 0..2 {
        // Every window has the same history, so each rank knows what is in its target's.
        let mut image = noise(&mut run.rng, ROOM);
        let window = Exposed::new(run, &image, 1);
        for round in 0..16 {
            let mut types = Generator::new(run.rng.u64(..)).max_len(MAX_LEN).disjoint(true);
            let written = types.sample();
            let read = types.disjoint(run.rng.bool()).sample_of_len(written.len());
            let verb = [Verb::Put, Verb::Get][round % 2];
            let what = format!("{verb:?} from {read:?} into {written:?}");
            let (read, written) = (Shape::from(read), Shape::from(written));
            let (there, here) =
                if verb == Verb::Put { (&written, &read) } else { (&read, &written) };
            let (below, len) = there.room();
            let zero = below + run.rng.usize(..=ROOM - len);

            let origin = if verb == Verb::Put {
                let (zero_here, len) = here.room();
                let stream = here.gather(&noise(&mut run.rng, len), zero_here);
                there.scatter(&stream, &mut image, zero);
                Placed::source(&mut rng, kind, here, &stream)
            } else {
                Placed::result(&mut rng, kind, here, &there.gather(&image, zero))
            };
            let peer = (rank + 1 + round as u32 / 2) % ranks;
            let target = window.target(peer, zero as isize, there.count, &there.layout);
            window.fence(PLAIN).unwrap();
            Call::new(verb, origin.buffer(here), target).start(&window);
            window.fence(PLAIN).unwrap();
            origin.finish(|| format!("the origin of a {what}"));
            window.memory.expect(&image, |_| format!("the target of a {what}"));
        }
        window.free();
    }
}

/// A count of zero and a type without data are legal, even at the end of the window. They still notify.
pub fn nothing_to_move(run: &mut Run) {
    let (ranks, image) = (run.ranks(), noise(&mut run.rng, 64));
    let origin = Memory::holding(run.kinds.origin, &[7; 8]);
    let word = Datatype::of(Primitive::U64);
    let hollow = Datatype::vector(3, 0, 2, &word).unwrap().commit();
    let window = Exposed::new(run, &image, 8);
    window.lock_all(PLAIN).unwrap();
    for peer in 0..ranks {
        for (verb, form) in CALLS.into_iter().filter(|call| !call.0.is_single()) {
            for (offset, count, layout) in [(64, 0, &word.commit()), (8, 5, &hollow)] {
                let buffer = Buffer::new(origin.address(0), count, layout);
                let call = Call::new(verb, buffer, window.target(peer, offset, count, layout));
                if let Some(request) = (Call { form, ..call }).issue(&window).unwrap() {
                    run.comm.runtime().wait(&"an empty operation", &request).unwrap();
                }
            }
        }
    }
    window.unlock_all().unwrap();
    window.barrier();
    let notified = CALLS.iter().filter(|call| call.1 == Form::Notified).count();
    assert_eq!(window.notify_test(0).unwrap(), 2 * notified as u64 * u64::from(ranks));
    window.locked(|memory| memory.expect(&image, |_| "the window".into()));
    origin.expect(&[7; 8], |_| "the origin".into());
    window.free();
}

/// As with a message, the data fills the start of a longer receiving side.
pub fn less_than_the_receiver_describes(run: &mut Run) {
    let (rank, ranks) = (run.rank(), run.ranks());
    let every_other = Datatype::vector(4, 1, 2, &Datatype::of(Primitive::U64)).unwrap().commit();
    for step in 1..=ranks {
        let peer = (rank + step) % ranks;
        let origin = Memory::holding_words(run.kinds.origin, &[1, 2, 3, 9, 9, 9, 9, 9, 9, 9]);
        let window = Exposed::of_zeros(run, 7);
        window.fence(PLAIN).unwrap();
        Call::new(Verb::Put, words(&origin, 0, 3), window.target(peer, 0, 1, &every_other))
            .start(&window);
        window.fence(PLAIN).unwrap();
        let into = Buffer::new(origin.address(24), 1, &every_other);
        Call::new(Verb::Get, into, window.words(peer, 2, 2)).start(&window);
        window.fence(PLAIN).unwrap();
        assert_eq!(window.memory.read_words(0, 7), [1, 0, 2, 0, 3, 0, 0]);
        assert_eq!(origin.read_words(3, 7), [2, 9, 0, 9, 9, 9, 9]);
        window.free();
    }
}

/// The whole target is fetched, and only as many elements are updated as the origin has.
pub fn get_accumulate_of_a_short_origin(run: &mut Run) {
    const WORDS: usize = 30_000;
    let (peer, kind) = ((run.rank() + run.ranks().div_ceil(2)) % run.ranks(), run.kinds.origin);
    let mut expected = Vec::from_iter(1..=2 * WORDS as u64);
    let window = Exposed::new(run, bytemuck::cast_slice(&expected), 8);
    let ones = Memory::holding_words(kind, &[1; WORDS]);
    let sizes = [(0, 4), (1, 2), (3, 4), (5, WORDS), (WORDS - 1, WORDS)];
    for ((sent, len), form) in
        sizes.into_iter().flat_map(|it| [(it, Form::Plain), (it, Form::Request)])
    {
        let step = if form == Form::Plain { 1 } else { 2 };
        let layout =
            Datatype::vector(len, 1, step, &Datatype::of(Primitive::U64)).unwrap().commit();
        let result = Memory::holding_words(kind, &vec![0; len]);
        let call = Call::new(
            Verb::GetAccumulate,
            words(&ones, 0, sent),
            window.target(peer, 0, 1, &layout),
        );
        window.lock_all(PLAIN).unwrap();
        match (Call { form, result: words(&result, 0, len), ..call }).issue(&window).unwrap() {
            Some(request) => run.comm.runtime().wait(&"a fetch", &request).map(drop).unwrap(),
            None => window.flush_local(peer).unwrap(),
        }
        let found: Vec<_> = expected.iter().step_by(step).take(len).copied().collect();
        result.expect(bytemuck::cast_slice(&found), |_| format!("{sent} words of {len}"));
        window.unlock_all().unwrap();
        expected.iter_mut().step_by(step).take(sent).for_each(|word| *word += 1);
    }
    window.barrier();
    window.locked(|memory| memory.expect(bytemuck::cast_slice(&expected), |_| "the sums".into()));
    window.free();
}

/// The origin's type holds the addresses of separate allocations, and its base is null.
pub fn absolute_addresses(run: &mut Run) {
    let (rank, ranks, kind) = (run.rank(), run.ranks(), run.kinds.origin);
    for (step, len) in (1..=ranks).zip([20_000, 2].into_iter().cycle()) {
        let peer = (rank + step) % ranks;
        let pieces = [5, 6].map(|value| Memory::holding_words(kind, &vec![value; len]));
        let addresses = pieces.each_ref().map(|piece| piece.address(0) as isize);
        let layout = Datatype::hindexed_block(len, &addresses, &Datatype::of(Primitive::U64))
            .unwrap()
            .commit();
        let window = Exposed::of_zeros(run, 2 * len);
        let (buffer, target) =
            (Buffer::new(std::ptr::null_mut(), 1, &layout), window.words(peer, 0, 2 * len));
        for (verb, op) in
            [(Verb::Put, Op::Replace), (Verb::Accumulate, Op::Prod), (Verb::Get, Op::NoOp)]
        {
            window.fence(PLAIN).unwrap();
            Call { op, ..Call::new(verb, buffer, target) }.start(&window);
        }
        window.fence(PLAIN).unwrap();
        for (piece, square) in pieces.iter().zip([25_u64, 36]) {
            piece.expect(bytemuck::cast_slice(&vec![square; len]), |_| "a piece".into());
        }
        window.free();
    }
}
