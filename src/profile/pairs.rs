//! The time of operations, by their pair of datatypes.
//!
//! Programs build a new type for each transfer, so operations are grouped by what decides their speed.

use farside_datatype::{Buffer, Primitive, Spelling};
use rustc_hash::FxHashMap;

use super::Nanos;
use super::times::{Pair, PairTimes, Usage};
use crate::Path;
use crate::part::Verb;

/// The most kinds that are told apart. Operations of further ones count only under their calls.
const MAX_KINDS: usize = 4096;
/// The most that a rank reports.
const REPORTED: usize = 32;

/// An operation that has started.
pub(crate) struct Operation<'a> {
    pub window: u64,
    /// The target's rank in the job.
    pub peer: u32,
    pub verb: Verb,
    pub len: usize,
    /// The origin's side and the target's. Their bases do not matter.
    pub sides: [Buffer<'a>; 2],
    pub path: Path,
    /// Whether the target is this rank.
    pub is_own: bool,
    /// Whether the target is a neighbour whose memory could have been mapped, and is not.
    pub is_unmapped: bool,
}

impl Operation<'_> {
    fn densities(&self) -> [usize; 2] {
        let density = |Buffer { count, layout, .. }: Buffer<'_>| match layout.is_gapless() {
            true => count * layout.size(),
            false => layout.density(count),
        };
        self.sides.map(density)
    }

    /// The nearest that `farside explain` has.
    fn verb(&self) -> &'static str {
        if self.verb == Verb::CompareSwap { "get-accumulate" } else { self.verb.name() }
    }

    pub(super) fn describe(&self, reason: String) -> Pair {
        let [origin, target] = self.sides.map(|side| Spelling::new(side.layout, side.count));
        Pair {
            verb: self.verb().into(),
            is_exact: origin.is_exact && target.is_exact,
            origin: origin.text,
            target: target.text,
            densities: self.densities(),
            path: self.path.name().into(),
            reason,
        }
    }
}

/// Whether it fetches and whether it is atomic; its primitive; its path; the logarithms of its size and densities.
type Kind = ([bool; 2], Option<Primitive>, Path, [u8; 3]);

pub(super) type PairId = usize;

#[derive(Clone, Default)]
struct Entry {
    pair: Pair,
    /// The size and the densities of the first.
    figures: [usize; 3],
    has_variants: bool,
    count: u64,
    bytes: u64,
    nanos: Nanos,
}

#[derive(Clone, Default)]
pub(super) struct Pairs {
    ids: FxHashMap<Kind, PairId>,
    entries: Vec<Entry>,
}

impl Pairs {
    /// Counts `operation`. Returns its pair, and whether that is still to be [described](Self::describe).
    pub fn count(&mut self, operation: &Operation<'_>) -> Option<(PairId, bool)> {
        let Operation { verb, path, len, .. } = *operation;
        let [origin, target] = operation.densities();
        let (figures, primitive) = ([len, origin, target], operation.sides[1].layout.primitive());
        let kind = (
            [verb.fetches(), verb.is_atomic()],
            primitive,
            path,
            figures.map(|it| it.leading_zeros() as u8),
        );
        let id = self.ids.get(&kind).copied().or_else(|| self.add(kind, figures))?;
        let entry = &mut self.entries[id];
        entry.has_variants |= entry.figures != figures;
        entry.count += 1;
        entry.bytes += len as u64;
        Some((id, entry.count == 1))
    }

    fn add(&mut self, kind: Kind, figures: [usize; 3]) -> Option<PairId> {
        let id = Some(self.entries.len()).filter(|&id| id < MAX_KINDS)?;
        self.entries.push(Entry { figures, ..Entry::default() });
        self.ids.insert(kind, id);
        Some(id)
    }

    pub fn describe(&mut self, id: PairId, pair: Pair) {
        self.entries[id].pair = pair;
    }

    pub fn charge(&mut self, id: PairId, nanos: Nanos) {
        self.entries[id].nanos += nanos;
    }

    pub fn into_costliest(mut self) -> Vec<PairTimes> {
        self.entries.retain(|entry| !entry.pair.verb.is_empty());
        self.entries.sort_by_key(|entry| std::cmp::Reverse(entry.nanos));
        let times = |Entry { pair, has_variants, count, bytes, nanos, .. }| PairTimes {
            pair,
            has_variants,
            usage: Usage::new(count, nanos),
            bytes,
        };
        self.entries.into_iter().take(REPORTED).map(times).collect()
    }
}
