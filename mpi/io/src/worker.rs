//! A thread that runs nonblocking accesses, in the order in which they were started.
//!
//! It starts with its first job. Its queue has one entry for each of the program's requests.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{AcqRel, Acquire};
use std::sync::mpsc::{self, Sender};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;

use farside::raw::Runtime;

use crate::{Result, lock};

type Job = Box<dyn FnOnce() + Send>;

#[derive(Default)]
pub struct Worker {
    thread: Mutex<Option<(Sender<Job>, JoinHandle<()>)>>,
    unfinished: Arc<AtomicUsize>,
}

impl Worker {
    pub fn submit(&self, runtime: &Runtime, job: Job) -> Result {
        runtime.await_deferred_lock()?;
        let mut thread = lock(&self.thread);
        let (queue, _) = match &mut *thread {
            Some(started) => started,
            none => none.insert(self.start(runtime)?),
        };
        self.unfinished.fetch_add(1, AcqRel);
        queue.send(job).expect("the thread lasts as long as its queue");
        Ok(())
    }

    fn start(&self, runtime: &Runtime) -> Result<(Sender<Job>, JoinHandle<()>)> {
        let (queue, jobs) = mpsc::channel::<Job>();
        let (unfinished, waker) = (Arc::clone(&self.unfinished), runtime.clone());
        let work = move || {
            for job in jobs {
                job();
                unfinished.fetch_sub(1, AcqRel);
                waker.wake_waiters();
            }
        };
        Ok((queue, runtime.spawn_worker("farside-io", work)?))
    }

    /// Waits for every job.
    pub fn finish(&self, runtime: &Runtime) -> Result {
        let is_idle = || self.unfinished.load(Acquire) == 0;
        if !is_idle() {
            runtime.wait_until(&"an earlier access to a file", is_idle)?;
        }
        Ok(())
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        if let Some((queue, thread)) = lock(&self.thread).take() {
            drop(queue);
            let _ = thread.join();
        }
    }
}
