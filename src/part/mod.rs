//! One rank's part of a window, as any process that maps it sees it: its memory, and the control
//! block with its lock, its gate and its stripes.

use std::sync::atomic;

use crossbeam_utils::Backoff;

mod bounds;
mod claim;
mod control;
pub mod gate;
mod insistence;
mod lock;
mod memory;
mod regions;
mod stripes;
#[cfg(any(test, fuzzing))]
pub mod testing;
mod transfer;
mod verb;
mod word;

pub use bounds::{Extent, HeldPlace, Place, out_of_bounds};
pub use claim::{Claim, Recaller};
pub use control::Control;
pub use insistence::{Insistence, wall_clock};
pub use lock::LockKind;
pub use memory::{AttachedBlocks, BlockOp, Blocks, INLINE_LIMIT, MAX_SWAPPED, Part, Site};
pub use regions::Regions;
pub use transfer::{SmallOp, Transfer};
pub use verb::{Reduction, Verb};
