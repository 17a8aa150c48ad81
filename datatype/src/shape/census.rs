//! How a shape's bytes are spread over short and long blocks.
//!
//! An irregular node takes its census once, when first asked. Blocks are classed by the power of
//! two below their length, and those that touch only across two subtrees count separately.

use super::{Shape, View};

/// The blocks whose lengths have the same highest bit.
#[derive(Clone, Copy, Default)]
pub(super) struct Class {
    blocks: usize,
    bytes: usize,
}

impl Class {
    fn mean_len(self) -> usize {
        self.bytes / self.blocks
    }
}

impl Shape {
    /// About how many bytes lie in blocks shorter than `threshold`.
    pub fn bytes_in_blocks_below(&self, threshold: usize) -> usize {
        let mut bytes = 0;
        self.each_class(1, &mut |class| {
            if class.mean_len() < threshold {
                bytes += class.bytes;
            }
        });
        bytes
    }

    fn each_class(&self, copies: usize, visit: &mut dyn FnMut(Class)) {
        let scaled =
            |class: &Class| Class { blocks: class.blocks * copies, bytes: class.bytes * copies };
        match (&self.node, self.view()) {
            (None, _) if self.size == 0 => {}
            (None, _) => visit(scaled(&Class { blocks: 1, bytes: self.size })),
            (_, View::Repeat { count, inner, .. }) => inner.each_class(copies * count, visit),
            (Some(node), view) => {
                node.census.get_or_init(|| take_census(view)).iter().map(scaled).for_each(visit);
            }
        }
    }
}

fn take_census(view: View<'_>) -> Box<[Class]> {
    // On the heap, since every level of a recursion has its own.
    let mut classes = vec![Class::default(); usize::BITS as usize];
    let mut add = |class: Class| {
        let total = &mut classes[class.mean_len().ilog2() as usize];
        total.blocks += class.blocks;
        total.bytes += class.bytes;
    };
    // The run of touching blocks that has not been counted yet.
    let (mut len, mut end) = (0, 0);
    for (offset, _, child) in (0..view.children()).map(|index| view.child(index)) {
        if !child.is_block() || offset != end {
            Shape::block(std::mem::take(&mut len)).each_class(1, &mut add);
        }
        if child.is_block() {
            len += child.size;
            end = offset + child.size as isize;
        } else {
            child.each_class(1, &mut add);
        }
    }
    Shape::block(len).each_class(1, &mut add);
    classes.into_iter().filter(|class| class.blocks > 0).collect()
}
