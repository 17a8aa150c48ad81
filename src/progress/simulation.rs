//! Runs a job whose ranks are threads and whose rails are simulated, for tests.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::{Arc, Mutex, OnceLock};

use farside_fabric::bootstrap::{self, Bootstrap};
use farside_fabric::sim;
use farside_fabric::transport::Transport;
use rustix::process::{Resource, getrlimit, setrlimit};

use super::{Node, Runtime};
use crate::Result;
use crate::error::error;
use crate::mutex::lock;
use crate::settings::Settings;

/// A job on the `sim` transport.
#[derive(Clone, Debug)]
pub struct Simulation {
    /// The host of each rank.
    pub hosts: Vec<u32>,
    /// The rails of each rank, one on each network.
    pub rails: u32,
    /// How the rails behave.
    pub config: sim::Config,
    /// The settings of every rank.
    pub settings: Settings,
}

impl Simulation {
    /// A job with one rail and the default behaviour.
    pub fn new(hosts: Vec<u32>) -> Self {
        Self { hosts, rails: 1, config: sim::Config::default(), settings: Settings::default() }
    }

    /// Runs `program` as every rank, finishes each that has not failed, and returns the results.
    ///
    /// # Panics
    /// If a rank panics, which stops the others, or if a rule of the transport was broken.
    pub fn run<T: Send>(&self, program: impl Fn(Runtime, &sim::Network) -> T + Sync) -> Vec<T> {
        let mut files = getrlimit(Resource::Nofile);
        files.current = files.maximum;
        let _ = setrlimit(Resource::Nofile, files);

        let network = sim::Network::new(self.config);
        let (started, stopped) = (Mutex::new(Vec::new()), OnceLock::new());
        let first_panic = Mutex::new(None);
        let stop = |runtime: &Runtime| runtime.engine().fail(error!(PeerLost, "a rank panicked"));
        let rank = |bootstrap| {
            let runtime = self.start(bootstrap, &network).expect("the rank starts");
            lock(&started).push(runtime.clone());
            if stopped.get().is_some() {
                stop(&runtime);
            }
            let result = program(runtime.clone(), &network);
            if runtime.node().health().is_ok() {
                runtime.finish().expect("the rank finishes");
            }
            result
        };
        let guarded = |bootstrap| {
            catch_unwind(AssertUnwindSafe(|| rank(bootstrap))).map_err(|panic| {
                lock(&first_panic).get_or_insert(panic);
                stopped.get_or_init(|| lock(&started).iter().for_each(stop));
            })
        };
        let results: Vec<_> = std::thread::scope(|scope| {
            let ranks = bootstrap::threads(&self.hosts).into_iter();
            let threads: Vec<_> = ranks.map(|rank| scope.spawn(|| guarded(rank))).collect();
            threads.into_iter().filter_map(|thread| thread.join().ok()?.ok()).collect()
        });
        for runtime in lock(&started).iter() {
            runtime.shut_down(error!(Other, "the simulation has ended"));
        }
        assert_eq!(network.violations(), [""; 0], "a rule of the transport was broken");
        match lock(&first_panic).take() {
            Some(panic) => resume_unwind(panic),
            None => results,
        }
    }

    fn start(&self, bootstrap: Box<dyn Bootstrap>, network: &sim::Network) -> Result<Runtime> {
        let mut node = Node::new(bootstrap, self.settings.clone(), self.hosts.len())?;
        (node.crowded, node.simulated) = (true, true);
        // Thousands of ranks share this process's limit on descriptors.
        node.program_heap = Arc::clone(&node.heap);
        node.host = format!("sim{}", self.hosts[node.rank as usize]);
        let rails = if node.spans_hosts() { self.rails } else { 0 };
        let rails = (0..rails).map(|index| Box::new(network.rail(index)) as Box<dyn Transport>);
        Runtime::start_with(node, rails.collect(), None)
    }
}
