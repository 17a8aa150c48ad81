//! Runs the C programs that use files. Each opens with what it checks.

use std::process::Command;

use crate::harness::{ONE_HOST_AND_TWO, Program, stdout_of};
use crate::support::require;

/// Runs a program on one host and two, each time in a new folder, once `adapt` has had its command.
fn passes_in_a_folder(name: &str, adapt: impl Fn(&mut Command) -> &mut Command) {
    let program = Program::test(name);
    for mut command in ONE_HOST_AND_TWO.iter().filter_map(|hosts| program.on(hosts)) {
        let folder = tempfile::tempdir().unwrap();
        assert_eq!(stdout_of(adapt(command.arg(folder.path()))), "ok\n");
    }
}

#[test]
fn every_form_of_access_moves_its_own_bytes_and_no_others() {
    passes_in_a_folder("file_access", |command| command);
}

#[test]
fn every_failure_on_a_file_has_its_class_and_leaves_no_rank_waiting() {
    passes_in_a_folder("file_errors", |command| command);
}

#[test]
fn a_nonblocking_access_does_not_wait_for_its_ranks_lock() {
    let (program, folder) = (Program::test("file_beside_lock"), tempfile::tempdir().unwrap());
    if let Some(mut command) = program.on(&[1, 1]) {
        assert_eq!(stdout_of(command.arg(folder.path())), "ok\n");
    }
}

#[cfg(feature = "test-device")]
#[test]
fn device_buffers_are_written_and_read() {
    passes_in_a_folder("file_devices", |command| command.env("FARSIDE_TEST_DEVICE", "16777216"));
}

#[test]
fn a_disk_that_fills_up_is_an_error_and_not_a_signal() {
    let folder = tempfile::tempdir().unwrap();
    let on_small_disk = || {
        let mut command = Command::new("unshare");
        let script = r#"mount -t tmpfs -o size=512k small "$0" && exec "$@""#;
        command.args(["--mount", "sh", "-c", script]).arg(folder.path());
        command
    };
    let mounts = on_small_disk().arg("true").output().is_ok_and(|it| it.status.success());
    if require(mounts, "root and util-linux to mount a small disk") {
        let program = Program::test("file_errors");
        let job = program.on(&[2]).unwrap();
        let mut command = on_small_disk();
        command.arg(job.get_program()).args(job.get_args()).arg(folder.path()).arg("small");
        assert_eq!(stdout_of(&mut command), "ok\n");
    }
}
