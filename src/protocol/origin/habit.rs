//! Notices that a program flushes a target after each short operation.
//!
//! A batch would gather nothing then. So the next such operation leaves at once, and travels while its
//! caller is still on its way into the flush.

#[derive(Default)]
pub struct FlushHabit {
    /// The records since the last flush that had to wait, and the length of the batch after the last.
    records: u32,
    batched: usize,
    was_lone: bool,
}

impl FlushHabit {
    /// A record is about to be written. Returns whether it will probably stay alone.
    #[inline(always)]
    pub fn note_record(&mut self) -> bool {
        self.records = self.records.saturating_add(1);
        self.was_lone && self.records == 1
    }

    /// It has been, and the batch has so many bytes.
    #[inline(always)]
    pub fn note_batch(&mut self, batched: usize) {
        self.batched = batched;
    }

    /// A flush finds so many bytes in the batch, which has grown if operations have joined the record.
    #[inline(always)]
    pub fn note_flush(&mut self, batched: usize) {
        if self.records > 0 {
            self.was_lone = std::mem::take(&mut self.records) == 1 && batched <= self.batched;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_follows_a_flush_of_one_operation_leaves_at_once() {
        let mut habit = FlushHabit::default();
        // The records, and the bytes that have joined the last.
        let epochs = [(1, 0), (1, 0), (0, 0), (3, 0), (1, 16), (1, 0), (1, 0)];
        let lone = epochs.map(|(records, joined)| {
            let lone = (0..records).filter(|_| habit.note_record()).count();
            habit.note_batch(40);
            habit.note_flush(40 + joined);
            lone
        });
        assert_eq!(lone, [0, 1, 0, 1, 0, 0, 1]);
    }
}
