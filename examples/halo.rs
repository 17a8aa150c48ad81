//! Heat diffusion on a periodic 3-D grid, which computes while its halo is exchanged.
//!
//! Peers may write anywhere in a window during an epoch, so no slice of it can exist then. Each rank therefore keeps
//! its block of the grid in a `Vec`, and only its ghost cells in a window. It puts its six faces straight from the
//! `Vec`, with subarray types. That only borrows the field, so the interior is computed meanwhile. The result must
//! equal that of a serial run, bit for bit.

use std::array::from_fn;

use farside::{Active, Datatype, Layout, Order, Primitive, View, Window};

type Point = [usize; 3];

const BLOCK: Point = [12, 16, 20];
/// A block with its ghost cells.
const PADDED: Point = [BLOCK[0] + 2, BLOCK[1] + 2, BLOCK[2] + 2];
const STEPS: usize = 8;
/// The window has a slot of so many cells for each face.
const SLOT: usize = BLOCK[1] * BLOCK[2];

/// One side of a block.
struct Face {
    neighbour: u32,
    /// The cells that go to that neighbour.
    edge: Layout,
    /// Those that come from it, in the same order.
    ghosts: Vec<Point>,
}

fn main() {
    farside::run(|world| {
        let ranks = arrange(world.size() as usize);
        let place = points(ranks).nth(world.rank() as usize).expect("every rank has a place");
        let grid: Point = from_fn(|axis| ranks[axis] * BLOCK[axis]);
        let in_grid = |cell: Point| from_fn(|axis| place[axis] * BLOCK[axis] + cell[axis]);
        let faces = faces(place, ranks)?;
        let is_inside =
            |cell: &Point| (0..3).all(|axis| 1 < cell[axis] && cell[axis] < BLOCK[axis]);
        let (interior, border): (Vec<_>, Vec<_>) = points(BLOCK).map(padded).partition(is_inside);

        let mut halo = Window::<f64, Active>::allocate(world, faces.len() * SLOT)?;
        halo.set_name("halo");
        let mut field = vec![0.0; PADDED.iter().product()];
        for cell in points(BLOCK) {
            field[offset(padded(cell), PADDED)] = initial_heat(in_grid(cell));
        }

        let mut next = field.clone();
        for _ in 0..STEPS {
            halo.fence(|epoch| {
                for (side, face) in faces.iter().enumerate() {
                    let opposite = side ^ 1;
                    epoch
                        .put(View::new(&field, 1, &face.edge), (face.neighbour, opposite * SLOT))?;
                }
                update(&interior, &field, &mut next);
                Ok(())
            })?;
            for (face, slot) in faces.iter().zip(halo.local()?.chunks(SLOT)) {
                face.ghosts
                    .iter()
                    .zip(slot)
                    .for_each(|(&cell, &heat)| field[offset(cell, PADDED)] = heat);
            }
            update(&border, &field, &mut next);
            std::mem::swap(&mut field, &mut next);
        }

        let expected = serial_run(grid);
        for cell in points(BLOCK) {
            let heat = field[offset(padded(cell), PADDED)];
            assert_eq!(heat, expected[offset(in_grid(cell), grid)], "at {:?}", in_grid(cell));
        }
        world.barrier()?;
        if world.rank() == 0 {
            let size = world.size();
            println!(
                "halo: {size} ranks agree with a serial run on {grid:?} cells, after {STEPS} steps"
            );
        }
        Ok(())
    });
}

/// Opposite faces follow each other.
fn faces(place: Point, ranks: Point) -> farside::Result<Vec<Face>> {
    let (mut faces, cell) = (Vec::new(), Datatype::of(Primitive::F64));
    for axis in 0..3 {
        let along = |mut point: Point, value| {
            point[axis] = value;
            point
        };
        let plane = along(BLOCK, 1);
        for (forward, edge, ghosts) in [(false, 1, 0), (true, BLOCK[axis], BLOCK[axis] + 1)] {
            faces.push(Face {
                neighbour: offset(step(place, axis, forward, ranks), ranks) as u32,
                edge: Datatype::subarray(&PADDED, &plane, &along([1; 3], edge), Order::C, &cell)?
                    .commit(),
                ghosts: points(plane).map(|cell| along(padded(cell), ghosts)).collect(),
            });
        }
    }
    Ok(faces)
}

fn update(cells: &[Point], field: &[f64], next: &mut [f64]) {
    cells.iter().for_each(|&cell| next[offset(cell, PADDED)] = diffuse(field, cell, PADDED));
}

fn serial_run(grid: Point) -> Vec<f64> {
    let mut field: Vec<f64> = points(grid).map(initial_heat).collect();
    for _ in 0..STEPS {
        field = points(grid).map(|cell| diffuse(&field, cell, grid)).collect();
    }
    field
}

fn initial_heat([x, y, z]: Point) -> f64 {
    ((31 * x * x + 17 * y * y + 7 * z * z + x * y * z) % 1009) as f64
}

/// The next value of `cell`, from itself and its six neighbours.
fn diffuse(field: &[f64], cell: Point, shape: Point) -> f64 {
    let mut heat = 0.4 * field[offset(cell, shape)];
    for axis in 0..3 {
        for forward in [false, true] {
            heat += 0.1 * field[offset(step(cell, axis, forward, shape), shape)];
        }
    }
    heat
}

/// Arranges `size` ranks in a box that is roughly a cube.
fn arrange(size: usize) -> Point {
    let divisor = |n: usize, power: u32| {
        let small = (1..).take_while(|d: &usize| d.pow(power) <= n);
        small.filter(|&d| n.is_multiple_of(d)).last().unwrap_or(1)
    };
    let x = divisor(size, 3);
    let y = divisor(size / x, 2);
    [x, y, size / x / y]
}

/// The point next to `point` along `axis`, going round at the ends.
fn step(mut point: Point, axis: usize, forward: bool, shape: Point) -> Point {
    point[axis] = (point[axis] + if forward { 1 } else { shape[axis] - 1 }) % shape[axis];
    point
}

fn padded(cell: Point) -> Point {
    cell.map(|coordinate| coordinate + 1)
}

fn offset([x, y, z]: Point, shape: Point) -> usize {
    (x * shape[1] + y) * shape[2] + z
}

/// The points of a box, in the order of their offsets.
fn points([nx, ny, nz]: Point) -> impl Iterator<Item = Point> {
    (0..nx * ny * nz).map(move |i| [i / (ny * nz), i / nz % ny, i % nz])
}
