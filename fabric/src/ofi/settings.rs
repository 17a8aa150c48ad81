//! The variables that libfabric and its dependencies read, once, when they start.
#![allow(unsafe_code)]

use std::path::Path;
use std::sync::Once;

use super::peer::MESSAGES;
use super::provider::Provider;
use crate::environment::{set_defaults, set_over_the_users};

/// The user's values win.
pub(super) const DEFAULTS: &[(&str, &str)] = &[
    // Otherwise the PSM libraries take over SIGSEGV, SIGINT, SIGTERM and more.
    ("IPATH_NO_BACKTRACE", "1"),
    ("HFI_NO_BACKTRACE", "1"),
    // Otherwise a completion queue with a descriptor starts a thread.
    ("FI_NET_DISABLE_AUTO_PROGRESS", "1"),
    ("FI_TCP_DISABLE_AUTO_PROGRESS", "1"),
    // `tcp` gives each of 1,024 pooled transfers this much room, for tagged messages.
    ("FI_TCP_MAX_RX_SIZE", "128"),
    // With a receive queue for each connection, `verbs;ofi_rxm` crashes when one closes while a
    // message is unread. A shared queue also takes less memory.
    ("FI_OFI_RXM_USE_SRX", "1"),
    // A connection takes 128 operations by default, and more would wait for a second round trip.
    ("FI_OFI_RXM_MSG_TX_SIZE", "640"),
    // In microseconds. By default each step of a new connection waits for 10 ms.
    ("FI_OFI_RXM_CM_PROGRESS_INTERVAL", "500"),
    // `sockets` connects inside the call that sends, and by default tries for over a minute.
    ("FI_SOCKETS_MAX_CONN_RETRY", "1"),
    ("FI_SOCKETS_CONN_TIMEOUT", "1000"),
];

/// Otherwise an mlx5 NIC returns a short read in its completion, and the CPU copies that to the GPU's
/// address.
pub(super) const DEVICE_MEMORY_DEFAULTS: &[(&str, &str)] = &[("MLX5_SCATTER_TO_CQE", "0")];

/// The completion queue of `ofi_rxm` has room for all the operations of so many connections (`rxm_ep.c`). With
/// deeper ones than by default, this keeps it near its usual size, where 1,024 would take 40 MiB.
const UNIVERSE: &[(&str, &str)] = &[("FI_UNIVERSE_SIZE", "256")];

/// The least and the most entries, of 16 KiB each, in the receive queue that `ofi_rxm`'s connections share.
const SHARED_RECEIVES: (usize, usize) = (512, 4096);

/// `UFFD_USER_MODE_ONLY`, with which a process needs no privilege since Linux 5.11.
const USER_MODE_ONLY: libc::c_int = 1;

/// Sets what depends on the provider that will be used, and on the number of `peers` on other hosts. Only
/// the first call counts, and it must precede the first query.
pub(super) fn prepare(provider: &Provider, peers: usize) {
    static PREPARED: Once = Once::new();
    PREPARED.call_once(|| {
        set_defaults(&[("FI_OFI_RXM_MSG_RX_SIZE", &shared_receives(peers).to_string())]);
        let monitor = provider.maps_through_cache.then(sound_monitor).flatten();
        // `cxi` sizes a queue of its own by that.
        if !provider.maps_through_cache {
            set_defaults(UNIVERSE);
        }
        set_over_the_users(&[
            // A cached registration outlives its memory unless libfabric sees every unmapping. So the
            // cache is off, or has one entry, which the rail's own buffers take and never give back.
            // What is registered while the cache is full is not cached (`util_mr_cache.c`).
            ("FI_MR_CACHE_MAX_COUNT", if monitor.is_some() { "1" } else { "0" }),
            ("FI_MR_CACHE_MONITOR", monitor.unwrap_or("disabled")),
            // With more connections to a peer, a read no longer follows the writes before it.
            ("FI_OFI_RXM_NUM_MSG_EPS", "1"),
        ]);
    });
}

/// A message that finds the queue empty is refused by the NIC, and repeated only after a pause.
fn shared_receives(peers: usize) -> usize {
    peers.saturating_mul(MESSAGES).clamp(SHARED_RECEIVES.0, SHARED_RECEIVES.1)
}

/// A monitor that learns of unmappings from the kernel. Without any, libfabric caches nothing, and `cxi`
/// does not open with one that fails to start.
fn sound_monitor() -> Option<&'static str> {
    let opens = |flags: libc::c_int| {
        // SAFETY: the call takes only flags, and the descriptor that it returns is closed at once.
        unsafe {
            let fd = libc::syscall(libc::SYS_userfaultfd, libc::O_CLOEXEC | flags);
            fd >= 0 && libc::close(fd as libc::c_int) == 0
        }
    };
    if opens(USER_MODE_ONLY) || opens(0) {
        Some("userfaultfd")
    } else {
        Path::new("/dev/kdreg2").exists().then_some("kdreg2")
    }
}
