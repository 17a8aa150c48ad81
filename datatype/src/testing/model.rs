//! The oracle: a type map with every element written out, as the MPI standard defines it.
//!
//! Nothing here asks the engine anything. A model only carries the engine's datatype along.

use std::ops::Range;

use crate::{Datatype, Error, Order, Primitive};

pub(super) struct Model {
    pub text: String,
    pub datatype: Datatype,
    pub elements: Vec<(isize, Primitive)>,
    pub lower: isize,
    pub upper: isize,
    marked: bool,
}

/// How a model was spelled, as text and as a call.
pub(super) type Spelling = (String, Result<Datatype, Error>);

pub(super) fn span(elements: &[(isize, Primitive)]) -> Range<isize> {
    let ends = elements.iter().map(|&(at, primitive)| match primitive {
        Primitive::ShortInt => at + 8,
        _ => at + primitive.size() as isize,
    });
    elements.iter().map(|&(at, _)| at).min().unwrap_or(0)..ends.max().unwrap_or(0)
}

impl Model {
    pub fn of(primitive: Primitive) -> Self {
        Self {
            text: primitive.to_string(),
            datatype: Datatype::of(primitive),
            elements: vec![(0, primitive)],
            lower: 0,
            upper: primitive.extent() as isize,
            marked: false,
        }
    }

    /// Blocks of so many copies of a model, each from a displacement in bytes.
    pub fn blocks<'a>(
        (text, datatype): Spelling,
        blocks: impl IntoIterator<Item = (usize, isize, &'a Self)>,
    ) -> Self {
        let (mut elements, mut markers, mut plain) = (Vec::new(), Vec::new(), Vec::new());
        for (len, displacement, inner) in blocks {
            for at in (0..len as isize).map(|copy| displacement + copy * inner.extent()) {
                elements.extend(
                    inner.elements.iter().map(|&(offset, primitive)| (at + offset, primitive)),
                );
                if inner.marked {
                    markers.push((at + inner.lower, at + inner.upper));
                } else if !inner.elements.is_empty() {
                    plain.push((at + inner.lower, at + inner.upper));
                }
            }
        }
        let marked = !markers.is_empty();
        let bounds = if marked { markers } else { plain };
        Self {
            datatype: datatype.unwrap_or_else(|error| panic!("{text}: {error}")),
            text,
            elements,
            lower: bounds.iter().map(|&(lower, _)| lower).min().unwrap_or(0),
            upper: bounds.iter().map(|&(_, upper)| upper).max().unwrap_or(0),
            marked,
        }
    }

    /// The `chosen` indices along each axis of an array of `sizes` copies.
    pub fn array(
        &self,
        spelling: Spelling,
        sizes: &[usize],
        chosen: &[Vec<usize>],
        order: Order,
    ) -> Self {
        let mut axes: Vec<_> = sizes.iter().zip(chosen).collect();
        if order == Order::Fortran {
            axes.reverse();
        }
        let cells = axes.into_iter().fold(vec![0], |rows, (size, chosen)| {
            rows.iter().flat_map(|row| chosen.iter().map(move |index| row * size + index)).collect()
        });
        let blocks = cells.into_iter().map(|cell| (1, cell as isize * self.extent(), self));
        let upper = sizes.iter().product::<usize>() as isize * self.extent();
        Self { lower: 0, upper, marked: true, ..Self::blocks(spelling, blocks) }
    }

    pub fn resized(self, lower: isize, extent: isize) -> Self {
        Self {
            text: format!("resized({lower}, {extent}, {})", self.text),
            datatype: Datatype::resized(lower, extent, &self.datatype)
                .expect("the bounds are small"),
            lower,
            upper: lower + extent,
            marked: true,
            ..self
        }
    }

    pub fn dup(self) -> Self {
        Self { text: format!("dup({})", self.text), datatype: self.datatype.dup(), ..self }
    }

    pub fn padded_as_struct(mut self) -> Self {
        let align = self.elements.iter().map(|(_, primitive)| primitive.align()).max().unwrap_or(1);
        while !self.marked && self.extent() % align as isize != 0 {
            self.upper += 1;
        }
        self
    }

    pub fn extent(&self) -> isize {
        self.upper - self.lower
    }

    pub fn elements_of(&self, count: usize) -> Vec<(isize, Primitive)> {
        Self::blocks((String::new(), Ok(self.datatype.clone())), [(count, 0, self)]).elements
    }
}
