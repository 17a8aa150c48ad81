//! Commands that run on imitated RDMA NICs, as `docs/imitation.md` describes them.

use std::process::Command;
use std::sync::OnceLock;

use super::process::has_io_uring;
use super::require;

const RUN: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/imitation/run");

/// A provider, with options of `tests/imitation/run`.
#[derive(Clone, Debug)]
pub struct Imitation {
    provider: &'static str,
    options: Vec<String>,
}

impl Imitation {
    /// `verbs`, `cxi`, `psm3` or `efa`.
    pub fn of(provider: &'static str) -> Self {
        Self { provider, options: Vec::new() }
    }

    /// Adds options, as in `--write-delay 5000`.
    pub fn with(mut self, options: &str) -> Self {
        self.options.extend(options.split_whitespace().map(str::to_owned));
        self
    }

    /// The program and arguments of `command` under the imitation, or `None` if the test must skip.
    pub fn around(&self, command: &Command) -> Option<Command> {
        static BUILDS: OnceLock<bool> = OnceLock::new();
        let has_headers = || {
            let mut compiler = Command::new("cc");
            compiler.args(["-fsyntax-only", "-include", "rdma/fabric.h", "-xc", "/dev/null"]);
            compiler.output().is_ok_and(|output| output.status.success())
        };
        let works = *BUILDS.get_or_init(has_headers) && has_io_uring();
        require(works, "libfabric-dev and io_uring to imitate a NIC").then_some(())?;
        let mut imitated = Command::new(RUN);
        imitated.env_remove("FARSIDE_FABRIC").args(&self.options).arg(self.provider);
        imitated.arg(command.get_program()).args(command.get_args());
        Some(imitated)
    }
}
