//! What Farside knows about providers beyond what they advertise, and which one it prefers.

use std::path::Path;

use crate::sockets::Patience;

/// Where the kernel lists RDMA devices, and Slingshot NICs.
pub(super) const RDMA_DEVICES: &str = "/sys/class/infiniband";
const CXI_DEVICES: &str = "/sys/class/cxi";

/// The providers for RDMA hardware, best first. The files are those of libfabric's `prov/`, at 2.6.
const HARDWARE: [(&str, Provider); 6] = [
    // `cxip_msg.c`, `cxip_rma.c` and `cxip_mr.c` all call `cxip_map` of `cxip_iomm.c`.
    ("cxi", Provider { maps_through_cache: true, ..Provider::NIC }),
    // `efa_rdm_cq.c` refuses `FI_WAIT_FD` while the provider's own shared memory is on.
    ("efa", Provider { wakes: false, ..Provider::NIC }),
    // `fi_opx_cq.c` makes no wait object.
    ("opx", Provider { wakes: false, ..Provider::NIC }),
    // `psmx2_cq.c` signals the descriptor only from within a poll.
    ("psm2", Provider { wakes: false, ..Provider::NIC }),
    // `verbs_rma.c` posts a write alike under every level of completion.
    ("verbs", Provider { completes_early: true, ..Provider::NIC }),
    // As `psm2`, in `psmx3_cq.c`; and `psmx3_wait.c` lets `fi_trywait` succeed all the same.
    ("psm3", Provider { wakes: false, ..Provider::NIC }),
];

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
    /// A write completes when the target's NIC has it, which may be before its memory does. A read
    /// that follows on the same connection pushes it there.
    pub completes_early: bool,
    /// The provider pins the buffer of every message itself, unless it is in the provider's cache, which
    /// also serves `fi_mr_reg`. It heeds the descriptors of writes and reads only in "hybrid" mode.
    pub maps_through_cache: bool,
}

impl Provider {
    /// One for hardware that does all that it advertises.
    const NIC: Self = Self {
        hardware: true,
        tcp: false,
        streams: false,
        atomics: true,
        wakes: true,
        stays_signalled: false,
        reconnects: false,
        connect_blocks: false,
        stalls_when_full: false,
        completes_early: false,
        maps_through_cache: false,
    };

    /// Looks a provider up by its name, which may be that of a stack, as `tcp;ofi_rxm` is.
    pub fn named(name: &str) -> Self {
        let (core, layer) = name.split_once(';').unwrap_or((name, ""));
        let sockets = core == "sockets";
        let tcp = matches!(core, "tcp" | "net" | "sockets");
        let known = HARDWARE.iter().find(|(name, _)| *name == core).map(|&(_, known)| known);
        let provider = known.unwrap_or(Self {
            hardware: false,
            tcp,
            streams: tcp && layer.is_empty(),
            // `net` claims atomics and then refuses them.
            atomics: sockets || layer == "ofi_rxm",
            wakes: !sockets,
            stays_signalled: name == "net",
            reconnects: tcp && !sockets,
            connect_blocks: sockets,
            stalls_when_full: sockets,
            ..Self::NIC
        });
        match layer {
            // A fetch hangs there. It copies writes out of datagrams, and then acknowledges them.
            "ofi_rxd" => Self { atomics: false, wakes: false, completes_early: false, ..provider },
            _ => provider,
        }
    }

    /// The one that will probably be used, before libfabric has been asked.
    pub fn expected(name: Option<&str>) -> Self {
        Self::named(name.unwrap_or(if has_devices(CXI_DEVICES) { "cxi" } else { "verbs" }))
    }

    pub fn patience(&self) -> Patience {
        if self.reconnects { Patience::Connected } else { Patience::Endless }
    }
}

/// The providers to try when the user names none, best first.
pub(super) fn candidates(version: (u32, u32)) -> Vec<&'static str> {
    let mut names = Vec::new();
    // Asking for a hardware provider takes 0.1 s even where there is no hardware.
    if has_devices(RDMA_DEVICES) || has_devices(CXI_DEVICES) {
        names.extend(HARDWARE.map(|(name, _)| name));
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
