//! Builds a random model from the top down, so that its size is exactly what was asked for.
//!
//! Sizes count `units`: elements of the generator's primitive, or bytes if it has none.

use super::Generator;
use super::model::{Model, span};
use crate::{Datatype, Distribution, Order, Primitive};

impl Generator {
    /// A random divisor of `n`.
    pub(super) fn factor(&mut self, mut n: usize) -> usize {
        let (mut factor, keep) = (1, self.rng.u8(..5));
        for prime in 2..64 {
            while n > 0 && n.is_multiple_of(prime) {
                n /= prime;
                if self.rng.u8(..4) < keep {
                    factor *= prime;
                }
            }
        }
        if n > 0 && self.rng.u8(..4) < keep { factor * n } else { factor }
    }

    /// A model whose copies, one extent apart, are disjoint if they have to be.
    pub(super) fn tileable(&mut self, units: usize, depth: usize) -> Model {
        let model = self.model(units, depth);
        let reach = span(&model.elements).len() as isize;
        let overlaps = self.disjoint && model.extent().abs() < reach;
        if !overlaps && self.rng.u8(..6) > 0 {
            return model;
        }
        let extent = self.spacing(reach);
        model.resized(self.rng.isize(-16..=16), extent)
    }

    /// A distance of either sign between things that are `reach` long.
    fn spacing(&mut self, reach: isize) -> isize {
        let distance = match self.rng.u8(..8) {
            0 if !self.disjoint => self.rng.isize(0..=reach),
            1 => reach,
            2 | 3 => 2 * reach,
            _ => reach + self.rng.isize(0..=8),
        };
        if self.rng.u8(..5) == 0 { -distance } else { distance }
    }

    fn model(&mut self, units: usize, depth: usize) -> Model {
        if depth == 0 {
            return self.leaf(units);
        }
        match self.rng.u8(..12) {
            0..=2 => self.vector(units, depth - 1),
            3..=5 => self.indexed(units, depth - 1),
            6 | 7 => self.structure(units, depth - 1),
            8 => self.array(units, depth - 1, Self::subarray),
            9 => self.array(units, depth - 1, Self::darray),
            10 => self.transpose(units, depth - 1),
            _ => {
                let count = self.factor(units);
                contiguous(count, &self.tileable(units / count, depth - 1).dup())
            }
        }
    }

    fn leaf(&mut self, units: usize) -> Model {
        let bytes = units * self.unit();
        let fitting =
            Primitive::ALL.iter().filter(|primitive| bytes.is_multiple_of(primitive.size()));
        let any = self.rng.choice(fitting.collect::<Vec<_>>()).expect("bytes fit any length");
        let primitive = self.primitive.unwrap_or(*any);
        match bytes / primitive.size() {
            1 => Model::of(primitive),
            count => contiguous(count, &Model::of(primitive)),
        }
    }

    /// Splits `units` into a number of copies of a model.
    fn copies(&mut self, units: usize, depth: usize) -> (usize, Model) {
        let (copies, each) = match self.factor(units) {
            _ if units == 0 && self.rng.bool() => (0, self.rng.usize(1..=8)),
            copies => (copies, units / copies),
        };
        (copies, self.tileable(each, depth))
    }

    fn vector(&mut self, units: usize, depth: usize) -> Model {
        let (copies, inner) = self.copies(units, depth);
        let factor = self.factor(copies);
        let (count, len) =
            if self.rng.bool() { (factor, copies / factor) } else { (copies / factor, factor) };
        let (name, stride, bytes, datatype) = if self.rng.bool() {
            let stride = self.spacing(len as isize);
            (
                "vector",
                stride,
                stride * inner.extent(),
                Datatype::vector(count, len, stride, &inner.datatype),
            )
        } else {
            let stride = self.spacing(len as isize * inner.extent().abs());
            ("hvector", stride, stride, Datatype::hvector(count, len, stride, &inner.datatype))
        };
        let text = format!("{name}({count}, {len}, {stride}, {})", inner.text);
        Model::blocks((text, datatype), (0..count).map(|i| (len, i as isize * bytes, &inner)))
    }

    /// Displacements for things of these lengths: regular at first, but not always to the end.
    fn scatter(&mut self, lens: &[isize]) -> Vec<isize> {
        let mut order: Vec<_> = (0..lens.len()).collect();
        match self.rng.u8(..6) {
            0 => self.rng.shuffle(&mut order),
            1 => order.reverse(),
            _ => {}
        }
        let regular = [0, self.rng.usize(..=lens.len()), lens.len()][self.rng.usize(..3)];
        let gap = self.rng.isize(0..=3);
        let (mut displacements, mut at) = (vec![0; lens.len()], self.rng.isize(-8..=8));
        for (nth, index) in order.into_iter().enumerate() {
            displacements[index] = at;
            let overlap = if self.disjoint { 0 } else { lens[index] };
            at += lens[index] + if nth < regular { gap } else { self.rng.isize(-overlap..=3) };
        }
        displacements
    }

    /// Lengths that add up to `total`, a few of them zero.
    fn partition(&mut self, mut total: usize, longest: usize) -> Vec<usize> {
        let mut lens = Vec::new();
        while total > 0 || self.rng.u8(..4) == 0 {
            let longest = if self.rng.u8(..50) == 0 { total } else { longest };
            lens.push(self.rng.usize(..=longest.max(1)).min(total));
            total -= lens[lens.len() - 1];
        }
        lens
    }

    fn indexed(&mut self, units: usize, depth: usize) -> Model {
        let (copies, inner) = self.copies(units, depth);
        let (even, in_bytes, len) =
            (self.rng.bool(), self.rng.bool(), self.factor(copies).min(self.factor(copies)));
        let lens = if even { vec![len; copies / len] } else { self.partition(copies, len + 2) };
        let (scale, unit) = if in_bytes { (inner.extent().abs(), 1) } else { (1, inner.extent()) };
        let mut at =
            self.scatter(&lens.iter().map(|&len| len as isize * scale).collect::<Vec<_>>());
        if in_bytes && inner.extent() < 0 {
            at.iter_mut().for_each(|at| *at = -*at);
        }
        let (head, datatype) = match (even, in_bytes) {
            (true, true) => (
                format!("hindexed_block({len}"),
                Datatype::hindexed_block(len, &at, &inner.datatype),
            ),
            (true, false) => {
                (format!("indexed_block({len}"), Datatype::indexed_block(len, &at, &inner.datatype))
            }
            (false, true) => {
                (format!("hindexed({lens:?}"), Datatype::hindexed(&lens, &at, &inner.datatype))
            }
            (false, false) => {
                (format!("indexed({lens:?}"), Datatype::indexed(&lens, &at, &inner.datatype))
            }
        };
        let text = format!("{head}, {at:?}, {})", inner.text);
        Model::blocks(
            (text, datatype),
            lens.iter().zip(&at).map(|(&len, at)| (len, at * unit, &inner)),
        )
    }

    fn structure(&mut self, units: usize, depth: usize) -> Model {
        let grain = self.factor(units);
        let longest = units / grain / self.rng.usize(1..=3);
        let shares = self.partition(units / grain, longest);
        let (lens, fields): (Vec<_>, Vec<_>) =
            shares.iter().map(|share| self.copies(share * grain, depth)).unzip();
        let spans: Vec<_> =
            lens.iter().zip(&fields).map(|(&len, field)| span(&field.elements_of(len))).collect();
        let starts =
            self.scatter(&spans.iter().map(|span| span.len() as isize).collect::<Vec<_>>());
        let at: Vec<_> =
            starts.iter().zip(&spans).map(|(start, span)| start - span.start).collect();

        let texts: Vec<_> = fields.iter().map(|field| field.text.as_str()).collect();
        let types: Vec<_> = fields.iter().map(|field| field.datatype.clone()).collect();
        let spelling = (
            format!("struct({lens:?}, {at:?}, [{}])", texts.join(", ")),
            Datatype::structure(&lens, &at, &types),
        );
        Model::blocks(spelling, (0..fields.len()).map(|i| (lens[i], at[i], &fields[i])))
            .padded_as_struct()
    }

    /// The columns of a matrix, one after another, which interleave without overlapping.
    fn transpose(&mut self, units: usize, depth: usize) -> Model {
        let (copies, inner) = self.copies(units, depth / 2);
        let columns = self.factor(copies);
        let (rows, width) = (copies / columns, columns + self.rng.usize(..3));
        let spelling = (
            format!("vector({rows}, 1, {width}, {})", inner.text),
            Datatype::vector(rows, 1, width, &inner.datatype),
        );
        let column = Model::blocks(
            spelling,
            (0..rows).map(|row| (1, (row * width) as isize * inner.extent(), &inner)),
        );
        contiguous(columns, &column.resized(0, inner.extent()))
    }

    /// An array from which `choose` takes so many indices along each axis.
    fn array(
        &mut self,
        units: usize,
        depth: usize,
        choose: fn(&mut Self, &[usize], Order, &Model) -> Model,
    ) -> Model {
        let (mut copies, inner) = self.copies(units, depth);
        let mut counts: Vec<_> = (0..self.rng.usize(..3))
            .map(|_| {
                let count = self.factor(copies);
                copies /= count;
                count
            })
            .collect();
        counts.push(copies);
        self.rng.shuffle(&mut counts);
        let order = if self.rng.bool() { Order::C } else { Order::Fortran };
        choose(self, &counts, order, &inner)
    }

    fn subarray(&mut self, counts: &[usize], order: Order, inner: &Model) -> Model {
        let starts: Vec<_> = counts.iter().map(|_| self.rng.usize(..2)).collect();
        let chosen: Vec<Vec<_>> = starts
            .iter()
            .zip(counts)
            .map(|(&start, count)| (start..start + count).collect())
            .collect();
        let sizes: Vec<_> = starts
            .iter()
            .zip(counts)
            .map(|(start, count)| (start + count + self.rng.usize(..2)).max(1))
            .collect();
        let text =
            format!("subarray({sizes:?}, {counts:?}, {starts:?}, {order:?}, {})", inner.text);
        let datatype = Datatype::subarray(&sizes, counts, &starts, order, &inner.datatype);
        inner.array((text, datatype), &sizes, &chosen, order)
    }

    fn darray(&mut self, counts: &[usize], order: Order, inner: &Model) -> Model {
        let (mut sizes, mut how, mut grid, mut chosen, mut rank) =
            (vec![], vec![], vec![], vec![], 0);
        for &count in counts {
            let processes = self.rng.usize(1..=3).max(if count == 0 { 2 } else { 1 });
            let place = self.rng.usize(usize::from(count == 0)..processes);
            let (distribution, len) = match (self.rng.u8(..4), self.rng.usize(1..=4)) {
                (0, _) if processes == 1 => (Distribution::None, count),
                (1, _) if count > 0 => (Distribution::Block(None), count),
                (2, slack) => (Distribution::Block(Some((count + slack) as i64)), count + slack),
                (_, len) => (Distribution::Cyclic(Some(len as i64).filter(|&len| len > 1)), len),
            };
            let owned: Vec<_> =
                (0..).filter(|index| index / len % processes == place).take(count).collect();
            sizes.push(match distribution {
                Distribution::Block(None) => count * processes,
                _ => owned.last().map_or(1, |last| last + 1),
            });
            how.push(distribution);
            grid.push(processes);
            chosen.push(owned);
            rank = rank * processes + place;
        }
        let processes: usize = grid.iter().product();
        let named =
            format!("{how:?}").replace("(None)", "").replace("(Some", "").replace("))", ")");
        let text = format!(
            "darray({processes}, {rank}, {sizes:?}, {named}, {grid:?}, {order:?}, {})",
            inner.text
        );
        let datatype =
            Datatype::darray(processes, rank, &sizes, &how, &grid, order, &inner.datatype);
        inner.array((text, datatype), &sizes, &chosen, order)
    }
}

fn contiguous(count: usize, inner: &Model) -> Model {
    let text = format!("contiguous({count}, {})", inner.text);
    Model::blocks((text, Datatype::contiguous(count, &inner.datatype)), [(count, 0, inner)])
}
