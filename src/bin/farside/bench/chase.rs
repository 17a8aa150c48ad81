//! Remote access beside page migration: a chain of gets, each of which says where the next one goes.
#![allow(unsafe_code)]

use std::time::Instant;

use anyhow::{Result, ensure};
use farside::raw::{Assert, Buffer, Comm, Hints, LockKind, Target, Window};
use farside::{Layout, Primitive};

use super::Memory;
use super::cells::{Cell, Group, KIB, MIB, Method, Verb};
use super::report::Timing;
use super::shape::WORD;
use super::table::size;
use super::trial::Role;

/// Where the gets of a cell fall, and how they get there.
#[derive(Clone, Copy)]
pub struct Chase {
    access: &'static str,
    words: usize,
    samples: usize,
}

pub fn cells(quick: bool) -> Vec<Cell> {
    let (sets, burst, samples): (&[usize], _, _) = match quick {
        true => (&[256 * KIB, 8 * MIB], 1000, 1),
        false => (&[16 * KIB, 256 * KIB, 4 * MIB, 64 * MIB, 256 * MIB], 20_000, 3),
    };
    let cell = |bytes: usize, access| Cell {
        name: format!("{access}, over {}", size(bytes)),
        burst,
        method: Method::Chase(Chase { access, words: bytes / WORD, samples }),
        ..Cell::new(Group::Migration, Verb::Get, WORD)
    };
    sets.iter().flat_map(|&bytes| ["remote", "migrate"].map(|access| cell(bytes, access))).collect()
}

fn word_at(index: usize) -> u64 {
    (index as u64 + 1).wrapping_mul(0x9E37_79B9_7F4A_7C15)
}

impl Chase {
    /// Collective. Each sample is a whole epoch of `gets`, so it starts with an empty cache.
    pub fn time(self, world: &Comm, memory: Memory, gets: usize) -> Result<Timing> {
        let (role, rank) = (Role::of(world), Role::target(world));
        let len = if role == Role::Target { self.words } else { 0 };
        let mut own = Vec::from_iter((0..len).map(word_at));
        let hints = Hints::from([("farside_access".into(), self.access.into())]);
        // SAFETY: `own` outlives the window, and no peer uses either before the barrier.
        let window = unsafe {
            match memory {
                Memory::Own => {
                    Window::create(world, own.as_mut_ptr().cast(), len * WORD, WORD, &hints)?
                }
                Memory::Allocated => {
                    let window = Window::allocate(world, len * WORD, WORD, &hints)?;
                    window.base().copy_from(own.as_ptr().cast(), len * WORD);
                    window
                }
            }
        };
        world.barrier()?;

        let get = |index: usize| {
            let (mut word, layout) = (0_u64, Layout::of(Primitive::U64));
            let target = Target { rank, displacement: index as isize, count: 1, layout };
            // SAFETY: the flush completes the get.
            unsafe { window.get(Buffer::new((&raw mut word).cast(), 1, layout), target)? };
            window.flush(rank).map(|()| word)
        };
        let mut seconds = vec![0.0; self.samples];
        for sample in seconds.iter_mut().filter(|_| role == Role::Origin) {
            let start = Instant::now();
            window.lock(LockKind::Shared, rank, Assert::default())?;
            let digest = self.follow(gets, get)?;
            window.unlock(rank)?;
            *sample = start.elapsed().as_secs_f64();
            ensure!(digest == self.follow(gets, |index| Ok(word_at(index)))?, "a get was wrong");
        }
        seconds.sort_by(f64::total_cmp);

        let stats = window.stats();
        window.free()?;
        let mut paths = Vec::from_iter(stats.paths.keys().map(|path| path.name().to_owned()));
        paths.extend((stats.cache_hits > 0).then(|| "cache".into()));
        Ok(Timing { microseconds: 1e6 * seconds[self.samples / 2] / gets as f64, paths })
    }

    /// Follows the chain, and returns a digest of all its words.
    fn follow(
        self,
        gets: usize,
        get: impl Fn(usize) -> farside::Result<u64>,
    ) -> farside::Result<u64> {
        (0..gets).try_fold(0_u64, |digest, _| {
            let word = get((digest >> 32) as usize % self.words)?;
            Ok((digest.rotate_left(23) ^ word).wrapping_mul(0xBF58_476D_1CE4_E5B9))
        })
    }
}
