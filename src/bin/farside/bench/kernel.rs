//! The kernel's own count of the bytes on each network interface.

use std::collections::BTreeMap;
use std::fs;

/// Bytes out and bytes in, by interface. RDMA devices bypass the kernel, and are not here.
pub fn counters() -> BTreeMap<String, [u64; 2]> {
    let of_interface = |interface: fs::DirEntry| {
        let read = |file| {
            let text = fs::read_to_string(interface.path().join("statistics").join(file));
            text.ok()?.trim().parse().ok()
        };
        Some((interface.file_name().into_string().ok()?, [read("tx_bytes")?, read("rx_bytes")?]))
    };
    let interfaces = fs::read_dir("/sys/class/net").into_iter().flatten().flatten();
    interfaces.filter_map(of_interface).collect()
}
