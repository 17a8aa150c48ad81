//! Falling back from RDMA to tcp is said in one line, and shows in the counters.

use farside::raw::{Comm, Simulation, sim};

use crate::support::Job;
use crate::traffic::{Traffic, shell};

fn lines_about_rdma(stderr: &[u8]) -> Vec<&str> {
    str::from_utf8(stderr).unwrap().lines().filter(|line| line.contains("RDMA")).collect()
}

/// Gives this rank's host an RDMA port that no library can open.
fn pretend_to_have_a_device() {
    shell(
        "mkdir /dev/shm/class && cp -a /sys/class/net /dev/shm/class
         port=/dev/shm/class/infiniband/mlx5_0/ports/1
         mkdir -p $port && echo '4: ACTIVE' >$port/state
         mount --bind /dev/shm/class /sys/class",
    );
}

#[test]
fn a_job_that_cannot_use_its_rdma_devices_says_why_once() {
    if Job::is_running() {
        pretend_to_have_a_device();
    }
    let output = Job::on_hosts(&[1, 1, 1]).output(|world| {
        let fallback = world.runtime().stats().fallback.unwrap();
        assert!(fallback.reason.contains("libfabric can open none") && fallback.peers.is_empty());
    });
    let Some(output) = output else { return };
    assert!(output.status.success(), "{output:?}");
    let [line] = lines_about_rdma(&output.stderr)[..] else { panic!("{output:?}") };
    assert!(
        line.contains("the job falls back from RDMA to tcp: libfabric can open none"),
        "{line}"
    );
}

#[test]
fn a_job_that_asks_for_tcp_is_told_nothing() {
    if Job::is_running() {
        pretend_to_have_a_device();
    }
    let job = Job::on_hosts(&[1, 1]).setting("FARSIDE_NETMAP", "rail0");
    let output = job.output(|world| assert_eq!(world.runtime().stats().fallback, None));
    assert!(output.is_none_or(|it| it.status.success() && it.stderr.is_empty()));
}

#[test]
fn a_pair_that_is_left_with_its_spare_says_so_once() {
    let config = sim::Config { emulated: false, first_spare: 1, ..Default::default() };
    let output = Job::simulated(&[1], config).output(|_| {
        let simulation = Simulation { rails: 2, config, ..Simulation::new(vec![0, 1]) };
        simulation.run(|runtime, network| {
            let world = Comm::world(&runtime);
            let mut traffic = Traffic::between_halves(&world);
            traffic.round(|| network.cut(0));
            traffic.until(|_| runtime.stats().fallback.is_some());
            let stats = runtime.stats();
            assert!(
                stats.failovers > 0
                    && stats.fallback.unwrap().peers.into_iter().eq([1 - runtime.rank()])
            );

            network.restore(0);
            traffic.until_carried_by(&["sim0"]);
        });
    });
    let output = output.unwrap();
    assert!(output.status.success(), "{output:?}");
    let [line] = lines_about_rdma(&output.stderr)[..] else { panic!("{output:?}") };
    assert!(
        line.contains("rank 0 on sim0: traffic with rank 1 falls back from RDMA to tcp: sim0: "),
        "{line}"
    );
}
