//! Each mistake gets its class and its values, changes no byte, and leaves the window usable.
#![allow(unsafe_code)]

use std::fmt::Debug;

use farside::ErrorClass::{self, RmaRange, RmaSync};
use farside::raw::{Assert, Buffer, Hints, LockKind, Target, Window};
use farside::{Datatype, Layout, Op, Primitive, Result};

use super::super::Run;
use super::super::call::{CALLS, Call, Form, Verb};
use super::super::memory::{Memory, noise};
use super::super::origin::words;
use super::super::window::{Exposed, Flavor, PLAIN};

/// More than one chunk, so that a late check would find some of an operation already applied.
const WORDS: usize = 40_000;

/// Fails unless `outcome` is an error of that class whose message has all the `values`.
#[track_caller]
pub fn refused<T>(outcome: Result<T>, class: ErrorClass, values: &[String]) {
    refused_as(outcome, class, values, &"a mistake");
}

#[track_caller]
fn refused_as<T>(outcome: Result<T>, class: ErrorClass, values: &[String], what: &dyn Debug) {
    let Err(error) = outcome else { panic!("{what:?} was accepted, but {class:?} was expected") };
    assert_eq!(error.class(), class, "{what:?}: {error}");
    for value in values {
        assert!(error.to_string().contains(value), "{what:?}: {value:?} is not in \"{error}\"");
    }
}

/// Issues and completes an operation. On a dynamic window, its error may come from either step.
pub fn attempt(window: &Window, call: Call) -> Result<()> {
    let waited = match call.issue(window)? {
        Some(request) => window.comm().runtime().wait(&"a request", &request).map(drop),
        None => Ok(()),
    };
    waited.and(window.flush(call.target.rank))
}

/// A window and an origin buffer, neither of which may change.
struct Scene {
    window: Exposed,
    origin: Memory,
    image: Vec<u8>,
}

impl Scene {
    fn new(run: &mut Run) -> Self {
        let image = noise(&mut run.rng, 8 * WORDS);
        let origin = Memory::holding_words(run.kinds.origin, &[3; WORDS]);
        Self { window: Exposed::new(run, &image, 8), origin, image }
    }

    fn peers(&self) -> std::ops::Range<u32> {
        0..self.window.comm().size()
    }

    /// Every form of every operation that can have this target.
    fn calls<'a>(&self, target: Target<'a>) -> impl Iterator<Item = Call<'a>> {
        let len = target.count * target.layout.size() / 8;
        let is_word = target.count == 1 && target.layout == Layout::of(Primitive::U64);
        let calls = CALLS.into_iter().filter(move |call| is_word || !call.0.is_single());
        let buffer = words(&self.origin, 0, len);
        calls.map(move |(verb, form)| Call { form, ..Call::new(verb, buffer, target) })
    }

    #[track_caller]
    fn refuses(&self, call: Call, class: ErrorClass, values: &[String]) {
        let what = (call.form, call.verb, call.target.rank);
        if class == RmaRange && self.window.flavor == Flavor::Dynamic {
            refused_as(attempt(&self.window, call), class, values, &what);
        } else {
            refused_as(call.issue(&self.window), class, values, &what);
        }
    }

    #[track_caller]
    fn refuses_all(&self, target: Target, class: ErrorClass, values: &[String]) {
        for call in self.calls(target) {
            self.refuses(call, class, values);
        }
    }

    /// Checks that nothing has changed, and that the window still works.
    fn finish(self) {
        let Self { window, origin, image } = self;
        let (rank, ranks) = (window.comm().rank(), window.comm().size());
        window.barrier();
        window.locked(|memory| memory.expect(&image, |_| "the window".into()));
        origin.expect(bytemuck::cast_slice(&[3_u64; WORDS]), |_| "the origin".into());
        assert_eq!(window.notify_test(0).unwrap(), 0, "notifications");
        window.fence(PLAIN).unwrap();
        for peer in 0..ranks {
            let target = window.words(peer, rank as usize, 1);
            Call::new(Verb::Put, words(&origin, 0, 1), target).start(&window);
        }
        window.fence(PLAIN).unwrap();
        assert_eq!(window.memory.read_words(0, ranks as usize), vec![3; ranks as usize]);
        window.free();
    }
}

pub fn of_range(run: &mut Run) {
    let scene = Scene::new(run);
    let (window, word) = (&scene.window, Datatype::of(Primitive::U64));
    let downwards = Datatype::vector(4, 1, -2, &word).unwrap().commit();
    let only_the_last_is_out = Datatype::vector(WORDS / 2 + 1, 1, 2, &word).unwrap().commit();
    let end = 8 * WORDS as isize;
    window.lock_all(PLAIN).unwrap();
    for peer in scene.peers() {
        for (offset, count, layout, covered) in [
            (end, 1, &word.commit(), end..end + 8),
            (-8, 1, &word.commit(), -8..0),
            (end - 8, 16, &word.commit(), end - 8..end + 120),
            (8, WORDS, &word.commit(), 8..end + 8),
            (40, 1, &downwards, -8..48),
            (0, 1, &only_the_last_is_out, 0..end + 8),
        ] {
            let mut values = vec![format!("rank {peer}")];
            if run.flavor != Flavor::Dynamic {
                values.extend([format!("{covered:?}"), format!("{end} bytes")]);
            }
            scene.refuses_all(window.target(peer, offset, count, layout), RmaRange, &values);
        }
        // In units of 8 bytes, the last two wrap around to the start of the window.
        for displacement in [isize::MAX, isize::MIN, 1 << 61] {
            scene.refuses_all(Target { displacement, ..window.words(peer, 0, 1) }, RmaRange, &[]);
        }
    }
    window.unlock_all().unwrap();
    scene.finish();
}

pub fn of_argument(run: &mut Run) {
    let scene = Scene::new(run);
    let (window, origin) = (&scene.window, &scene.origin);
    let fields = [Primitive::I32, Primitive::F32].map(Datatype::of);
    let mixed = Datatype::structure(&[1, 1], &[0, 4], &fields).unwrap().commit();
    let real = Layout::of(Primitive::F64);
    for rank in [run.ranks(), u32::MAX] {
        refused(window.lock(LockKind::Shared, rank, PLAIN), ErrorClass::Rank, &[rank.to_string()]);
    }
    window.lock_all(PLAIN).unwrap();
    for rank in [run.ranks(), u32::MAX] {
        let values = [rank.to_string(), run.ranks().to_string()];
        scene.refuses_all(Target { rank, ..window.words(0, 0, 1) }, ErrorClass::Rank, &values);
        refused(window.flush(rank), ErrorClass::Rank, &values);
    }
    for peer in scene.peers() {
        let sizes = ["80".to_owned(), "88".to_owned()];
        for call in scene.calls(window.words(peer, 0, 10)) {
            if call.verb != Verb::Get {
                scene.refuses(
                    Call { source: words(origin, 0, 11), ..call },
                    ErrorClass::Truncate,
                    &sizes,
                );
            }
            if call.verb.fetches() {
                let (target, source) = (window.words(peer, 0, 11), words(origin, 0, 11));
                scene.refuses(Call { target, source, ..call }, ErrorClass::Truncate, &sizes);
            }
            let count = usize::MAX / 4;
            let (source, target) =
                (Buffer { count, ..call.source }, Target { count, ..call.target });
            let endless = Call { source, result: source, target, ..call };
            scene.refuses(endless, ErrorClass::Count, &[count.to_string()]);
            if call.form == Form::Notified {
                let counter = window.notify_counters();
                scene.refuses(
                    Call { counter, ..call },
                    ErrorClass::Argument,
                    &[counter.to_string()],
                );
            }
        }
        for call in scene.calls(window.words(peer, 0, 1)).filter(|call| call.verb.is_atomic()) {
            let typed = |layout| {
                let source = Buffer { layout, ..call.source };
                Call { source, result: source, target: Target { layout, ..call.target }, ..call }
            };
            if call.verb == Verb::CompareAndSwap {
                scene.refuses(typed(real), ErrorClass::Type, &["f64".into()]);
                continue;
            }
            for (op, call) in [(Op::BitAnd, typed(real)), (Op::MinLoc, call)] {
                let values = [op.to_string(), call.target.layout.primitive().unwrap().to_string()];
                scene.refuses(Call { op, ..call }, ErrorClass::Op, &values);
            }
            if call.verb != Verb::FetchAndOp {
                scene.refuses(typed(&mixed), ErrorClass::Type, &[]);
                let unlike = Call { target: call.target, ..typed(real) };
                scene.refuses(unlike, ErrorClass::Type, &["f64".into(), "u64".into()]);
            }
        }
    }
    window.unlock_all().unwrap();
    scene.finish();
}

pub fn of_epoch(run: &mut Run) {
    let scene = Scene::new(run);
    let (window, rank, next) = (&scene.window, run.rank(), (run.rank() + 1) % run.ranks());
    let only = |rank: u32| run.comm.group().include(&[rank]).unwrap();
    let closed_to_all_but = |open: Option<u32>| {
        for peer in scene.peers().filter(|&peer| Some(peer) != open) {
            let values = [format!("rank {peer}")];
            scene.refuses_all(window.words(peer, 0, 1), RmaSync, &values);
            refused(window.flush(peer), RmaSync, &[]);
            refused(window.flush_local(peer), RmaSync, &[]);
            refused(window.unlock(peer), RmaSync, &values);
        }
        refused(window.unlock_all(), RmaSync, &[]);
    };
    let busy = || {
        refused(window.lock_all(PLAIN), RmaSync, &[]);
        refused(window.lock(LockKind::Shared, next, PLAIN), RmaSync, &[]);
        refused(window.start(&only(next), PLAIN), RmaSync, &[]);
        refused(window.fence(PLAIN), RmaSync, &[]);
        refused(Window::free(window), RmaSync, &[]);
    };

    closed_to_all_but(None);
    for outcome in [window.flush_all(), window.flush_local_all(), window.complete(), window.wait()]
    {
        refused(outcome, RmaSync, &[]);
    }
    refused(window.test(), RmaSync, &[]);

    window.lock(LockKind::Shared, next, PLAIN).unwrap();
    closed_to_all_but(Some(next));
    busy();
    window.unlock(next).unwrap();
    closed_to_all_but(None);

    window.lock_all(PLAIN).unwrap();
    refused(window.unlock(next), RmaSync, &[]);
    busy();
    window.unlock_all().unwrap();
    closed_to_all_but(None);
    window.barrier();

    let previous = only((rank + run.ranks() - 1) % run.ranks());
    window.post(&previous, PLAIN).unwrap();
    refused(window.post(&previous, PLAIN), RmaSync, &[]);
    refused(Window::free(window), RmaSync, &[]);
    window.start(&only(next), PLAIN).unwrap();
    closed_to_all_but(Some(next));
    busy();
    window.complete().unwrap();
    window.wait().unwrap();
    closed_to_all_but(None);

    window.fence(PLAIN).unwrap();
    let scratch = Memory::holding_words(run.kinds.origin, &[0]);
    Call::new(Verb::Get, words(&scratch, 0, 1), window.words(next, 0, 1)).start(window);
    refused(Window::free(window), RmaSync, &[]);
    window.fence(Assert { no_succeed: true, ..PLAIN }).unwrap();
    closed_to_all_but(None);
    scene.finish();
}

/// If one rank cannot make its part, every rank gets the error.
pub fn of_creation(run: &mut Run) {
    const HUGE: usize = 1 << 56;
    let (hints, memory) = (run.hints(), Memory::holding_words(run.kinds.window, &[0]));
    let make = |size: usize, unit: usize| match run.flavor {
        Flavor::Allocate => Window::allocate(&run.comm, size, unit, &hints),
        Flavor::Shared => Window::allocate_shared(&run.comm, size, unit, &hints),
        // SAFETY: no window comes of it.
        _ => unsafe { Window::create(&run.comm, memory.address(0), size, unit, &hints) },
    };
    for culprit in [0, run.ranks() - 1] {
        let guilty = run.rank() == culprit;
        refused(make(8, usize::from(!guilty)), ErrorClass::Displacement, &[]);
        if matches!(run.flavor, Flavor::Allocate | Flavor::Shared) {
            refused(make(if guilty { HUGE } else { 8 }, 1), run.kinds.window.exhausted(), &[]);
        }
    }
    for key in ["farside_nic_atomics", "farside_access", "farside_density_threshold"] {
        let hints = Hints::from([(key.into(), "TRUE".into())]);
        refused(Window::create_dynamic(&run.comm, &hints), ErrorClass::InfoValue, &[key.into()]);
    }
    refused(run.comm.runtime().alloc_mem(HUGE), ErrorClass::NoMemory, &[HUGE.to_string()]);
    // SAFETY: it is refused.
    refused(unsafe { run.comm.runtime().free_mem(memory.address(0)) }, ErrorClass::Base, &[]);
    Scene::new(run).finish();
}
