//! Solves Poisson's equation on a square by conjugate gradients.
//!
//! Each rank has some rows of the grid. It applies the stencil to its inner rows while the edges travel to its
//! neighbours. The right-hand side is made from a known solution, which the result must match.

use std::ops::Range;

use farside::{Comm, Op};

/// The points in a row, and the rows.
const SIDE: usize = 48;
const TOLERANCE: f64 = 1e-10;
const MAX_ITERATIONS: usize = 400;

#[derive(Debug)]
#[expect(dead_code, reason = "`try_run` prints the fields")]
enum Failure {
    Farside(farside::Error),
    TooManyRanks,
    NoConvergence { residual: f64 },
    WrongSolution { error: f64 },
}

impl From<farside::Error> for Failure {
    fn from(error: farside::Error) -> Self {
        Self::Farside(error)
    }
}

fn main() {
    farside::try_run(solve_and_check);
}

fn solve_and_check(world: &Comm) -> Result<(), Failure> {
    let (rank, size) = (world.rank() as usize, world.size() as usize);
    if size > SIDE {
        return Err(Failure::TooManyRanks);
    }
    let rows = SIDE * rank / size..SIDE * (rank + 1) / size;
    let (solution, iterations) = conjugate_gradients(world, &laplacian(world, &known(rows))?)?;

    if let Some(blocks) = world.gatherv(&solution, 0)? {
        let errors = blocks.concat().into_iter().zip(known(0..SIDE)).map(|(x, y)| (x - y).abs());
        let error = errors.max_by(f64::total_cmp).unwrap_or(f64::NAN);
        if error.is_nan() || error > 1e-7 {
            return Err(Failure::WrongSolution { error });
        }
        println!(
            "cg: {size} ranks are within {error:.1e} of the solution after {iterations} iterations"
        );
    }
    Ok(())
}

/// Returns this rank's rows of the `x` whose [`laplacian`] is `b`, and the number of iterations.
fn conjugate_gradients(world: &Comm, b: &[f64]) -> Result<(Vec<f64>, usize), Failure> {
    let (mut x, mut residual, mut direction) = (vec![0.0; b.len()], b.to_vec(), b.to_vec());
    let mut norm = dot(world, b, b)?;
    let goal = norm * TOLERANCE * TOLERANCE;
    for iteration in 1..=MAX_ITERATIONS {
        let image = laplacian(world, &direction)?;
        let step = norm / dot(world, &direction, &image)?;
        x.iter_mut().zip(&direction).for_each(|(x, d)| *x += step * d);
        residual.iter_mut().zip(&image).for_each(|(r, i)| *r -= step * i);
        let before = std::mem::replace(&mut norm, dot(world, &residual, &residual)?);
        if norm <= goal {
            return Ok((x, iteration));
        }
        direction.iter_mut().zip(&residual).for_each(|(d, r)| *d = r + norm / before * *d);
    }
    Err(Failure::NoConvergence { residual: norm.sqrt() })
}

fn dot(world: &Comm, a: &[f64], b: &[f64]) -> farside::Result<f64> {
    let mut sum: f64 = a.iter().zip(b).map(|(a, b)| a * b).sum();
    world.allreduce(&mut sum, Op::Sum)?;
    Ok(sum)
}

/// The five-point stencil on this rank's rows of `field`, which is zero beyond the square.
fn laplacian(world: &Comm, field: &[f64]) -> farside::Result<Vec<f64>> {
    let rows = Vec::from_iter(field.chunks(SIDE));
    let (last, mut image) = (rows.len() - 1, vec![0.0; field.len()]);
    let neighbours =
        [world.rank().checked_sub(1), Some(world.rank() + 1).filter(|&it| it < world.size())];
    let mut ghosts = [[0.0; SIDE]; 2];

    world.scope(|scope| {
        for ((neighbour, ghost), edge) in neighbours.into_iter().zip(&mut ghosts).zip([0, last]) {
            if let Some(neighbour) = neighbour {
                drop(scope.irecv(ghost, Some(neighbour), Some(0))?);
                drop(scope.isend(rows[edge], neighbour, 0)?);
            }
        }
        (1..last).for_each(|row| {
            stencil([rows[row - 1], rows[row], rows[row + 1]], &mut image[row * SIDE..])
        });
        Ok(())
    })?;

    let padded = [&[&ghosts[0][..]], &rows[..], &[&ghosts[1][..]]].concat();
    for row in [0, last] {
        stencil([padded[row], padded[row + 1], padded[row + 2]], &mut image[row * SIDE..]);
    }
    Ok(image)
}

fn stencil([above, row, below]: [&[f64]; 3], image: &mut [f64]) {
    let at = |column: usize| row.get(column).copied().unwrap_or(0.0);
    for (i, point) in image[..SIDE].iter_mut().enumerate() {
        *point = 4.0 * row[i] - at(i.wrapping_sub(1)) - at(i + 1) - above[i] - below[i];
    }
}

/// Some `rows` of the solution.
fn known(rows: Range<usize>) -> Vec<f64> {
    (rows.start * SIDE..rows.end * SIDE).map(|point| (0.37 * point as f64).sin()).collect()
}
