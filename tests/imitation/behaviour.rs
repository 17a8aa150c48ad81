//! What Farside promises on an RDMA NIC.

use crate::harness::{Program, ROOT, stdout_of};
use crate::job;
use crate::support::Imitation;

fn passes(imitation: &Imitation, rails: u32, name: &str, arguments: &[&str]) {
    let program = Program::build(&format!("tests/imitation/c/{name}.c"));
    let Some(mut command) = job(imitation, rails, &program.path) else { return };
    assert_eq!(stdout_of(command.args(arguments)), "ok\n");
}

/// Farside chooses the provider by itself here, and so opens a tcp spare beside it.
fn passes_beside_a_spare(imitation: &Imitation, case: &str) {
    let program = Program::build("tests/imitation/c/spares.c");
    let wrapper = format!("{ROOT}/tests/imitation/with-rdma-device");
    let Some(mut command) = job(imitation, 1, wrapper) else { return };
    command.arg(&program.path).arg(case).env("FARSIDE_FABRIC", "ofi");
    assert_eq!(stdout_of(&mut command), "ok\n");
}

/// `NAME: PROVIDER... => BODY` makes the test `NAME::PROVIDER` for each provider.
macro_rules! on_each {
    ($($name:ident: $($provider:ident)+ => $body:expr;)+) => {$(
        mod $name {
            use super::*;
            $(
                #[test]
                fn $provider() {
                    let body: fn(Imitation) = $body;
                    body(Imitation::of(stringify!($provider)));
                }
            )+
        }
    )+};
}

on_each! {
    registrations_are_reused: verbs cxi => |nic| passes(&nic, 2, "registrations", &["reused"]);
    registrations_are_never_stale: verbs cxi => |nic| passes(&nic, 2, "registrations", &["changed"]);
    shmat_leaves_no_registration_stale: verbs => |nic| passes(&nic, 2, "registrations", &["shmat"]);
    nothing_watches_memory_after_the_job: verbs => |nic| passes(&nic, 1, "afterwards", &[]);
    synchronisation_means_delivered: verbs cxi psm3 efa => |nic| {
        let file = tempfile::NamedTempFile::new().unwrap();
        passes(&nic.with("--write-delay 2000000"), 2, "delivery", &[file.path().to_str().unwrap()]);
    };
    large_sends_go_by_rdma_on_both_rails: verbs cxi => |nic| passes(&nic, 2, "large", &["sends"]);
    dynamic_windows_go_by_rdma_on_both_rails: verbs cxi => |nic| passes(&nic, 2, "large", &["dynamic"]);
    a_computing_target_is_served: verbs psm3 efa => |nic| passes(&nic, 1, "progress", &[]);
    failed_injections_are_repeated: verbs cxi => |nic| {
        passes(&nic.with("--refuse-every 5 --lose-every 97"), 2, "injections", &[]);
    };
    a_slow_connection_ends_up_on_the_nic: verbs => |nic| {
        passes_beside_a_spare(&nic.with("--connect-time 2000000"), "slow");
    };
    small_puts_poll_no_idle_spare: verbs cxi => |nic| passes_beside_a_spare(&nic, "idle");
}
