//! libfabric's rails on imitated RDMA NICs. Each test runs again in a process of its own, under
//! `tests/imitation/run`.
#![allow(unsafe_code)]

use std::ffi::{c_long, c_void};
use std::mem::MaybeUninit;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::Duration;

use farside_fabric::transport::*;
use rustix::event::{PollFd, PollFlags};

use crate::hosts::Host;
use crate::network::{installed, rails};
use crate::side::{Memory, Side, Work, pair, part, pattern, wait};

const FOLDER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/imitation");

/// Runs the tests that match `filter` on a NIC, which is given as options and a provider.
fn run_on(nic: &str, filter: &str, variables: &[(&str, &str)]) {
    let Some([host, _far_end]) = installed("ofi").and_then(|()| Host::pair(1)) else { return };
    host.mount_sysfs();
    let mut command = Command::new(format!("{FOLDER}/run"));
    command.args(nic.split(' ')).arg(format!("{FOLDER}/with-rdma-device"));
    command.arg(std::env::current_exe().unwrap()).args([filter, "--test-threads", "1"]);
    // A child that kept the sockets of other tests' rails would keep those answering after they close.
    let disinherit = || {
        // SAFETY: the call only sets a flag on each descriptor.
        unsafe { libc::syscall(libc::SYS_close_range, 3, u32::MAX, libc::CLOSE_RANGE_CLOEXEC) };
        Ok(())
    };
    // SAFETY: that is one system call, which may follow a fork.
    unsafe { command.pre_exec(disinherit) };
    let output = command.env("TEST_NIC", "rail0").envs(variables.iter().copied()).output().unwrap();
    let [said, errors] = [&output.stdout, &output.stderr].map(|it| String::from_utf8_lossy(it));
    assert!(output.status.success() && !said.contains("ok. 0 passed"), "on {nic}: {said}{errors}");
}

/// Two rails if this test runs under the imitation. If not, it is run there, on each of the `nics`.
fn imitated(nics: &[&str], variables: &[(&str, &str)]) -> Option<(Side, Side)> {
    if let Ok(provider) = std::env::var("IMITATION_PROVIDER") {
        return Some(pair(&rails(&format!("ofi:{provider}"))?));
    }
    nics.iter().for_each(|nic| run_on(nic, std::thread::current().name().unwrap(), variables));
    None
}

/// The start of `Counts` in `tests/imitation/nic/counts.h`, and room for the rest.
#[repr(C)]
struct Counts {
    pins: c_long,
    _pinned_bytes: c_long,
    rdma: c_long,
    _others: MaybeUninit<[c_long; 64]>,
}

fn counts() -> Counts {
    // SAFETY: the imitation's function has this type, but for the length of a result that it stores in memory.
    unsafe {
        let function = libc::dlsym(libc::RTLD_DEFAULT, c"imitation_counts".as_ptr());
        std::mem::transmute::<*mut c_void, Option<extern "C" fn() -> Counts>>(function).unwrap()()
    }
}

#[test]
fn each_provider_keeps_the_contract() {
    for nic in ["--write-delay 1000000 verbs", "cxi", "psm3", "efa"] {
        run_on(nic, "ofi_default", &[]);
    }
}

#[test]
fn one_read_follows_a_burst_of_writes_without_waiting_for_them() {
    let [source, target] = [1, 2].map(|seed| Memory::new(&pattern(seed, 4096)));
    let Some((mut a, mut b)) = imitated(&["--latency 50000 verbs"], &[]) else { return };
    let whole = a.link(&source, &mut b, &target);
    a.run(&mut b, Work::Read(part(whole, 0, 1))).unwrap();
    let before = counts().rdma;
    (0..512).for_each(|word| _ = a.offer(Work::Write(part(whole, 8 * word, 8))).unwrap());
    assert!(a.rail().poll().unwrap().is_none());
    assert_eq!(counts().rdma - before, 513);
    a.until(&mut b, |a, _| a.is_idle());
    assert!(a.all_succeeded() && target.get() == source.get());
    assert_eq!(counts().rdma - before, 513);
}

#[test]
fn a_refused_injection_leaves_no_trace() {
    let [source, target] = [1, 2].map(|seed| Memory::new(&pattern(seed, 8 << 12)));
    let nics = ["--refuse-every 3 --write-delay 1000000 verbs", "--refuse-every 3 cxi"];
    let Some((mut a, mut b)) = imitated(&nics, &[]) else { return };
    let whole = a.link(&source, &mut b, &target);
    for word in 0..1 << 12 {
        a.post(&mut b, Work::Write(part(whole, 8 * word, 8)));
    }
    a.until(&mut b, |a, _| a.is_idle());
    assert!(a.all_succeeded() && target.get() == source.get());
}

#[test]
fn messages_pin_nothing_and_the_users_cache_settings_do_not_count() {
    let unsound = [("FI_MR_CACHE_MONITOR", "memhooks"), ("FI_MR_CACHE_MAX_COUNT", "4096")];
    let Some((mut a, mut b)) = imitated(&["cxi", "verbs"], &unsound) else { return };
    let settings = unsound.map(|(name, _)| std::env::var(name).unwrap());
    match &*a.rail().info().provider {
        "ofi:cxi" => assert_eq!(settings, ["userfaultfd", "1"]),
        _ => assert_eq!(settings, ["disabled", "0"]),
    }
    let (to, message, before) = (a.connect(&b), pattern(1, a.limits().max_send), counts().pins);
    (0..500).for_each(|_| _ = a.post(&mut b, Work::Send(to, &message, b"")));
    a.until(&mut b, |a, b| a.is_idle() && b.received.len() == 500);
    assert_eq!(counts().pins, before);
}

fn is_readable(side: &mut Side) -> bool {
    let descriptor = side.rail().descriptor().unwrap();
    let mut watched = [PollFd::new(&descriptor, PollFlags::IN)];
    rustix::event::poll(&mut watched, Some(&Default::default())).unwrap() > 0
}

#[test]
fn a_rail_without_a_descriptor_rests_until_it_is_rung() {
    let [source, target] = [1, 2].map(|seed| Memory::new(&pattern(seed, 8)));
    let Some((mut a, mut b)) = imitated(&["psm3", "efa"], &[]) else { return };
    let whole = a.link(&source, &mut b, &target);
    a.run(&mut b, Work::Read(whole)).unwrap();
    for work in [Work::Send(whole.endpoint, b"wake up", b""), Work::Write(whole), Work::Read(whole)]
    {
        wait(|| {
            [&mut a, &mut b].into_iter().for_each(Side::poll);
            let is_armed = [a.rail().arm(), b.rail().arm()] == [Armed::Sleep; 2];
            std::thread::sleep(Duration::from_millis(2));
            is_armed && !is_readable(&mut b)
        });
        a.offer(work).unwrap();
        assert_eq!(a.rail().arm(), Armed::Sleep);
        assert!(is_readable(&mut b));
        a.until(&mut b, |a, _| a.is_idle());
    }
}
