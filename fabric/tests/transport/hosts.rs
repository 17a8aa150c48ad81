//! Network namespaces for the calling thread, so that no test packet can leave the machine.
#![allow(unsafe_code)]

use std::fs::File;
use std::os::fd::AsRawFd;
use std::process::Command;
use std::sync::Arc;

use crate::skip;

#[derive(Clone)]
pub struct Host(Arc<File>);

impl Host {
    /// Moves this thread into a new host that has only a loopback interface. It takes root.
    pub fn new() -> Option<Self> {
        // SAFETY: this changes only the calling thread's view of the network.
        if unsafe { libc::unshare(libc::CLONE_NEWNET) } != 0 {
            return skip("network namespaces need root");
        }
        let host = Self(Arc::new(File::open("/proc/thread-self/ns/net").unwrap()));
        host.ip("link set lo up");
        Some(host)
    }

    /// Two hosts, 1 and 2, joined by `rails` cables. Host H has 10.78.R.H on its NIC `railR`.
    pub fn pair(rails: usize) -> Option<[Self; 2]> {
        let hosts = [Self::new()?, Self::new()?];
        let (process, file) = (std::process::id(), hosts[1].0.as_raw_fd());
        for rail in 0..rails {
            let far_end = format!("name rail{rail} netns /proc/{process}/fd/{file}");
            hosts[0].ip(&format!("link add rail{rail} type veth peer {far_end}"));
            for (host, number) in hosts.iter().zip(1..) {
                host.ip(&format!("address add 10.78.{rail}.{number}/24 dev rail{rail}"));
                host.ip(&format!("link set rail{rail} up"));
            }
            for host in &hosts {
                let show = format!("link show rail{rail}");
                crate::side::wait(|| host.ip(&show).contains("state UP"));
            }
        }
        Some(hosts)
    }

    pub fn enter(&self) {
        // SAFETY: as in `new`.
        let status = unsafe { libc::setns(self.0.as_raw_fd(), libc::CLONE_NEWNET) };
        assert_eq!(status, 0);
    }

    /// Makes this thread's `/sys` describe this host. UCX looks for NICs there.
    pub fn mount_sysfs(&self) {
        self.enter();
        // SAFETY: this changes only the calling thread's view of the file systems.
        assert_eq!(unsafe { libc::unshare(libc::CLONE_NEWNS) }, 0);
        for arguments in ["--make-rprivate /", "-t sysfs sysfs /sys"] {
            // Mounting fails harmlessly if this host's sysfs is on top already.
            let mounted = Command::new("mount").args(arguments.split(' ')).output().unwrap();
            assert!(mounted.status.success() || arguments.contains("sysfs"), "{mounted:?}");
        }
    }

    pub fn ip(&self, arguments: &str) -> String {
        self.enter();
        let output = Command::new("ip").args(arguments.split(' ')).output();
        let output = output.expect("iproute2 is installed");
        assert!(output.status.success(), "ip {arguments}: {output:?}");
        String::from_utf8(output.stdout).unwrap()
    }

    /// The kernel's count of the bytes that have left by `nic`.
    pub fn bytes_sent(&self, nic: &str) -> usize {
        self.enter();
        let table = std::fs::read_to_string("/proc/thread-self/net/dev").unwrap();
        let (_, row) = table.split_once(&format!("{nic}:")).unwrap();
        row.split_whitespace().nth(8).unwrap().parse().unwrap()
    }
}
