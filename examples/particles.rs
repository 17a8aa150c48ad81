//! Particles drift through a periodic box, of which each rank has one slab.
//!
//! After every step, each rank puts its particles into the windows of those that now own them. In the end the
//! particles must be those of a serial run, bit for bit.

use bytemuck::{Pod, Zeroable};
use farside::{Active, Comm, Op, Record, Target, Window, cast, fields};

const PARTICLES: u64 = 5000;
const STEPS: usize = 12;

#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable, Record)]
#[repr(C)]
struct Particle {
    position: [f64; 3],
    velocity: [f64; 3],
    id: u32,
    charge: i32,
}

/// Its numbers have one type, so an `Op` combines them one by one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Pod, Zeroable, Record)]
#[repr(C)]
struct Census {
    particles: i64,
    charge: i64,
}

fn main() {
    farside::run(|world| {
        let (rank, size) = (world.rank(), world.size());
        let mut inbox = Window::<Particle, Active>::allocate(world, PARTICLES as usize)?;
        inbox.set_name("inbox");

        let mut mine = Vec::from_iter(everything().filter(|it| owner(it, size) == rank));
        for _ in 0..STEPS {
            mine.iter_mut().for_each(drift);
            mine = exchange(world, &mut inbox, mine)?;
        }
        assert!(mine.iter().all(|it| owner(it, size) == rank));

        // One field of the next rank's particles, straight into an array of numbers.
        let (next, counts) = ((rank + 1) % size, world.allgather(&[mine.len()])?);
        let (charge, mut charges) =
            (fields!(Particle { charge }).commit(), vec![0_i32; counts[next as usize]]);
        let target = Target::new(next, 0).layout(charges.len(), &charge);
        inbox.fence(|epoch| epoch.get(cast(&mut charges), target))?;
        let mut census = count(charges);
        world.allreduce(&mut census, Op::Sum)?;

        // A closure combines whole structs.
        let mut foremost = mine.iter().copied().fold(Particle::zeroed(), ahead);
        world.reduce_with(&mut foremost, ahead, 0)?;

        if let Some(slabs) = world.gatherv(&mine, 0)? {
            let (mut found, mut expected) = (slabs.concat(), Vec::from_iter(everything()));
            found.sort_by_key(|it| it.id);
            (0..STEPS).for_each(|_| expected.iter_mut().for_each(drift));
            assert_eq!(found, expected);
            assert_eq!(census, count(expected.iter().map(|it| it.charge).collect()));
            assert_eq!(Some(foremost), expected.into_iter().reduce(ahead));
            println!(
                "particles: {size} ranks agree with a serial run on {PARTICLES} particles, after {STEPS} steps"
            );
        }
        Ok(())
    });
}

/// Sends each of `particles` to its owner, and returns those that this rank owns. They also stay in `inbox`.
fn exchange(
    world: &Comm,
    inbox: &mut Window<Particle, Active>,
    particles: Vec<Particle>,
) -> farside::Result<Vec<Particle>> {
    let mut outgoing = vec![Vec::new(); world.size() as usize];
    particles.into_iter().for_each(|it| outgoing[owner(&it, world.size()) as usize].push(it));

    // In each inbox, this rank's particles follow those of the lower ranks.
    let mut offsets = Vec::from_iter(outgoing.iter().map(Vec::len));
    let arriving = world.alltoall(&offsets)?.into_iter().sum();
    world.exclusive_scan(&mut offsets, Op::Sum)?;

    inbox.fence(|epoch| {
        (0..)
            .zip(outgoing.iter().zip(offsets))
            .try_for_each(|(to, (particles, at))| epoch.put(particles, (to, at)))
    })?;
    Ok(inbox.local()?[..arriving].to_vec())
}

fn everything() -> impl Iterator<Item = Particle> {
    (0..PARTICLES).map(|id| {
        let random =
            |salt: u64| ((id * id * 7919 + id * salt * 104_729 + salt) % 10_007) as f64 / 10_007.0;
        let velocity = [4, 5, 6].map(|salt| 0.4 * random(salt) - 0.2);
        Particle {
            position: [1, 2, 3].map(random),
            velocity,
            id: id as u32,
            charge: (id % 4) as i32 - 1,
        }
    })
}

fn drift(particle: &mut Particle) {
    for (x, v) in particle.position.iter_mut().zip(particle.velocity) {
        *x = (*x + v + 1.0).fract();
    }
}

fn owner(particle: &Particle, ranks: u32) -> u32 {
    (particle.position[0] * f64::from(ranks)) as u32
}

/// The one that is further along the first axis.
fn ahead(a: Particle, b: Particle) -> Particle {
    if (a.position[0], a.id) > (b.position[0], b.id) { a } else { b }
}

fn count(charges: Vec<i32>) -> Census {
    Census { particles: charges.len() as i64, charge: charges.into_iter().map(i64::from).sum() }
}
