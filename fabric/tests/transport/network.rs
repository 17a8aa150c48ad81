//! Real fabrics between hosts: which NIC carries the traffic, and what happens when none can.

use std::process::Command;

use farside_fabric::rails::{Device, devices};
use farside_fabric::topology::Kind;
use farside_fabric::transport::*;
use farside_fabric::{Error, ofi, ucx};

use crate::hosts::Host;
use crate::side::{Memory, Rails, Side, Work, pair, pattern, wait};
use crate::skip;

const FABRICS: [&str; 4] = ["ofi", "ofi:tcp;ofi_rxm", "ofi:sockets", "ucx"];

fn device(fabric: &str, nic: &str) -> Device {
    let mut devices = devices(&fabric.parse().unwrap(), true).unwrap().into_iter();
    devices.find(|device| device.nic.name == nic).unwrap_or_else(|| panic!("{fabric} lacks {nic}"))
}

pub fn installed(fabric: &str) -> Option<()> {
    let version = if fabric == "ucx" { ucx::version().map(drop) } else { ofi::version().map(drop) };
    version.map_or_else(skip, Some)
}

pub fn rails(fabric: &str) -> Option<Rails> {
    installed(fabric)?;
    let nic = match std::env::var("TEST_NIC") {
        Ok(nic) => nic,
        Err(_) => Host::new().map(|_| "lo".into())?,
    };
    let device = device(fabric, &nic);
    Some(Box::new(move || device.open(false).unwrap()))
}

pub fn side(host: &Host, fabric: &str, nic: &str) -> Side {
    host.mount_sysfs();
    Side::on(host, || device(fabric, nic).open(false).unwrap())
}

/// Runs `test` for each fabric, on two new hosts with two cables between them.
pub fn between_hosts(fabrics: &[&str], test: impl Fn(&[Host; 2], &str)) {
    for fabric in fabrics {
        if let Some(hosts) = installed(fabric).and_then(|()| Host::pair(2)) {
            eprintln!("on {fabric}");
            test(&hosts, fabric);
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
    verdict.unwrap().is_ok()
}

#[test]
fn traffic_leaves_by_the_rails_own_nic() {
    const LEN: usize = 1 << 20;
    between_hosts(&FABRICS, |hosts, fabric| {
        for (nic, other) in [("rail0", "rail1"), ("rail1", "rail0")] {
            let [here, there] = [1, 2].map(|seed| Memory::new(&pattern(seed, LEN)));
            let [mut a, mut b] = hosts.each_ref().map(|host| side(host, fabric, nic));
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
    between_hosts(&FABRICS, |[one, two], fabric| {
        let [here, there, near] = [1, 2, 3].map(|seed| Memory::new(&pattern(seed, 4096)));
        let [mut a, mut neighbour] = [one, one].map(|host| side(host, fabric, "rail0"));
        let [mut silent, mut unrouted] = ["rail0", "rail1"].map(|nic| side(two, fabric, nic));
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
    between_hosts(&FABRICS, |[one, two], fabric| {
        let [mut a, mut b] = [one, two].map(|host| side(host, fabric, "rail0"));
        let to = a.connect(&b);
        assert!((0..20).all(|_| verdict(&mut a, to)));
        // A probe that was given up leaves no answer behind for the next.
        for _ in 0..3 {
            assert_eq!(a.rail().host_answers(to), None);
            std::thread::sleep(std::time::Duration::from_millis(5));
            a.rail().end_probe(to);
        }
        a.run(&mut b, Work::Send(to, b"undisturbed", b"")).unwrap();
        a.until(&mut b, |_, b| b.received == [b"undisturbed"]);
        drop(b);
        assert!(!verdict(&mut a, to), "a host that refuses the provider's port is of no use");
        one.ip("link set rail0 down");
        assert_eq!(a.rail().host_answers(to), Some(Err(Error::Link("rail0 is down".into()))));
    });
}

/// Either end may have opened the connection, and both hold work that the other has not seen.
#[test]
fn severing_frees_all_work_lets_none_of_it_land_and_leaves_the_way_open() {
    const LEN: usize = 256 << 10;
    between_hosts(&["ofi", "ofi:tcp;ofi_rxm", "ucx"], |hosts, fabric| {
        let [here, there] = [1, 2].map(|seed| Memory::new(&pattern(seed, LEN)));
        let message = pattern(3, 16 << 10);
        for origin_connects in [true, false] {
            let [mut a, mut b] = hosts.each_ref().map(|host| side(host, fabric, "rail0"));
            let (write, back) = (a.link(&here, &mut b, &there), b.connect(&a));
            let hello = |to| Work::Send(to, b"hello", b"");
            if !origin_connects {
                b.run(&mut a, hello(back)).unwrap();
            }
            a.run(&mut b, hello(write.endpoint)).unwrap();
            a.until(&mut b, |_, b| b.received.len() == 1);

            // The first part lies in the target's socket, and the rest in the origin's or before it.
            let work = if fabric == "ucx" {
                Work::Send(write.endpoint, &message, &message)
            } else {
                Work::Write(write)
            };
            a.offer(work).unwrap();
            black_hole(&hosts[0]);
            (0..1000).for_each(|_| _ = a.offer(work));
            assert!(!a.is_idle());
            let [ours, theirs] =
                [a.rail().sever(write.endpoint), b.rail().sever(back)].map(Option::unwrap);
            b.until(&mut a, |b, _| b.rail().shut_out(back, ours));
            a.until(&mut b, |a, _| a.rail().shut_out(write.endpoint, theirs) && a.is_idle());

            there.set(&pattern(2, LEN));
            hosts[0].ip("neighbour delete 10.78.0.2 dev rail0");
            a.until(&mut b, |a, b| {
                a.offer(Work::Send(write.endpoint, b"again", b""));
                b.received.iter().any(|message| message == b"again")
            });
            assert!(there.get() == pattern(2, LEN), "a write has landed late");
        }
    });
}

#[test]
fn a_silent_host_does_not_answer() {
    between_hosts(&["ofi", "ucx"], |[one, two], fabric| {
        let [mut a, b] = [one, two].map(|host| side(host, fabric, "rail0"));
        let to = a.connect(&b);
        black_hole(one);
        assert!(!verdict(&mut a, to));
        one.ip("neighbour delete 10.78.0.2 dev rail0");
        assert!(verdict(&mut a, to));
    });
}

#[test]
fn each_active_nic_is_listed_once() {
    between_hosts(&FABRICS, |[host, _], fabric| {
        host.ip("address add 10.78.9.1/24 dev rail0");
        host.ip("link set rail1 down");
        host.mount_sysfs();
        let devices = devices(&fabric.parse().unwrap(), true).unwrap();
        let found: Vec<_> =
            devices.iter().map(|it| (&*it.nic.name, it.nic.kind, &*it.nic.subnet)).collect();
        let lo = ("lo", Kind::Loopback, "127.0.0.0/8");
        assert_eq!(found, [("rail0", Kind::Virtual, "10.78.0.0/24"), lo]);
    });
}

#[test]
fn rails_of_different_fabrics_refuse_each_other() {
    if let (Some(ofi), Some(ucx)) = (rails("ofi"), rails("ucx")) {
        let (mut a, mut b) = (ofi(), ucx());
        assert!(a.connect(&b.address()).is_err() && b.connect(&a.address()).is_err());
    }
}

#[test]
fn a_rail_prints_nothing_and_leaves_no_signal_handler_or_needless_thread() {
    // Threads and handlers belong to the process, so this test runs alone in a new one.
    let Ok(fabric) = std::env::var("TEST_ALONE") else {
        for fabric in ["ofi", "ucx"].into_iter().filter(|fabric| installed(fabric).is_some()) {
            let name = std::thread::current().name().unwrap().to_owned();
            let mut alone = Command::new(std::env::current_exe().unwrap());
            // This process has already set the variables that keep the libraries quiet.
            let kept = ["PATH", "LD_LIBRARY_PATH", "CI", "TEST_NIC"];
            alone.env_clear().envs(std::env::vars().filter(|(name, _)| kept.contains(&&**name)));
            let output = alone.args(["--exact", &name]).env("TEST_ALONE", fabric).output().unwrap();
            let report =
                String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
            assert!(report.contains("1 passed"), "{report}");
            assert!(!report.contains("UCX") && !report.contains("libfabric"), "{report}");
        }
        return;
    };
    // The C library takes a signal of its own when the first thread starts.
    std::thread::spawn(|| ()).join().unwrap();
    let status = |field: &str| {
        let status = std::fs::read_to_string("/proc/self/status").unwrap();
        let line = status.lines().find_map(|line| line.strip_prefix(field)).unwrap();
        u64::from_str_radix(line.trim(), 16).unwrap()
    };
    let (threads, handlers) = (status("Threads:"), status("SigCgt:"));
    if let Some(rails) = rails(&fabric) {
        let (mut a, mut b) = pair(&rails);
        let to = a.connect(&b);
        a.run(&mut b, Work::Send(to, b"hello", b"")).unwrap();
        drop(b);
        wait(|| {
            a.poll();
            a.offer(Work::Send(to, b"anyone?", b"")).is_none()
                || a.ended.values().any(Result::is_err)
        });
        assert_eq!(status("SigCgt:"), handlers);
        // UCX accepts connections on one thread of its own.
        assert!(status("Threads:") <= threads + u64::from(fabric == "ucx"));
    }
}

#[test]
fn no_connection_is_left_with_bbr() {
    between_hosts(&FABRICS, |hosts, fabric| {
        for host in hosts {
            host.enter();
            if std::fs::write("/proc/sys/net/ipv4/tcp_congestion_control", "bbr").is_err() {
                return skip("this kernel does not offer BBR").unwrap_or(());
            }
        }
        let [mut a, mut b] = hosts.each_ref().map(|host| side(host, fabric, "rail0"));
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
