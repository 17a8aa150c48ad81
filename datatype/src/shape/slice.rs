//! Cuts a range of the packed stream out of a shape, keeping its strides and sharing its subtrees.

use std::ops::Range;

use super::{ListBuilder, Placed, Shape, View};

impl Shape {
    /// The part that holds `range`, which is not empty. `None` means that it would be too deep.
    pub fn slice(&self, range: Range<usize>) -> Option<Placed> {
        if range.len() == self.size {
            return Some(Placed { offset: 0, shape: self.clone() });
        }
        if self.is_block() {
            return Some(Placed { offset: range.start as isize, shape: Self::block(range.len()) });
        }
        let view = self.view();
        let cut = |list: &mut ListBuilder, index, range| {
            let (offset, _, child) = view.child(index);
            let part = child.slice(range)?;
            list.push(offset + part.offset, part.shape)
        };
        let ((mut first, head), (last, tail)) = (view.locate(range.start), view.locate(range.end));
        let mut list = ListBuilder::default();
        if first == last {
            cut(&mut list, first, head..tail)?;
            return list.finish();
        }
        if head > 0 {
            cut(&mut list, first, head..view.child(first).2.size)?;
            first += 1;
        }
        let whole = view.slice_children(first..last)?;
        list.push(whole.offset, whole.shape)?;
        if tail > 0 {
            cut(&mut list, last, 0..tail)?;
        }
        list.finish()
    }
}

impl View<'_> {
    fn slice_children(self, children: Range<usize>) -> Option<Placed> {
        if children.is_empty() {
            return Some(Placed::EMPTY);
        }
        if let View::Repeat { stride, inner, .. } = self {
            let shape = Shape::repeat(children.len(), stride, inner)?;
            return Some(Placed { offset: self.child(children.start).0, shape });
        }
        let mut list = ListBuilder::with_capacity(children.len());
        for (offset, _, child) in children.map(|index| self.child(index)) {
            list.push(offset, child.clone())?;
        }
        list.finish()
    }
}
