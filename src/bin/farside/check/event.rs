//! What ranks tell their monitor: one line of JSON for each event, on standard output.

use std::collections::BTreeMap;
use std::io::{self, Write};

use serde::{Deserialize, Serialize};

use super::site::Site;

/// Events are about the first item that has not ended.
#[derive(Serialize, Deserialize)]
pub enum Event {
    /// Every rank has joined the job.
    Joined,
    Hosts {
        ranks: u32,
        hosts: Vec<Site>,
    },
    /// A step begins.
    Step(String),
    Found(Vec<Finding>),
    /// The item has run to its end, or cannot run for this reason.
    Ended {
        skipped: Option<String>,
    },
    /// A rank is about to exit, for this reason.
    GaveUp(String),
}

impl Event {
    /// With no monitor to read it, nothing is left to be done about an error.
    pub fn emit(&self) {
        let line = serde_json::to_string(self).expect("its keys are strings");
        // A network library may have left a line unfinished.
        let _ = io::stdout().write_all(format!("\n{line}\n").as_bytes());
    }
}

/// What a step has shown. Its fields are a public interface: see docs/check.md.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Finding {
    pub step: String,
    /// The origin's and the target's, if it is about a pair of ranks.
    pub hosts: Vec<String>,
    pub fault: bool,
    pub text: String,
    pub figures: BTreeMap<String, f64>,
    /// Of the pairs in one step, the one with the least is shown.
    pub merit: f64,
}

impl Finding {
    pub fn new(text: String) -> Self {
        Self { text, ..Self::default() }
    }

    pub fn fault(text: String) -> Self {
        Self { fault: true, ..Self::new(text) }
    }

    pub fn figure(mut self, name: &str, value: f64) -> Self {
        self.figures.insert(name.into(), value);
        self
    }

    /// Makes it a fault, with this reason, if it `is_fault`.
    pub fn fails_if(mut self, is_fault: bool, reason: &str) -> Self {
        if is_fault {
            (self.fault, self.text) = (true, format!("{}: {reason}", self.text));
        }
        self
    }
}
