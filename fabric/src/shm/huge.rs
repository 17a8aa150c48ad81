//! Moves memory into huge pages, which the kernel pins several times faster for a cross-memory copy.
#![allow(unsafe_code)]

use std::io;
use std::iter::repeat_with;
use std::ptr::without_provenance_mut;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use rustix::param::page_size;

/// The size of a huge page, where pages have 4 KiB.
pub const HUGE_PAGE: usize = 2 << 20;
/// A try fails at once while a neighbour's copy has one of the pages pinned. This outlasts the copy of the
/// 4 MiB that the kernel pins at a time.
const PATIENCE: Duration = Duration::from_millis(1);

/// `MADV_COLLAPSE` ignores this setting.
static IS_ALLOWED: LazyLock<bool> = LazyLock::new(|| {
    let setting = std::fs::read_to_string("/sys/kernel/mm/transparent_hugepage/enabled");
    setting.is_ok_and(|setting| !setting.contains("[never]"))
});

/// Makes one huge page of the pages around `address`, and returns whether they are one now.
///
/// No byte, address or policy changes. Half of the pages must be resident, so at most 1 MiB more is taken. The
/// kernel refuses pages that a NIC has pinned, and those for which the program has declined huge pages.
pub fn collapse(address: usize) -> bool {
    let start = without_provenance_mut(address - address % HUGE_PAGE);
    let mut pages = vec![0; HUGE_PAGE / page_size()];
    // SAFETY: `pages` has a byte for each page, and the kernel checks the addresses.
    let is_resident = *IS_ALLOWED
        && unsafe { libc::mincore(start, HUGE_PAGE, pages.as_mut_ptr()) } == 0
        && 2 * pages.iter().filter(|&page| page & 1 != 0).count() >= pages.len();
    // SAFETY: this advice keeps the contents, whoever owns and uses the memory.
    let attempt = || match unsafe { libc::madvise(start, HUGE_PAGE, libc::MADV_COLLAPSE) } {
        0 => Some(true),
        _ => (io::Error::last_os_error().raw_os_error() != Some(libc::EAGAIN)).then_some(false),
    };
    let deadline = Instant::now() + PATIENCE;
    let outcome = || attempt().or_else(|| (Instant::now() > deadline).then_some(false));
    is_resident && repeat_with(outcome).flatten().next() == Some(true)
}
