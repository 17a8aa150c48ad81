//! Seeded random datatypes for tests, each with its type map expanded the slow way.
//!
//! ```
//! use farside_datatype::testing::Generator;
//!
//! let (target, origin) = Generator::new(7).max_len(1 << 16).disjoint(true).pair();
//! assert_eq!(target.offsets().len(), origin.offsets().len());
//! ```

mod model;
mod random;

use std::fmt;
use std::ops::Range;

use crate::{Datatype, Layout, Primitive};

/// A source of random nested datatypes. One seed always gives the same ones.
#[derive(Clone, Debug)]
pub struct Generator {
    rng: fastrand::Rng,
    max_len: usize,
    disjoint: bool,
    primitive: Option<Primitive>,
}

/// Some copies of a random datatype.
#[derive(Clone)]
pub struct Sample {
    /// The datatype's text form.
    pub text: String,
    /// The datatype.
    pub datatype: Datatype,
    /// The datatype, committed.
    pub layout: Layout,
    /// How many copies there are.
    pub count: usize,
    /// The offset and type of each element of all the copies, worked out without the engine.
    pub elements: Vec<(isize, Primitive)>,
    /// The datatype's lower and upper bound, worked out without the engine.
    pub bounds: (isize, isize),
}

impl Generator {
    /// Samples of up to 4 KiB, of mixed primitives, that may cover a byte twice.
    pub fn new(seed: u64) -> Self {
        Self {
            rng: fastrand::Rng::with_seed(seed),
            max_len: 4096,
            disjoint: false,
            primitive: None,
        }
    }

    /// The most packed bytes in a sample. Its span is at most 16 times that, plus 4 KiB.
    pub fn max_len(self, max_len: usize) -> Self {
        Self { max_len, ..self }
    }

    /// Whether no byte is covered twice, as in a destination.
    pub fn disjoint(self, disjoint: bool) -> Self {
        Self { disjoint, ..self }
    }

    /// Makes every element this primitive.
    pub fn primitive(self, primitive: Primitive) -> Self {
        Self { primitive: Some(primitive), ..self }
    }

    /// The next sample. A few have no data.
    pub fn sample(&mut self) -> Sample {
        let len = self.random_len();
        self.sample_of_len(len)
    }

    /// Two samples of the same packed length.
    pub fn pair(&mut self) -> (Sample, Sample) {
        let len = self.random_len();
        (self.sample_of_len(len), self.sample_of_len(len))
    }

    /// A sample of exactly `len` packed bytes, which must be a whole number of elements.
    pub fn sample_of_len(&mut self, len: usize) -> Sample {
        assert!(len.is_multiple_of(self.unit()), "{len} bytes are not a whole number of elements");
        loop {
            let units = len / self.unit();
            let count = self.factor(units);
            let depth = self.rng.usize(1..=4);
            let model = self.tileable(units / count, depth);
            let sample = Sample {
                layout: model.datatype.commit(),
                count,
                elements: model.elements_of(count),
                bounds: (model.lower, model.upper),
                text: model.text,
                datatype: model.datatype,
            };
            if sample.window().len() <= 16 * len + 4096 {
                return sample;
            }
        }
    }

    /// The bytes of which every length is a multiple.
    fn unit(&self) -> usize {
        self.primitive.map_or(1, Primitive::size)
    }

    /// Mostly lengths with many factors, which allow deep nesting.
    fn random_len(&mut self) -> usize {
        let most = (self.max_len / self.unit()) >> self.rng.usize(0..5).pow(2).min(6);
        let (mut units, first) = (1, self.rng.usize(0..40));
        for factor in std::iter::once(first)
            .chain(std::iter::repeat_with(|| [2, 2, 2, 3, 4, 5, 7, 8][self.rng.usize(..8)]))
        {
            if units == 0 || units * factor > most {
                break;
            }
            units *= factor;
        }
        units * self.unit()
    }
}

impl Sample {
    /// The length of the packed stream.
    pub fn len(&self) -> usize {
        self.elements.iter().map(|(_, primitive)| primitive.size()).sum()
    }

    /// Whether there is no data.
    pub fn is_empty(&self) -> bool {
        self.elements.is_empty()
    }

    /// The offset of each byte of the packed stream.
    pub fn offsets(&self) -> Vec<isize> {
        let mut offsets = Vec::new();
        for &(at, primitive) in &self.elements {
            match primitive {
                Primitive::ShortInt => offsets.extend([0, 1, 4, 5, 6, 7].map(|byte| at + byte)),
                _ => offsets.extend(at..at + primitive.size() as isize),
            }
        }
        offsets
    }

    /// From the lowest byte to one past the highest; `0..0` if there is no data.
    pub fn span(&self) -> Range<isize> {
        model::span(&self.elements)
    }

    /// The smallest range that holds both the span and offset 0.
    fn window(&self) -> Range<isize> {
        let span = self.span();
        span.start.min(0)..span.end.max(0)
    }

    /// The index that stands for offset 0 in memory of [`room`](Self::room) bytes.
    pub fn base(&self) -> usize {
        self.window().start.unsigned_abs()
    }

    /// How many bytes of memory hold the sample and its base.
    pub fn room(&self) -> usize {
        self.window().len()
    }

    /// The index in that memory of each byte of the packed stream.
    pub fn indices(&self) -> Vec<usize> {
        let base = self.base();
        self.offsets().into_iter().map(|offset| base.wrapping_add_signed(offset)).collect()
    }
}

impl fmt::Debug for Sample {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} x {:.2000}", self.count, self.text)
    }
}
