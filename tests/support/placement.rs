//! Command lines that start ranks on this host, or on private hosts made of namespaces.

use std::collections::BTreeMap;
use std::process::{Command, Stdio};
use std::sync::{Mutex, OnceLock};

use super::require;

const FARSIDE: &str = env!("CARGO_BIN_EXE_farside");
const WITH_HOSTS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/testbed/with-hosts");
const RSH: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/testbed/rsh");

/// Where the ranks of a real job run.
#[derive(Clone, Debug)]
pub struct Placement {
    /// The number of ranks on each host. A job with one host runs on this machine as it is.
    pub hosts: Vec<u32>,
    /// The number of networks that join the hosts.
    pub rails: u32,
}

impl Placement {
    /// `farside SUBCOMMAND` with the options that place the ranks, or `None` if the test must skip.
    pub fn command(&self, subcommand: &str) -> Option<Command> {
        let ranks = self.hosts.iter().sum::<u32>().to_string();
        let options = [subcommand, "-n", &ranks, "--bind-to", "none"];
        if self.hosts.len() == 1 {
            let mut command = Command::new(FARSIDE);
            command.args(options);
            return Some(command);
        }
        if !require(testbed_works(), "root, iproute2 and util-linux to make hosts") {
            return None;
        }
        let hosts: Vec<_> =
            (1..).zip(&self.hosts).map(|(host, ranks)| format!("host{host}:{ranks}")).collect();
        let mut command = Command::new(WITH_HOSTS);
        command
            .args(["--hosts", &hosts.len().to_string()])
            .args(["--rails", &self.rails.to_string()])
            .args(["--", FARSIDE])
            .args(options)
            .args(["--rsh", RSH, "--hosts", &hosts.join(",")]);
        Some(command)
    }
}

fn testbed_works() -> bool {
    static WORKS: OnceLock<bool> = OnceLock::new();
    *WORKS.get_or_init(|| {
        let mut probe = Command::new(WITH_HOSTS);
        probe.args(["--", "true"]).stderr(Stdio::null());
        probe.status().is_ok_and(|status| status.success())
    })
}

/// Whether this value of `FARSIDE_FABRIC` finds its library and provider on the testbed.
pub(super) fn has_fabric(fabric: &str) -> bool {
    static FOUND: Mutex<BTreeMap<String, bool>> = Mutex::new(BTreeMap::new());
    *FOUND.lock().unwrap().entry(fabric.into()).or_insert_with(|| {
        let mut info = Command::new(WITH_HOSTS);
        info.args(["--", FARSIDE, "info"]).env("FARSIDE_FABRIC", fabric);
        !String::from_utf8_lossy(&info.output().unwrap().stdout).contains("would fail")
    })
}
