//! What only libfabric promises.

use std::process::Command;

use farside_fabric::transport::*;
use farside_fabric::{Error, ofi};

use crate::hosts::Host;
use crate::network::{between_hosts, installed, side};
use crate::side::{Memory, Work, pattern};
use crate::skip;

const PROVIDERS: [&str; 3] = ["ofi", "ofi:tcp;ofi_rxm", "ofi:sockets"];

#[test]
fn a_missing_provider_is_an_error_that_names_it() {
    if installed("ofi").and_then(|_| Host::new()).is_some() {
        let Err(Error::Unavailable(text)) = ofi::discover(Some("carrier-pigeon")) else {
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

#[test]
fn no_connection_is_left_with_bbr() {
    between_hosts(&PROVIDERS, |hosts, provider| {
        for host in hosts {
            host.enter();
            if std::fs::write("/proc/sys/net/ipv4/tcp_congestion_control", "bbr").is_err() {
                return skip("this kernel does not offer BBR").unwrap_or(());
            }
        }
        let [mut a, mut b] = hosts.each_ref().map(|host| side(host, provider, "rail0"));
        let to = a.connect(&b);
        a.run(&mut b, Work::Send(to, b"hello", b"")).unwrap();
        a.until(&mut b, |_, b| !b.received.is_empty());
        for host in hosts {
            host.enter();
            let output = Command::new("ss").args(["-tiH", "state", "established"]).output();
            let sockets = String::from_utf8(output.unwrap().stdout).unwrap();
            assert!(sockets.contains("reno") && !sockets.contains("bbr"), "{sockets}");
        }
    });
}
