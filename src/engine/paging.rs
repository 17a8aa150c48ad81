//! Carries declarations to the pager of a part. They are advice, so nothing waits for them, and
//! one that arrives after its window is gone is dropped.

use std::ops::Range;

use super::{AccessId, Core, WindowKey};
use crate::storage::Need;
use crate::wire::{HEADER, Header, Kind, Malformed, Record};

impl Core {
    /// Hands `bytes` of this rank's part, which are in bounds, to its pager, if it has one.
    pub(crate) fn page(&self, window: WindowKey, bytes: Range<usize>, need: Need) {
        let exposure = &self.windows[window].exposure;
        if let Some(pager) = &exposure.pager {
            exposure.tally.moved.bytes_prefetched.add(pager.declare(bytes, need));
        }
    }

    /// Tells an access's target about `bytes` of its part, and returns whether there was room to.
    pub(crate) fn send_declaration(
        &mut self,
        id: AccessId,
        bytes: &Range<usize>,
        need: Need,
    ) -> bool {
        let (access, len) = (&self.accesses[id.0], bytes.len().to_ne_bytes());
        let (peer, header) = (access.peer, Header::new(Kind::Declare, access.window_id, 0));
        let header =
            Header { op: u8::from(need == Need::Soon), offset: bytes.start as i64, ..header };
        let room = self.has_room(peer, HEADER + len.len());
        if room {
            self.send_record(peer, header, &len, false);
        }
        room
    }

    pub(super) fn take_declaration(&mut self, record: &Record<'_>) -> Result<(), Malformed> {
        let Header { window, offset, op, .. } = record.header;
        let Some(key) = self.windows.find(window) else { return Ok(()) };
        let (start, size) = (offset as usize, self.windows[key].exposure.part.size);
        let len = record.payload.try_into().ok().map(usize::from_ne_bytes);
        let end = len.and_then(|len| start.checked_add(len)).filter(|&end| end <= size);
        let end = end.ok_or(Malformed("a declaration outside the window"))?;
        self.page(key, start..end, if op == 1 { Need::Soon } else { Need::Done });
        Ok(())
    }
}
