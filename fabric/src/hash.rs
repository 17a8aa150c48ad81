//! A hash that is the same on every host and in every build, for values that ranks compare.

/// FNV-1a of `parts`, one after the other.
pub(crate) fn fingerprint(parts: &[&[u8]]) -> u64 {
    parts.iter().copied().flatten().fold(0xcbf2_9ce4_8422_2325, |hash, &byte| {
        (hash ^ u64::from(byte)).wrapping_mul(0x0100_0000_01b3)
    })
}
