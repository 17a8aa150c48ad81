//! A datatype's signature: the basic elements of its packed stream, in order.
//!
//! A layout keeps only bytes, so element counts and external32 read this from the constructors.

use std::sync::Arc;

use super::construct::Constructor;
use super::predefined::Named;
use super::{Definition, Origin};
use crate::abi::*;
use crate::argument::Integer;

impl Constructor {
    fn block_length(&self, field: usize) -> usize {
        let length =
            self.counts.get(1 + field).copied().unwrap_or_else(|| self.integers[1 + field].wide());
        length as usize
    }
}

impl Definition {
    /// The named type, if this is one element of it. A pair is two elements.
    fn basic(&self) -> Option<&'static Named> {
        match self.origin {
            Origin::Named(named) if named.halves().is_none() => Some(named),
            _ => None,
        }
    }

    /// The runs that one copy consists of, as copies of a type each. None is empty.
    fn parts(&self) -> Vec<(usize, &Arc<Self>)> {
        let mut parts: Vec<_> = match &self.origin {
            Origin::Named(named) => named
                .halves()
                .into_iter()
                .flatten()
                .flat_map(Datatype::definition)
                .map(|half| (1, half))
                .collect(),
            Origin::Built(call) if call.combiner == COMBINER_STRUCT => call
                .types
                .iter()
                .enumerate()
                .map(|(field, inner)| (call.block_length(field), inner))
                .collect(),
            Origin::Built(call) => {
                call.types.iter().map(|inner| (self.size() / inner.size().max(1), inner)).collect()
            }
        };
        parts.retain(|(copies, inner)| copies * inner.size() > 0);
        parts
    }

    /// The sum of `weight` over the elements of one copy.
    pub fn total(&self, weight: fn(&Named) -> usize) -> usize {
        match self.basic() {
            Some(named) => weight(named),
            None => self.parts().iter().map(|(copies, inner)| copies * inner.total(weight)).sum(),
        }
    }

    /// Measures the start of the stream by `to`, given its length by `from`. `None` if that cuts an element.
    fn convert(
        &self,
        length: usize,
        from: fn(&Named) -> usize,
        to: fn(&Named) -> usize,
    ) -> Option<usize> {
        let Some(copies) = length.checked_div(self.total(from)) else {
            return (length == 0).then_some(0);
        };
        let (mut rest, mut converted) =
            (length % self.total(from), copies.checked_mul(self.total(to))?);
        for (copies, inner) in self.parts() {
            let taken = rest.min(copies * inner.total(from));
            if taken == 0 {
                break;
            }
            converted = converted.checked_add(inner.convert(taken, from, to)?)?;
            rest -= taken;
        }
        (rest == 0).then_some(converted)
    }

    /// How many elements the first `bytes` of the stream hold, unless they end inside one.
    pub fn elements_in(&self, bytes: usize) -> Option<usize> {
        self.convert(bytes, |named| named.primitive.size(), |_| 1)
    }

    /// The length of the first `elements` of the stream, if it has as many.
    pub fn bytes_of(&self, elements: usize) -> Option<usize> {
        self.convert(elements, |_| 1, |named| named.primitive.size())
    }

    /// Calls `visit` with each run of equal elements in `copies` of this type, and its length.
    pub fn for_each_run(&self, copies: usize, visit: &mut dyn FnMut(&Named, usize)) {
        match (self.basic(), &self.parts()[..]) {
            (Some(named), _) => visit(named, copies),
            (None, []) => {}
            (None, [(repeats, inner)]) => inner.for_each_run(copies * repeats, visit),
            (None, parts) => {
                for (repeats, inner) in (0..copies).flat_map(|_| parts) {
                    inner.for_each_run(*repeats, visit);
                }
            }
        }
    }
}
