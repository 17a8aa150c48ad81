//! One cell on one window: its steps, and the check of what they moved.
#![allow(unsafe_code)]

use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use farside::raw::{Assert, Buffer, Comm, Hints, Target, Window};
use farside::{Layout, Op, Primitive};

use super::Memory;
use super::cells::{Cell, Sync, Verb};
use super::shape::{Shape, WORD};

/// A rank's part in the measurements.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    Origin,
    Target,
    /// It joins the collective calls, fences included.
    Bystander,
}

impl Role {
    pub const ORIGIN: u32 = 0;

    pub fn target(world: &Comm) -> u32 {
        world.size() - 1
    }

    /// The target for the origin, and the origin for every other rank.
    pub fn partner(world: &Comm) -> u32 {
        if world.rank() == Self::ORIGIN { Self::target(world) } else { Self::ORIGIN }
    }

    pub fn of(world: &Comm) -> Self {
        match world.rank() {
            Self::ORIGIN => Self::Origin,
            rank if rank == Self::target(world) => Self::Target,
            _ => Self::Bystander,
        }
    }
}

/// A cell that is ready to be sampled.
pub trait Steps {
    /// Does this rank's part of some steps, and returns how long that took.
    fn time(&mut self, steps: u64) -> farside::Result<Duration>;

    /// Collective. Checks every word, gaps included, and returns the paths that the origin took.
    fn finish(self) -> Result<Vec<String>>;
}

/// One of the three arrays of a trial. No two words of them start with the same value.
#[derive(Clone, Copy, Debug)]
enum Array {
    Source = 1,
    Result,
    Window,
}

impl Array {
    fn initial(self, index: usize) -> u64 {
        (4 * index as u64 + self as u64).wrapping_mul(0x9E37_79B9_7F4A_7C15)
    }

    fn filled(self, len: usize) -> Vec<u64> {
        (0..len).map(|index| self.initial(index)).collect()
    }
}

/// A shape as the calls take it.
struct Side {
    count: usize,
    layout: Layout,
    span: usize,
}

impl Side {
    fn new(shape: Shape) -> Result<Self> {
        let (count, layout) = shape.describe()?;
        Ok(Self { count, layout, span: shape.span() })
    }
}

/// Operations use its arrays until [`finish`](Self::finish). After an error the process must end.
pub struct Trial<'a> {
    cell: &'a Cell,
    role: Role,
    target_rank: u32,
    window: Window,
    origin: Side,
    target: Side,
    source: Vec<u64>,
    result: Vec<u64>,
    /// What the window lies in, unless Farside allocated it.
    own_memory: Vec<u64>,
    /// The number of steps so far.
    steps: u64,
}

impl<'a> Trial<'a> {
    /// Collective.
    pub fn new(world: &Comm, cell: &'a Cell, memory: Memory, hints: &Hints) -> Result<Self> {
        let (role, origin, target) =
            (Role::of(world), Side::new(cell.origin)?, Side::new(cell.target)?);
        let words_at = |owner, side: &Side| if role == owner { cell.burst * side.span } else { 0 };
        let (local, exposed) = (words_at(Role::Origin, &origin), words_at(Role::Target, &target));
        let mut own_memory = Array::Window.filled(exposed);
        let window = match memory {
            // SAFETY: the trial keeps the words until it has freed the window.
            Memory::Own => unsafe {
                Window::create(world, own_memory.as_mut_ptr().cast(), WORD * exposed, WORD, hints)?
            },
            Memory::Allocated => {
                let window = Window::allocate(world, WORD * exposed, WORD, hints)?;
                for (index, word) in std::mem::take(&mut own_memory).into_iter().enumerate() {
                    // SAFETY: the window is aligned, has this many words, and no epoch has begun.
                    unsafe { window.base().cast::<u64>().add(index).write(word) };
                }
                window
            }
        };
        world.barrier()?;
        match cell.sync {
            Sync::Flush | Sync::Notify => window.lock_all(Assert::default())?,
            Sync::Fence => window.fence(Assert::default())?,
            _ => {}
        }
        let (source, result) = (Array::Source.filled(local), Array::Result.filled(local));
        let target_rank = Role::target(world);
        Ok(Self {
            cell,
            role,
            target_rank,
            window,
            origin,
            target,
            source,
            result,
            own_memory,
            steps: 0,
        })
    }

    /// Starts operation `index` of a burst.
    #[inline]
    fn issue(&self, arrays: [*mut u64; 2], index: usize, step: u64) -> farside::Result<()> {
        let (window, rank, Side { count, layout, span }) =
            (&self.window, self.target_rank, &self.origin);
        let [source, result] = arrays
            .map(|array| Buffer::new(array.wrapping_add(index * span).cast(), *count, layout));
        let displacement = (index * self.target.span) as isize;
        let target =
            Target { rank, displacement, count: self.target.count, layout: &self.target.layout };
        // SAFETY: each array holds `burst` spans, and is left alone until the epoch has ended.
        unsafe {
            match self.cell.verb {
                Verb::Put if self.cell.sync == Sync::Notify => window.put_notify(source, target, 0),
                Verb::Put => window.put(source, target),
                Verb::Get => window.get(result, target),
                Verb::Accumulate => window.accumulate(source, target, Op::Sum),
                Verb::GetAccumulate => window.get_accumulate(source, result, target, Op::Sum),
                Verb::FetchAndOp => window.fetch_and_op(
                    source.base,
                    result.base,
                    Primitive::U64,
                    rank,
                    displacement,
                    Op::Sum,
                ),
                Verb::CompareAndSwap => {
                    let after = |steps| sum_after(steps, index, index);
                    let (old, new) = (after(step), after(step + 1));
                    let (old, new) = ((&raw const old).cast(), (&raw const new).cast());
                    window.compare_and_swap(
                        new,
                        old,
                        result.base,
                        Primitive::U64,
                        rank,
                        displacement,
                    )
                }
            }
        }
    }
}

impl Steps for Trial<'_> {
    fn time(&mut self, steps: u64) -> farside::Result<Duration> {
        let (plain, to) = (Assert::default(), self.target_rank);
        let arrays = [&mut self.source, &mut self.result].map(|array| array.as_mut_ptr());
        let (window, steps) = (&self.window, self.steps..self.steps + steps);
        let partner = window.comm().group().include(&[Role::partner(window.comm())])?;
        self.steps = steps.end;

        let start = Instant::now();
        for step in steps {
            match (self.role, self.cell.sync) {
                (Role::Origin, sync) => {
                    match sync {
                        Sync::Lock(kind) => window.lock(kind, to, plain)?,
                        Sync::LockAll => window.lock_all(plain)?,
                        Sync::PostStart => window.start(&partner, plain)?,
                        _ => {}
                    }
                    for index in 0..self.cell.burst {
                        self.issue(arrays, index, step)?;
                    }
                    match sync {
                        Sync::Flush => window.flush(to)?,
                        Sync::Lock(_) => window.unlock(to)?,
                        Sync::LockAll => window.unlock_all()?,
                        Sync::Fence => window.fence(plain)?,
                        Sync::PostStart => window.complete()?,
                        Sync::Notify => _ = window.notify_wait(0, step + 1)?,
                    }
                }
                (_, Sync::Fence) => window.fence(plain)?,
                (Role::Target, Sync::PostStart) => {
                    window.post(&partner, plain)?;
                    window.wait()?;
                }
                (Role::Target, Sync::Notify) => {
                    window.notify_wait(0, step + 1)?;
                    let layout = Layout::bytes();
                    let nowhere = Target { rank: Role::ORIGIN, displacement: 0, count: 0, layout };
                    // SAFETY: no byte is read.
                    unsafe {
                        window.put_notify(Buffer::new(arrays[0].cast(), 0, layout), nowhere, 0)?
                    };
                }
                _ => break,
            }
        }
        let elapsed = start.elapsed();
        if self.cell.sync == Sync::Notify {
            window.flush_all()?;
        }
        Ok(elapsed)
    }

    fn finish(self) -> Result<Vec<String>> {
        match self.cell.sync {
            Sync::Flush | Sync::Notify => self.window.unlock_all()?,
            Sync::Fence => self.window.fence(Assert { no_succeed: true, ..Assert::default() })?,
            _ => {}
        }
        self.window.comm().barrier()?;
        match self.role {
            Role::Origin => {
                check(self.cell, self.steps, Array::Source, &self.source)?;
                check(self.cell, self.steps, Array::Result, &self.result)?;
            }
            Role::Target => {
                let (base, len) = (self.window.base().cast(), self.window.size() / WORD);
                // SAFETY: these are the window's words, and every epoch has ended.
                check(self.cell, self.steps, Array::Window, unsafe {
                    std::slice::from_raw_parts(base, len)
                })?;
            }
            Role::Bystander => {}
        }
        let paths = self.window.stats().paths.keys().map(|path| path.to_string()).collect();
        self.window.free()?;
        drop(self.own_memory);
        Ok(paths)
    }
}

/// Word `there` of the window, once word `here` of the source has been added to it `steps` times.
fn sum_after(steps: u64, here: usize, there: usize) -> u64 {
    Array::Window.initial(there).wrapping_add(Array::Source.initial(here).wrapping_mul(steps))
}

/// Fails unless `found` is what `steps` steps of `cell` leave in that array.
fn check(cell: &Cell, steps: u64, array: Array, found: &[u64]) -> Result<()> {
    let words = |shape: Shape| {
        let copy = move |index| shape.blocks().flatten().map(move |word| word + index);
        (0..cell.burst).map(move |index| index * shape.span()).flat_map(copy)
    };
    let mut expected = array.filled(found.len());
    for (here, there) in words(cell.origin).zip(words(cell.target)) {
        match (array, cell.verb) {
            (Array::Source, _)
            | (Array::Window, Verb::Get)
            | (Array::Result, Verb::Put | Verb::Accumulate) => break,
            (Array::Window, Verb::Put) => expected[there] = Array::Source.initial(here),
            (Array::Window, _) => expected[there] = sum_after(steps, here, there),
            (Array::Result, Verb::Get) => expected[here] = Array::Window.initial(there),
            (Array::Result, _) => expected[here] = sum_after(steps - 1, here, there),
        }
    }
    if let Some(at) = found.iter().zip(&expected).position(|(found, expected)| found != expected) {
        bail!(
            "wrong data after `{}` of {} bytes: word {at} of the {} is {:#x}, but should be {:#x}",
            cell.name,
            cell.origin.bytes(),
            format!("{array:?}").to_lowercase(),
            found[at],
            expected[at],
        );
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::super::cells::Group;
    use super::*;

    #[test]
    fn the_check_sees_a_missing_word_and_a_written_gap() {
        let shapes = [Shape::contiguous(2 * WORD), Shape::strided(2 * WORD, WORD)];
        let cell = Cell::shaped(Group::Density, Verb::Put, "", shapes);
        let (source, window) = (Array::Source.filled(2), Array::Window.filled(3));
        let passes = |found: [u64; 3]| check(&cell, 1, Array::Window, &found).is_ok();
        assert!(passes([source[0], window[1], source[1]]));
        assert!(!passes([source[0], window[1], window[2]]));
        assert!(!passes([source[0], source[1], source[1]]));
    }
}
