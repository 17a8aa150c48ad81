//! Datatypes with a given number of elements, each with a type map that does not come from the engine.

use farside::{Datatype, Layout, Primitive};
use farside_datatype::testing::{Generator, Sample};
use fastrand::Rng;

use super::arithmetic::fields;

/// Some copies of a layout, and the bytes that they cover.
#[derive(Clone)]
pub struct Shape {
    pub layout: Layout,
    pub count: usize,
    /// Offsets and lengths, in the order of the packed stream.
    pub blocks: Vec<(isize, usize)>,
}

/// How fine the blocks of a random shape are.
#[derive(Clone, Copy, Debug)]
pub enum Grain {
    /// Any nest of constructors, at any alignment. The oracle is too slow for megabytes of these.
    Nested,
    /// One constructor, whose blocks are multiples of this many elements.
    Elements(usize),
}

impl Shape {
    pub fn contiguous(primitive: Primitive, count: usize) -> Self {
        Self::runs(primitive, &Datatype::of(primitive), count, [(0, count)])
    }

    /// A shape in which no two elements overlap.
    pub fn random(rng: &mut Rng, primitive: Primitive, elements: usize, grain: Grain) -> Self {
        if rng.u8(..4) == 0 {
            return Self::contiguous(primitive, elements);
        }
        let Grain::Elements(grain) = grain else {
            let mut types = Generator::new(rng.u64(..)).primitive(primitive).disjoint(true);
            return types.sample_of_len(elements * primitive.size()).into();
        };
        let (element, grains) = (Datatype::of(primitive), elements / grain);
        if rng.bool() {
            let stride = (grain as isize + rng.isize(1..4)) * if rng.bool() { 1 } else { -1 };
            let vector = Datatype::vector(grains, grain, stride, &element).unwrap();
            let runs = (0..grains as isize).map(|index| (index * stride, grain));
            return Self::runs(primitive, &vector, 1, runs);
        }
        // Uneven blocks, some empty and some touching. One block may hold most of the data.
        let (mut starts, mut lens, mut start, mut left) = (Vec::new(), Vec::new(), 0, grains);
        while left > 0 {
            let longest = if rng.usize(..grains) == 0 { left } else { left.min(3) };
            let len = rng.usize(..=longest);
            starts.push(start);
            lens.push(len * grain);
            start += (len * grain) as isize + rng.isize(0..3);
            left -= len;
        }
        let list = Datatype::indexed(&lens, &starts, &element).unwrap();
        Self::runs(primitive, &list, 1, starts.into_iter().zip(lens))
    }

    /// `runs` are the starts and lengths of `count` copies of `datatype`, in elements.
    fn runs(
        primitive: Primitive,
        datatype: &Datatype,
        count: usize,
        runs: impl IntoIterator<Item = (isize, usize)>,
    ) -> Self {
        let mut shape = Self { layout: datatype.commit(), count, blocks: Vec::new() };
        let extent = primitive.extent() as isize;
        for (start, len) in runs {
            if primitive.size() == primitive.extent() {
                shape.push(start * extent, len * primitive.size());
            } else {
                (start..start + len as isize)
                    .for_each(|at| shape.push_element(at * extent, primitive));
            }
        }
        shape
    }

    fn push_element(&mut self, offset: isize, primitive: Primitive) {
        let mut end = 0_usize;
        for field in fields(primitive) {
            let start = end.next_multiple_of(field.size());
            self.push(offset + start as isize, field.size());
            end = start + field.size();
        }
    }

    fn push(&mut self, offset: isize, len: usize) {
        match self.blocks.last_mut() {
            Some(last) if last.0 + last.1 as isize == offset => last.1 += len,
            _ if len > 0 => self.blocks.push((offset, len)),
            _ => {}
        }
    }

    /// The index that stands for offset 0 in the smallest memory that holds the shape, and its length.
    pub fn room(&self) -> (usize, usize) {
        let low = self.blocks.iter().fold(0, |low, block| block.0.min(low));
        let high = self.blocks.iter().fold(0, |high, block| (block.0 + block.1 as isize).max(high));
        (low.unsigned_abs(), high.abs_diff(low))
    }

    /// Each block's index in memory, and its part of `stream`.
    pub fn pieces<'a>(
        &self,
        zero: usize,
        mut stream: &'a [u8],
    ) -> impl Iterator<Item = (usize, &'a [u8])> {
        self.blocks.iter().map(move |&(offset, len)| {
            (zero.checked_add_signed(offset).unwrap(), stream.split_off(..len).unwrap())
        })
    }

    pub fn scatter(&self, stream: &[u8], image: &mut [u8], zero: usize) {
        for (at, piece) in self.pieces(zero, stream) {
            image[at..at + piece.len()].copy_from_slice(piece);
        }
    }

    pub fn gather(&self, image: &[u8], zero: usize) -> Vec<u8> {
        let piece = |&(offset, len)| &image[zero.checked_add_signed(offset).unwrap()..][..len];
        self.blocks.iter().map(piece).collect::<Vec<_>>().concat()
    }
}

impl From<Sample> for Shape {
    fn from(sample: Sample) -> Self {
        let mut shape = Self { layout: sample.layout, count: sample.count, blocks: Vec::new() };
        for (offset, primitive) in sample.elements {
            shape.push_element(offset, primitive);
        }
        shape
    }
}
