//! Feeds arbitrary bytes to a rank that has windows and operations in progress.

use farside_fabric::sim::{Config, Network};

use super::rank::{self, SECRET};
use crate::Path;
use crate::engine::Engine;
use crate::memory::ValidBuffer;
use crate::part::testing::{self, contents};
use crate::part::{Place, Transfer, Verb};
use crate::plan::{Plan, Route};
use crate::protocol::TargetSpec;
use crate::wire::{FRAME_HEADER, FrameHeader, FrameKind};

/// The bytes of each window, of the get's buffer, and of the guard before and after each.
const SIZE: usize = 256;
const GUARD: u8 = 0xa5;

/// Handles `bytes` as a stranger's message, as a member's records, and as a member's message.
/// Window 1 is an ordinary one, window 2 is dynamic, and operation 0 is a get. Returns whether any
/// of the three has changed.
///
/// # Panics
/// If a byte outside them changes, or a stranger changes any.
pub fn fuzz_message(bytes: &[u8]) -> bool {
    testing::start_over();
    let memory = testing::block(&[GUARD; 7 * SIZE]);
    let cell = |index: usize| memory.slice(index * SIZE..(index + 1) * SIZE);
    let is_intact = |index| contents(cell(index)) == [GUARD; SIZE];
    let (_, ranks) = rank::start(&[0, 1], &Network::new(Config::default()), 1, usize::MAX);
    let (rank, peer) = (&ranks[0], ranks[0].meet(1));
    for (window, memory, is_dynamic) in [(1, cell(1), false), (2, cell(3), true)] {
        rank.expose(window, &[testing::part(memory, is_dynamic)], SIZE);
        rank.call(|engine| {
            let plan = Plan::new(Route::Messages, None);
            let id = engine.add_target(TargetSpec {
                window,
                rank: 1,
                peer,
                extent: None,
                is_dynamic,
                plan,
            });
            engine.target(id).pursue_descriptor();
            if is_dynamic {
                let (source, sink, place) =
                    (ValidBuffer::empty(), cell(5).into(), Place::bytes(0, SIZE));
                let get = Transfer {
                    verb: Verb::Get,
                    source,
                    sink,
                    place,
                    len: SIZE,
                    notify: None,
                    wants_request: false,
                };
                engine.submit(id, &get, Path::ActiveMessage);
            }
        });
    }
    let receive = |start: &[u8]| {
        rank.call(|engine| engine.receive(0, &[start, bytes].concat()));
        rank.run_errands();
        rank.call(Engine::progress);
    };

    receive(&[]);
    assert!(
        (0..7).all(is_intact) || bytes.starts_with(&SECRET.to_ne_bytes()),
        "a stranger has changed memory"
    );
    let (mut header, kind) = ([0; FRAME_HEADER], FrameKind::Data);
    FrameHeader { secret: SECRET, source: 1, destination: 0, rail: 0, kind, sequence: 1, ack: 0 }
        .write(&mut header);
    receive(&header);
    receive(&SECRET.to_ne_bytes());
    rank.call(|engine| engine.stats());
    assert!((0..7).step_by(2).all(is_intact), "a member has changed memory that is not exposed");
    !(0..7).all(is_intact)
}

#[cfg(test)]
mod tests {
    use farside_datatype::{Datatype, Op, Primitive};
    use fastrand::Rng;

    use super::*;
    use crate::part::gate::Demand;
    use crate::part::{LockKind, Reduction};
    use crate::wire::{self, Head, OFFSET, OpId, Slot, ToOrigin, ToServer, encoded};

    /// Mostly small, so that records get past the first checks, and sometimes extreme.
    fn number(rng: &mut Rng) -> u64 {
        match rng.u8(..16) {
            0 => u64::MAX - rng.u64(..300),
            1 => (1 << 63) - 150 + rng.u64(..300),
            2..6 => 8 * rng.u64(..40),
            6..9 => rng.u64(..300),
            _ => rng.u64(..3),
        }
    }

    fn record(rng: &mut Rng) -> Vec<u8> {
        let (op, primitive) = (Op::from_code(rng.u8(..15)), Primitive::from_code(rng.u8(..36)));
        let how =
            Reduction { op: op.unwrap_or(Op::Sum), primitive: primitive.unwrap_or(Primitive::U32) };
        let verbs = [
            Verb::Put,
            Verb::Get,
            Verb::Accumulate(how),
            Verb::GetAccumulate(how),
            Verb::CompareSwap,
            Verb::Check,
        ];
        let (verb, len, window) = (verbs[rng.usize(..6)], number(rng) as u32, rng.u64(1..3));
        let reply = (verb.fetches() || rng.u8(..8) == 0).then(|| OpId(number(rng) as u32));
        let (offset, count, position) =
            (number(rng) as isize, number(rng) as usize, number(rng) as usize);
        let layout = rng.bool().then(|| Slot(number(rng) as u8));
        // Whole numbers make offsets that further blocks can have.
        let sent = verb.bytes_sent(len as usize % 400);
        let size = [0, 8, 16, sent, sent, sent, 2 * sent + OFFSET][rng.usize(..7)];
        let payload: Vec<_> =
            std::iter::repeat_with(|| number(rng).to_ne_bytes()).flatten().take(size).collect();
        let blocks = ToServer::Blocks { verb, len, reply, window, offset };
        match rng.u8(..16) {
            0..3 => encoded(blocks, &payload),
            3..7 => encoded(
                ToServer::Piece { verb, len, reply, window, offset, count, position, layout },
                &payload,
            ),
            7 => encoded(ToOrigin::Reply { op: OpId(number(rng) as u32) }, &payload),
            8 => encoded(
                ToOrigin::Fault { window, verb, start: offset, end: count as isize, reply, len },
                &[],
            ),
            9 => encoded(
                ToServer::Lock { window, kind: LockKind::Exclusive, demand: Demand::Plain },
                &[],
            ),
            // Any kind, most of which begin with a window.
            _ => {
                let mut bytes = [&[0, 0, 0, 0, rng.u8(..50)][..], &window.to_ne_bytes()].concat();
                bytes.extend(
                    std::iter::repeat_with(|| number(rng) as u8 * rng.u8(..2)).take(blocks.size()),
                );
                bytes.extend(payload);
                let len = bytes.len();
                wire::set_length(&mut bytes, len);
                bytes
            }
        }
    }

    fn definition(rng: &mut Rng) -> Vec<u8> {
        let (inner, mut layout) = (Datatype::of(Primitive::U32), Vec::new());
        let vector = Datatype::vector(rng.i64(1..9), rng.i64(1..3), rng.i64(-9..9), &inner);
        vector.unwrap().commit().encode(&mut layout);
        encoded(ToServer::Define { slot: Slot(0), total: layout.len() as u32 }, &layout)
    }

    #[test]
    fn malformed_messages_harm_nothing() {
        let mut applied = 0;
        for seed in 0..20_000 {
            let rng = &mut Rng::with_seed(seed);
            let mut bytes = definition(rng);
            (0..rng.u8(1..4)).for_each(|_| bytes.extend(record(rng)));
            if seed % 4 == 0 {
                let kinds =
                    [FrameKind::Data, FrameKind::AwaitedData, FrameKind::Ack, FrameKind::Hello];
                let (kind, sequence, ack) =
                    (kinds[rng.usize(..4)], number(rng) as u32, number(rng));
                let (mut header, source, rail) = ([0; FRAME_HEADER], rng.u32(..3), rng.u16(..2));
                FrameHeader { secret: 0, source, destination: 0, rail, kind, sequence, ack }
                    .write(&mut header);
                bytes.splice(..0, header[8 * rng.usize(..2)..].iter().copied());
            }
            if seed % 5 == 0 {
                bytes.truncate(rng.usize(..bytes.len()));
            }
            applied += u32::from(fuzz_message(&bytes));
        }
        assert!(applied > 200, "only {applied} got past the checks");
    }
}
