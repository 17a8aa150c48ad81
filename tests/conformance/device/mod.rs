//! The suite in a GPU's memory, and what only a GPU has.
//!
//! The test device's memory faults when the CPU touches it, so a pass shows that no path does.
#![allow(unsafe_code)]

mod behaviour;
#[cfg(any(feature = "cuda", feature = "hip"))]
mod drivers;
#[path = "../../../benches/gpu/measure.rs"]
mod measure;

use farside::Path::{self, *};
use farside::raw::{Comm, Hints, Runtime, sim};
use farside_fabric::device::{self, Device, End, Grid, Kind as DriverKind};

use crate::memory::{Host, Kind, Kinds};
use crate::suite;
use crate::support::{Job, tuning};
use crate::window::Flavor;

/// The driver's memory. The suite reaches it through the driver, past Farside's own copies.
struct Gpu(DriverKind);

const DEVICE: &Gpu = &Gpu(DriverKind::Device);
const MANAGED: &Gpu = &Gpu(DriverKind::Managed);
const ALL_ON_DEVICE: Kinds = Kinds { window: DEVICE, origin: DEVICE };
const BY_MESSAGES: &[Path] = &[Mapped, ActiveMessage, PackActiveMessage];

fn gpu() -> Device {
    device::choose(None, None).unwrap()
}

impl Kind for Gpu {
    fn allocate(&self, len: usize) -> *mut u8 {
        gpu().driver.allocate(gpu().index, self.0, len).unwrap() as *mut u8
    }

    unsafe fn free(&self, base: *mut u8, _: usize) {
        // SAFETY: the caller's promise.
        unsafe { gpu().driver.free(gpu().index, self.0, base as usize) }.unwrap();
    }

    unsafe fn copy(&self, from: *const u8, to: *mut u8, len: usize) {
        let Device { driver, index } = gpu();
        let end = |address| End {
            address,
            pitch: len,
            rows: 1,
            on_host: driver.locate(address).is_none(),
        };
        let (to, from) = (end(to as usize), end(from as usize));
        // SAFETY: the caller's promise, which lasts until the wait returns.
        unsafe { driver.copy(index, &Grid { to, from, width: len, height: 1, depth: 1 }) }.unwrap();
        driver.wait(index).unwrap();
    }

    fn flavors(&self) -> &'static [Flavor] {
        &[Flavor::Allocate, Flavor::Create, Flavor::Dynamic]
    }

    fn hints(&self) -> Hints {
        Hints::from([("farside_memory".into(), self.0.name().into())])
    }
}

/// Runs `rank` with a test device of 64 MiB that has these `options`.
fn pretend(job: Job, options: &str, rank: impl Fn(&Comm) + Sync) {
    job.setting("FARSIDE_TEST_DEVICE", format!("{}{options}", 64 << 20)).run(rank);
}

/// With `TEST_GPU` set, this is one rank of any launcher's job, on the GPU that it finds.
fn on_any_gpu(job: Job, rank: impl Fn(&Comm) + Sync) {
    if !has_real_gpu() {
        return pretend(job, "", rank);
    }
    let runtime = Runtime::start().unwrap();
    rank(&Comm::world(&runtime));
    runtime.finish().unwrap();
}

fn has_real_gpu() -> bool {
    tuning::<String>("TEST_GPU").is_some()
}

fn conforms(job: Job, options: &str, kinds: Kinds, filter: &str, paths: &[Path]) {
    pretend(job, options, |world| {
        suite::run(world, kinds, filter, 21);
        if tuning::<String>("TEST_CASES").is_none() && world.rank() == 0 {
            let stats = world.runtime().stats();
            assert_eq!(Vec::from_iter(stats.paths.into_keys()), paths);
            assert!(stats.device.bytes_in > 0 && stats.device.bytes_out > 0);
        }
    });
}

#[test]
fn windows_and_buffers_on_one_host() {
    conforms(Job::on_hosts(&[2]), "", ALL_ON_DEVICE, "", BY_MESSAGES);
}

#[test]
fn windows_and_buffers_between_hosts() {
    conforms(Job::on_hosts(&[1, 1]), "", ALL_ON_DEVICE, "", BY_MESSAGES);
}

#[test]
fn managed_windows_are_never_registered() {
    let kinds = Kinds { window: MANAGED, origin: DEVICE };
    conforms(Job::on_hosts(&[1, 1]), ",rdma", kinds, "core/", BY_MESSAGES);
}

fn like_hardware(ranks: &[u32]) -> Job {
    Job::simulated(ranks, sim::Config { seed: 21, emulated: false, ..Default::default() })
}

#[test]
fn device_buffers_that_no_nic_reaches_are_given_neither_to_one_nor_to_the_kernel() {
    let (job, kinds) = (like_hardware(&[2, 1]), Kinds { window: &Host, origin: DEVICE });
    conforms(job, "", kinds, "core/", &[Mapped, PackRdma, ActiveMessage, PackActiveMessage]);
}

#[test]
fn rdma_on_device_memory_on_sim() {
    conforms(like_hardware(&[2, 1]).rails(2), ",rdma,no-ipc", ALL_ON_DEVICE, "", crate::NETWORK);
}

#[test]
fn rdma_on_device_memory_on_libfabric() {
    let job = Job::on_hosts(&[1, 1]).setting("FARSIDE_FABRIC", "ofi").rails(2);
    conforms(job, ",rdma", ALL_ON_DEVICE, "core/", crate::NETWORK);
}

#[test]
fn rails_that_refuse_device_memory_carry_messages() {
    let job = Job::on_hosts(&[1, 1]).setting("FARSIDE_FABRIC", "ucx");
    conforms(job, ",rdma", ALL_ON_DEVICE, "core/", BY_MESSAGES);
}

#[test]
fn rdma_on_device_memory_can_be_turned_off() {
    let job = Job::on_hosts(&[1, 1]).setting("FARSIDE_GPU_RDMA", "off");
    conforms(job, ",rdma", ALL_ON_DEVICE, "core/", BY_MESSAGES);
}

#[test]
fn neighbours_that_cannot_open_handles_send_messages() {
    let kinds = Kinds { window: DEVICE, origin: &Host };
    conforms(Job::on_hosts(&[2]), ",no-ipc", kinds, "core/", BY_MESSAGES);
}

#[test]
fn every_pair_of_kinds() {
    let filter = if has_real_gpu() { "" } else { "core/mixed_modes/Create/" };
    on_any_gpu(Job::on_hosts(&[2]), |world| {
        let managed = gpu().driver.abilities(gpu().index).unwrap().managed;
        let kinds: &[&dyn Kind] =
            if managed { &[DEVICE, &Host, MANAGED] } else { &[DEVICE, &Host] };
        for (index, &window) in kinds.iter().enumerate() {
            for &origin in kinds.iter().take(if index == 1 { 1 } else { 2 }) {
                suite::run(world, Kinds { window, origin }, filter, 22);
            }
        }
    });
}

#[test]
fn the_benchmark_moves_the_right_bytes() {
    pretend(Job::on_hosts(&[2]), "", |world| {
        let rows = measure::all(world, env!("CARGO_TARGET_TMPDIR").as_ref()).unwrap();
        assert_eq!(rows.len(), if world.rank() == 0 { 6 } else { 0 });
        for measure::Row { name, farside, driver } in rows {
            assert!(farside > 0.0 && driver > 0.0, "{name}");
        }
    });
}
