//! The counters of `--stats`, by name. A name is the counter's path in the JSON report, joined by dots.

use std::ffi::CStr;

use farside::{Path, Stats, Traffic};

use crate::abi::*;
use crate::argument::Out;
use crate::environment;
use crate::error::{Result, error};

pub fn of_process(name: &CStr, value: Out<Count>) -> Result {
    value.give(read(&environment::runtime()?.stats(), name)?)
}

pub fn of_window(win: Win, name: &CStr, value: Out<Count>) -> Result {
    value.give(read(&win.window()?.stats(), name)?)
}

fn read(stats: &Stats, name: &CStr) -> Result<Count> {
    let value = name.to_str().ok().and_then(|name| find(stats, name));
    value.map(|value| value as Count).ok_or_else(|| {
        let paths: Vec<_> = Path::ALL.iter().map(|path| path.name()).collect();
        error!(
            ERR_ARG,
            "there is no counter {name:?}; there are rdma_out, rdma_in, messages_out, largest_message, pages_migrated, \
             cache_hits, bytes_prefetched, bytes_from_storage, bytes_to_storage, \
             nics.NIC.bytes_out and bytes_in, and operations and bytes under peers.RANK and paths.PATH, \
             where PATH is one of {}",
            paths.join(", ")
        )
    })
}

fn find(stats: &Stats, name: &str) -> Option<u64> {
    let Some((table, rest)) = name.split_once('.') else {
        return match name {
            "rdma_out" => Some(stats.rdma_out),
            "rdma_in" => Some(stats.rdma_in),
            "messages_out" => Some(stats.messages_out),
            "largest_message" => Some(stats.largest_message),
            "pages_migrated" => Some(stats.pages_migrated),
            "cache_hits" => Some(stats.cache_hits),
            "bytes_prefetched" => Some(stats.bytes_prefetched),
            "bytes_from_storage" => Some(stats.bytes_from_storage),
            "bytes_to_storage" => Some(stats.bytes_to_storage),
            _ => None,
        };
    };
    // The name of a NIC may have dots of its own.
    let (key, field) = rest.rsplit_once('.')?;
    let of = |traffic: Traffic| match field {
        "operations" => Some(traffic.operations),
        "bytes" => Some(traffic.bytes),
        _ => None,
    };
    match (table, field) {
        ("paths", _) => of(stats.path(*Path::ALL.iter().find(|path| path.name() == key)?)),
        ("peers", _) => of(stats.peers.get(&key.parse().ok()?).copied().unwrap_or_default()),
        ("nics", "bytes_out") => Some(stats.nics.get(key)?.bytes_out),
        ("nics", "bytes_in") => Some(stats.nics.get(key)?.bytes_in),
        _ => None,
    }
}
