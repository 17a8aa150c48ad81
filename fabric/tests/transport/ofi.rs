//! What only libfabric promises.
#![allow(unsafe_code)]

use farside_fabric::transport::*;
use farside_fabric::{Error, ofi};

use crate::hosts::Host;
use crate::network::{between_hosts, installed, side};
use crate::side::{Memory, Work, pattern};

const PROVIDERS: [&str; 3] = ["ofi", "ofi:tcp;ofi_rxm", "ofi:sockets"];

#[test]
fn a_missing_provider_is_an_error_that_names_it() {
    if installed("ofi").and_then(|_| Host::new()).is_some() {
        let Err(Error::Unavailable(text)) = ofi::discover(Some("carrier-pigeon"), false) else {
            panic!("the provider was found");
        };
        assert!(text.contains("carrier-pigeon") && text.contains("libfabric1"));
    }
}

#[test]
fn a_key_stops_working_when_its_region_is_deregistered() {
    between_hosts(&PROVIDERS, |hosts, provider| {
        let [here, there] = [1, 2].map(|seed| Memory::new(&pattern(seed, 256)));
        let [mut a, mut b] = hosts.each_ref().map(|host| side(host, provider, "rail0"));
        let write = a.link(&here, &mut b, &there);
        b.rail().deregister(Region(0));
        b.register(&there, Access::Remote);
        let outcome = a.run(&mut b, Work::Write(write));
        assert!(matches!(outcome, Err(Error::Link(_))), "{outcome:?}");
        assert_eq!(there.get(), pattern(2, 256));
    });
}

#[test]
fn rails_of_different_providers_refuse_each_other() {
    if let Some(host) = installed("ofi").and_then(|_| Host::new()) {
        let [mut a, mut b] = ["ofi", "ofi:sockets"].map(|provider| side(&host, provider, "lo"));
        let refused = a.rail().connect(&b.rail().address());
        assert!(matches!(refused, Err(Error::Link(text)) if text.contains("sockets")));
    }
}

/// They meet in a job that has UCX on its RDMA devices, and libfabric on its spares.
#[test]
fn rails_of_libfabric_and_ucx_refuse_each_other() {
    if let Some(host) = installed("ofi").and(installed("ucx")).and_then(|_| Host::new()) {
        host.mount_sysfs();
        let [mut a, mut b] = ["ofi", "ucx"].map(|fabric| side(&host, fabric, "lo"));
        assert!(matches!(a.rail().connect(&b.rail().address()), Err(Error::Link(_))));
        assert!(matches!(b.rail().connect(&a.rail().address()), Err(Error::Link(_))));
    }
}

#[test]
fn keys_are_drawn_from_all_64_bits() {
    between_hosts(&PROVIDERS, |[host, _], provider| {
        let (memory, mut side) = (Memory::new(&[0; 64]), side(host, provider, "rail0"));
        let (mut ones, mut zeros) = (0, 0);
        for _ in 0..64 {
            let region = side.register(&memory, Access::Remote);
            let key = side.rail().export(region).unwrap();
            let key = u64::from_ne_bytes(*key.first_chunk().unwrap());
            (ones, zeros) = (ones | key, zeros | !key);
        }
        assert_eq!((ones, zeros), (u64::MAX, u64::MAX));
    });
}

/// A longer one would be registered for the receiver to read, under a key that is a counter.
#[test]
fn a_message_over_rxm_fits_its_eager_buffer() {
    if let Some(host) = installed("ofi").and_then(|_| Host::new()) {
        assert!(side(&host, "ofi:tcp;ofi_rxm", "lo").rail().info().limits.max_send <= 16 << 10);
    }
}

#[test]
fn a_gpus_memory_is_refused_by_a_rail_without_fi_hmem() {
    if let Some(host) = installed("ofi").and_then(|_| Host::new()) {
        let memory = Memory::new(&[0; 64]);
        let mut side = side(&host, "ofi", "lo");
        // SAFETY: the memory outlives the rail.
        let mut register = |interface| unsafe {
            side.rail().register_device(interface, memory.base, memory.len, Access::Remote)
        };
        for interface in [Interface::Cuda(0), Interface::Rocm] {
            let refused = register(interface);
            assert!(matches!(refused, Err(Error::Unavailable(text)) if text.contains("FI_HMEM")));
        }
        register(Interface::Host).unwrap();
    }
}
