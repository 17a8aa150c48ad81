//! Heat diffusion on a periodic 3-D grid, with a halo exchange of subarray types.
//!
//! Each rank keeps its block of the grid, with a layer of ghost cells, in a window. Before every
//! step it puts its six faces straight into its neighbours' ghost cells. The result must equal
//! that of a serial run, bit for bit.

use std::array::from_fn;

use farside::{Active, Datatype, Layout, Order, Primitive, Target, View, Window};

type Point = [usize; 3];

const BLOCK: Point = [12, 16, 20];
/// A block with its ghost cells.
const PADDED: Point = [BLOCK[0] + 2, BLOCK[1] + 2, BLOCK[2] + 2];
const STEPS: usize = 8;

/// The cells that go to one neighbour, and where they belong there.
struct Face {
    neighbour: u32,
    edge: Layout,
    ghosts: Layout,
}

fn main() {
    farside::run(|world| {
        let ranks = arrange(world.size() as usize);
        let place = points(ranks).nth(world.rank() as usize).expect("every rank has a place");
        let grid: Point = from_fn(|axis| ranks[axis] * BLOCK[axis]);
        let in_grid = |cell: Point| from_fn(|axis| place[axis] * BLOCK[axis] + cell[axis]);
        let faces = faces(place, ranks)?;

        let mut window = Window::<f64, Active>::allocate(world, PADDED.iter().product())?;
        let field = window.local()?;
        for cell in points(BLOCK) {
            field[offset(padded(cell), PADDED)] = initial_heat(in_grid(cell));
        }

        for _ in 0..STEPS {
            window.fence(|epoch| {
                for face in &faces {
                    let edge = View::new(epoch.local(..)?, 1, &face.edge);
                    epoch.put(edge, Target::new(face.neighbour, 0).layout(1, &face.ghosts))?;
                }
                Ok(())
            })?;
            let field = window.local()?;
            let before = field.to_vec();
            for cell in points(BLOCK).map(padded) {
                field[offset(cell, PADDED)] = diffuse(&before, cell, PADDED);
            }
        }

        let (field, expected) = (window.local()?, serial_run(grid));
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

fn faces(place: Point, ranks: Point) -> farside::Result<Vec<Face>> {
    let mut faces = Vec::new();
    for axis in 0..3 {
        let plane = |depth: usize| -> farside::Result<Layout> {
            let (mut sizes, mut starts) = (BLOCK, [1; 3]);
            (sizes[axis], starts[axis]) = (1, depth);
            let cell = Datatype::of(Primitive::F64);
            Ok(Datatype::subarray(&PADDED, &sizes, &starts, Order::C, &cell)?.commit())
        };
        for (forward, edge, ghosts) in [(false, 1, BLOCK[axis] + 1), (true, BLOCK[axis], 0)] {
            let neighbour = offset(step(place, axis, forward, ranks), ranks) as u32;
            faces.push(Face { neighbour, edge: plane(edge)?, ghosts: plane(ghosts)? });
        }
    }
    Ok(faces)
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
