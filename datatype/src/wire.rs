//! The wire form of a layout. The decoder trusts nothing: it rebuilds the shape through the checked
//! constructors, in time and memory proportional to its input.
//!
//! ```text
//! layout = primitive:u8 extent:int first:int shape
//! shape  = 0 REPEAT  count:uint stride:int shape
//!        | 0 INDEXED count:uint shape step:int{count - 1}
//!        | 0 LIST    count:uint shape (step:int shape){count - 1}
//!        | 0 AGAIN   index:uint       a node that has ended, numbered from 0 in the order of ending
//!        | 0 EMPTY
//!        | len:uint                   a block
//! ```
//!
//! A `uint` is LEB128, an `int` is a zigzag `uint`, and a step leads from one offset to the next.

use std::collections::BTreeMap;

use crate::shape::{MAX_DEPTH, Node, Placed, Shape, View};
use crate::{Error, Layout, Primitive};

const MIXED: u8 = u8::MAX;

const REPEAT: u8 = 0;
const INDEXED: u8 = 1;
const LIST: u8 = 2;
const AGAIN: u8 = 3;
const EMPTY: u8 = 4;

impl Layout {
    /// Appends the wire form to `out`.
    #[doc(hidden)]
    pub fn encode(&self, out: &mut Vec<u8>) {
        self.encode_header(out);
        Encoder::new(out).shape(self.shape(), false);
    }

    /// How many bytes [`encode`](Self::encode) appends. Counted once, then remembered.
    #[doc(hidden)]
    pub fn encoded_len(&self) -> usize {
        let count = || {
            let mut len = 0;
            Encoder::new(&mut len).shape(self.shape(), false);
            len
        };
        let mut len =
            self.shape().root().map_or_else(count, |node| *node.encoded_len.get_or_init(count));
        self.encode_header(&mut len);
        len
    }

    fn encode_header(&self, out: &mut impl Sink) {
        out.byte(self.primitive().map_or(MIXED, Primitive::code));
        out.int(self.extent());
        out.int(self.first());
    }

    /// Reads the layout that fills `bytes`.
    #[doc(hidden)]
    pub fn decode(bytes: &[u8]) -> Result<Self, Error> {
        let mut decoder = Decoder { rest: bytes, nodes: Vec::new() };
        decoder
            .layout()
            .map_err(|problem| Error::Malformed { at: bytes.len() - decoder.rest.len(), problem })
    }
}

trait Sink {
    fn byte(&mut self, byte: u8);

    fn uint(&mut self, mut value: usize) {
        while value >= 0x80 {
            self.byte(value as u8 | 0x80);
            value >>= 7;
        }
        self.byte(value as u8);
    }

    fn int(&mut self, value: isize) {
        self.uint(((value << 1) ^ (value >> 63)) as usize);
    }

    fn tag(&mut self, tag: u8) {
        self.byte(0);
        self.byte(tag);
    }
}

impl Sink for Vec<u8> {
    fn byte(&mut self, byte: u8) {
        self.push(byte);
    }
}

/// A sink that only counts.
impl Sink for usize {
    fn byte(&mut self, _: u8) {
        *self += 1;
    }
}

struct Encoder<'a, S> {
    out: &'a mut S,
    ended: usize,
    /// The numbers of the nodes that may come again.
    numbers: BTreeMap<*const Node, usize>,
}

impl<'a, S: Sink> Encoder<'a, S> {
    fn new(out: &'a mut S) -> Self {
        Self { out, ended: 0, numbers: BTreeMap::new() }
    }

    /// Only a node below a list can come twice, so plain strides never allocate.
    fn shape(&mut self, shape: &Shape, below_list: bool) {
        let Some(node) = shape.root().map(std::ptr::from_ref) else {
            return match shape.size() {
                0 => self.out.tag(EMPTY),
                len => self.out.uint(len),
            };
        };
        if let Some(&number) = self.numbers.get(&node) {
            self.out.tag(AGAIN);
            return self.out.uint(number);
        }
        match shape.view() {
            View::Block(_) => unreachable!("a node is not a block"),
            View::Repeat { count, stride, inner } => {
                self.out.tag(REPEAT);
                self.out.uint(count);
                self.out.int(stride);
                self.shape(inner, below_list);
            }
            View::Indexed { offsets, inner } => {
                self.out.tag(INDEXED);
                self.out.uint(offsets.len());
                self.shape(inner, below_list);
                offsets.windows(2).for_each(|pair| self.out.int(pair[1] - pair[0]));
            }
            View::List(parts) => {
                self.out.tag(LIST);
                self.out.uint(parts.len());
                self.shape(&parts[0].shape, true);
                for pair in parts.windows(2) {
                    self.out.int(pair[1].offset - pair[0].offset);
                    self.shape(&pair[1].shape, true);
                }
            }
        }
        if below_list {
            self.numbers.insert(node, self.ended);
        }
        self.ended += 1;
    }
}

type Decoded<T> = Result<T, &'static str>;

const TRUNCATED: &str = "it ends too early";
const INVALID: &str = "a part is empty, too large or too deep";

struct Decoder<'a> {
    rest: &'a [u8],
    nodes: Vec<Shape>,
}

impl Decoder<'_> {
    #[inline(always)]
    fn layout(&mut self) -> Decoded<Layout> {
        let primitive = match self.byte()? {
            MIXED => None,
            code => Some(Primitive::from_code(code).ok_or("unknown primitive")?),
        };
        let (extent, offset, shape) = (self.int()?, self.int()?, self.shape(0)?);
        if !self.rest.is_empty() {
            return Err("bytes are left over");
        }
        if primitive.is_some_and(|primitive| !shape.size().is_multiple_of(primitive.size())) {
            return Err("its size is not a whole number of elements");
        }
        Layout::new(Placed { offset, shape }, extent, primitive).ok_or(INVALID)
    }

    #[inline(always)]
    fn shape(&mut self, depth: usize) -> Decoded<Shape> {
        match self.uint()? {
            0 if depth <= MAX_DEPTH => self.node(depth + 1),
            len if len > 0 && isize::try_from(len).is_ok() => Ok(Shape::block(len)),
            _ => Err(INVALID),
        }
    }

    fn node(&mut self, depth: usize) -> Decoded<Shape> {
        let shape = match self.byte()? {
            EMPTY => return Ok(Shape::block(0)),
            AGAIN => {
                let number = self.uint()?;
                return self.nodes.get(number).cloned().ok_or("it refers to a part not yet seen");
            }
            REPEAT => Shape::repeat(self.uint()?, self.int()?, &self.shape(depth)?),
            INDEXED => {
                let (count, inner) = (self.uint()?, self.shape(depth)?);
                let mut offsets = Vec::with_capacity(count.min(self.rest.len() + 1));
                let mut offset = 0;
                for index in 0..count {
                    offsets.push(self.step(index, &mut offset)?);
                }
                Shape::indexed(offsets, inner)
            }
            LIST => {
                let (mut parts, mut offset) = (Vec::new(), 0);
                for index in 0..self.uint()? {
                    parts.push(Placed {
                        offset: self.step(index, &mut offset)?,
                        shape: self.shape(depth)?,
                    });
                }
                Shape::list(parts)
            }
            _ => return Err("unknown kind of part"),
        };
        let shape = shape.ok_or(INVALID)?;
        // Nothing can refer to the root.
        if depth > 1 {
            self.nodes.push(shape.clone());
        }
        Ok(shape)
    }

    /// Moves `offset` on to child `index`, and returns it.
    fn step(&mut self, index: usize, offset: &mut isize) -> Decoded<isize> {
        if index > 0 {
            *offset = offset.checked_add(self.int()?).ok_or(INVALID)?;
        }
        Ok(*offset)
    }

    fn byte(&mut self) -> Decoded<u8> {
        self.rest.split_off_first().copied().ok_or(TRUNCATED)
    }

    #[inline]
    fn uint(&mut self) -> Decoded<usize> {
        let (mut value, mut shift) = (0, 0);
        loop {
            let byte = self.byte()?;
            if shift == 63 && byte > 1 {
                return Err("a number has more than 64 bits");
            }
            value |= usize::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                return Ok(value);
            }
            shift += 7;
        }
    }

    #[inline]
    fn int(&mut self) -> Decoded<isize> {
        self.uint().map(|zigzag| (zigzag >> 1) as isize ^ -((zigzag & 1) as isize))
    }
}
