//! What the engine promises beyond the right bytes: paths, progress, fairness, and bounded costs.

#[path = "../support/mod.rs"]
pub mod support;

mod bench;
mod bursts;
mod check;
mod counters;
mod disturbed;
mod dynamic;
mod explain;
mod failover;
mod fallback;
mod huge_pages;
mod leases;
mod locks;
mod long_messages;
mod migration;
mod nic_atomics;
mod progress;
mod rails;
mod resources;
mod scaling;
mod sizes;
mod traffic;

/// Makes two tests of a function that plays a rank: with all ranks on one host, and with so many on
/// each of two hosts.
macro_rules! on_one_host_and_two {
    ($($name:ident: [$first:literal, $second:literal];)*) => {$(
        mod $name {
            use crate::support::Job;

            #[test]
            fn on_one_host() {
                Job::on_hosts(&[$first + $second]).run(super::$name);
            }

            #[test]
            fn on_two_hosts() {
                Job::on_hosts(&[$first, $second]).rails(2).run(super::$name);
            }
        }
    )*};
}
use on_one_host_and_two;

/// Makes a test of `$case` on each fabric.
macro_rules! on_both_fabrics {
    ($($case:ident),* $(,)?) => {$(
        mod $case {
            #[test]
            fn libfabric() {
                super::$case("ofi");
            }

            #[test]
            fn ucx() {
                super::$case("ucx");
            }
        }
    )*};
}
use on_both_fabrics;
