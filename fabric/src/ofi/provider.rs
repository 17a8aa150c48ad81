//! What Farside knows about providers beyond what they advertise, and which one it prefers.

use std::path::Path;

use crate::sockets::Patience;

/// Where the kernel lists RDMA devices.
pub(super) const RDMA_DEVICES: &str = "/sys/class/infiniband";

/// The providers for RDMA hardware, best first.
const HARDWARE: [&str; 6] = ["cxi", "efa", "opx", "psm2", "verbs", "psm3"];

/// The traits of a provider.
#[derive(Clone, Copy, Debug)]
pub(super) struct Provider {
    /// The NIC does RDMA.
    pub hardware: bool,
    /// Traffic goes over the kernel's TCP, and the endpoint's name is a listening socket.
    pub tcp: bool,
    /// A message of any size flows into the posted buffer. `ofi_rxm` instead has the receiver read a
    /// long one, under a key that is a counter and so lets a stranger read it too.
    pub streams: bool,
    /// Atomics that the provider claims do work.
    pub atomics: bool,
    /// The completion queue's descriptor wakes a sleeper for all that needs a poll.
    pub wakes: bool,
    /// `fi_trywait` leaves that descriptor readable for ever; only waiting on a wait set clears it.
    pub stays_signalled: bool,
    /// All traffic with a peer shares one tcp connection. A new one is accepted only when the old one is
    /// closed, and work is refused until then.
    pub reconnects: bool,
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
        let tcp = matches!(core, "tcp" | "net" | "sockets");
        Self {
            hardware,
            tcp,
            streams: tcp && layer.is_empty(),
            // `net` claims atomics and then refuses them, and a fetch hangs on `ofi_rxd`.
            atomics: layer != "ofi_rxd" && (hardware || sockets || layer == "ofi_rxm"),
            wakes: !sockets && layer != "ofi_rxd",
            stays_signalled: name == "net",
            reconnects: tcp && !sockets,
            connect_blocks: sockets,
            stalls_when_full: sockets,
        }
    }

    pub fn patience(&self) -> Patience {
        if self.reconnects { Patience::Connected } else { Patience::Endless }
    }
}

/// The providers to try when the user names none, best first.
pub(super) fn candidates(version: (u32, u32)) -> Vec<&'static str> {
    let mut names = Vec::new();
    // Asking for a hardware provider takes 0.1 s even where there is no hardware.
    if has_devices(RDMA_DEVICES) || has_devices("/sys/class/cxi") {
        names.extend(HARDWARE);
    }
    // `net` became `tcp` in 1.18. Before that, `tcp` needs `ofi_rxm` on top.
    if version == (1, 17) {
        names.push("net");
    }
    names.extend(["tcp", "sockets"]);
    names
}

/// Whether `provider` on `domain` is `psm3` over sockets, which it falls back to where no RDMA port
/// is up. Its replies carry addresses that the receiver follows unchecked.
pub(super) fn is_psm3_on_sockets(provider: &str, domain: &str, rdma_devices: &Path) -> bool {
    // A domain is a NIC, or a choice of them such as `autoselect_one:eth0;eth1`.
    let nics = domain.split_once(':').map_or(domain, |(_, nics)| nics);
    provider == "psm3" && !nics.split(';').all(|nic| rdma_devices.join(nic).exists())
}

fn has_devices(class: &str) -> bool {
    std::fs::read_dir(class).is_ok_and(|mut devices| devices.next().is_some())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn psm3_counts_as_hardware_only_on_rdma_devices() {
        let class = tempfile::tempdir().unwrap();
        std::fs::create_dir(class.path().join("irdma0")).unwrap();
        let on_sockets = |domain| is_psm3_on_sockets("psm3", domain, class.path());
        assert!(on_sockets("eth0") && on_sockets("autoselect_one:eth0;eth1"));
        assert!(!on_sockets("irdma0") && !on_sockets("autoselect:irdma0"));
        assert!(!is_psm3_on_sockets("cxi", "cxi0", class.path()));
    }
}
