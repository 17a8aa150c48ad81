//! How much more memory this process may touch before the kernel kills something for it.

use std::fs::read_to_string;
use std::path::Path;

/// The files of a control group that give its limit and its use, and the lines of its `memory.stat`
/// that the kernel can reclaim.
struct Version {
    mount: &'static str,
    limit: &'static str,
    used: &'static str,
    cached: [&'static str; 2],
}

const V1: Version = Version {
    mount: "sys/fs/cgroup/memory",
    limit: "memory.limit_in_bytes",
    used: "memory.usage_in_bytes",
    cached: ["total_active_file", "total_inactive_file"],
};
const V2: Version = Version {
    mount: "sys/fs/cgroup",
    limit: "memory.max",
    used: "memory.current",
    cached: ["active_file", "inactive_file"],
};

/// The least that the host and each of the process's control groups have left, as told below `root`.
pub fn available(root: &Path) -> usize {
    let host = entry(&root.join("proc/meminfo"), "MemAvailable:").map(|kib| kib << 10);
    let groups = read_to_string(root.join("proc/self/cgroup")).unwrap_or_default();
    let groups = groups.lines().filter_map(|line| {
        let (controllers, group) = line.split_once(':')?.1.split_once(":/")?;
        let version = match controllers {
            "" => &V2,
            _ => controllers.split(',').any(|name| name == "memory").then_some(&V1)?,
        };
        let left = |group| left_in(&root.join(version.mount).join(group), version);
        Path::new(group).ancestors().filter_map(left).min()
    });
    groups.chain(host).min().unwrap_or(usize::MAX)
}

/// `None` if the group has no limit.
fn left_in(group: &Path, version: &Version) -> Option<usize> {
    let number = |file| read_to_string(group.join(file)).ok()?.trim().parse::<usize>().ok();
    let (limit, used) = (number(version.limit)?, number(version.used)?);
    let cached = version.cached.iter().filter_map(|name| entry(&group.join("memory.stat"), name));
    Some(limit.saturating_sub(used.saturating_sub(cached.sum())))
}

/// The number on the line of `file` that begins with the word `name`.
fn entry(file: &Path, name: &str) -> Option<usize> {
    read_to_string(file).ok()?.lines().find_map(|line| {
        let mut words = line.split_whitespace();
        words.next().filter(|&first| first == name).and(words.next())?.parse().ok()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_tightest_limit_counts_and_the_page_cache_does_not() {
        let root = tempfile::tempdir().unwrap();
        let after_writing = |files: &[(&str, &str)]| {
            for (path, text) in files.iter().map(|(name, text)| (root.path().join(name), text)) {
                std::fs::create_dir_all(path.parent().unwrap()).unwrap();
                std::fs::write(path, text).unwrap();
            }
            available(root.path())
        };
        assert_eq!(after_writing(&[]), usize::MAX);
        assert_eq!(
            after_writing(&[("proc/meminfo", "MemFree: 1 kB\nMemAvailable:   9 kB\n")]),
            9216
        );
        let job = [
            ("proc/self/cgroup", "4:cpu,memory:/job\n0::/job/step\n"),
            ("sys/fs/cgroup/job/step/memory.max", "max\n"),
            ("sys/fs/cgroup/job/memory.max", "5000\n"),
            ("sys/fs/cgroup/job/memory.current", "4000\n"),
            ("sys/fs/cgroup/job/memory.stat", "file 999\ninactive_file 200\nactive_file 30\n"),
        ];
        assert_eq!(after_writing(&job), 1230);
        let old = [
            ("sys/fs/cgroup/memory/job/memory.limit_in_bytes", "700\n"),
            ("sys/fs/cgroup/memory/job/memory.usage_in_bytes", "600\n"),
        ];
        assert_eq!(after_writing(&old), 100);
    }
}
