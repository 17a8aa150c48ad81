//! One contract for every transport, and what only some of them promise.
//!
//! Each test makes its own network namespaces. To run the contract on real hardware instead, name
//! the NIC: `TEST_NIC=mlx5_0 cargo test --test transport ofi_default`.

mod contract;
mod hosts;
mod imitated;
mod network;
mod ofi;
mod side;
mod sim;
mod ucx;

use farside_fabric::sim::Config;

/// Runs the contract on the rails of an `Option<side::Rails>`. `None` skips it.
macro_rules! contract {
    ($transport:ident, $rails:expr) => {
        contract!($transport, $rails, [
            messages_of_every_size_arrive_whole,
            a_flood_is_held_back_and_then_arrives_once,
            messages_that_are_held_do_not_stop_others,
            a_completed_write_is_in_the_targets_memory,
            writes_and_reads_in_both_directions_move_the_right_bytes,
            each_write_of_a_burst_has_landed_when_it_completes,
            read_only_memory_can_be_a_source,
            a_reused_address_is_registered_afresh,
            atomics_fetch_and_update_words,
            a_sleeping_rail_is_woken,
            a_closed_peer_does_not_hurt_the_others,
            closing_with_work_in_flight_leaves_memory_alone,
            a_rail_closes_with_messages_unread,
            a_rail_outlives_a_peer_whose_messages_are_unread,
            an_oversized_message_and_a_bad_address_are_errors
        ]);
    };
    ($transport:ident, $rails:expr, [$($case:ident),*]) => {
        mod $transport {
            use super::*;
            $(#[test]
            fn $case() {
                if let Some(rails) = $rails {
                    contract::$case(&rails);
                }
            })*
        }
    };
}

contract!(sim_emulated, sim::rails(Config::default()));
contract!(sim_hardware, sim::rails(sim::HARDWARE));
contract!(ofi_default, network::rails("ofi"));
contract!(ofi_rxm, network::rails("ofi:tcp;ofi_rxm"));
contract!(ofi_sockets, network::rails("ofi:sockets"));
contract!(ucx_default, network::rails("ucx"));

/// Says that a test lacks a prerequisite, which is a failure in CI.
fn skip<T>(reason: impl std::fmt::Display) -> Option<T> {
    let ci = std::env::var("CI").is_ok_and(|value| value == "true");
    assert!(!ci, "a prerequisite is missing: {reason}");
    eprintln!("skipped: {reason}");
    None
}
