//! Each operation of `benches/nic-costs/costs.c` stays within its round trips and pins.

use crate::harness::{Program, stdout_of};
use crate::job;
use crate::support::Imitation;

#[derive(Clone, Copy, PartialEq)]
enum Way {
    Rdma,
    Any,
}

/// The operation, its round trips, its pins, and how its data must travel.
const LIMITS: [(&str, u8, u8, Way); 17] = [
    ("8B-put", 1, 0, Way::Rdma),
    ("8B-get", 1, 0, Way::Rdma),
    ("4KiB-put", 1, 0, Way::Rdma),
    ("fetch-add", 1, 0, Way::Any),
    ("lock-put-unlock", 1, 0, Way::Any),
    ("16-puts-flush-local", 1, 0, Way::Any),
    ("256-puts", 1, 0, Way::Any),
    ("256-gets", 1, 0, Way::Any),
    ("1MiB-put", 1, 0, Way::Rdma),
    ("1MiB-get", 1, 0, Way::Rdma),
    ("1MiB-put-from-window", 1, 0, Way::Rdma),
    ("1MiB-put-remapped", 1, 1, Way::Rdma),
    ("64-rows-of-8KiB-put", 1, 0, Way::Rdma),
    ("dynamic-8B-get", 1, 0, Way::Any),
    ("dynamic-1MiB-get", 2, 0, Way::Rdma),
    ("8B-ping-pong", 1, 0, Way::Any),
    ("1MiB-ping-pong", 4, 0, Way::Rdma),
];

/// What messages may carry beside data that goes by RDMA.
const HEADER_BYTES: f64 = 2048.0;
/// Pins are a mean over the steps, and the barriers around those may need a new buffer.
const STRAY_PINS: f64 = 0.4;

fn operations_are_within_their_limits(provider: &'static str) {
    let program = Program::build("benches/nic-costs/costs.c");
    let imitation = Imitation::of(provider).with("--round-trips");
    let Some(mut command) = job(&imitation, 1, &program.path) else { return };
    let table = stdout_of(&mut command);
    assert_eq!(table.lines().count(), LIMITS.len(), "{table}");

    let mut excesses = Vec::new();
    for (line, (name, most_trips, most_pins, way)) in table.lines().zip(LIMITS) {
        let numbers = line.strip_prefix(name).expect(name).split_whitespace();
        let numbers: Vec<f64> = numbers.map(|number| number.parse().unwrap()).collect();
        let [trips, pins, _, rdma, _, message_bytes] = numbers[..] else { panic!("{line}") };
        assert!(trips >= 1.0, "{name} cannot end in {trips} round trips");
        if trips > most_trips.into() {
            excesses.push(format!("{name} takes {trips} round trips, not {most_trips}"));
        }
        if pins > f64::from(most_pins) + STRAY_PINS {
            excesses.push(format!("{name} pins {pins} times, not {most_pins}"));
        }
        if way == Way::Rdma && (rdma < 1.0 || message_bytes > HEADER_BYTES) {
            excesses.push(format!("{name} has {rdma} RDMA, and {message_bytes} bytes in messages"));
        }
    }
    assert!(excesses.is_empty(), "{}", excesses.join("\n"));
}

#[test]
fn operations_are_within_their_limits_on_verbs() {
    operations_are_within_their_limits("verbs");
}

#[test]
fn operations_are_within_their_limits_on_cxi() {
    operations_are_within_their_limits("cxi");
}
