//! Shared memory within a host.
//!
//! Every process keeps its shareable memory in unnamed files, which only the job's ranks and their
//! user can open. So no crash leaves a file behind.

use std::sync::atomic;

/// Whether an atomic update also orders all accesses around it, so that a fence would only cost time.
const UPDATES_ARE_FENCES: bool = cfg!(target_arch = "x86_64");

mod bell;
mod board;
pub mod cross_memory;
mod desk;
pub mod directory;
mod heap;
pub mod huge;
mod lender;
mod mailbox;
mod mapping;
mod process;
mod ring;

pub use bell::Bell;
pub use board::{Board, Boards, SLOT};
pub use desk::Desk;
pub use heap::{ALIGNMENT, Block, Contents, Heap, OnFork};
pub use lender::Lender;
pub use mailbox::{Address, Draft, Mailbox, Reader};
pub use mapping::{Mapping, Mappings, Share, View};
pub use process::Process;
pub use ring::MAX_LETTER;
