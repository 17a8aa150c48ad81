//! The library's end of PMI against the launcher's.

use farside_fabric::bootstrap::{self, Report};

use crate::harness::{Site, as_rank, run, sorted};

#[test]
fn ranks_learn_their_neighbours_and_exchange_values_of_any_length() {
    let value =
        |rank: u32, length: u32| (0..length).map(|i| (i * 7 + rank) as u8).collect::<Vec<_>>();
    as_rank(|job| {
        let rank = job.rank();
        for length in [0, 1, 500, 100_000] {
            let key = format!("key {length}");
            job.put(&key, &value(rank, length)).unwrap();
            job.fence().unwrap();
            for peer in 0..job.size() {
                assert_eq!(job.get(peer, &key).unwrap(), value(peer, length));
            }
        }
        assert!(job.get(0, "absent").is_err());
        assert!(!job.wants(Report::Stats));
        assert!(bootstrap::detect().is_err());
        eprintln!("{rank} {:?}", job.neighbours());
    });
    for site in Site::all() {
        let outcome = run(&mut site.this_test(&["-n", "3"]));
        let expected = match site.first == site.last {
            true => ["0 [0, 1, 2]", "1 [0, 1, 2]", "2 [0, 1, 2]"],
            false => ["0 [0, 1]", "1 [0, 1]", "2 [2]"],
        };
        assert_eq!((outcome.status, sorted(&outcome.err)), (0, expected.into()));
    }
}

#[test]
fn a_script_may_run_several_programs_in_turn_but_every_rank_must() {
    let site = Site::local();
    let once = "initialise; fence; finalise";
    let twice = run(&mut site.script(&[], &format!("{once}; {once}; echo done")));
    assert_eq!(twice.lines(), ["done"; 4]);
    let uneven = run(&mut site.script(&[], &format!("{once}; on 3 && exit; {once}")));
    uneven.assert_failed(1, &format!("rank 3 on {} exited before initialising", site.last));
}
