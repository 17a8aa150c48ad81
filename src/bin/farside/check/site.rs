//! What a host has, as the first of its ranks finds it.

use std::collections::BTreeMap;
use std::env;

use anyhow::Result;
use farside::Stats;
use farside::raw::{Runtime, Settings, describe_cache};
use farside_fabric::rails::{self, Fabric};
use farside_fabric::topology::Kind;
use farside_fabric::transport::RailInfo;
use farside_fabric::{monitor, ofi, ucx};
use rustix::process::{Resource, getrlimit};
use serde::{Deserialize, Serialize};

use super::event::Finding;
use crate::table;

/// The bytes that a rail may carry with no data among them.
const GREETINGS: u64 = 64 << 10;

/// Its fields are a public interface: see docs/check.md.
#[derive(Clone, Serialize, Deserialize)]
pub struct Site {
    pub host: String,
    pub ranks: usize,
    pub kernel: String,
    pub locked_memory_limit: Option<u64>,
    pub settings: BTreeMap<String, String>,
    pub rails: Vec<Rail>,
    pub caches_registrations: bool,
    pub registration_cache: String,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Rail {
    pub nic: String,
    pub provider: String,
    pub library: String,
    pub rdma: bool,
    pub spare: bool,
    pub megabits_per_second: Option<u64>,
}

/// The variables that tune Farside and the libraries, before Farside has added its defaults.
pub fn settings() -> BTreeMap<String, String> {
    let tunes = |name: &str| ["FARSIDE_", "FI_", "UCX_"].iter().any(|it| name.starts_with(it));
    let is_private = |name: &str| ["_JOB_", "TOKEN", "KEY"].iter().any(|it| name.contains(it));
    let text = |text: std::ffi::OsString| text.display().to_string();
    let all = env::vars_os().map(|(name, value)| (text(name), text(value)));
    all.filter(|(name, _)| tunes(name) && !is_private(name)).collect()
}

impl Site {
    pub fn of(runtime: &Runtime, settings: BTreeMap<String, String>) -> Result<Self> {
        let (parsed, _) = Settings::from_environment()?;
        Ok(Self {
            host: env::var("FARSIDE_JOB_HOST").unwrap_or_else(|_| runtime.host().into()),
            ranks: runtime.neighbours().len(),
            kernel: rustix::system::uname().release().to_string_lossy().into_owned(),
            locked_memory_limit: getrlimit(Resource::Memlock).current,
            settings,
            rails: runtime.rails().into_iter().map(Rail::of).collect(),
            caches_registrations: parsed.registration_cache > 0 && monitor::availability().is_ok(),
            registration_cache: describe_cache(&parsed),
        })
    }

    /// A fault, if spare rails have carried much of what this rank sent between two counts. What was
    /// checked meanwhile says nothing about the close ones.
    pub fn detour(&self, before: &Stats, after: &Stats) -> Option<Finding> {
        let sent = |stats: &Stats, nic| stats.nics.get(nic).map_or(0, |it| it.bytes_out);
        let bytes = self.rails.iter().map(|it| (it, sent(after, &it.nic) - sent(before, &it.nic)));
        let total: u64 = bytes.clone().map(|(_, bytes)| bytes).sum();
        let (spare, most) = bytes.filter(|(it, _)| it.spare).max_by_key(|&(_, bytes)| bytes)?;
        (most > GREETINGS.max(total / 10)).then(|| {
            let (host, nic, percent) = (&self.host, &spare.nic, 100 * most / total);
            Finding::fault(format!("{host} sent {percent}% of its bytes over the spare {nic}"))
        })
    }

    /// The rails that carry the traffic while all is well.
    pub fn close_rails(&self) -> impl Iterator<Item = &Rail> {
        self.rails.iter().filter(|rail| !rail.spare)
    }
}

impl Rail {
    fn of(RailInfo { nic, provider, spare, limits, .. }: RailInfo) -> Self {
        let (fabric, library) = match provider.strip_prefix("ofi:") {
            Some(name) => (
                Fabric::Ofi(Some(name.into())),
                ofi::version().map(|(major, minor)| format!("libfabric {major}.{minor}")),
            ),
            None => (Fabric::Ucx, ucx::version().map(|version| format!("UCX {version}"))),
        };
        let devices = rails::devices(&fabric, false).unwrap_or_default();
        let card = devices.into_iter().map(|device| device.nic).find(|card| card.name == nic);
        Self {
            nic,
            provider,
            library: library.unwrap_or_default(),
            rdma: card.as_ref().map_or(!limits.emulated, |card| card.kind == Kind::Rdma),
            spare,
            megabits_per_second: card.and_then(|card| card.speed),
        }
    }
}

/// The head of the report. Hosts that are alike share their rows.
pub fn table(ranks: u32, sites: &[Site]) -> String {
    let version = env!("CARGO_PKG_VERSION");
    if sites[0].ranks == ranks as usize {
        let host = &sites[0].host;
        return format!(
            "Farside {version}, {ranks} ranks on {host} alone: no network is checked\n"
        );
    }
    let mut groups: Vec<(&Site, usize)> = Vec::new();
    for site in sites {
        let is_like = |(first, _): &&mut (&Site, _)| {
            (&first.rails, &first.registration_cache) == (&site.rails, &site.registration_cache)
        };
        match groups.iter_mut().find(is_like) {
            Some((_, others)) => *others += 1,
            None => groups.push((site, 0)),
        }
    }
    let (mut rows, mut caches) = (Vec::new(), String::new());
    for &(site, others) in &groups {
        let more = if others > 0 { format!(" and {others} more") } else { String::new() };
        let hosts = format!("{}{more}", site.host);
        rows.extend(site.rails.iter().map(|rail| {
            let gigabits = rail.megabits_per_second.map(|speed| (speed as f64 / 1e3).to_string());
            [
                hosts.clone(),
                rail.nic.clone(),
                rail.provider.clone(),
                rail.library.clone(),
                if rail.rdma { "yes" } else { "no" }.into(),
                gigabits.unwrap_or("-".into()),
                if rail.spare { "spare" } else { "close" }.into(),
            ]
        }));
        if site.rails.iter().any(|rail| rail.rdma) {
            let cache = &site.registration_cache;
            let place = if groups.len() > 1 { format!(" on {hosts}") } else { String::new() };
            caches += &format!("Registrations{place}: {cache}\n");
        }
    }
    if caches.is_empty() {
        caches = format!("Registrations, on an RDMA NIC: {}\n", sites[0].registration_cache);
    }
    let header = ["hosts", "NIC", "provider", "library", "RDMA", "Gbit/s", "use"];
    let rows = table::render(header, &rows);
    let hosts = if sites.len() > 1 { sites.len().to_string() } else { "several".into() };
    format!("Farside {version}, {ranks} ranks on {hosts} hosts\n\n{rows}{caches}")
}
