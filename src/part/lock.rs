//! The reader-writer lock of one part: one word, which never blocks its caller.
//!
//! It is phase-fair. Writers take turns by ticket, a reader queues behind a waiting writer, and a
//! leaving writer lets in every queued reader. Strict queueing would deadlock legal programs, in
//! which a holder waits for a queued reader. So the next writer is *lenient* from time to time, and
//! readers then pass it.

use super::atomic::AtomicU64;
use super::atomic::Ordering::{AcqRel, Acquire};
use super::word::{Field, Word, change};

/// Whether a lock admits other holders.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LockKind {
    /// Other shared holders may access the target at the same time.
    Shared,
    /// Nobody else may.
    Exclusive,
}

/// A place in the queue. Its holder must [retry](Lock::retry) until it has the lock.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ticket {
    /// A reader that holds the lock once the phase is no longer this one.
    Reader(u64),
    /// A writer's number.
    Writer(u64),
}

const READERS: Field = Field::first(22);
const QUEUED_READERS: Field = READERS.next(12);
const NEXT_TICKET: Field = QUEUED_READERS.next(12);
const SERVED_TICKET: Field = NEXT_TICKET.next(12);
const WRITER: Field = SERVED_TICKET.next(1);
const PHASE: Field = WRITER.next(1);
const LENIENT: Field = PHASE.next(1);

fn is_free(word: Word) -> bool {
    !word.has(WRITER) && !word.has(READERS)
}

fn has_queued_writers(word: Word) -> bool {
    word.get(NEXT_TICKET) != word.get(SERVED_TICKET)
}

/// The word once the lock is taken, unless that would pass a holder or a writer that insists.
#[inline(always)]
fn taken(word: Word, kind: LockKind) -> Option<Word> {
    match kind {
        LockKind::Shared => (!word.has(WRITER) && (!has_queued_writers(word) || word.has(LENIENT)))
            .then(|| word.plus(READERS, 1)),
        LockKind::Exclusive => {
            (is_free(word) && !has_queued_writers(word)).then(|| word.with(WRITER, 1))
        }
    }
}

/// The lock. At most 4,095 readers and as many writers may hold tickets at once.
#[derive(Debug, Default)]
#[repr(C)]
pub struct Lock(AtomicU64);

impl Lock {
    /// Takes the lock if that needs no waiting. Returns whether it did.
    #[inline(always)]
    pub fn try_take(&self, kind: LockKind) -> bool {
        change(&self.0, |word| (taken(word, kind), taken(word, kind).is_some()))
    }

    /// Takes the lock, or else returns a place in its queue.
    #[inline]
    pub fn request(&self, kind: LockKind) -> Option<Ticket> {
        change(&self.0, |word| match (taken(word, kind), kind) {
            (Some(taken), _) => (Some(taken), None),
            (None, LockKind::Shared) => {
                (Some(word.plus(QUEUED_READERS, 1)), Some(Ticket::Reader(word.get(PHASE))))
            }
            (None, LockKind::Exclusive) => {
                (Some(word.plus(NEXT_TICKET, 1)), Some(Ticket::Writer(word.get(NEXT_TICKET))))
            }
        })
    }

    /// Returns whether the holder of `ticket` now has the lock.
    pub fn retry(&self, ticket: Ticket) -> bool {
        change(&self.0, |word| match ticket {
            Ticket::Reader(phase) if phase != word.get(PHASE) => (None, true),
            Ticket::Reader(_) if word.has(LENIENT) => {
                (Some(word.plus(QUEUED_READERS, -1).plus(READERS, 1)), true)
            }
            Ticket::Writer(number) if number == word.get(SERVED_TICKET) && is_free(word) => {
                (Some(word.plus(SERVED_TICKET, 1).with(WRITER, 1).with(LENIENT, 0)), true)
            }
            _ => (None, false),
        })
    }

    /// Whether `ticket` is that of the next writer, and no other holds the lock.
    pub fn is_next(&self, ticket: Ticket) -> bool {
        let word = self.word();
        ticket == Ticket::Writer(word.get(SERVED_TICKET)) && !word.has(WRITER)
    }

    /// Says whether readers may pass the queued writers. Only the [next](Self::is_next) may call this.
    pub fn set_lenient(&self, lenient: bool) {
        change(&self.0, |word| {
            ((word.has(LENIENT) != lenient).then(|| word.with(LENIENT, lenient.into())), ())
        });
    }

    /// Whether readers hold the lock, and more may join them.
    pub fn is_left_to_readers(&self) -> bool {
        let word = self.word();
        word.has(LENIENT) && word.has(READERS)
    }

    /// Releases the lock, and returns whether anybody waits for it and so must be woken.
    #[inline(always)]
    pub fn release(&self, kind: LockKind) -> bool {
        change(&self.0, |word| {
            let queued = word.get(QUEUED_READERS);
            let new = match kind {
                LockKind::Shared => word.plus(READERS, -1),
                LockKind::Exclusive if queued == 0 => word.with(WRITER, 0),
                LockKind::Exclusive => word
                    .with(WRITER, 0)
                    .with(READERS, queued)
                    .with(QUEUED_READERS, 0)
                    .plus(PHASE, 1),
            };
            (Some(new), queued != 0 || has_queued_writers(word))
        })
    }

    /// Whether a writer holds the lock.
    ///
    /// This writes the word, so whoever takes or releases the lock next sees all that the caller
    /// did before. The [gate](super::gate) relies on that.
    pub fn has_writer(&self) -> bool {
        Word(self.0.fetch_add(0, AcqRel)).has(WRITER)
    }

    fn word(&self) -> Word {
        Word(self.0.load(Acquire))
    }
}
