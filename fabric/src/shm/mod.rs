//! Shared memory within a host.
//!
//! Every process keeps its shareable memory in unnamed files, which only the job's ranks and their
//! user can open. So no crash leaves a file behind.

use std::sync::atomic;

mod bell;
pub mod cross_memory;
mod heap;
mod lender;
mod mailbox;
mod mapping;
mod process;
mod ring;

pub use bell::Bell;
pub use heap::{ALIGNMENT, Block, Contents, Heap, OnFork};
pub use lender::Lender;
pub use mailbox::{Address, Draft, Mailbox, Reader};
pub use mapping::{Mapping, Mappings, Share, View};
pub use process::Process;
pub use ring::MAX_LETTER;
