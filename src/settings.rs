//! The `FARSIDE_` environment variables.

use std::fmt::Display;
use std::str::FromStr;
use std::time::Duration;

use farside_fabric::rails::{Fabric, Netmap};

use crate::Result;
use crate::error::error;

/// The lowest limit on messages that still fits every record of the wire format.
pub(crate) const MIN_MSG_SIZE: usize = 256;

/// Whether the rails are asked for RDMA on device memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum GpuRdma {
    /// If the program has loaded a GPU's driver when it joins the job.
    #[default]
    Auto,
    /// Always, so a driver is loaded then.
    On,
    /// Never.
    Off,
}

/// What the user has set. The default is what an empty environment gives.
#[derive(Clone, Debug)]
pub struct Settings {
    /// What carries traffic between hosts.
    pub fabric: Fabric,
    /// The NICs to use in place of the closest.
    pub netmap: Option<Netmap>,
    /// A limit on every message, on top of the rails' own.
    pub max_msg_size: Option<usize>,
    /// Bytes per block from which a type is dense. It also turns batching off.
    pub density_threshold: Option<usize>,
    /// Whether device memory goes by RDMA.
    pub gpu_rdma: GpuRdma,
    /// The most registrations that are kept for later transfers.
    pub registration_cache: usize,
    /// How long a peer's host may be out of reach before waits fail.
    pub peer_timeout: Duration,
    /// The longest for which a lane may be silent, while another answers, before it is taken out.
    pub rail_timeout: Duration,
    /// A filter for log lines.
    pub log: Option<tracing_subscriber::filter::Targets>,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            fabric: Fabric::default(),
            netmap: None,
            max_msg_size: None,
            density_threshold: None,
            gpu_rdma: GpuRdma::default(),
            registration_cache: 1024,
            peer_timeout: Duration::from_secs(30),
            rail_timeout: Duration::from_secs(3),
            log: None,
        }
    }
}

impl Settings {
    /// Reads this process's environment. Also returns the `FARSIDE_` names that mean nothing.
    pub fn from_environment() -> Result<(Self, Vec<String>)> {
        let text = |text: std::ffi::OsString| text.to_string_lossy().into_owned();
        Self::parse(std::env::vars_os().map(|(name, value)| (text(name), text(value))))
    }

    fn parse(variables: impl Iterator<Item = (String, String)>) -> Result<(Self, Vec<String>)> {
        let (mut settings, mut unknown) = (Self::default(), Vec::new());
        for (name, value) in variables {
            let Some(key) = name.strip_prefix("FARSIDE_") else { continue };
            if value.is_empty() || key.starts_with("JOB_") || key.starts_with("TEST_") {
                continue;
            }
            match settings.set(key, value.trim()) {
                Ok(true) => {}
                Ok(false) => unknown.push(name),
                Err(cause) => return Err(error!(Other, "{name}={value} is not valid: {cause}")),
            }
        }
        Ok((settings, unknown))
    }

    fn set(&mut self, key: &str, value: &str) -> Result<bool, String> {
        match key {
            "FABRIC" => self.fabric = parsed(value)?,
            "NETMAP" => self.netmap = Some(parsed(value)?),
            "MAX_MSG_SIZE" => self.max_msg_size = Some(at_least(MIN_MSG_SIZE, value)?),
            "DENSITY_THRESHOLD" => self.density_threshold = Some(at_least(1, value)?),
            "GPU_RDMA" => {
                self.gpu_rdma = match value {
                    "auto" => GpuRdma::Auto,
                    "on" => GpuRdma::On,
                    "off" => GpuRdma::Off,
                    _ => return Err("give auto, on or off".into()),
                }
            }
            "REGISTRATION_CACHE" => self.registration_cache = at_least(0, value)?,
            "PEER_TIMEOUT" => self.peer_timeout = seconds(value)?,
            "RAIL_TIMEOUT" => self.rail_timeout = seconds(value)?,
            "LOG" => self.log = Some(parsed(value)?),
            _ => return Ok(false),
        }
        Ok(true)
    }
}

fn parsed<T: FromStr<Err: Display>>(value: &str) -> Result<T, String> {
    value.parse().map_err(|cause: T::Err| cause.to_string())
}

/// Parses a whole number that has a lower limit.
pub(crate) fn at_least(least: usize, value: &str) -> Result<usize, String> {
    let number = value.parse().ok().filter(|&number| number >= least);
    number.ok_or_else(|| format!("give a whole number, {least} or more"))
}

fn seconds(value: &str) -> Result<Duration, String> {
    let seconds = value.parse().ok().filter(|&seconds: &f64| seconds > 0.0 && seconds <= 1e9);
    seconds.map(Duration::from_secs_f64).ok_or_else(|| "give a number of seconds above 0".into())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(name: &str, value: &str) -> Result<(Settings, Vec<String>)> {
        Settings::parse([(name.to_owned(), value.to_owned())].into_iter())
    }

    #[test]
    fn a_bad_value_names_its_setting() {
        for (name, value) in [
            ("FARSIDE_FABRIC", "pigeon"),
            ("FARSIDE_MAX_MSG_SIZE", "255"),
            ("FARSIDE_DENSITY_THRESHOLD", "-1"),
            ("FARSIDE_GPU_RDMA", "yes"),
            ("FARSIDE_REGISTRATION_CACHE", "off"),
            ("FARSIDE_PEER_TIMEOUT", "nan"),
            ("FARSIDE_LOG", "farside=loud"),
        ] {
            let message = parse(name, value).unwrap_err().to_string();
            assert!(message.starts_with(&format!("{name}={value} ")), "{message}");
        }
    }

    #[test]
    fn only_unknown_farside_names_are_reported() {
        assert_eq!(parse("FARSIDE_FABRICK", "ofi").unwrap().1, ["FARSIDE_FABRICK"]);
        assert!(parse("FARSIDE_JOB_HOST", "a").unwrap().1.is_empty());
        assert!(parse("PATH", "/bin").unwrap().1.is_empty());
        assert_eq!(parse("FARSIDE_MAX_MSG_SIZE", "256").unwrap().0.max_msg_size, Some(256));
    }
}
