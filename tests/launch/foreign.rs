//! Tasks of launchers that offer no protocol, and programs that only look like them.

use std::path::Path;
use std::process::Command;
use std::{env, fs, thread};

use crate::harness::{as_rank, run};

const ALONE: &str = "rank 0 of 1\n";

fn play_rank() {
    as_rank(|job| eprintln!("rank {} of {}", job.rank(), job.size()));
}

/// What the calling test says as a program that `script` starts as `"$@"`, with only `variables` set.
fn start_by(script: Option<&Path>, variables: &str) -> String {
    let mut words = Vec::from_iter(script.map(|script| ["/bin/sh".into(), script.into()])).concat();
    words.push(env::current_exe().unwrap());
    let mut command = Command::new(&words[0]);
    command.args(&words[1..]).args(["--exact", thread::current().name().unwrap(), "--nocapture"]);
    command.env_clear().envs(variables.split_whitespace().map(|it| it.split_once('=').unwrap()));
    run(&mut command).err
}

fn start(variables: &str) -> String {
    start_by(None, variables)
}

#[test]
fn a_task_among_others_is_refused_with_its_launcher_and_the_way_out() {
    play_rank();
    let shasta = "SLURM_STEP_NUM_TASKS=4 PALS_RANKID=0 PMI_SIZE=4 PMI_RANK=0";
    for (variables, launcher, way_out) in [
        ("SLURM_STEP_NUM_TASKS=4 SLURM_PROCID=0", "Slurm's srun", "srun --mpi=pmi2"),
        (shasta, "Slurm's srun", "srun --mpi=pmix"),
        ("SLURM_STEP_NUM_TASKS=4 SLURM_PTY_PORT=1 SLURM_PROCID=2", "Slurm's srun", "--mpi=pmi2"),
        ("PALS_RANKID=0", "Cray PALS", "--pmi=pmix"),
        ("ALPS_APP_PE=0", "Cray's aprun", "farside run"),
        ("JSM_NAMESPACE_SIZE=2", "jsrun", "farside run"),
        ("FLUX_JOB_SIZE=2 PALS_RANKID=0", "Flux", "pmi=simple"),
        ("FLUX_JOB_SIZE=2 SLURM_STEP_NUM_TASKS=2 SLURM_PTY_PORT=1", "Flux", "pmi=simple"),
        ("OMPI_COMM_WORLD_SIZE=2 SLURM_STEP_NUM_TASKS=1", "Open MPI's mpirun", "farside run"),
        ("MV2_COMM_WORLD_SIZE=2", "MVAPICH's mpirun_rsh", "farside run"),
        ("PMI_PORT=host:1 PMI_ID=0", "Hydra", "-pmi-port"),
        ("PMI_SIZE=2", "a launcher", "farside run"),
    ] {
        let said = start(variables);
        let names_it = said.contains(&format!("{launcher} started this process"));
        assert!(names_it && said.contains(way_out), "{variables}: {said}");
    }
}

#[test]
fn an_only_task_and_a_program_started_by_hand_are_jobs_of_one() {
    play_rank();
    for variables in [
        "",
        "SLURM_JOB_ID=7 SLURM_NTASKS=8 SLURM_PROCID=0",
        "SLURM_STEP_NUM_TASKS=1 PALS_RANKID=0 PMI_SIZE=1",
        "SLURM_STEP_NUM_TASKS=4 SLURM_PTY_PORT=1 PALS_RANKID=0 PMI_SIZE=4",
        "FLUX_JOB_SIZE=1",
        "JSM_NAMESPACE_SIZE=1",
        "PMI_RANK=3 FARSIDE_JOB_HOST=a",
    ] {
        assert_eq!(start(variables), ALONE, "{variables}");
    }
}

#[test]
fn the_size_of_a_job_of_pals_is_read_from_its_file() {
    play_rank();
    let file = tempfile::NamedTempFile::new().unwrap();
    let with_size = |size: u32| {
        let mut header = [0_u32; 40];
        (header[0], header[20]) = (5, size);
        fs::write(&file, bytemuck::bytes_of(&header)).unwrap();
        start(&format!("PALS_RANKID=0 PALS_APINFO={}", file.path().display()))
    };
    assert_eq!(with_size(1), ALONE);
    assert!(with_size(6).contains("one of 6 tasks"));
}

#[test]
fn a_batch_script_is_no_task_but_a_step_from_a_terminals_shell_is() {
    play_rank();
    let folder = tempfile::tempdir().unwrap();
    let under = |name: &str, prefix: &str| {
        let script = folder.path().join(name);
        let body = format!("exec {prefix} /bin/sh -c 'SLURM_TASK_PID=$$ \"$@\"; :' \"$0\" \"$@\"");
        fs::write(&script, body).unwrap();
        start_by(Some(&script), "SLURM_STEP_NUM_TASKS=4 SLURM_PROCID=0 SLURM_PTY_PORT=1")
    };
    assert_eq!(under("slurm_script", ""), ALONE);
    // A step that is started from the terminal's shell has none of its own.
    assert!(under("wrapper", "/usr/bin/setsid --wait").contains("one of 4 tasks"));
}

#[test]
fn pmix_without_its_library_names_the_launcher() {
    play_rank();
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("libpmix.so.2"), "not a library").unwrap();
    let with_size = |size: u32| {
        let path = folder.path().display();
        start(&format!("PMIX_RANK=0 OMPI_COMM_WORLD_SIZE={size} LD_LIBRARY_PATH={path}"))
    };
    let said = with_size(2);
    assert!(said.contains("Open MPI's mpirun speaks PMIx, but libpmix.so.2 cannot"), "{said}");
    assert_eq!(with_size(1), ALONE);
}

#[test]
fn a_closed_socket_of_pmi_is_an_error() {
    play_rank();
    let said = start("PMI_FD=1 PMI_RANK=0 PMI_SIZE=2");
    assert!(said.contains("PMI_FD=1 is not an open socket"), "{said}");
}
