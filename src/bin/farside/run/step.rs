//! All agents as one step of a Slurm allocation.
//!
//! On Slingshot, Slurm gives a network id only to a step that spans hosts, and each step has its
//! own. So one `srun` starts them all, and they share its streams. It copies its input to every
//! task, and mixes their output by whole lines of under 1,024 bytes. An agent therefore wraps what
//! it says in short lines that name its host.

use std::env;
use std::ffi::OsStr;
use std::os::unix::process::CommandExt;
use std::process::Command;

use anyhow::Result;

use super::placement::Host;
use super::protocol::{Seat, VERSION};
use super::{hostfile, os};

/// The argument that makes the `farside` binary an agent in a step. The launcher's version follows.
pub const FLAG: &str = "--agent-in-step";

/// With these, `srun` would label, redirect or reinterpret the streams.
const STREAM_OPTIONS: [&str; 8] = [
    "SLURM_LABELIO",
    "SLURM_UNBUFFEREDIO",
    "SLURM_STDINMODE",
    "SLURM_STDOUTMODE",
    "SLURM_STDERRMODE",
    "SRUN_INPUT",
    "SRUN_OUTPUT",
    "SRUN_ERROR",
];

/// Opens a line, and appears nowhere else. So the torn last line of a task spoils no other's.
const MARK: u8 = b'@';
const ESCAPE: u8 = b'\\';
/// What is flipped in the byte after an [`ESCAPE`].
const FLIP: u8 = 0x20;
/// The bytes after which a line is ended.
const LINE: usize = 1000;

/// The hosts that are in the step, each with its index in `hosts` and with Slurm's name for it.
/// There are none outside an allocation, or if the job stays on this host.
pub fn members(hosts: &[Host]) -> Vec<(usize, String)> {
    if env::var_os("SLURM_JOB_ID").is_none() || hosts.iter().all(|host| host.local) {
        return Vec::new();
    }
    let nodes = hostfile::parse_list(&env::var("SLURM_JOB_NODELIST").unwrap_or_default());
    let nodes: Vec<_> = nodes.into_iter().flatten().map(|node| node.name).collect();
    // The launcher may be on a login node, which no step can include.
    let this_node = |host: &Host| {
        [host.name.clone()].into_iter().chain(own_names()).find(|name| nodes.contains(name))
    };
    let node = |host: &Host| if host.local { this_node(host) } else { Some(host.name.clone()) };
    hosts.iter().enumerate().filter_map(|(index, host)| Some((index, node(host)?))).collect()
}

/// The command that starts this same binary, at this same path, as the agent on each node.
pub fn command(seats: &[Seat]) -> Result<Command> {
    let nodes: Vec<_> = seats.iter().map(|seat| seat.node.as_str()).collect();
    let mut command = Command::new("srun");
    command
        .args([format!("--nodes={}", nodes.len()), format!("--ntasks={}", nodes.len())])
        .arg(format!("--nodelist={}", nodes.join(",")))
        .args(["--ntasks-per-node=1", "--whole", "--overlap", "--mpi=none", "--cpu-bind=none"])
        // The launcher decides when the job ends, and whom to blame.
        .args(["--kill-on-bad-exit=0", "--wait=0"])
        .arg(os::this_program()?)
        .args([FLAG, VERSION])
        // srun takes Ctrl-C for itself even if told to ignore it.
        .process_group(0);
    for name in STREAM_OPTIONS {
        command.env_remove(name);
    }
    Ok(command)
}

/// The names by which Slurm may know this host, the surest first.
fn own_names() -> Vec<String> {
    let full = rustix::system::uname().nodename().to_string_lossy().into_owned();
    let short = full.split('.').next().unwrap_or_default().to_owned();
    env::var("SLURMD_NODENAME").into_iter().chain([full, short]).collect()
}

/// The seat of the agent on this host.
pub fn own_seat(seats: &[Seat]) -> Result<&Seat> {
    let names = own_names();
    let named = |name: &String| seats.iter().find(|seat| seat.node.eq_ignore_ascii_case(name));
    names.iter().find_map(named).ok_or_else(|| {
        anyhow::anyhow!("the job has no host {}; name hosts as `sinfo --Node` does", names[0])
    })
}

/// Whether Slurm sets this variable for each step, so that the launcher's value would be wrong.
pub fn describes_its_network(name: &OsStr) -> bool {
    name.as_encoded_bytes().starts_with(b"SLINGSHOT_")
}

/// `bytes` as lines from the agent of `host`.
pub fn wrap(host: usize, bytes: &[u8]) -> Vec<u8> {
    let head = format!("{}{host} ", char::from(MARK));
    let (mut lines, mut rest) = (Vec::new(), bytes.iter().peekable());
    while rest.peek().is_some() {
        let end = lines.len() + LINE;
        lines.extend(head.as_bytes());
        while let Some(&byte) = rest.next_if(|_| lines.len() < end) {
            match byte {
                MARK | ESCAPE | b'\n' | 0 => lines.extend([ESCAPE, byte ^ FLIP]),
                _ => lines.push(byte),
            }
        }
        lines.push(b'\n');
    }
    lines
}

/// The host and the bytes of a line, if an agent wrote it.
pub fn unwrap(line: &[u8]) -> Option<(usize, Vec<u8>)> {
    let line = line[line.iter().rposition(|&byte| byte == MARK)? + 1..].strip_suffix(b"\n")?;
    let (host, text) = line.split_at(line.iter().position(|&byte| byte == b' ')?);
    let host = str::from_utf8(host).ok()?.parse().ok()?;
    let (mut bytes, mut text) = (Vec::with_capacity(text.len()), text[1..].iter());
    while let Some(&byte) = text.next() {
        bytes.push(if byte == ESCAPE { text.next()? ^ FLIP } else { byte });
    }
    Some((host, bytes))
}

/// The nodes of a line like `srun: error: n[1-2]: tasks 0-1: Killed`, and how their tasks ended.
pub fn failed_tasks(line: &str) -> Option<(Vec<String>, &str)> {
    let (nodes, rest) = line.strip_prefix("srun: error: ")?.split_once(": task")?;
    let nodes = hostfile::parse_list(nodes).ok()?.into_iter().map(|node| node.name).collect();
    Some((nodes, rest.split_once(": ")?.1.trim_end()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_bytes_survive_in_lines_that_slurm_does_not_cut() {
        let every_byte: Vec<u8> = (0..=255).cycle().take(5000).collect();
        for bytes in [every_byte, vec![b'\n'; 3000], vec![b' ']] {
            let (lines, mut found) = (wrap(99_999, &bytes), Vec::new());
            for line in lines.split_inclusive(|&byte| byte == b'\n') {
                let (host, piece) = unwrap(line).unwrap();
                assert!(host == 99_999 && line.len() < 1024);
                found.extend(piece);
            }
            assert_eq!(found, bytes);
        }
    }

    #[test]
    fn a_torn_line_and_a_prologs_words_are_nobodys() {
        assert_eq!(unwrap(b"@1 torn\\@2 whole\n"), Some((2, b"whole".into())));
        assert_eq!(unwrap(b"Write to help@example.org for help\n"), None);
    }

    #[test]
    fn only_the_end_of_a_task_is_read_as_one() {
        let nodes = vec!["n1".to_owned(), "n2".into()];
        let line = "srun: error: n[1-2]: tasks 0-1: Exited with exit code 2\n";
        assert_eq!(failed_tasks(line), Some((nodes, "Exited with exit code 2")));
        assert_eq!(failed_tasks("srun: error: Unable to create step for job 7: Invalid\n"), None);
    }
}
