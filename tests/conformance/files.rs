//! The suite on windows that lie in files.

use std::fs;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use farside::ErrorClass;
use farside::raw::{Hints, sim};
use tempfile::TempDir;

use crate::memory::{Host, Kind, Kinds};
use crate::suite;
use crate::support::Job;
use crate::window::Flavor;

/// A new file for each window of one rank.
struct Files {
    folder: TempDir,
    made: AtomicU32,
}

impl Kind for Files {
    fn flavors(&self) -> &'static [Flavor] {
        &[Flavor::Allocate]
    }

    fn exhausted(&self) -> ErrorClass {
        ErrorClass::NoSpace
    }

    fn hints(&self) -> Hints {
        let path = self.folder.path().join(self.made.fetch_add(1, Relaxed).to_string());
        Hints::from([("farside_file".into(), path.to_str().unwrap().into())])
    }
}

fn conforms(job: Job, seed: u64) {
    job.run(|world| {
        let files = Files { folder: tempfile::tempdir().unwrap(), made: AtomicU32::new(0) };
        let files: &Files = Box::leak(Box::new(files));
        suite::run(world, Kinds { window: files, origin: &Host }, "", seed);
        assert!(fs::read_dir(&files.folder).unwrap().next().is_some(), "no window had a file");
        // RDMA would need all of a file pinned in memory.
        assert_eq!(world.runtime().stats().rdma_out, 0);
        fs::remove_dir_all(&files.folder).unwrap();
    });
}

#[test]
fn with_neighbours_and_another_host() {
    conforms(Job::on_hosts(&[2, 1]).rails(2), 12);
}

#[test]
fn on_sim_like_rdma_hardware() {
    let config = sim::Config { seed: 13, emulated: false, ..Default::default() };
    conforms(Job::simulated(&[1, 1], config), 13);
}
