//! libfabric between hosts: which NIC carries the traffic, and what happens when none can.

use std::process::Command;

use farside_fabric::Error;
use farside_fabric::ofi::{self, Device};
use farside_fabric::transport::*;

use crate::hosts::Host;
use crate::side::{Memory, Rails, Side, Work, pattern, wait};
use crate::skip;

const PROVIDERS: [Option<&str>; 3] = [None, Some("tcp;ofi_rxm"), Some("sockets")];

fn device(provider: Option<&str>, nic: &str) -> Device {
    let devices = ofi::discover(provider).unwrap();
    let found = devices.iter().find(|device| device.nic == nic).cloned();
    found.unwrap_or_else(|| panic!("{nic} is not among {devices:?}"))
}

fn installed() -> Option<(u32, u32)> {
    ofi::version().map_or_else(skip, Some)
}

pub fn rails(provider: Option<&str>) -> Option<Rails> {
    installed()?;
    let nic = match std::env::var("TEST_NIC") {
        Ok(nic) => nic,
        Err(_) => Host::new().map(|_| "lo".into())?,
    };
    let device = device(provider, &nic);
    Some(Box::new(move || device.open(0, false).unwrap()))
}

fn side(host: &Host, provider: Option<&str>, nic: &str) -> Side {
    Side::on(host, || device(provider, nic).open(0, false).unwrap())
}

/// Runs `test` for each provider, on two new hosts with two cables between them.
fn between_hosts(test: impl Fn(&[Host; 2], Option<&str>)) {
    for provider in PROVIDERS {
        if let Some(hosts) = installed().and_then(|_| Host::pair(2)) {
            eprintln!("provider {provider:?}");
            test(&hosts, provider);
        }
    }
}

/// Makes the packets of `host` for the other end of `rail0` vanish, with the cable still up.
fn black_hole(host: &Host) {
    host.ip("neighbour replace 10.78.0.2 dev rail0 lladdr 02:00:00:00:00:01");
}

fn verdict(side: &mut Side, endpoint: Endpoint) -> bool {
    let mut verdict = None;
    wait(|| {
        std::thread::sleep(std::time::Duration::from_millis(1));
        verdict = side.rail().host_answers(endpoint);
        verdict.is_some()
    });
    verdict.unwrap()
}

#[test]
fn each_active_nic_is_listed_once() {
    between_hosts(|[host, _], provider| {
        host.ip("address add 10.78.9.1/24 dev rail0");
        host.ip("link set rail1 down");
        let devices = ofi::discover(provider).unwrap();
        let found: Vec<_> = (devices.iter())
            .map(|it| (&*it.nic, it.loopback, it.rdma, it.ip.unwrap().is_ipv4()))
            .collect();
        let expected = [("lo", true, false, true), ("rail0", false, false, true)];
        assert_eq!(found, expected);
    });
}

#[test]
fn a_missing_provider_is_an_error_that_names_it() {
    if installed().and_then(|_| Host::new()).is_some() {
        let Err(Error::Unavailable(text)) = ofi::discover(Some("carrier-pigeon")) else {
            panic!("the provider was found");
        };
        assert!(text.contains("carrier-pigeon") && text.contains("libfabric1"));
    }
}

#[test]
fn traffic_leaves_by_the_rails_own_nic() {
    const LEN: usize = 1 << 20;
    between_hosts(|hosts, provider| {
        for (nic, other) in [("rail0", "rail1"), ("rail1", "rail0")] {
            let [here, there] = [1, 2].map(|seed| Memory::new(&pattern(seed, LEN)));
            let [mut a, mut b] = hosts.each_ref().map(|host| side(host, provider, nic));
            let whole = a.link(&here, &mut b, &there);
            for (host, work) in hosts.iter().zip([Work::Write(whole), Work::Read(whole)]) {
                let before = [nic, other].map(|nic| host.bytes_sent(nic));
                a.run(&mut b, work).unwrap();
                assert!(host.bytes_sent(nic) - before[0] >= LEN);
                assert!(host.bytes_sent(other) - before[1] < LEN / 100);
            }
            assert!(there.get() == pattern(1, LEN));
        }
    });
}

#[test]
fn an_unreachable_peer_does_not_hold_up_the_others() {
    between_hosts(|[one, two], provider| {
        let [here, there, near] = [1, 2, 3].map(|seed| Memory::new(&pattern(seed, 4096)));
        let [mut a, mut neighbour] = [one, one].map(|host| side(host, provider, "rail0"));
        let [mut silent, mut unrouted] = ["rail0", "rail1"].map(|nic| side(two, provider, nic));
        black_hole(one);
        one.ip("link set rail1 down");
        let lost = [&mut silent, &mut unrouted].map(|peer| a.link(&here, peer, &there));
        for write in lost.iter().cycle().take(2000) {
            a.offer(Work::Write(*write));
            a.poll();
            silent.poll();
        }
        assert!(a.ended.values().all(|it| matches!(it, Err(Error::Link(_)))));

        let write = a.link(&here, &mut neighbour, &near);
        a.run(&mut neighbour, Work::Write(write)).unwrap();
        assert_eq!([near.get(), there.get()], [1, 2].map(|it| pattern(it, 4096)));
    });
}

#[test]
fn a_host_answers_while_its_process_does_not_and_until_its_cable_is_out() {
    between_hosts(|[one, two], provider| {
        let [mut a, mut b] = [one, two].map(|host| side(host, provider, "rail0"));
        let to = a.connect(&b);
        assert!((0..20).all(|_| verdict(&mut a, to)));
        a.run(&mut b, Work::Send(to, b"undisturbed", b"")).unwrap();
        a.until(&mut b, |_, b| b.received == [b"undisturbed"]);
        drop(b);
        assert!(verdict(&mut a, to));
        one.ip("link set rail0 down");
        assert_eq!(a.rail().host_answers(to), Some(false));
    });
}

#[test]
fn a_silent_host_does_not_answer() {
    if let Some([one, two]) = installed().and_then(|_| Host::pair(1)) {
        let [mut a, b] = [&one, &two].map(|host| side(host, None, "rail0"));
        let to = a.connect(&b);
        black_hole(&one);
        assert!(!verdict(&mut a, to));
        one.ip("neighbour delete 10.78.0.2 dev rail0");
        assert!(verdict(&mut a, to));
    }
}

#[test]
fn a_key_stops_working_when_its_region_is_deregistered() {
    between_hosts(|hosts, provider| {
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
    if let Some(host) = installed().and_then(|_| Host::new()) {
        let [mut a, mut b] = [None, Some("sockets")].map(|provider| side(&host, provider, "lo"));
        let refused = a.rail().connect(&b.rail().address());
        assert!(matches!(refused, Err(Error::Link(text)) if text.contains("sockets")));
    }
}

#[test]
fn a_rail_starts_no_thread_and_leaves_no_signal_handler() {
    // Threads and handlers belong to the process, so this test runs alone in a new one.
    if std::env::var_os("TEST_ALONE").is_none() {
        let name = std::thread::current().name().unwrap().to_owned();
        let mut alone = Command::new(std::env::current_exe().unwrap());
        alone.args(["--exact", &name]).env("TEST_ALONE", "1");
        let output = alone.env_remove("IPATH_NO_BACKTRACE").output().unwrap();
        let report = String::from_utf8_lossy(&output.stdout);
        return assert!(report.contains("1 passed"), "{report}");
    }
    let footprint = || {
        let status = std::fs::read_to_string("/proc/self/status").unwrap();
        let wanted = |line: &&str| line.starts_with("Threads") || line.starts_with("SigCgt");
        status.lines().filter(wanted).collect::<String>()
    };
    let before = footprint();
    if let Some(rails) = rails(None) {
        let (mut a, mut b) = crate::side::pair(&rails);
        let to = a.connect(&b);
        a.run(&mut b, Work::Send(to, b"hello", b"")).unwrap();
        assert_eq!(footprint(), before);
    }
}
