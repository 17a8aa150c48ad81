//! Shared memory within a host.
//!
//! Every process keeps its shareable memory in one unnamed file, which neighbours open through
//! `/proc`. So no crash leaves a file behind, and only the same user can get in.

use std::sync::atomic;

mod bell;
pub mod cross_memory;
mod heap;
mod mailbox;
mod mapping;
mod ring;

pub use bell::Bell;
pub use heap::{Block, Heap};
pub use mailbox::{Address, Mailbox};
pub use mapping::{Mapping, Mappings, Share, View};
pub use ring::{Claim, Letter, MAX_LETTER, Ring};
