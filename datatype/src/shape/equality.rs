//! Equality of whole trees, in which a shared subtree is compared once however often it is listed.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::{Node, Shape, View};

/// The pairs of nodes that have been met. Any that differ end the comparison.
type Met = BTreeSet<[*const Node; 2]>;

impl Shape {
    /// As `==`, but in time that grows with the nodes and not with the blocks.
    pub fn equals(&self, other: &Self) -> bool {
        equal(self, other, &mut Met::new())
    }
}

fn equal(one: &Shape, other: &Shape, met: &mut Met) -> bool {
    let (Some(a), Some(b)) = (&one.node, &other.node) else { return one == other };
    if one.is_like(other) || !met.insert([a, b].map(Arc::as_ptr)) {
        return true;
    }
    match (one.view(), other.view()) {
        (
            View::Repeat { count, stride, inner },
            View::Repeat { count: other_count, stride: other_stride, inner: other },
        ) => (count, stride) == (other_count, other_stride) && equal(inner, other, met),
        (
            View::Indexed { offsets, inner },
            View::Indexed { offsets: other_offsets, inner: other },
        ) => offsets == other_offsets && equal(inner, other, met),
        (View::List(parts), View::List(others)) => {
            parts.len() == others.len()
                && parts.iter().zip(others).all(|(part, other)| {
                    part.offset == other.offset && equal(&part.shape, &other.shape, met)
                })
        }
        _ => false,
    }
}
