//! One-sided communication: a process reads, writes and updates the memory of others, on its own
//! host or across a network, without their help.
//!
//! A job is a number of processes, its *ranks*, that `farside run -n 4 PROGRAM` starts. Each exposes
//! an array through a [`Window`]. Inside an [`Epoch`], any rank may be the *origin* of puts, gets
//! and accumulates on the array of any *target*. The semantics are those of MPI's one-sided chapter.
//!
//! ```
//! use farside::{Active, Window};
//!
//! farside::run(|world| {
//!     let (rank, size) = (world.rank(), world.size());
//!     let mut window = Window::<u32, Active>::allocate(world, 1)?;
//!
//!     let mine = [rank];
//!     window.fence(|epoch| epoch.put(&mine, ((rank + 1) % size, 0)))?;
//!
//!     assert_eq!(window.local()?, [(rank + size - 1) % size]);
//!     Ok(())
//! });
//! ```
//!
//! | To | Start at |
//! | --- | --- |
//! | join the job, run collectives, send messages | [`run`], [`Comm`] |
//! | compute while messages travel, or await them | [`Comm::scope`], [`Request`] |
//! | move structs, or one field of many | [`Record`](trait@Record), [`fields!`] |
//! | expose new memory, a `Vec`, or memory that comes later | [`Window::allocate`], [`WindowBuilder`] |
//! | exchange data in steps that all ranks take | [`Active`], [`Window::fence`] |
//! | reach ranks that are busy with something else | [`Passive`], [`Window::lock_all`] |
//! | tell a target that its data has come | [`Epoch::put_notify`] |
//! | move data that is not contiguous | [`Datatype`], [`View`], [`Target::layout`] |
//! | see which path the data took | [`Window::stats`] |
//!
//! # What cannot go wrong
//!
//! The compiler refuses a program that frees or reads a buffer while an operation may still use it,
//! or that keeps a slice of a window while peers may write to it. An access out of bounds is an
//! [`Error`] that changes nothing. A rank that panics or returns an error ends the job, so no other
//! waits for it. So does a panic inside an epoch or inside a call that communicates, from a `tracing`
//! subscriber say, even if the program would catch it.
//!
//! Operations that race with each other can still give wrong values, and ranks that do not call
//! their collectives in the same order can deadlock. Neither breaks memory safety.
//!
//! # Compatibility
//!
//! A program that uses what these pages show keeps working in later releases. Hidden items, the
//! other `farside-` crates but `farside-mpi`, the text of errors and the numbers behind enums may change. `bytemuck` 1,
//! `num-complex` 0.4 and `serde` 1 are public dependencies.
//!
//! # Features
//!
//! - `cli` (default): the `farside` program. A crate that only uses the library can turn it off.
//! - `num-complex` (default): `Complex<f32>` and `Complex<f64>` are [`Element`]s.
//! - `cuda`, `hip`: windows and buffers in the [memory](GpuMemory) of NVIDIA and AMD GPUs. Neither
//!   has run on hardware yet.
//! - `ndarray`: `datatype_of_view`, which describes a view of an array of `ndarray` 0.16. A later
//!   `ndarray` will get a feature of its own.

mod background;
mod comm;
mod engine;
mod error;
mod group;
mod link;
mod log;
mod memory;
mod mutex;
mod names;
mod part;
mod path;
mod plan;
mod profile;
mod progress;
mod protocol;
#[cfg(any(test, fuzzing))]
mod replay;
mod safe;
mod settings;
mod stack;
mod stats;
mod storage;
mod window;
mod wire;

pub use error::{Error, ErrorClass, Result};
/// # Example
///
/// ```
/// use bytemuck::{Pod, Zeroable};
/// use farside::{Active, Record, View, Window, cast, fields};
///
/// #[derive(Clone, Copy, Pod, Zeroable, Record)]
/// #[repr(C)]
/// struct Particle {
///     position: [f64; 3],
///     mass: f64,
///     id: u64,
/// }
///
/// farside::run(|world| {
///     let particles = [1.5, 2.5].map(|mass| Particle { position: [0.0; 3], mass, id: 7 });
///     let mass = fields!(Particle { mass }).commit();
///
///     let mut masses = Window::<f64, Active>::allocate(world, 2)?;
///     masses.fence(|epoch| epoch.put(cast(View::new(&particles, 2, &mass)), (world.rank(), 0)))?;
///     assert_eq!(masses.local()?, [1.5, 2.5]);
///     Ok(())
/// });
/// ```
pub use farside_datatype::fields;
pub use farside_datatype::{
    Datatype, Distribution, Element, Error as DatatypeError, Integer, Layout, Op, Order, Primitive,
    Record,
};
pub use farside_derive::Record;
pub use group::Group;
pub use memory::DeviceTraffic;
pub use plan::Path;
#[cfg(feature = "ndarray")]
pub use safe::datatype_of_view;
pub use safe::{
    Active, Cast, Comm, Epoch, GpuBuffer, GpuMemory, Local, Message, Mode, Passive, Pending,
    Receive, Request, Scope, Shareable, Sink, Source, Target, Typed, View, Window, WindowBuilder,
    cast, run, try_run, wait_any,
};
pub use stats::{Fallback, NicTraffic, Stats, Traffic};
pub use storage::{FileRoute, FileTransfer, Staging};

/// The untyped layer under the safe API, for Farside's own C library, tools and tests.
///
/// It is not part of the public API, and may change in any release.
#[doc(hidden)]
pub mod raw {
    pub use bytemuck::Pod;
    pub use farside_datatype::{Buffer, Cursor, Member, WIDE_CHAR, uniform, with_mpi_names};
    pub use farside_fabric::{bootstrap, sim, topology};

    pub use crate::comm::{Comm, Reduction, Session, UserFunction, collective};
    pub use crate::group::Likeness;
    pub use crate::memory::{HeldBuffer, alloc_kinds, is_on_device, pack, unpack};
    pub use crate::names::Object;
    pub use crate::part::{BlockOp, LockKind, Reduction as Update, Verb};
    pub use crate::path::{describe_cache, forecast};
    pub use crate::plan::{Demand, LaneCosts, Plan, Route};
    pub use crate::profile::{Announced, Awaited, Call, Cause, times};
    pub use crate::progress::{Receipt, Runtime, Simulation, abort_alone};
    pub use crate::protocol::{Claimed, Envelope, Pattern, Request, SendMode, Status};
    #[cfg(fuzzing)]
    pub use crate::replay::fuzz_message;
    pub use crate::safe::{run_on, typed, untyped};
    pub use crate::settings::Settings;
    pub use crate::stack::call_stack;
    pub use crate::storage::Need;
    pub use crate::window::{Assert, Flavor, Hints, Target, Window};
}
