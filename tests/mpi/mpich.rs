//! MPICH's ABI, without MPICH. `make test-interop` has the rest: MPICH's own headers, and every C
//! program of these tests under `TEST_ABI=mpich`.

use crate::harness::{Abi, ONE_HOST_AND_TWO, passes_on};

#[test]
fn what_only_this_abi_has_works_or_is_named() {
    passes_on(Abi::Mpich, "mpich", ONE_HOST_AND_TWO, &[]);
}

#[test]
fn handles_of_32_bits_are_checked() {
    passes_on(Abi::Mpich, "handles", &[&[1]], &[]);
}

#[test]
fn statuses_and_wildcards_have_their_other_forms() {
    passes_on(Abi::Mpich, "messages", &[&[2]], &[]);
}
