//! A datatype's signature: the basic elements of its packed stream, in order.
//!
//! A layout keeps only bytes, so element counts and external32 read this. The stream of any type
//! is whole copies of one signature, which every constructor but a struct passes on unchanged.
//! Records nest as deeply as the structs that they come from, so nothing here recurses.

use std::ops::Add;
use std::sync::Arc;
use std::{mem, ptr};

use super::predefined::Named;
use super::{Definition, external32};

#[derive(Clone)]
pub enum Signature {
    /// One element of a named type that is not a pair.
    Basic(&'static Named),
    Record(Arc<Record>),
}

/// Runs that are not empty, and of which no two neighbours are alike. There is never just one.
pub struct Record {
    runs: Vec<Run>,
    length: Length,
}

struct Run {
    copies: usize,
    of: Signature,
}

/// A stretch of a stream, in each of its measures. None is larger than `bytes`.
#[derive(Clone, Copy, Default)]
pub struct Length {
    pub bytes: usize,
    pub elements: usize,
    /// Bytes in external32.
    pub external: usize,
}

impl Length {
    /// `None` if the bytes overflow.
    fn times(self, copies: usize) -> Option<Self> {
        Some(Self {
            bytes: self.bytes.checked_mul(copies).filter(|&bytes| bytes <= isize::MAX as usize)?,
            elements: self.elements * copies,
            external: self.external * copies,
        })
    }
}

impl Add for Length {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            bytes: self.bytes + other.bytes,
            elements: self.elements + other.elements,
            external: self.external + other.external,
        }
    }
}

impl Run {
    fn length(&self) -> Length {
        self.of.length().times(self.copies).expect("a run is part of a type, whose size fits")
    }
}

impl Signature {
    /// That of a struct with so many copies of each type, whose size is known to fit.
    pub fn of_fields<'a>(fields: impl Iterator<Item = (usize, &'a Definition)>) -> Self {
        let mut runs: Vec<Run> = Vec::new();
        for (count, field) in fields.filter(|(count, field)| *count > 0 && field.size() > 0) {
            let copies = count * field.repeats();
            match runs.last_mut() {
                Some(last) if last.of.is(&field.signature) => last.copies += copies,
                _ => runs.push(Run { copies, of: field.signature.clone() }),
            }
        }
        if let [only] = &runs[..] {
            return only.of.clone();
        }
        let length = runs.iter().map(Run::length).fold(Length::default(), Length::add);
        Self::Record(Arc::new(Record { runs, length }))
    }

    fn is(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Basic(one), Self::Basic(other)) => ptr::eq(*one, *other),
            (Self::Record(one), Self::Record(other)) => Arc::ptr_eq(one, other),
            _ => false,
        }
    }

    fn length(&self) -> Length {
        match self {
            Self::Basic(named) => Length {
                bytes: named.primitive.size(),
                elements: 1,
                external: external32::size(named),
            },
            Self::Record(record) => record.length,
        }
    }
}

impl Drop for Record {
    fn drop(&mut self) {
        let mut runs = mem::take(&mut self.runs);
        while let Some(run) = runs.pop() {
            if let Signature::Record(inner) = run.of
                && let Some(mut unshared) = Arc::into_inner(inner)
            {
                runs.append(&mut unshared.runs);
            }
        }
    }
}

impl Definition {
    /// How many copies of its signature one copy of the type is.
    fn repeats(&self) -> usize {
        self.size().checked_div(self.signature.length().bytes).unwrap_or(0)
    }

    /// The bytes of one copy in external32.
    pub fn external_size(&self) -> usize {
        self.repeats() * self.signature.length().external
    }

    /// The start of the stream of any number of copies that is `wanted` long by `measure`. `None`
    /// if that cuts an element, or there is no such stream.
    pub fn prefix(&self, mut wanted: usize, measure: fn(Length) -> usize) -> Option<Length> {
        if self.size() == 0 {
            return (wanted == 0).then(Length::default);
        }
        let (mut signature, mut prefix) = (&self.signature, Length::default());
        loop {
            let one = signature.length();
            prefix = prefix + one.times(wanted / measure(one))?;
            wanted %= measure(one);
            if wanted == 0 {
                return Some(prefix);
            }
            let Signature::Record(record) = signature else { return None };
            for run in &record.runs {
                let whole = run.length();
                if wanted < measure(whole) {
                    signature = &run.of;
                    break;
                }
                (prefix, wanted) = (prefix + whole, wanted - measure(whole));
            }
        }
    }

    /// Each run of equal elements in `count` copies, whose size fits, with its length.
    pub fn runs(&self, count: usize) -> impl Iterator<Item = (&'static Named, usize)> {
        // What is still to come, the next last.
        let mut pending = vec![(count * self.repeats(), &self.signature)];
        std::iter::from_fn(move || {
            loop {
                match pending.pop()? {
                    (0, _) => {}
                    (copies, &Signature::Basic(named)) => return Some((named, copies)),
                    (copies, signature @ Signature::Record(record)) => {
                        pending.push((copies - 1, signature));
                        pending.extend(record.runs.iter().rev().map(|run| (run.copies, &run.of)));
                    }
                }
            }
        })
    }
}
