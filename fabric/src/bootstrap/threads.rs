//! A job inside one process, whose ranks are threads.
//!
//! It is as strict as a real launcher: a value stays invisible until the fence after its put.

use std::collections::HashMap;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};

use super::{Abort, Bootstrap};
use crate::{Error, Result};

/// Makes a job of `hosts.len()` ranks, where rank `r` counts as running on host `hosts[r]`.
///
/// Once a member aborts or is dropped, every unfinished fence of the others fails.
pub fn threads(hosts: &[u32]) -> Vec<Box<dyn Bootstrap>> {
    let mut residents = HashMap::<u32, Vec<u32>>::new();
    for (rank, &host) in (0..).zip(hosts) {
        residents.entry(host).or_default().push(rank);
    }
    let residents: HashMap<u32, Arc<[u32]>> =
        residents.into_iter().map(|(host, ranks)| (host, ranks.into())).collect();
    let job = Arc::new(Job { hosts: hosts.into(), ..Job::default() });
    let member = |(rank, host)| -> Box<dyn Bootstrap> {
        Box::new(Member {
            rank,
            size: hosts.len() as u32,
            neighbours: residents[host].clone(),
            job: job.clone(),
        })
    };
    (0..).zip(hosts).map(member).collect()
}

#[derive(Default)]
struct Job {
    hosts: Arc<[u32]>,
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    staged: HashMap<(u32, String), Vec<u8>>,
    visible: HashMap<(u32, String), Vec<u8>>,
    arrived: u32,
    fences: u64,
    /// Why no further fence can complete.
    broken: Option<String>,
}

struct Member {
    rank: u32,
    size: u32,
    neighbours: Arc<[u32]>,
    job: Arc<Job>,
}

impl Job {
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn break_off(&self, why: String) {
        self.state().broken.get_or_insert(why);
        self.changed.notify_all();
    }
}

impl Bootstrap for Member {
    fn rank(&self) -> u32 {
        self.rank
    }

    fn size(&self) -> u32 {
        self.size
    }

    fn hosts(&self) -> Result<Option<Arc<[u32]>>> {
        Ok(Some(Arc::clone(&self.job.hosts)))
    }

    fn neighbours(&self) -> &[u32] {
        &self.neighbours
    }

    fn put(&mut self, key: &str, value: &[u8]) -> Result<()> {
        let key = (self.rank, key.to_owned());
        self.job.state().staged.insert(key, value.to_vec());
        Ok(())
    }

    fn fence(&mut self) -> Result<()> {
        let mut state = self.job.state();
        let fence = state.fences;
        if state.broken.is_none() {
            state.arrived += 1;
        }
        if state.arrived == self.size {
            let staged = std::mem::take(&mut state.staged);
            state.visible.extend(staged);
            state.arrived = 0;
            state.fences += 1;
            self.job.changed.notify_all();
        }
        let waiting = |state: &mut State| state.fences == fence && state.broken.is_none();
        let state = self.job.changed.wait_while(state, waiting);
        let state = state.unwrap_or_else(PoisonError::into_inner);
        match &state.broken {
            Some(why) if state.fences == fence => Err(Error::Bootstrap(why.clone())),
            _ => Ok(()),
        }
    }

    fn get(&mut self, rank: u32, key: &str) -> Result<Vec<u8>> {
        let state = self.job.state();
        let value = state.visible.get(&(rank, key.to_owned())).cloned();
        value.ok_or_else(|| Error::Bootstrap(format!("rank {rank} has not published `{key}`")))
    }

    fn finalize(&mut self) -> Result<()> {
        Ok(())
    }

    fn abort(&mut self, abort: Abort<'_>) {
        let (rank, reason) = (self.rank, abort.reason);
        abort.announce(rank);
        self.job.break_off(format!("rank {rank} aborted the job: {reason}"));
    }
}

impl Drop for Member {
    fn drop(&mut self) {
        self.job.break_off(format!("rank {} has left the job", self.rank));
    }
}

#[cfg(test)]
mod tests {
    use std::thread;

    use super::*;

    #[test]
    fn values_appear_at_the_fence_and_neighbours_follow_the_hosts() {
        thread::scope(|scope| {
            for mut member in threads(&[7, 3, 7, 3]) {
                scope.spawn(move || {
                    let rank = member.rank();
                    assert_eq!(member.neighbours(), [rank % 2, rank % 2 + 2]);
                    member.put("key", &[rank as u8]).unwrap();
                    assert!(member.get(rank, "key").is_err());
                    member.fence().unwrap();
                    assert_eq!(member.get(3 - rank, "key").unwrap(), [3 - rank as u8]);
                });
            }
        });
    }

    #[test]
    fn a_member_that_leaves_or_aborts_fails_the_fence_of_the_others() {
        for (aborts, expected) in
            [(false, "rank 1 has left the job"), (true, "rank 1 aborted the job: no memory")]
        {
            let mut members = threads(&[0, 0]);
            let mut waiter = members.remove(0);
            let waiter = thread::spawn(move || [waiter.fence(), waiter.fence()]);
            if aborts {
                members[0].abort(Abort { status: 3, reason: "no memory", stack: "" });
            } else {
                members.clear();
            }
            for outcome in waiter.join().unwrap() {
                assert_eq!(outcome.unwrap_err().to_string(), expected);
            }
        }
    }
}
