//! Counts the messages that a transfer will take, by the rules that cut it when it is issued.

use farside_datatype::{Buffer, Cursor};

use super::layouts::{MAX_SLICE, fits_cache};
use super::link::{frame_capacity, preferred_chunk};
use super::rdma::{CHUNK, MAX_PIECE};
use super::stream::Cutter;
use crate::Path;
use crate::plan::{BATCHED, Route};
use crate::wire::LONG_HEADER;

/// The pieces that carry the data of a put from `origin` to `target`, over one rail whose limit is
/// `max_msg_size`. Only their layouts and counts matter.
pub fn forecast(
    route: Route,
    path: Path,
    origin: Buffer<'_>,
    target: Buffer<'_>,
    max_msg_size: usize,
) -> u64 {
    let (len, over_rails) = (origin.len().min(target.len()), matches!(route, Route::Net { .. }));
    let (mut ours, mut theirs) =
        (Cursor::new(origin.layout, origin.count), Cursor::new(target.layout, target.count));
    let mut largest = frame_capacity(over_rails, max_msg_size) - LONG_HEADER;
    if !fits_cache(target.layout) {
        largest = largest.min(MAX_SLICE);
    }
    let cutter = Cutter {
        largest,
        grain: 1,
        gathered: (over_rails && path == Path::ActiveMessage).then_some(origin),
    };
    let (mut done, mut pieces) = (0, 0);
    while done < len {
        let block = |cursor: &mut Cursor<'_>, most: usize| {
            cursor.seek(done);
            cursor.next_block(most.min(len - done)).map_or(most, |(_, len)| len)
        };
        done += match path {
            Path::Mapped | Path::CrossMemory => return 0,
            Path::Rdma => block(&mut ours, block(&mut theirs, max_msg_size.min(MAX_PIECE))),
            Path::PackRdma => block(&mut theirs, max_msg_size.min(CHUNK)),
            _ if len <= BATCHED.min(largest) => len,
            _ => cutter.cut(done..len, preferred_chunk(over_rails, len - done)).0,
        };
        pieces += 1;
    }
    pieces
}
