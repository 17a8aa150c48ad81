//! Cartesian topologies. Ranks are in row-major order, and are never reordered.
#![allow(unsafe_code)]

use std::ffi::c_int;

use super::{Shape, lacks};
use crate::abi::*;
use crate::argument::{Integer, Out, array, array_mut, fill};
use crate::error::{Result, ensure, error};
use crate::handle::Handle;

/// The axes of a grid, whose sizes multiply to the size of its communicator.
pub struct Grid(Vec<Axis>);

#[derive(Clone, Copy)]
struct Axis {
    size: c_int,
    periodic: bool,
}

impl Axis {
    /// Where `coordinate` lies on the axis, if it does.
    fn wrap(self, coordinate: i64) -> Option<c_int> {
        let size = i64::from(self.size);
        (self.periodic || (0..size).contains(&coordinate))
            .then(|| coordinate.rem_euclid(size) as c_int)
    }
}

impl Grid {
    /// The grid of the arguments, and the caller's rank in it.
    unsafe fn read(
        comm: Comm,
        ndims: c_int,
        dims: *const c_int,
        periods: *const c_int,
    ) -> Result<(Self, Option<c_int>)> {
        let (comm, axes) = (comm.intra()?, ndims.natural(ERR_DIMS, "ndims")?);
        // SAFETY: the caller's promise.
        let (dims, periods) =
            unsafe { (array(dims, axes, "dims")?, array(periods, axes, "periods")?) };
        ensure!(
            dims.iter().all(|&size| size > 0),
            ERR_DIMS,
            "dims is {dims:?}, but each must be positive"
        );
        let ranks = dims.iter().fold(1_u32, |ranks, &size| ranks.saturating_mul(size as u32));
        ensure!(
            ranks <= comm.size(),
            ERR_ARG,
            "a grid of {dims:?} needs more than the communicator's {} ranks",
            comm.size()
        );
        let axes =
            dims.iter().zip(periods).map(|(&size, &period)| Axis { size, periodic: period != 0 });
        Ok((Self(axes.collect()), (comm.rank() < ranks).then_some(comm.rank() as c_int)))
    }

    fn coordinates(&self, mut rank: c_int) -> Vec<c_int> {
        let mut coordinates = vec![0; self.0.len()];
        for (coordinate, axis) in coordinates.iter_mut().zip(&self.0).rev() {
            (*coordinate, rank) = (rank % axis.size, rank / axis.size);
        }
        coordinates
    }

    fn rank(&self, coordinates: impl Iterator<Item = i64>) -> Option<c_int> {
        self.0
            .iter()
            .zip(coordinates)
            .try_fold(0, |rank, (axis, at)| Some(rank * axis.size + axis.wrap(at)?))
    }

    /// The rank so many `steps` from the `coordinates`, `along` an axis.
    fn step(&self, coordinates: &[c_int], along: usize, steps: i64) -> Option<c_int> {
        let moved = |(axis, &at)| i64::from(at) + if axis == along { steps } else { 0 };
        self.rank(coordinates.iter().enumerate().map(moved))
    }

    /// A handle for the communicator of this grid: the ranks of `old` with the same `color`.
    fn lay_over(self, old: Comm, color: Option<c_int>) -> Result<Comm> {
        let Some(comm) = old.intra()?.split(color.map(|color| color as u32), 0)? else {
            return Ok(COMM_NULL);
        };
        let here = self.coordinates(comm.rank() as c_int);
        let both_ways =
            |axis| [-1, 1].map(|steps| self.step(&here, axis, steps).map(|rank| rank as u32));
        let neighbours: Vec<_> = (0..here.len()).flat_map(both_ways).collect();
        old.shaped(comm, Shape::Grid(self), [neighbours.clone(), neighbours])
    }

    fn sizes(&self) -> Vec<c_int> {
        self.0.iter().map(|axis| axis.size).collect()
    }
}

/// The grid of `comm`, and the caller's coordinates.
fn grid<'call>(comm: Comm) -> Result<(&'call Grid, Vec<c_int>)> {
    match &comm.topology("Cartesian")?.shape {
        Shape::Grid(grid) => Ok((grid, grid.coordinates(comm.get()?.comm.rank() as c_int))),
        _ => Err(lacks("Cartesian")),
    }
}

pub unsafe fn create(
    comm: Comm,
    ndims: c_int,
    dims: *const c_int,
    periods: *const c_int,
    _reorder: c_int,
    new: Out<Comm>,
) -> Result {
    // SAFETY: the caller's promise.
    let (grid, rank) = unsafe { Grid::read(comm, ndims, dims, periods) }?;
    new.give(grid.lay_over(comm, rank.map(|_| 0))?)
}

pub unsafe fn map(
    comm: Comm,
    ndims: c_int,
    dims: *const c_int,
    periods: *const c_int,
    rank: Out<c_int>,
) -> Result {
    // SAFETY: the caller's promise.
    rank.give(unsafe { Grid::read(comm, ndims, dims, periods) }?.1.unwrap_or(UNDEFINED))
}

pub unsafe fn sub(comm: Comm, remain: *const c_int, new: Out<Comm>) -> Result {
    let (grid, coordinates) = grid(comm)?;
    // SAFETY: the caller's promise.
    let remain = unsafe { array(remain, grid.0.len(), "remain_dims") }?;
    // A subgrid is known by the rank of its first member.
    let corner = coordinates
        .iter()
        .zip(remain)
        .map(|(&at, &remains)| if remains == 0 { at.into() } else { 0 });
    let axes =
        grid.0.iter().zip(remain).filter(|&(_, &remains)| remains != 0).map(|(&axis, _)| axis);
    new.give(Grid(axes.collect()).lay_over(comm, grid.rank(corner))?)
}

pub fn cartdim_get(comm: Comm, ndims: Out<c_int>) -> Result {
    ndims.give(grid(comm)?.0.0.len() as c_int)
}

pub unsafe fn get(
    comm: Comm,
    maxdims: c_int,
    dims: *mut c_int,
    periods: *mut c_int,
    coords: *mut c_int,
) -> Result {
    let (grid, coordinates) = grid(comm)?;
    let periodic: Vec<_> = grid.0.iter().map(|axis| axis.periodic.into()).collect();
    // SAFETY: the caller's promise.
    unsafe {
        fill(dims, maxdims, &grid.sizes(), "dims")?;
        fill(periods, maxdims, &periodic, "periods")?;
        fill(coords, maxdims, &coordinates, "coords")
    }
}

pub unsafe fn coords(comm: Comm, rank: c_int, maxdims: c_int, coords: *mut c_int) -> Result {
    let (grid, size) = (grid(comm)?.0, comm.get()?.comm.size() as c_int);
    ensure!((0..size).contains(&rank), ERR_RANK, "rank is {rank}, but the grid has {size} ranks");
    // SAFETY: the caller's promise.
    unsafe { fill(coords, maxdims, &grid.coordinates(rank), "coords") }
}

pub unsafe fn rank(comm: Comm, coords: *const c_int, rank: Out<c_int>) -> Result {
    let grid = grid(comm)?.0;
    // SAFETY: the caller's promise.
    let coords = unsafe { array(coords, grid.0.len(), "coords") }?;
    let found = grid.rank(coords.iter().map(|&at| at.into()));
    rank.give(found.ok_or_else(|| {
        error!(
            ERR_ARG,
            "{coords:?} is outside the grid of {:?} along an axis that is not periodic",
            grid.sizes()
        )
    })?)
}

pub fn shift(
    comm: Comm,
    direction: c_int,
    distance: c_int,
    source: Out<c_int>,
    destination: Out<c_int>,
) -> Result {
    let ((grid, coordinates), along) = (grid(comm)?, direction.natural(ERR_ARG, "direction")?);
    ensure!(
        along < grid.0.len(),
        ERR_ARG,
        "direction is {along}, but the grid has {} axes",
        grid.0.len()
    );
    let neighbour = |steps| grid.step(&coordinates, along, steps).unwrap_or(PROC_NULL);
    source.set(neighbour(-i64::from(distance)));
    destination.give(neighbour(distance.into()))
}

pub unsafe fn dims_create(ranks: c_int, ndims: c_int, dims: *mut c_int) -> Result {
    // SAFETY: the caller's promise.
    let dims = unsafe { array_mut(dims, ndims.natural(ERR_DIMS, "ndims")?, "dims") }?;
    ensure!(ranks > 0, ERR_ARG, "nnodes is {ranks}, but must be positive");
    let left = dims.iter().try_fold(ranks, |left, &size| {
        (size >= 0 && left % size.max(1) == 0).then(|| left / size.max(1))
    });
    let free = dims.iter().filter(|&&size| size == 0).count();
    let factors = left.and_then(|left| balance(left, free));
    let factors = factors.ok_or_else(|| {
        error!(ERR_DIMS, "no grid of {ranks} ranks has the sizes {dims:?}, where 0 is any size")
    })?;
    for (size, factor) in dims.iter_mut().filter(|size| **size == 0).zip(factors) {
        *size = factor;
    }
    Ok(())
}

/// The `count` factors of `product`, in falling order, whose first and last differ least.
fn balance(product: c_int, count: usize) -> Option<Vec<c_int>> {
    let small = (1..=product.isqrt()).filter(|divisor| product % divisor == 0);
    let mut divisors: Vec<_> = small
        .flat_map(|divisor| [divisor, product / divisor])
        .filter(|&divisor| divisor > 1)
        .collect();
    divisors.sort_unstable();
    divisors.dedup();
    let mut best = None;
    search(product, count, &divisors, &mut Vec::new(), &mut best);
    best
}

/// Tries every way to extend `chosen` to `count` factors with the product `left`, from `divisors`.
fn search(
    left: c_int,
    count: usize,
    divisors: &[c_int],
    chosen: &mut Vec<c_int>,
    best: &mut Option<Vec<c_int>>,
) {
    let spread = |factors: &[c_int]| {
        factors.first().zip(factors.last()).map_or(0, |(first, last)| first - last)
    };
    if best.as_ref().is_some_and(|best| spread(chosen) >= spread(best)) {
        return;
    }
    if left == 1 {
        let mut factors = chosen.clone();
        factors.resize(count, 1);
        if best.as_ref().is_none_or(|best| spread(&factors) < spread(best)) {
            *best = Some(factors);
        }
        return;
    }
    let places = (count - chosen.len()) as u32;
    for (at, &divisor) in divisors.iter().enumerate() {
        if left % divisor == 0 && divisor.saturating_pow(places) >= left {
            chosen.push(divisor);
            search(left / divisor, count, &divisors[..=at], chosen, best);
            chosen.pop();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::balance;

    #[test]
    fn three_factors_are_as_close_as_any() {
        for product in 1..=400 {
            let triples = (1..=product).flat_map(|high| (1..=high).map(move |low| (high, low)));
            let closest = triples
                .filter(|(high, low)| {
                    product % (high * low) == 0
                        && (*low..=*high).contains(&(product / (high * low)))
                })
                .map(|(high, low)| high - low)
                .min();
            let factors = balance(product, 3).unwrap();
            assert_eq!(
                (factors.iter().product::<i32>(), Some(factors[0] - factors[2])),
                (product, closest)
            );
            assert!(factors.is_sorted_by(|a, b| a >= b));
        }
    }

    #[test]
    fn no_factors_make_only_one() {
        assert_eq!(
            (balance(1, 0), balance(2, 0), balance(i32::MAX, 2)),
            (Some(vec![]), None, Some(vec![i32::MAX, 1]))
        );
    }
}
