//! The safe API: types and lifetimes over the untyped layer, which makes all the other checks.
//!
//! It is sound because of four rules.
//!
//! - Memory that a peer can reach belongs to a window, and is given up only after every rank has
//!   let go of that window (`exposure`).
//! - A slice of that memory exists only while the window's mode, which all ranks have agreed on,
//!   keeps every peer out (`sync`).
//! - A buffer stays borrowed until a call returns that completes its operation (`epoch`,
//!   `messages`). Such a call fails early only if the job has failed, and then the engine touches no buffer again.
//! - No unwind leaves the untyped layer or the body of an epoch or a scope: the job ends first (`guarded`).

#[cfg(feature = "ndarray")]
mod array;
mod buffer;
mod builder;
mod collectives;
mod comm;
mod device;
mod epoch;
mod exposure;
mod guarded;
mod job;
mod messages;
mod passive;
mod reductions;
mod request;
mod shareable;
mod storage;
mod sync;
mod target;
mod window;

#[cfg(feature = "ndarray")]
pub use array::datatype_of_view;
pub use buffer::{Cast, Local, Sink, Source, Typed, View, cast};
pub use builder::WindowBuilder;
pub use comm::{Comm, typed, untyped};
pub use device::{GpuBuffer, GpuMemory};
pub use epoch::Epoch;
pub use job::{run, run_on, try_run};
pub use messages::{Message, Scope};
pub use request::{Pending, Receive, Request, wait_any};
pub use shareable::Shareable;
pub use sync::{Active, Mode, Passive};
pub use target::Target;
pub use window::Window;
