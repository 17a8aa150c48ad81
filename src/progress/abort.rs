//! How a rank ends its whole job: it says why, delivers its reports, and stops in its debugger if it has one.
#![allow(unsafe_code)]

use std::time::Duration;

use farside_fabric::bootstrap::{Abort, Bootstrap};
use farside_fabric::signals;

use super::Node;
use crate::mutex::lock;

pub(super) fn abort(node: &Node, abort: Abort<'_>) -> ! {
    let Abort { status, reason, .. } = abort;
    if node.simulated {
        panic!("rank {} aborted with status {status}: {reason}", node.rank);
    }
    flush_streams();
    // A second thread that aborts waits here, and does not end the process under the first.
    let mut reporter = lock(&node.reporter);
    let mut deliver = || reporter.take().into_iter().for_each(|it| it.deliver_before_abort());
    if signals::is_traced() {
        abort.announce(node.rank);
        tell_launcher(node, |launcher| launcher.report_debugger(Some(abort)));
        deliver();
        signals::stop_in_debugger();
    }
    tell_launcher(node, |launcher| launcher.abort(abort));
    deliver();
    exit(status)
}

/// The same for a process that is in no job.
pub fn abort_alone(Abort { status, reason, stack }: Abort<'_>) -> ! {
    flush_streams();
    let text = format!("farside: {reason}{stack}\n");
    let _ = std::io::Write::write_all(&mut std::io::stderr(), text.as_bytes());
    if signals::is_traced() {
        signals::stop_in_debugger();
    }
    exit(status)
}

/// The thread that holds the launcher's connection may be waiting on it for ever.
fn tell_launcher(node: &Node, tell: impl FnOnce(&mut dyn Bootstrap)) {
    for _ in 0..100 {
        if let Ok(mut bootstrap) = node.bootstrap.try_lock() {
            return tell(&mut **bootstrap);
        }
        std::thread::sleep(Duration::from_millis(2));
    }
}

fn flush_streams() {
    let _ = std::io::Write::flush(&mut std::io::stdout());
    // SAFETY: a null stream means all of C's streams.
    unsafe { libc::fflush(std::ptr::null_mut()) };
}

fn exit(status: i32) -> ! {
    // SAFETY: this ends the process, without exit handlers that could wait for the job.
    unsafe { libc::_exit(status) }
}
