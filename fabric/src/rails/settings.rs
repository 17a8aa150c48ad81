//! The two settings that steer the choice of rails: `FARSIDE_FABRIC` and `FARSIDE_NETMAP`.

use std::fmt;
use std::str::FromStr;

use super::MAX_RAILS;
use crate::{Error, Result};

/// What carries traffic between hosts.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Fabric {
    /// The better fabric of those that every rank has.
    #[default]
    Auto,
    /// libfabric, with this provider or the best one.
    Ofi(Option<String>),
    /// UCX.
    Ucx,
}

impl Fabric {
    /// Reads `FARSIDE_FABRIC`.
    pub fn from_env() -> Result<Self> {
        Ok(from_env("FARSIDE_FABRIC")?.unwrap_or_default())
    }
}

impl FromStr for Fabric {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match (text, text.strip_prefix("ofi:")) {
            ("auto", _) => Ok(Self::Auto),
            ("ofi", _) => Ok(Self::Ofi(None)),
            ("ucx", _) => Ok(Self::Ucx),
            (_, Some(provider)) if is_name(provider) => Ok(Self::Ofi(Some(provider.to_owned()))),
            _ => Err(Error::Setting(format!(
                "{text:?} is not a fabric; use auto, ofi, ofi:PROVIDER or ucx"
            ))),
        }
    }
}

impl fmt::Display for Fabric {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Auto => f.write_str("auto"),
            Self::Ofi(None) => f.write_str("ofi"),
            Self::Ofi(Some(provider)) => write!(f, "ofi:{provider}"),
            Self::Ucx => f.write_str("ucx"),
        }
    }
}

/// The user's choice of NICs, by name or index: `a,b` deals them out to a host's ranks in turn,
/// and `a+b` gives a rank both.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Netmap {
    /// At least one hand, each of at least one NIC.
    hands: Vec<Vec<String>>,
}

impl Netmap {
    /// Reads `FARSIDE_NETMAP`.
    pub fn from_env() -> Result<Option<Self>> {
        from_env("FARSIDE_NETMAP")
    }

    /// The NICs dealt to the rank with this index on its host.
    pub(super) fn hand(&self, local_index: usize) -> &[String] {
        &self.hands[local_index % self.hands.len()]
    }

    /// Every NIC that is dealt to some rank.
    pub(super) fn all(&self) -> impl Iterator<Item = &String> {
        self.hands.iter().flatten()
    }
}

impl FromStr for Netmap {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let hand = |hand: &str| hand.split('+').map(|nic| nic.trim().to_owned()).collect();
        let netmap = Self { hands: text.split(',').map(hand).collect() };
        if !netmap.all().all(|nic| is_name(nic)) {
            return Err(Error::Setting(format!(
                "{text:?} is not a netmap; give NICs by name or index, as in eth0,eth1 (one for \
                 each rank in turn) or 0+1 (both for every rank)"
            )));
        }
        match netmap.hands.iter().map(Vec::len).max() {
            Some(most) if most > MAX_RAILS => Err(Error::Setting(format!(
                "the netmap {text:?} gives a rank {most} NICs; give it at most {MAX_RAILS}"
            ))),
            _ => Ok(netmap),
        }
    }
}

impl fmt::Display for Netmap {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let hands: Vec<_> = self.hands.iter().map(|hand| hand.join("+")).collect();
        f.write_str(&hands.join(","))
    }
}

/// An empty variable counts as unset.
fn from_env<T: FromStr<Err = Error>>(name: &str) -> Result<Option<T>> {
    let value = std::env::var_os(name).filter(|value| !value.is_empty());
    let parsed = value.map(|value| value.to_string_lossy().parse()).transpose();
    parsed.map_err(|error| Error::Setting(format!("{name}: {error}")))
}

fn is_name(text: &str) -> bool {
    !text.is_empty() && !text.contains(|c: char| c.is_whitespace() || c.is_control())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn settings_print_as_they_are_written() {
        for text in ["auto", "ofi", "ofi:verbs;ofi_rxm", "ucx"] {
            assert_eq!(text.parse::<Fabric>().unwrap().to_string(), text);
        }
        let netmap: Netmap = "eth0 + 1, mlx5_0:2".parse().unwrap();
        assert_eq!(netmap.to_string(), "eth0+1,mlx5_0:2");
    }

    #[test]
    fn a_bad_setting_is_quoted_with_the_way_out() {
        for text in ["", "tcp", "ofi:", "ucx:rc", "ofi:a b"] {
            let error = text.parse::<Fabric>().unwrap_err().to_string();
            assert!(error.contains(&format!("{text:?}")) && error.contains("ofi:PROVIDER"));
        }
        for text in ["", "a,", "a++b", "a b", ","] {
            let error = text.parse::<Netmap>().unwrap_err().to_string();
            assert!(error.contains(&format!("{text:?}")) && error.contains("eth0,eth1"));
        }
        let error = ["a"; 17].join("+").parse::<Netmap>().unwrap_err();
        assert!(error.to_string().contains("17 NICs"));
    }
}
