//! A layout in the text form of a datatype, for a report whose reader will give it to `farside explain`.

use super::{Shape, View};
use crate::{Layout, Primitive};

/// The most children that are spelled out, in all lists together.
const LONGEST: usize = 16;

/// Text that parses as a datatype.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Spelling {
    /// Its offsets count from the first byte of its packed stream.
    pub text: String,
    /// Whether it has the very blocks. If they are too many to list, it has as many, of the same total size.
    pub is_exact: bool,
}

impl Spelling {
    /// One type for `count` copies of `layout`, which have a span.
    pub fn new(layout: &Layout, count: usize) -> Self {
        let summary = layout.shape().summary();
        let fits =
            |it: &Primitive| it.size() == it.extent() && summary.grain.is_multiple_of(it.size());
        let element = layout.primitive().filter(fits).unwrap_or(Primitive::Byte);
        let is_exact = summary.weight <= LONGEST || count == 0;
        let text = match is_exact {
            true => spell(layout.view(count), element),
            false => regular(layout.blocks(count), count * layout.size() / element.size(), element),
        };
        Self { text, is_exact }
    }
}

fn spell(view: View<'_>, element: Primitive) -> String {
    let size = element.size();
    // The block length and the type of one child.
    let block = |shape: &Shape| match shape.view() {
        View::Block(len) => (len / size, element.to_string()),
        view => (1, spell(view, element)),
    };
    match view {
        View::Block(len) if len == size => element.to_string(),
        View::Block(len) => format!("contiguous({},{element})", len / size),
        View::Repeat { count, stride, inner } => match block(inner) {
            (len, _) if inner.is_block() && stride % size as isize == 0 => {
                format!("vector({count},{len},{},{element})", stride / size as isize)
            }
            (len, inner) => format!("hvector({count},{len},{stride},{inner})"),
        },
        View::Indexed { offsets, inner } => {
            let (len, inner) = block(inner);
            format!("hindexed_block({len},[{}],{inner})", list(offsets))
        }
        View::List(parts) => {
            let (lens, types): (Vec<_>, Vec<_>) = parts.iter().map(|it| block(&it.shape)).unzip();
            let offsets = list(parts.iter().map(|part| part.offset));
            format!("struct([{}],[{offsets}],[{}])", list(lens), list(types))
        }
    }
}

/// So many `elements` in so many `blocks`, of which the last takes what is left over.
fn regular(blocks: usize, elements: usize, element: Primitive) -> String {
    let (each, stride) = (elements / blocks, elements / blocks + 1);
    let vector = |blocks| format!("vector({blocks},{each},{stride},{element})");
    if elements.is_multiple_of(blocks) {
        return vector(blocks);
    }
    let (last, at) = (each + elements % blocks, (blocks - 1) * stride * element.size());
    format!("struct([1,{last}],[0,{at}],[{},{element}])", vector(blocks - 1))
}

fn list(items: impl IntoIterator<Item: ToString>) -> String {
    Vec::from_iter(items.into_iter().map(|item| item.to_string())).join(",")
}
