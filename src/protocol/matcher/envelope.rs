//! What messages and receives are matched by.

/// What a message is matched by.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Envelope {
    /// Keeps communicators apart.
    pub context: u64,
    /// The sender's rank, as the receiver knows it.
    pub source: u32,
    /// The sender's label for the message.
    pub tag: i32,
}

/// The envelopes that a receive takes. `None` is a wildcard.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Pattern {
    /// Keeps communicators apart.
    pub context: u64,
    /// The sender's rank.
    pub source: Option<u32>,
    /// The sender's label for the message.
    pub tag: Option<i32>,
}

impl Envelope {
    /// All the patterns that match it.
    pub(super) fn patterns(self) -> [Pattern; 4] {
        let (context, source, tag) = (self.context, Some(self.source), Some(self.tag));
        [(source, tag), (None, tag), (source, None), (None, None)].map(|(source, tag)| Pattern {
            context,
            source,
            tag,
        })
    }
}

impl Pattern {
    #[inline(always)]
    pub(super) fn matches(&self, envelope: &Envelope) -> bool {
        self.context == envelope.context
            && self.source.is_none_or(|source| source == envelope.source)
            && self.tag.is_none_or(|tag| tag == envelope.tag)
    }
}
