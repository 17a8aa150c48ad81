//! `PMI_process_mapping`, the launcher's map from ranks to hosts.
//!
//! `(vector,(0,2,4),(2,1,1))` gives 4 ranks to each of the 2 hosts from host 0, then 1 to host 2.
//! The pattern repeats until every rank has a host.

/// The key under which a launcher keeps the map.
pub const KEY: &str = "PMI_process_mapping";

/// The map of a job whose rank `r` runs on host `hosts[r]`.
pub fn describe(hosts: &[usize]) -> String {
    let runs: Vec<_> = hosts.chunk_by(|a, b| a == b).map(|it| (it[0], it.len())).collect();
    let blocks = runs.chunk_by(|a, b| (a.0 + 1, a.1) == *b);
    let mut blocks: Vec<_> =
        blocks.map(|it| format!(",({},{},{})", it[0].0, it.len(), it[0].1)).collect();
    if blocks.iter().all(|block| *block == blocks[0]) {
        blocks.truncate(1);
    }
    format!("(vector{})", blocks.concat())
}

/// The host of each of `size` ranks, or `None` if `text` is not a map.
pub fn hosts(text: &str, size: u32) -> Option<Vec<u32>> {
    let list = text.strip_prefix("(vector,(")?.strip_suffix("))")?;
    let block = |text: &str| {
        let numbers: Option<Vec<u32>> = text.split(',').map(|n| n.parse().ok()).collect();
        match numbers?[..] {
            [first, hosts, ranks] if hosts > 0 && ranks > 0 => {
                Some((first..first.checked_add(hosts)?, ranks))
            }
            _ => None,
        }
    };
    let blocks: Vec<_> = list.split("),(").map(block).collect::<Option<_>>()?;
    // Nested `flat_map`s compile to branches that valgrind reports in every job.
    let (mut placed, size) = (Vec::new(), size as usize);
    for (hosts, ranks) in blocks.iter().cycle() {
        for host in hosts.clone() {
            placed.resize(size.min(placed.len() + *ranks as usize), host);
            if placed.len() == size {
                return Some(placed);
            }
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pattern_repeats_until_every_rank_has_a_host() {
        assert_eq!(hosts("(vector,(0,2,1))", 5).unwrap(), [0, 1, 0, 1, 0]);
        assert_eq!(hosts("(vector,(1,1,2),(0,1,1))", 4).unwrap(), [1, 1, 0, 1]);
    }

    #[test]
    fn a_described_job_reads_back() {
        let text = describe(&[0, 0, 1, 1, 2]);
        assert_eq!(text, "(vector,(0,2,2),(2,1,1))");
        assert_eq!(hosts(&text, 5).unwrap(), [0, 0, 1, 1, 2]);
        assert_eq!(describe(&[0, 1, 0, 1]), "(vector,(0,2,1))");
    }

    #[test]
    fn a_map_that_places_no_rank_or_overflows_is_refused() {
        for text in
            ["", "(vector)", "(vector,(0,0,1))", "(vector,(0,1))", "(vector,(4294967295,1,1))"]
        {
            assert_eq!(hosts(text, 2), None, "{text}");
        }
    }
}
