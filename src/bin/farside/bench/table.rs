//! The results as text. Rows come one at a time, so the columns have fixed widths.

use clap::ValueEnum;

use super::Memory;
use super::cells::{Group, KIB, MIB};
use super::report::{Measurement, Report};

pub fn title(memory: Memory, ranks: u32, [origin, target]: &[String; 2]) -> String {
    let memory = match memory {
        Memory::Allocated => "allocated windows",
        Memory::Own => "windows over the program's own memory",
    };
    format!("From rank 0 on {origin} to rank {} on {target}, through {memory}\n", ranks - 1)
}

/// A result's line, under a heading if it opens a group.
pub fn row(result: &Measurement, previous: Option<&Measurement>) -> String {
    let (time, paths) = (figure(result.default.microseconds), result.default.paths.join(", "));
    let (heading, cells) = match result.forced().zip(result.loss()) {
        Some(([dense, sparse], loss)) => {
            let block = result.block_bytes.map_or("mixed".into(), size);
            let cells = [block, time, figure(dense), figure(sparse), format!("{loss:.2}")];
            (
                ["block", "default µs", "dense µs", "sparse µs", "over best"].as_slice(),
                cells.to_vec(),
            )
        }
        None => {
            let rates =
                [result.megabytes_per_second, result.operations_per_second / 1e3].map(figure);
            (
                ["size", "µs each", "MB/s", "1000 op/s"].as_slice(),
                [[size(result.bytes), time], rates].concat(),
            )
        }
    };
    let mut text = String::new();
    if previous.is_none_or(|previous| previous.group != result.group) {
        let path = if paths.is_empty() { "" } else { "path" };
        text = format!("\n{}\n{}", caption(result.group), line("", heading, path));
    }
    text + &line(&result.name, &cells, &paths)
}

fn line(name: &str, cells: &[impl AsRef<str>], path: &str) -> String {
    let cells: String = cells.iter().map(|cell| format!("{:>11}", cell.as_ref())).collect();
    format!("  {name:24}{cells}  {path}").trim_end().to_owned() + "\n"
}

fn caption(group: Group) -> String {
    let Some(value) = group.to_possible_value() else {
        return "sweep: The default path, and the paths when every type counts as dense or as sparse".into();
    };
    format!(
        "{}: {}",
        value.get_name(),
        value.get_help().map(ToString::to_string).unwrap_or_default()
    )
}

/// The bytes on each NIC over the whole run, if there were any.
pub fn nics(report: &Report) -> String {
    let mut rows = Vec::new();
    for end in [&report.origin, &report.target] {
        for (name, nic) in &end.nics {
            let counts = [
                Some(nic.bytes_out),
                nic.kernel_bytes_out,
                Some(nic.bytes_in),
                nic.kernel_bytes_in,
            ];
            let [a, b, c, d] =
                counts.map(|count| count.map_or("-".into(), |count| count.to_string()));
            rows.push([end.host.clone(), name.clone(), a, b, c, d]);
        }
    }
    let header = ["host", "NIC", "bytes out", "by the kernel", "bytes in", "by the kernel"];
    if rows.is_empty() {
        String::new()
    } else {
        format!("\n{}", crate::table::render(header, &rows))
    }
}

pub fn size(bytes: usize) -> String {
    match bytes {
        MIB.. => format!("{} MiB", bytes / MIB),
        KIB.. => format!("{} KiB", bytes / KIB),
        _ => format!("{bytes} B"),
    }
}

/// Three significant digits or more. A barrier has no bandwidth, and gets a dash.
fn figure(value: f64) -> String {
    if value == 0.0 {
        return "-".into();
    }
    let decimals = (2.0 - value.log10().floor()).clamp(0.0, 4.0) as usize;
    format!("{value:.decimals$}")
}
