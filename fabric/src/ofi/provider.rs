//! What Farside knows about providers beyond what they advertise, and which one it prefers.

/// The providers for RDMA hardware, best first.
const HARDWARE: [&str; 6] = ["cxi", "efa", "opx", "psm2", "verbs", "psm3"];

/// The traits of a provider.
#[derive(Clone, Copy, Debug)]
pub(super) struct Provider {
    /// The NIC does RDMA.
    pub hardware: bool,
    /// Traffic goes over the kernel's TCP, and the endpoint's name is a listening socket.
    pub tcp: bool,
    /// Atomics that the provider claims do work.
    pub atomics: bool,
    /// The completion queue's descriptor wakes a sleeper for all that needs a poll.
    pub wakes: bool,
    /// `fi_trywait` leaves that descriptor readable for ever; only waiting on a wait set clears it.
    pub stays_signalled: bool,
    /// The first operation to a peer waits for the connection.
    pub connect_blocks: bool,
    /// The receiver hangs if its socket fills up in the middle of a header, so little may be
    /// unacknowledged at a time.
    pub stalls_when_full: bool,
}

impl Provider {
    /// Looks a provider up by its name, which may be that of a stack, as `tcp;ofi_rxm` is.
    pub fn named(name: &str) -> Self {
        let (core, layer) = name.split_once(';').unwrap_or((name, ""));
        let hardware = HARDWARE.contains(&core);
        let sockets = core == "sockets";
        Self {
            hardware,
            tcp: matches!(core, "tcp" | "net" | "sockets"),
            // `net` claims atomics and then refuses them, and a fetch hangs on `ofi_rxd`.
            atomics: layer != "ofi_rxd" && (hardware || sockets || layer == "ofi_rxm"),
            wakes: !sockets && layer != "ofi_rxd",
            stays_signalled: name == "net",
            connect_blocks: sockets,
            stalls_when_full: sockets,
        }
    }
}

/// The providers to try when the user names none, best first.
pub(super) fn candidates(version: (u32, u32)) -> Vec<&'static str> {
    let mut names = Vec::new();
    // Asking for a hardware provider takes 0.1 s even where there is no hardware.
    if has_devices("/sys/class/infiniband") || has_devices("/sys/class/cxi") {
        names.extend(HARDWARE);
    }
    // `net` became `tcp` in 1.18. Before that, `tcp` needs `ofi_rxm` on top.
    if version == (1, 17) {
        names.push("net");
    }
    names.extend(["tcp", "sockets"]);
    names
}

fn has_devices(class: &str) -> bool {
    std::fs::read_dir(class).is_ok_and(|mut devices| devices.next().is_some())
}
