//! C = A × B in the style of Global Arrays: no rank is told what to do, or asked to help.
//!
//! Each matrix is spread over the ranks by bands of rows. A rank takes the next task from a shared
//! counter, gets a patch of A and one of B, and accumulates their product into a patch of C.

use farside::{Comm, Datatype, Layout, Op, Passive, Primitive, Result, Target, Window};

/// Rows and columns of a patch.
const PATCH: usize = 16;
/// Patches along each side of a matrix.
const PATCHES: usize = 5;
const SIDE: usize = PATCH * PATCHES;

type Patch = [f64; PATCH * PATCH];

/// A matrix whose bands, each one patch high, are dealt out to the ranks in turn.
struct Matrix {
    window: Window<f64, Passive>,
    ranks: usize,
    /// One patch within a band.
    patch: Layout,
}

impl Matrix {
    fn new(comm: &Comm, entry: impl Fn(usize, usize) -> f64) -> Result<Self> {
        let entries: Vec<f64> = local_cells(comm).map(|(row, column)| entry(row, column)).collect();
        let mut window = Window::allocate(comm, entries.len())?;
        window.lock_local(|local| local.copy_from_slice(&entries))?;
        let patch = Datatype::vector(PATCH, PATCH, SIDE, &Datatype::of(Primitive::F64))?.commit();
        Ok(Self { window, ranks: comm.size() as usize, patch })
    }

    fn target(&self, band: usize, column: usize) -> Target<'_> {
        let corner = band / self.ranks * PATCH * SIDE + column * PATCH;
        Target::new((band % self.ranks) as u32, corner).layout(1, &self.patch)
    }

    fn get(&self, band: usize, column: usize) -> Result<Patch> {
        let mut patch = [0.0; PATCH * PATCH];
        self.window.lock_all(|epoch| epoch.get(&mut patch, self.target(band, column)))?;
        Ok(patch)
    }

    fn add(&self, band: usize, column: usize, patch: &Patch) -> Result<()> {
        self.window.lock_all(|epoch| epoch.accumulate(patch, self.target(band, column), Op::Sum))
    }
}

fn main() {
    farside::run(|world| {
        // Small whole numbers, so that the sums are exact in any order.
        let a_entry = |row: usize, column: usize| ((3 * row + 5 * column) % 11) as f64 - 4.0;
        let b_entry = |row: usize, column: usize| ((row * row + 7 * column) % 13) as f64 - 5.0;
        let (a, b) = (Matrix::new(world, a_entry)?, Matrix::new(world, b_entry)?);
        let mut c = Matrix::new(world, |_, _| 0.0)?;
        let counter = Window::<usize, Passive>::allocate(world, usize::from(world.rank() == 0))?;
        world.barrier()?;

        let mut done = 0;
        loop {
            let task =
                counter.lock_shared(0, |epoch| epoch.fetch_and_op_now(1, (0, 0), Op::Sum))?;
            let (i, j, k) = (task / PATCHES / PATCHES, task / PATCHES % PATCHES, task % PATCHES);
            if i >= PATCHES {
                break;
            }
            c.add(i, j, &multiply(&a.get(i, k)?, &b.get(k, j)?))?;
            done += 1;
        }
        world.barrier()?;

        let expected: Vec<f64> = local_cells(world)
            .map(|(row, column)| (0..SIDE).map(|k| a_entry(row, k) * b_entry(k, column)).sum())
            .collect();
        c.window.lock_local(|local| assert_eq!(local, expected))?;
        let shares = world.allgather::<usize>(&[done])?;
        assert_eq!(shares.iter().sum::<usize>(), PATCHES.pow(3));
        if world.rank() == 0 {
            let size = world.size();
            println!("matmul: {size} ranks got the exact product, sharing the tasks as {shares:?}");
        }
        Ok(())
    });
}

/// The rows and columns of this rank's entries, as they lie in its window.
fn local_cells(comm: &Comm) -> impl Iterator<Item = (usize, usize)> {
    let bands = (comm.rank() as usize..PATCHES).step_by(comm.size() as usize);
    bands.flat_map(|band| (0..PATCH * SIDE).map(move |i| (band * PATCH + i / SIDE, i % SIDE)))
}

fn multiply(a: &Patch, b: &Patch) -> Patch {
    std::array::from_fn(|cell| {
        let (row, column) = (cell / PATCH, cell % PATCH);
        (0..PATCH).map(|k| a[row * PATCH + k] * b[k * PATCH + column]).sum()
    })
}
