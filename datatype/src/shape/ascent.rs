//! Whether a shape's stream goes only forwards in memory, as that of a file view should.

use super::{Shape, View};

impl Shape {
    /// Whether each byte lies after the one before it. This visits no more nodes than there are leaves.
    pub fn ascends(&self) -> bool {
        let end = |shape: &Self| shape.summary().high;
        match self.view() {
            View::Block(_) => true,
            View::Repeat { stride, inner, .. } => stride >= end(inner) && inner.ascends(),
            View::Indexed { offsets, inner } => {
                offsets.is_sorted_by(|last, next| *next >= last + end(inner)) && inner.ascends()
            }
            View::List(parts) => {
                parts.is_sorted_by(|last, next| next.offset >= last.offset + end(&last.shape))
                    && parts.iter().all(|part| part.shape.ascends())
            }
        }
    }
}
