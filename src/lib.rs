//! One-sided communication.

mod collective;
mod comm;
mod engine;
mod error;
mod group;
mod memory;
mod part;
mod plan;
mod settings;
mod stats;
mod trace;
mod window;
mod wire;

pub use error::{Error, ErrorClass, Result};
pub use farside_datatype::{
    Datatype, Distribution, Element, Integer, Layout, Op, Order, Primitive,
};
pub use group::Group;
pub use plan::Path;
pub use stats::{NicTraffic, Stats, Traffic};

/// The untyped layer under the safe API, for Farside's own C library, tools and tests.
///
/// It is not part of the public API, and may change in any release.
#[doc(hidden)]
pub mod raw {
    pub use farside_datatype::{Buffer, pack, unpack};
    pub use farside_fabric::sim;

    pub use crate::collective::{Reduction, UserFunction};
    pub use crate::comm::Comm;
    pub use crate::engine::{
        Claimed, Envelope, Pattern, Request, Runtime, SendMode, Simulation, Status,
    };
    pub use crate::group::Likeness;
    pub use crate::part::LockKind;
    pub use crate::plan::{Demand, Route, Tuning, plan};
    pub use crate::settings::Settings;
    pub use crate::window::{Assert, Flavor, Hints, Target, Window};
}
