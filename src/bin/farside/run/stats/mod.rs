//! The report of `--stats`, made from the same objects that `--stats-json` writes.

use std::collections::BTreeMap;

use farside::raw::times::Times;
use serde::Deserialize;
use serde_json::Value;

use crate::table;

/// Makes one line of a table from values of several types.
macro_rules! row {
    ($($cell:expr),*) => { [$($cell.to_string()),*] };
}

mod advice;
mod counters;
mod times;

/// How many rows a table of the largest values has.
const LARGEST: usize = 10;

#[derive(Default, Deserialize)]
#[serde(default)]
struct Rank {
    rank: u32,
    host: String,
    paths: BTreeMap<String, Traffic>,
    rdma_out: u64,
    rdma_in: u64,
    largest_message: u64,
    nics: BTreeMap<String, Nic>,
    spare_nics: Vec<String>,
    peers: BTreeMap<String, Traffic>,
    fallback: Option<Fallback>,
    time: Times,
    #[serde(flatten)]
    others: BTreeMap<String, Value>,
}

#[derive(Clone, Copy, Default, Deserialize)]
#[serde(default)]
struct Traffic {
    operations: u64,
    bytes: u64,
}

#[derive(Clone, Copy, Default, Deserialize)]
#[serde(default)]
struct Nic {
    bytes_out: u64,
    bytes_in: u64,
}

#[derive(Deserialize)]
struct Fallback {
    reason: String,
    peers: Vec<u32>,
}

/// A section of the report. It is empty if it has nothing to say.
type Part = fn(&[Rank]) -> String;

pub fn report(ranks: Vec<Value>) -> serde_json::Result<String> {
    let ranks: Vec<Rank> = serde_json::from_value(ranks.into())?;
    let parts = counters::PARTS.into_iter().chain(times::PARTS).chain([advice::advice as Part]);
    let parts = parts.map(|part| part(&ranks)).filter(|text| !text.is_empty());
    Ok(parts.map(|text| format!("\n{text}")).collect())
}

fn section<const N: usize>(title: &str, header: [&str; N], rows: &[[String; N]]) -> String {
    match rows {
        [] => String::new(),
        _ => format!("{title}\n{}", table::render(header, rows)),
    }
}

/// The bytes of each NIC of each host.
fn nics(ranks: &[Rank]) -> BTreeMap<(&str, &str), Nic> {
    let mut nics = BTreeMap::<_, Nic>::new();
    for rank in ranks {
        for (name, nic) in &rank.nics {
            let sum = nics.entry((&*rank.host, &**name)).or_default();
            sum.bytes_out = sum.bytes_out.saturating_add(nic.bytes_out);
            sum.bytes_in = sum.bytes_in.saturating_add(nic.bytes_in);
        }
    }
    nics
}

fn seconds(seconds: f64) -> String {
    format!("{seconds:.6}")
}
