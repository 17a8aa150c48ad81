//! Runs the agreement with one thread for each rank.

use std::collections::HashMap;
use std::sync::{Barrier, Mutex};

use super::*;

/// A value is visible to ranks that have passed more fences than its writer had.
type Store = Mutex<HashMap<(u32, String), (usize, Vec<u8>)>>;

struct Rank<'a> {
    rank: u32,
    size: u32,
    store: &'a Store,
    barrier: &'a Barrier,
    fences: usize,
    gets: usize,
}

impl Bootstrap for Rank<'_> {
    fn rank(&self) -> u32 {
        self.rank
    }

    fn size(&self) -> u32 {
        self.size
    }

    fn neighbours(&self) -> &[u32] {
        std::slice::from_ref(&self.rank)
    }

    fn hosts(&self) -> Result<Option<std::sync::Arc<[u32]>>> {
        Ok(None)
    }

    fn put(&mut self, key: &str, value: &[u8]) -> Result<()> {
        let mut store = self.store.lock().unwrap();
        let old = store.insert((self.rank, key.into()), (self.fences, value.into()));
        assert_eq!(old, None, "PMI lets a key be put only once");
        Ok(())
    }

    fn fence(&mut self) -> Result<()> {
        self.barrier.wait();
        self.fences += 1;
        Ok(())
    }

    fn get(&mut self, rank: u32, key: &str) -> Result<Vec<u8>> {
        let (fences, value) = self.store.lock().unwrap()[&(rank, key.into())].clone();
        assert!(fences < self.fences);
        self.gets += 1;
        Ok(value)
    }

    fn finalize(&mut self) -> Result<()> {
        Ok(())
    }

    fn abort(&mut self, abort: crate::bootstrap::Abort<'_>) {
        panic!("{abort:?}");
    }
}

/// What a rank has: for each fabric, whether it uses RDMA devices or why it fails.
struct Host {
    setting: Fabric,
    rdma_devices: bool,
    ofi: Result<bool>,
    ucx: Result<bool>,
}

const OFI: Candidate = Candidate::Ofi(None);
const PLAIN: Host =
    Host { setting: Fabric::Auto, rdma_devices: false, ofi: Ok(false), ucx: Ok(false) };

#[derive(Debug, PartialEq)]
struct Outcome {
    chosen: Result<Candidate>,
    /// What the rank tried to open, in order.
    tried: Vec<Candidate>,
    fences: usize,
    gets: usize,
}

/// Runs a job, checks that all its ranks end alike, and returns how.
fn job(size: u32, host: impl Fn(u32) -> Host + Sync) -> Outcome {
    let (store, barrier) = (&Store::default(), &Barrier::new(size as usize));
    let run = &|rank| {
        let host = host(rank);
        let mut rank = Rank { rank, size, store, barrier, fences: 0, gets: 0 };
        let mut tried = Vec::new();
        let chosen = agree(Some(&mut rank), &host.setting, host.rdma_devices, |candidate| {
            tried.push(candidate.clone());
            let rdma = if *candidate == OFI { &host.ofi } else { &host.ucx };
            Ok((candidate.clone(), rdma.clone()?))
        });
        Outcome {
            chosen: chosen.map(|(chosen, _)| chosen),
            tried,
            fences: rank.fences,
            gets: rank.gets,
        }
    };
    let mut outcomes: Vec<_> = std::thread::scope(|scope| {
        let ranks: Vec<_> = (0..size).map(|rank| scope.spawn(move || run(rank))).collect();
        ranks.into_iter().map(|rank| rank.join().unwrap()).collect()
    });
    outcomes.dedup();
    assert_eq!(outcomes.len(), 1, "{outcomes:?}");
    outcomes.remove(0)
}

fn missing(advice: &str) -> Result<bool> {
    Err(Error::Unavailable(advice.into()))
}

#[test]
fn ucx_is_not_loaded_where_it_cannot_do_better() {
    let expected = Outcome { chosen: Ok(OFI), tried: vec![OFI], fences: 1, gets: 3 };
    assert_eq!(job(4, |_| PLAIN), expected);
    assert_eq!(job(4, |rank| Host { rdma_devices: rank > 0, ..PLAIN }), expected);
    assert_eq!(job(4, |_| Host { rdma_devices: true, ofi: Ok(true), ..PLAIN }), expected);
}

#[test]
fn ucx_wins_only_if_it_alone_drives_the_rdma_devices_of_all_ranks() {
    let host = |ofi, ucx| Host { rdma_devices: true, ofi: Ok(ofi), ucx: Ok(ucx), ..PLAIN };
    assert_eq!(job(3, |rank| host(rank != 1, true)).chosen, Ok(Candidate::UcxOnRdma));
    assert_eq!(job(3, |rank| host(false, rank != 2)).chosen, Ok(OFI));
}

#[test]
fn one_rank_without_libfabric_moves_a_large_job_to_ucx_with_few_gets() {
    for odd_one in [0, 33, 99] {
        let outcome = job(100, |rank| match rank == odd_one {
            true => Host { ofi: missing("no libfabric"), ucx: Ok(true), ..PLAIN },
            false => Host { ucx: Ok(true), ..PLAIN },
        });
        assert_eq!(outcome.chosen, Ok(Candidate::UcxOnRdma));
        assert_eq!((outcome.fences, outcome.gets), (4, 2 * (31 + 3)));
    }
}

#[test]
fn auto_fails_sooner_than_open_ucx_over_tcp() {
    let outcome = job(3, |rank| Host { ofi: missing("no libfabric"), ucx: Ok(rank != 1), ..PLAIN });
    assert_eq!(outcome.tried, [OFI, Candidate::UcxOnRdma]);
    let error = outcome.chosen.unwrap_err().to_string();
    assert!(error.contains("no libfabric") && error.contains("FARSIDE_FABRIC=ucx"), "{error}");
}

#[test]
fn ucx_by_name_uses_its_tcp_only_if_some_rank_has_no_rdma() {
    let host = |rdma| Host { setting: Fabric::Ucx, ucx: Ok(rdma), ..PLAIN };
    assert_eq!(job(3, |_| host(true)).tried, [Candidate::UcxOnRdma]);
    assert_eq!(job(3, |rank| host(rank != 1)).chosen, Ok(Candidate::Ucx));
}

#[test]
fn every_rank_hears_what_to_install_and_where() {
    let outcome = job(5, |rank| match rank {
        2 => Host { ofi: missing("install libfabric1"), ucx: Ok(true), ..PLAIN },
        4 => Host { ucx: missing("install libucx0"), ..PLAIN },
        _ => Host { ucx: Ok(true), ..PLAIN },
    });
    let error = outcome.chosen.unwrap_err().to_string();
    assert!(error.contains("on rank 2, install libfabric1"), "{error}");
    assert!(error.contains("on rank 4, install libucx0"), "{error}");
}

#[test]
fn a_named_fabric_has_no_fallback() {
    let host = |_| Host { setting: Fabric::Ofi(None), ofi: missing("no libfabric"), ..PLAIN };
    let outcome = job(2, host);
    assert!(outcome.chosen.is_err() && outcome.tried == [OFI]);
}

#[test]
fn a_bad_netmap_is_reported_before_a_missing_library() {
    let ucx = || Err(Error::Setting("no such NIC".into()));
    let outcome = job(2, |_| Host { ofi: missing("no libfabric"), ucx: ucx(), ..PLAIN });
    assert_eq!(outcome.chosen, Err(Error::Setting("on rank 0, no such NIC".into())));
}

#[test]
fn ranks_with_different_settings_all_fail() {
    let setting = |rank| {
        if rank == 1 { Fabric::Ofi(None) } else { Fabric::Auto }
    };
    let outcome = job(3, |rank| Host { setting: setting(rank), ..PLAIN });
    let error = outcome.chosen.unwrap_err().to_string();
    assert!(error.contains("FARSIDE_FABRIC is auto on some ranks and ofi on others"));
}
