//! Copies to and from a neighbour's private memory, by the kernel.
#![allow(unsafe_code)]

use std::io;

/// One stretch of bytes, in this process or in the neighbour.
pub type Segment = libc::iovec;

/// The most segments on each side of one call. Together they must stay below 2 GiB.
pub const MAX_SEGMENTS: usize = 256;

/// Which way the bytes go.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// To the neighbour.
    Write,
    /// From the neighbour.
    Read,
}

/// Why a copy did not happen.
#[derive(Debug)]
pub enum Failure {
    /// The kernel does not let this process reach the neighbour's memory. Nothing was copied.
    Refused,
    /// Some of the memory is out of the kernel's reach, or the neighbour is gone.
    Fault(io::Error),
}

/// Lets the other children of this process's parent, the launcher's agent, reach its memory
/// where Yama would forbid it. Without Yama the call fails, and is not needed.
pub fn admit_neighbours() {
    if let Some(parent) = rustix::process::getppid() {
        let _ = rustix::process::set_ptracer(rustix::process::PTracer::ProcessID(parent));
    }
}

/// Copies between the `local` segments and the `remote` ones of process `pid`. Without an id, as
/// for a process in another namespace, it is refused.
///
/// # Safety
/// The segments on the receiving side may be overwritten.
#[inline(always)]
pub unsafe fn copy(
    direction: Direction,
    pid: Option<u32>,
    local: &[Segment],
    remote: &[Segment],
) -> Result<(), Failure> {
    let pid = pid.ok_or(Failure::Refused)?;
    let call = match direction {
        Direction::Write => libc::process_vm_writev,
        Direction::Read => libc::process_vm_readv,
    };
    let (locals, remotes) = (local.len() as _, remote.len() as _);
    // SAFETY: both lists are valid, the kernel checks each address, and the caller allows the write.
    let copied = unsafe { call(pid as i32, local.as_ptr(), locals, remote.as_ptr(), remotes, 0) };
    match usize::try_from(copied) {
        Ok(copied) if copied == local.iter().map(|segment| segment.iov_len).sum::<usize>() => {
            Ok(())
        }
        Ok(_) => Err(Failure::Fault(io::Error::from_raw_os_error(libc::EFAULT))),
        Err(_) => match io::Error::last_os_error() {
            cause if matches!(cause.raw_os_error(), Some(libc::EFAULT | libc::ESRCH)) => {
                Err(Failure::Fault(cause))
            }
            _ => Err(Failure::Refused),
        },
    }
}
