//! Counts the messages that a transfer will take, by the rules that cut it when it is issued.

use farside_datatype::{Buffer, Cursor};

use super::messages::Cutter;
use super::rdma::MAX_PIECE;
use super::staging::CHUNK;
use crate::Path;
use crate::link::{frame_capacity, preferred_chunk};
use crate::part::{Place, Verb};

/// The pieces that carry the data of `verb` between `origin` and `target`, through a ring or
/// `over_rails`, where no message exceeds `max_msg_size`. Only their layouts and counts matter.
/// They are counted one by one, so more than `most` give `None`.
pub fn forecast(
    verb: Verb,
    path: Path,
    [origin, target]: [Buffer<'_>; 2],
    over_rails: bool,
    max_msg_size: usize,
    most: u64,
) -> Option<u64> {
    let [mut ours, mut theirs] = [origin, target].map(|side| Cursor::new(side.layout, side.count));
    let place = Place { offset: 0, count: target.count, layout: target.layout };
    let gathered = (over_rails && path == Path::ActiveMessage && !verb.fetches()).then_some(origin);
    let cutter = Cutter::new(verb, place, frame_capacity(over_rails, max_msg_size), gathered);
    let (len, mut done, mut pieces) = (origin.len().min(target.len()), 0, 0);
    while done < len && pieces < most {
        let block = |cursor: &mut Cursor<'_>, most: usize| {
            cursor.seek(done);
            cursor.next_block(most.min(len - done)).map_or(most, |(_, len)| len)
        };
        done += match path {
            Path::Mapped | Path::CrossMemory => return Some(0),
            Path::Rdma => block(&mut ours, block(&mut theirs, max_msg_size.min(MAX_PIECE))),
            Path::PackRdma => block(&mut theirs, max_msg_size.min(CHUNK)),
            _ => cutter.cut(&(done..len), preferred_chunk(over_rails, len - done)).0,
        };
        pieces += 1;
    }
    (done >= len).then_some(pieces)
}
