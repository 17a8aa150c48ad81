//! Runs the programs in `c/` and the C examples. Each program opens with what it checks.

use std::fs;
use std::process::Command;

use crate::harness::{ABI, Abi, ONE_HOST_AND_TWO, Program, job, passes, stdout_of};
use crate::support::require;

#[test]
fn every_mistake_is_named_and_changes_no_byte() {
    passes("mistakes", ONE_HOST_AND_TWO, &[]);
}

#[test]
fn windows_of_every_flavour_serve_every_call() {
    passes("windows", ONE_HOST_AND_TWO, &[]);
}

#[test]
fn allocated_memory_is_mapped_while_it_is_attached() {
    passes("dynamic", ONE_HOST_AND_TWO, &[]);
}

#[cfg(feature = "test-device")]
#[test]
fn device_pointers_are_classified_in_every_call() {
    let program = Program::test("devices");
    for mut command in ONE_HOST_AND_TWO.iter().filter_map(|hosts| program.on(hosts)) {
        assert_eq!(stdout_of(command.env("FARSIDE_TEST_DEVICE", "16777216")), "ok\n");
    }
}

#[test]
fn situations_that_trouble_other_libraries_are_handled() {
    for hosts in [&[2][..], &[1, 1]] {
        let file = tempfile::NamedTempFile::new().unwrap();
        passes("situations", &[hosts], &[file.path().to_str().unwrap()]);
    }
}

#[test]
fn windows_use_files_and_migrate_pages() {
    for hosts in ONE_HOST_AND_TWO {
        let folder = tempfile::tempdir().unwrap();
        passes("storage", &[hosts], &[folder.path().to_str().unwrap()]);
    }
}

#[test]
fn allocated_memory_behaves_like_mallocs() {
    for hosts in ONE_HOST_AND_TWO {
        let folder = tempfile::tempdir().unwrap();
        passes("heap", &[hosts], &[folder.path().to_str().unwrap()]);
    }
}

#[test]
fn the_programs_operation_runs_only_on_its_thread() {
    passes("callbacks", &[&[2], &[4], &[2, 1]], &[]);
}

#[test]
fn finalize_completes_a_receive_whose_request_was_freed() {
    passes("freed", &[&[2], &[1, 1], &[2, 1]], &[]);
}

#[test]
fn closed_standard_streams_stay_harmless() {
    for when in ["before", "after"] {
        let folder = tempfile::tempdir().unwrap();
        passes("streams", ONE_HOST_AND_TWO, &[folder.path().to_str().unwrap(), when]);
    }
}

#[test]
fn ranks_run_in_namespaces_of_their_own() {
    let user = ["--user", "--map-current-user"];
    let allowed = Command::new("unshare").args(user).arg("true").status();
    if !require(allowed.is_ok_and(|status| status.success()), "user namespaces") {
        return;
    }
    let programs = ["containers", "windows", "messages"].map(Program::test);
    for more in
        [&[][..], &["--pid", "--fork"], &["--pid", "--fork", "--mount-proc", "--net", "--ipc"]]
    {
        for program in &programs {
            let mut command = job(&[3], "unshare").unwrap();
            assert_eq!(stdout_of(command.args(user).args(more).arg(&program.path)), "ok\n");
        }
    }
    // As under another launcher, which gives the ranks no socket.
    let mut command = job(&[3], "env").unwrap();
    command.args(["-u", "FARSIDE_JOB_SOCKET", "unshare"]).args(user).args(["--pid", "--fork"]);
    assert_eq!(stdout_of(command.arg(&programs[0].path)), "ok\n");
}

#[test]
fn datatypes_decode_count_and_pack() {
    passes("datatypes", &[&[1]], &[]);
}

#[test]
fn communicators_have_the_right_members() {
    passes("communicators", &[&[4], &[1, 3]], &[]);
}

#[test]
fn messages_match_and_requests_complete() {
    passes("messages", &[&[1], &[2], &[2, 1]], &[]);
}

#[test]
fn collectives_agree_with_plain_loops() {
    passes("collectives", &[&[1], &[4], &[3, 2]], &[]);
}

#[test]
fn collectives_keep_the_rules_of_their_forms() {
    passes("forms", &[&[2], &[3, 1]], &[]);
}

#[test]
fn random_collectives_leave_the_same_bytes_in_every_form_and_on_any_hosts() {
    let program = Program::build("tests/interop/collectives.c");
    let jobs = [&[5][..], &[3, 2]].into_iter().filter_map(|hosts| program.on(hosts));
    let digests = Vec::from_iter(jobs.map(|mut job| stdout_of(job.args(["1", "60"]))));
    assert!(digests.iter().all(|it| it.lines().count() == 241 && *it == digests[0]));
}

#[test]
fn bad_handles_get_their_class() {
    passes("handles", &[&[1]], &[]);
}

#[test]
fn a_profiler_replaces_functions() {
    passes("profiler", &[&[2]], &[]);
}

#[test]
fn the_environment_works_and_unsupported_functions_say_so() {
    let header = fs::read_to_string(ABI.headers().join("mpi.h")).unwrap();
    let unsupported = header.lines().filter(|line| line.ends_with("/* unsupported */"));
    let names: Vec<_> = unsupported.map(|line| line.split([' ', '(']).nth(1).unwrap()).collect();
    passes("environment", &[&[2]], &names);
}

#[test]
fn a_program_without_a_launcher_is_a_job_of_one_rank() {
    assert_eq!(stdout_of(&mut Command::new(&Program::test("collectives").path)), "ok\n");
}

#[test]
fn a_fatal_error_ends_the_job_with_its_message() {
    let program = Program::test("endings");
    let [range, unsupported, other] = if *ABI == Abi::Mpich { [55, 44, 15] } else { [48, 55, 16] };
    let endings = [
        ("abort", 42, "MPI_Abort with error code 42"),
        ("fatal", range, "56..72"),
        ("unsupported", unsupported, "MPI_Close_port: Farside does not support"),
        ("early", other, "MPI_Comm_rank: MPI is not initialised"),
        ("late", other, "MPI_Win_fence: MPI_Finalize has been called"),
    ];
    for (ending, status, message) in endings {
        let output = program.on(&[2]).unwrap().arg(ending).output().unwrap();
        let (stdout, stderr) =
            (String::from_utf8_lossy(&output.stdout), String::from_utf8_lossy(&output.stderr));
        assert!(
            stderr.contains(message) && !stdout.contains("survived"),
            "{ending}: {stdout}{stderr}"
        );
        assert!(status == other || stdout.contains("last words"), "{ending}: {stdout}");
        assert_eq!(output.status.code(), Some(status), "{ending}: {stderr}");
    }
}

#[test]
fn the_examples_check_themselves() {
    for (source, arguments) in
        [("examples/halo.c", &["12", "10"][..]), ("examples/matmul.c", &["4"])]
    {
        let program = Program::build(source);
        for mut command in [&[1][..], &[4], &[2, 1]].iter().filter_map(|hosts| program.on(hosts)) {
            let report = stdout_of(command.args(arguments));
            assert!(report.contains(" s, 0 "), "{report}");
        }
    }
}

#[test]
fn valgrind_finds_nothing_in_the_halo_exchange() {
    if require(Command::new("valgrind").arg("--version").output().is_ok(), "valgrind") {
        let program = Program::build("examples/halo.c");
        let options = [
            "--quiet",
            "--error-exitcode=9",
            "--leak-check=full",
            "--errors-for-leak-kinds=definite",
        ];
        stdout_of(job(&[2], "valgrind").unwrap().args(options).arg(&program.path).args(["6", "3"]));
    }
}
