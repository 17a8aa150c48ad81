//! What the kernel knows about this process, and what it allows.
#![allow(unsafe_code)]

use std::fs;
use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};

fn bytes_in(file: &str, field: &str) -> usize {
    let status = fs::read_to_string(file).unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix(field));
    let kib = line.unwrap().split_whitespace().next().unwrap();
    kib.parse::<usize>().unwrap() << 10
}

/// The bytes of this process that are in RAM, shared ones included.
pub fn resident_bytes() -> usize {
    bytes_in("/proc/self/status", "VmRSS:")
}

/// Those of its private memory that lie in huge pages.
pub fn huge_bytes() -> usize {
    bytes_in("/proc/self/smaps_rollup", "AnonHugePages:")
}

/// The bytes that the machine could give to a process now.
pub fn available_bytes() -> usize {
    bytes_in("/proc/meminfo", "MemAvailable:")
}

/// How far above its present size this process grows at any moment of `work`.
pub fn peak_growth(work: impl FnOnce()) -> usize {
    const RESET_PEAK: &str = "5";
    fs::write("/proc/self/clear_refs", RESET_PEAK).unwrap();
    let before = resident_bytes();
    work();
    bytes_in("/proc/self/status", "VmHWM:").saturating_sub(before)
}

/// The number of open file descriptors.
pub fn open_descriptors() -> usize {
    fs::read_dir("/proc/self/fd").unwrap().count()
}

/// The processor time that all threads have used.
pub fn cpu_time() -> Duration {
    clock_gettime(ClockId::ProcessCPUTime).try_into().unwrap()
}

/// Whether the kernel lets this process use io_uring, which a container's default policy does not.
pub(super) fn has_io_uring() -> bool {
    let no_parameters = std::ptr::null_mut::<u8>();
    // SAFETY: without parameters the call makes nothing. It fails with `EFAULT` only if it is allowed.
    unsafe { libc::syscall(libc::SYS_io_uring_setup, 1, no_parameters) };
    std::io::Error::last_os_error().raw_os_error() == Some(libc::EFAULT)
}

/// Makes `process_vm_readv` and `process_vm_writev` fail with `EPERM`, on every thread and for good.
pub(super) fn refuse_cross_memory() {
    use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_K, BPF_LD, BPF_RET, BPF_W};

    let step = |code: u32, k: u32, skip_if_equal: u8| libc::sock_filter {
        code: code as u16,
        jt: skip_if_equal,
        jf: 0,
        k,
    };
    let is_call = BPF_JMP | BPF_JEQ | BPF_K;
    let mut steps = [
        step(BPF_LD | BPF_W | BPF_ABS, 0, 0),
        step(is_call, libc::SYS_process_vm_readv as u32, 2),
        step(is_call, libc::SYS_process_vm_writev as u32, 1),
        step(BPF_RET, libc::SECCOMP_RET_ALLOW, 0),
        step(BPF_RET, libc::SECCOMP_RET_ERRNO | libc::EPERM as u32, 0),
    ];
    let filter = libc::sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
    rustix::thread::set_no_new_privs(true).unwrap();
    let (mode, flags) = (libc::SECCOMP_SET_MODE_FILTER, libc::SECCOMP_FILTER_FLAG_TSYNC);
    // SAFETY: the kernel only reads `filter` and its steps, which outlive the call.
    let status = unsafe { libc::syscall(libc::SYS_seccomp, mode, flags, &raw const filter) };
    assert_eq!(status, 0, "seccomp: {}", std::io::Error::last_os_error());
}
