//! `farside run`, with real processes, on this host and across hosts made of namespaces.

mod bootstrap;
mod endings;
mod foreign;
mod habits;
mod harness;
mod hosts;
mod library;
mod ranks;
mod reports;
mod slurm;
mod streams;
#[path = "../support/mod.rs"]
pub mod support;
