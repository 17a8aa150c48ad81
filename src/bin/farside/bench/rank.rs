//! What each rank of the benchmark does: it samples every cell, and the origin reports.
#![allow(unsafe_code)]

use std::hint::black_box;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use farside::raw::{Assert, Comm, Hints, Runtime, Window};
use farside::{Op, Primitive};

use super::cells::{self, Cell, Group, Method};
use super::exchange::Exchange;
use super::report::{End, Event, Measurement, Nic, Timing};
use super::shape::{Shape, WORD};
use super::trial::{Role, Steps, Trial};
use super::{Plan, kernel, sweep};

/// How long a cell is measured for.
struct Effort {
    /// The least time for a sample.
    sample: Duration,
    /// The most samples.
    samples: usize,
    /// The time after which three samples are enough.
    limit: Duration,
}

const QUICK: Effort =
    Effort { sample: Duration::from_millis(2), samples: 7, limit: Duration::from_millis(40) };
const FULL: Effort =
    Effort { sample: Duration::from_millis(8), samples: 15, limit: Duration::from_millis(500) };

pub fn follow(plan: &Plan) -> Result<()> {
    let before = kernel::counters();
    let runtime = Runtime::start()?;
    let world = Comm::world(&runtime);
    ensure!(world.size() > 1, "the benchmark needs two ranks or more; add -n 2");
    let role = Role::of(&world);
    let hosts = [host_of(&world, Role::ORIGIN)?, host_of(&world, Role::target(&world))?];
    if role == Role::Origin {
        Event::Started { ranks: world.size(), hosts }.emit()?;
    }

    let mut bench = Bench { plan, distraction: Distraction::new(&world)?, world: &world };
    for cell in cells::list(plan, world.size()) {
        let measurement = bench.measure(&cell)?;
        if role == Role::Origin {
            Event::Measured(measurement).emit()?;
        }
    }
    bench.distraction.free()?;

    if role != Role::Bystander {
        let after = kernel::counters();
        let nics = runtime.stats().nics.into_iter().map(|(name, ours)| {
            let grown = |way: usize| after.get(&name)?[way].checked_sub(before.get(&name)?[way]);
            let (bytes_out, bytes_in) = (ours.bytes_out, ours.bytes_in);
            let nic =
                Nic { bytes_out, bytes_in, kernel_bytes_out: grown(0), kernel_bytes_in: grown(1) };
            (name, nic)
        });
        let (rank, host) = (runtime.rank(), runtime.host().into());
        Event::Finished(End { rank, host, nics: nics.collect() }).emit()?;
    }
    Ok(runtime.finish()?)
}

fn host_of(world: &Comm, rank: u32) -> Result<String> {
    let mut name = world.runtime().host().as_bytes().to_vec();
    name.resize(256, 0);
    world.broadcast_pod(&mut name, rank)?;
    Ok(String::from_utf8_lossy(&name).trim_end_matches('\0').into())
}

struct Bench<'a> {
    plan: &'a Plan,
    world: &'a Comm,
    distraction: Distraction,
}

/// A trial, and the samples that it has given.
struct Series<T> {
    trial: T,
    steps: u64,
    seconds_per_step: Vec<f64>,
}

impl Bench<'_> {
    /// Collective. The trials take turns, so that drift hits all alike.
    fn time(&mut self, cell: &Cell, trials: Vec<impl Steps>) -> Result<Vec<Timing>> {
        let effort = if self.plan.quick { QUICK } else { FULL };
        let mut all = Vec::new();
        for mut trial in trials {
            // The first step pays for connections and page faults.
            self.sample(cell, &mut trial, 1)?;
            let mut steps = 1;
            while self.sample(cell, &mut trial, steps)? < effort.sample {
                steps *= 2;
            }
            all.push(Series { trial, steps, seconds_per_step: Vec::new() });
        }
        let mut spent = Duration::ZERO;
        for round in 0..effort.samples {
            if round >= 3 && spent > effort.limit * all.len() as u32 {
                break;
            }
            for series in &mut all {
                let time = self.sample(cell, &mut series.trial, series.steps)?;
                series.seconds_per_step.push(time.as_secs_f64() / series.steps as f64);
                spent += time;
            }
        }

        let mut timings = Vec::new();
        for Series { trial, seconds_per_step: mut samples, .. } in all {
            samples.sort_by(f64::total_cmp);
            let microseconds = 1e6 * samples[samples.len() / 2] / cell.burst as f64;
            timings.push(Timing { microseconds, paths: trial.finish()? });
        }
        Ok(timings)
    }

    /// Collective.
    fn measure(&mut self, cell: &Cell) -> Result<Measurement> {
        let (world, memory) = (self.world, self.plan.memory);
        let mut timings = match cell.method {
            Method::Trial => {
                let mut variants = vec![Hints::new()];
                if cell.group == Group::Sweep {
                    variants.extend(sweep::forcing_hints());
                }
                let trials = variants.iter().map(|hints| Trial::new(world, cell, memory, hints));
                self.time(cell, trials.collect::<Result<_>>()?)?
            }
            Method::Chase(chase) => vec![chase.time(world, memory, cell.burst)?],
            Method::Exchange(pattern) => {
                self.time(cell, vec![Exchange::new(world, cell, pattern)])?
            }
        };
        let (default, bytes) = (timings.remove(0), cell.origin.bytes());
        let block_bytes = [cell.origin, cell.target].into_iter().filter_map(|shape| match shape {
            Shape::Strided { words_each, .. } => Some(WORD * words_each),
            _ => None,
        });
        let mut forced = timings.into_iter();
        Ok(Measurement {
            group: cell.group,
            name: cell.name.clone(),
            bytes,
            block_bytes: block_bytes.min(),
            burst: cell.burst,
            megabytes_per_second: bytes as f64 / default.microseconds,
            operations_per_second: 1e6 / default.microseconds,
            default,
            forced_dense: forced.next(),
            forced_sparse: forced.next(),
        })
    }

    /// Collective. Every rank gets the origin's time, and so takes the same decisions.
    fn sample(&mut self, cell: &Cell, trial: &mut impl Steps, steps: u64) -> Result<Duration> {
        self.world.barrier()?;
        let time = match cell.group {
            Group::Busy => self.distraction.during(|| trial.time(steps))?,
            _ => trial.time(steps)?,
        };
        let mut seconds = [time.as_secs_f64()];
        self.world.broadcast_pod(&mut seconds, Role::ORIGIN)?;
        Ok(Duration::from_secs_f64(seconds[0]))
    }
}

/// Keeps the target computing, with no call into Farside, until the origin raises a word in its memory.
struct Distraction {
    window: Window,
    times: u64,
}

impl Distraction {
    fn new(world: &Comm) -> Result<Self> {
        let window = Window::allocate(world, WORD, WORD, &Hints::new())?;
        window.lock_all(Assert::default())?;
        Ok(Self { window, times: 0 })
    }

    fn during<T>(&mut self, work: impl FnOnce() -> farside::Result<T>) -> Result<T> {
        let (world, window) = (self.window.comm(), &self.window);
        let (role, target) = (Role::of(world), Role::target(world));
        self.times += 1;
        if role == Role::Origin {
            // By then the target has left the barrier, even one that was asleep in it.
            let start = Instant::now();
            while start.elapsed() < Duration::from_micros(500) {}
        }
        let outcome = work()?;
        match role {
            Role::Origin => {
                let mut old = 0_u64;
                let (new, old) = ((&raw const self.times).cast(), (&raw mut old).cast());
                // SAFETY: both words outlive the flush.
                unsafe { window.fetch_and_op(new, old, Primitive::U64, target, 0, Op::Replace)? };
                window.flush(target)?;
            }
            Role::Target => {
                // SAFETY: the window is one aligned word, which only ever changes as a whole.
                let word = unsafe { AtomicU64::from_ptr(window.base().cast()) };
                let mut root = 2.0_f64;
                while word.load(Ordering::Acquire) != self.times {
                    root = black_box(root).sqrt();
                }
            }
            Role::Bystander => {}
        }
        Ok(outcome)
    }

    fn free(self) -> Result<()> {
        self.window.unlock_all()?;
        Ok(self.window.free()?)
    }
}
