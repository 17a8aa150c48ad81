//! Jobs on awkward networks, with no settings: which NICs carry the data, on each fabric.
//!
//! The testbed gives host H the address 10.77.R.H on `railR`. Before it starts the runtime, the rank
//! on each host changes that as the test needs.
#![allow(unsafe_code)]

use std::process::Command;

use farside::raw::{Assert, Buffer, Comm};
use farside::{Layout, Primitive};

use crate::on_both_fabrics;
use crate::support::{Job, Placement, Words, all_gather, word_at};

const WORDS: usize = 256 << 10;
/// More than greetings and acknowledgements add up to.
const DATA: u64 = 128 << 10;

on_both_fabrics!(
    an_interface_that_reaches_nobody_is_dropped,
    an_address_that_every_host_has_is_dropped,
    a_host_with_fewer_rails_gets_all_of_those,
    hosts_with_no_subnet_in_common_use_their_routes,
    a_netmap_deals_out_nics,
);

fn two_hosts(fabric: &str, rails: u32) -> Job {
    Job::on_hosts(&[1, 1]).rails(rails).setting("FARSIDE_FABRIC", fabric)
}

/// In a rank, runs a shell script in which `$H` is the number of its host.
fn prepare_host(script: &str) {
    if Job::is_running() {
        let script = format!("H=$(hostname); H=${{H#host}}\n{script}");
        assert!(Command::new("bash").args(["-ec", &script]).status().unwrap().success());
    }
}

/// A script that adds an interface whose cable leads nowhere.
fn dead_end(name: &str, address: &str) -> String {
    format!(
        "ip link add name {name} up type veth peer name nowhere
         ip link set nowhere addrgenmode none up
         ip address add {address} dev {name}
         until ip link show {name} | grep -q 'state UP'; do sleep 0.01; done"
    )
}

/// Puts to and gets from `peer` until data has left by each of `nics`, and checks that none has
/// left by another.
fn exchange(world: &Comm, peer: u32, nics: &[&str]) {
    let window = Words::allocate(world, WORDS);
    let buffer = |words: &mut [u64]| {
        Buffer::new(words.as_mut_ptr().cast(), WORDS, Layout::of(Primitive::U64))
    };
    let carriers = || {
        let all = world.runtime().stats().nics.into_iter();
        Vec::from_iter(all.filter(|(_, nic)| nic.bytes_out >= DATA).map(|(name, _)| name))
    };
    window.lock_all(Assert::default()).unwrap();
    // The first rail to answer starts alone, and the others join it.
    for round in 0..200 {
        let mut sent: Vec<_> = (round..).step_by(3).take(WORDS).collect();
        let mut fetched = vec![0; WORDS];
        // SAFETY: each buffer outlives the flush that follows.
        unsafe {
            window.put(buffer(&mut sent), word_at(peer, 0, WORDS)).unwrap();
            window.flush(peer).unwrap();
            window.get(buffer(&mut fetched), word_at(peer, 0, WORDS)).unwrap();
            window.flush(peer).unwrap();
        }
        assert!(fetched == sent);
        if !all_gather(world, u64::from(carriers().len() >= nics.len())).contains(&0) {
            break;
        }
    }
    window.unlock_all().unwrap();
    assert_eq!(carriers(), nics, "on rank {}", world.rank());
}

/// As [`exchange`], between the only ranks of two hosts, where the kernel's counters must agree.
fn exchange_over(world: &Comm, nics: &[&str]) {
    exchange(world, 1 - world.rank(), nics);
    for nic in nics {
        let sent = std::fs::read_to_string(format!("/sys/class/net/{nic}/statistics/tx_bytes"));
        assert!(
            sent.unwrap().trim().parse::<u64>().unwrap() >= DATA,
            "the kernel's count of {nic}"
        );
    }
}

fn an_interface_that_reaches_nobody_is_dropped(fabric: &str) {
    // It comes first by name, and seems to be on one network with the peer's.
    prepare_host(&dead_end("vpn", "10.99.0.$H/24"));
    two_hosts(fabric, 2).run(|world| exchange_over(world, &["rail0", "rail1"]));
}

fn an_address_that_every_host_has_is_dropped(fabric: &str) {
    prepare_host(&dead_end("br0", "172.17.0.1/16"));
    two_hosts(fabric, 1).run(|world| exchange_over(world, &["rail0"]));
}

fn a_host_with_fewer_rails_gets_all_of_those(fabric: &str) {
    prepare_host("[ $H = 1 ] || ip link set rail0 down");
    two_hosts(fabric, 3).run(|world| exchange_over(world, &["rail1", "rail2"]));
}

fn hosts_with_no_subnet_in_common_use_their_routes(fabric: &str) {
    prepare_host(&format!(
        "ip address flush dev rail0
         ip address add 10.77.0.$H/32 dev rail0
         ip route add default dev rail0
         {}",
        dead_end("br0", "172.17.0.1/16")
    ));
    two_hosts(fabric, 1).run(|world| exchange_over(world, &["rail0"]));
}

fn a_netmap_deals_out_nics(fabric: &str) {
    let job = Job::on_hosts(&[2, 3]).rails(4).setting("FARSIDE_FABRIC", fabric);
    job.setting("FARSIDE_NETMAP", "rail3,0+rail1").run(|world| {
        // Ranks 0, 2 and 4 have `rail3`. Rank 4 only takes part in the collective calls.
        let (peer, nics): (_, &[_]) = match world.rank() {
            0 => (2, &["rail3"]),
            2 => (0, &["rail3"]),
            1 => (3, &["rail0", "rail1"]),
            3 => (1, &["rail0", "rail1"]),
            _ => (4, &[]),
        };
        exchange(world, peer, nics);
    });
}

/// Host 1 has three NICs on the one network, and host 2 has two, each with its own routes.
#[test]
fn rails_that_form_one_network_are_all_used() {
    prepare_host(
        "ip address flush dev rail0
         ip link set rail0 arp off
         echo 1 >/proc/sys/net/ipv4/conf/all/arp_ignore
         echo 2 >/proc/sys/net/ipv4/conf/all/arp_announce
         for n in $(seq $((4 - H))); do
           ip link add link rail0 name port$n up type macvlan mode bridge
           ip address add 10.77.0.$H$n/24 dev port$n
           ip route add 10.77.0.0/24 dev port$n table $n
           ip rule add from 10.77.0.$H$n table $n
         done",
    );
    two_hosts("ofi", 1).run(|world| {
        exchange_over(world, &["port1", "port2", "port3"][..3 - world.rank() as usize]);
    });
}

#[test]
fn a_host_without_libfabric_does_not_move_the_job_to_ucx_over_tcp() {
    if let Some(output) = without_libfabric_on_one_host("auto").output(|_| {}) {
        let error = String::from_utf8(output.stderr).unwrap();
        assert!(!output.status.success());
        assert!(error.contains("libfabric1") && error.contains("FARSIDE_FABRIC=ucx"), "{error}");
    }
}

#[test]
fn ucx_over_tcp_serves_a_job_that_asks_for_it() {
    without_libfabric_on_one_host("ucx").run(|world| {
        exchange_over(world, &["rail0"]);
        assert!(has_loaded("libucp"));
    });
}

#[test]
fn by_default_no_port_is_ucxs() {
    two_hosts("auto", 2).run(|world| {
        exchange_over(world, &["rail0", "rail1"]);
        assert!(has_loaded("libfabric") && !has_loaded("libuct"));
    });
}

fn without_libfabric_on_one_host(fabric: &str) -> Job {
    prepare_host("[ $H = 1 ] || echo broken >/dev/shm/libfabric.so.1");
    let folders = format!("/dev/shm:{}", std::env::var("LD_LIBRARY_PATH").unwrap_or_default());
    two_hosts(fabric, 1).setting("LD_LIBRARY_PATH", folders)
}

fn has_loaded(library: &str) -> bool {
    std::fs::read_to_string("/proc/self/maps").unwrap().contains(library)
}

/// What `farside bench` says as it fails on two hosts with this variable set.
fn failure(name: &str, value: impl AsRef<std::ffi::OsStr>) -> Option<String> {
    let mut bench = Placement { hosts: vec![1, 1], rails: 2 }.command("bench")?;
    let output = bench.arg("--quick").env(name, value).output().unwrap();
    assert!(!output.status.success());
    Some(String::from_utf8(output.stderr).unwrap())
}

#[test]
fn an_unknown_nic_ends_the_job_with_a_list_of_the_others() {
    if let Some(error) = failure("FARSIDE_NETMAP", "rail7") {
        assert!(error.contains("\"rail7\"") && error.contains("rail0 (0), rail1 (1)"), "{error}");
    }
}

#[test]
fn without_a_library_a_job_says_what_to_install_and_info_still_works() {
    let folder = tempfile::tempdir().unwrap();
    for library in ["libfabric.so.1", "libucp.so.0"] {
        std::fs::write(folder.path().join(library), "broken").unwrap();
    }
    let mut info = Command::new(env!("CARGO_BIN_EXE_farside"));
    let info = info.arg("info").env("LD_LIBRARY_PATH", folder.path()).output().unwrap();
    assert!(info.status.success());
    let info = String::from_utf8(info.stdout).ok();
    for text in [info, failure("LD_LIBRARY_PATH", folder.path())].into_iter().flatten() {
        assert!(text.contains("libfabric1") && text.contains("libucx0"), "{text}");
    }
}
