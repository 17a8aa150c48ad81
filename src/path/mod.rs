//! The ways in which bytes move, each in a file. The [planner](crate::plan) chooses among them.

mod cross_fetch;
mod cross_memory;
mod flight;
mod forecast;
mod leases;
mod mapped;
mod messages;
mod nic_atomics;
mod notices;
mod rails;
mod rdma;
mod recovery;
mod registration;
mod staging;

pub use cross_fetch::{CrossFetches, Next};
pub use cross_memory::{BlockCopy, Crossing, ROUND, assist, copy_block};
pub use forecast::forecast;
pub use leases::{Grants, LeaseQuery};
pub use mapped::{LocalTarget, Placement, Tally};
pub use messages::{Sender, Streams};
pub use nic_atomics::{NicAtomic, nic_words};
pub use notices::Notices;
pub use rails::{Card, RailEvent, Rails};
pub use rdma::{Rdma, RdmaContext};
pub use recovery::{Recovery, Repair};
pub use registration::{Local, Nics, Registration, Role, describe_cache};
pub use staging::INJECTED;
