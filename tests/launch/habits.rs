//! Job scripts that were written for other launchers, and for batch systems other than Slurm.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::process::Command;

use farside_fabric::topology::Machine;

use crate::harness::{FARSIDE, Outcome, Site, WHERE, as_rank, run, sorted, with_shell};
use crate::support::require;

fn launch(command: &mut Command, line: &str) -> Outcome {
    run(command.args(shlex::split(line).unwrap()))
}

#[test]
fn each_program_has_its_own_folder_variables_and_hosts() {
    let scratch = tempfile::tempdir().unwrap();
    let folder = scratch.path().canonicalize().unwrap();
    fs::create_dir_all(folder.join("work/bin")).unwrap();
    symlink("/bin/sh", folder.join("work/bin/hidden")).unwrap();
    let show = "-c 'echo $PMI_RANK $FARSIDE_JOB_HOST $(pwd -P) $A $B'";
    let programs = [
        format!("-n 1 -host a -env A own -wdir work bin/hidden {show}"),
        format!("-np 2 -host b,a -genv B=late -path work/bin hidden {show}"),
    ];
    let file = format!("\u{feff}# all\r\n-genv A \\\r\n all\r\n\r\n{}\r\n", programs.join("\r\n"));
    fs::write(folder.join("job"), file).unwrap();
    let here = folder.display();
    let expected = [
        format!("0 a {here}/work own late"),
        format!("1 b {here} all late"),
        format!("2 a {here} all late"),
    ];
    for line in [&format!("-genv A all {}", programs.join(" : ")), "-configfile job"] {
        assert_eq!(launch(with_shell(":").current_dir(&folder), line).lines(), expected);
    }
}

#[test]
fn a_list_limits_the_variables_that_travel() {
    let show = "sh -c 'echo $PMI_RANK $A $B $FARSIDE_C'";
    let mut command = with_shell("unset A B FARSIDE_C");
    command.envs([("A", "a"), ("B", "b"), ("FARSIDE_C", "c")]);
    let line = format!("-H n -genvlist B -n 1 {show} : -n 1 -envall {show} : -n 1 -envnone {show}");
    assert_eq!(launch(&mut command, &line).lines(), ["0 b c", "1 a b c", "2 c"]);
}

#[test]
fn tuning_options_are_ignored_in_one_line() {
    let line = "--mca btl self -iface ib0 --prtemca a b -l -np 2 echo --mca -l";
    let outcome = launch(&mut Site::local().bare(), line);
    assert_eq!((outcome.status, sorted(&outcome.out)), (0, vec!["[0] --mca -l", "[1] --mca -l"]));
    let ignored = "--mca btl, --prtemca a, -iface ib0";
    assert_eq!(outcome.err, format!("farside: ignoring options of another MPI: {ignored}\n"));
}

#[test]
fn ranks_that_are_mapped_by_node_know_their_neighbours() {
    as_rank(|job| eprintln!("{} {:?}", job.rank(), job.neighbours()));
    let site = Site::cluster().unwrap_or_else(Site::local);
    let outcome = run(&mut site.this_test(&["--map-by", "node"]));
    let pairs = if site.first == site.last { ["0, 1, 2, 3"; 2] } else { ["0, 2", "1, 3"] };
    assert_eq!(sorted(&outcome.err), [0, 1, 2, 3].map(|r| format!("{r} [{}]", pairs[r % 2])));
}

#[test]
fn a_run_its_report_and_a_dry_run_agree_on_sockets() {
    let usable = Machine::discover_cpus().unwrap().binding();
    if !require(usable.starts_with(&[0, 1]), "CPUs 0 and 1") {
        return;
    }
    let on_two_sockets = |shell, line| {
        let mut command = with_shell(shell);
        launch(command.env("HWLOC_SYNTHETIC", "pack:2 pu:1(indexes=1,0)"), line)
    };
    let line = "-H a -npersocket 1 --bind-to socket --report-bindings -l \
                awk '/^Cpus_allowed_list/ { print $2 }' /proc/self/status";
    let outcome = on_two_sockets(":", line);
    assert_eq!(sorted(&outcome.out), ["[0] 0", "[1] 1"]);
    let report = [0, 1].map(|rank| format!("farside: rank {rank} on a is bound to CPUs {rank}"));
    assert_eq!(sorted(&outcome.err), report);

    let outcome = on_two_sockets(":", "-H a -npersocket 1 --bind-to socket --dry-run absent");
    let rows = outcome.out.lines().skip(1).take(2);
    let rows: Vec<Vec<_>> = rows.map(|row| row.split_whitespace().take(3).collect()).collect();
    assert_eq!(rows, [["0", "a", "0"], ["1", "a", "1"]]);

    let outcome = on_two_sockets(":", "-H a:2,b:2 --map-by slot:PE=2 printenv FARSIDE_JOB_HOST");
    assert_eq!(outcome.lines(), ["a", "b"]);

    let why = "a has room for 4 ranks, but the launcher's host for 2; say how many with --ppn";
    on_two_sockets("export HWLOC_SYNTHETIC=\"pack:4 pu:1\"", "-H a -npersocket 1 true")
        .assert_failed(1, why);
}

#[test]
fn a_batch_system_gives_the_hosts_and_its_way_to_reach_them() {
    let folder = tempfile::tempdir().unwrap();
    for (name, options) in [("ssh", "-T"), ("blaunch", ""), ("qrsh", "-inherit")] {
        let script = format!(
            "#!/bin/sh\nfor o in {options}; do [ $1 = $o ] && shift; done\nVIA={name} exec sh -c \"$2\""
        );
        fs::write(folder.path().join("script"), script).unwrap();
        // A file that this process has open for writing could not be run.
        run(Command::new("cp").args(["script", name]).current_dir(&folder));
        fs::set_permissions(folder.path().join(name), fs::Permissions::from_mode(0o755)).unwrap();
    }
    fs::write(folder.path().join("slots"), "a\na\nb\n").unwrap();
    fs::write(folder.path().join("pe"), "a 2 all.q@a UNDEFINED\nb 1 all.q@b <NULL>\n").unwrap();
    fs::write(folder.path().join("here"), "localhost\n").unwrap();
    let within = |variables: &[(&str, &str)]| {
        let mut command = Site::local().bare();
        command.env("PATH", format!("{}:{}", folder.path().display(), env!("PATH")));
        command.envs(variables.iter().copied()).current_dir(&folder);
        launch(&mut command, "sh -c 'echo $PMI_RANK $FARSIDE_JOB_HOST $VIA'")
    };
    for (variables, via) in [
        (&[("PBS_NODEFILE", "slots")][..], "ssh"),
        (&[("LSB_MCPU_HOSTS", "a 2 b 1 ")], "blaunch"),
        (&[("LSB_DJOB_HOSTFILE", "slots")], "blaunch"),
        (&[("LSB_HOSTS", "a a b"), ("LSB_DJOB_HOSTFILE", "gone")], "blaunch"),
        (&[("PE_HOSTFILE", "pe"), ("PBS_NODEFILE", "slots")], "qrsh"),
    ] {
        assert_eq!(
            within(variables).lines(),
            ["0 a", "1 a", "2 b"].map(|it| format!("{it} {via}"))
        );
    }
    let submitted_from_slurm = [("SLURM_JOB_NODELIST", "x,y"), ("PBS_NODEFILE", "here")];
    assert_eq!(within(&submitted_from_slurm).lines(), ["0 localhost"]);
    within(&[("PBS_NODEFILE", "gone")])
        .assert_failed(1, "PBS_NODEFILE: host file gone: No such file or directory");
}

#[test]
fn a_pipe_is_a_host_file_if_it_ends() {
    let folder = tempfile::tempdir().unwrap();
    let bash =
        |script: String| run(Command::new("bash").args(["-c", &script]).current_dir(&folder));
    let hosts = "<(echo localhost; sleep 0.1; echo localhost)";
    assert_eq!(bash(format!("'{FARSIDE}' run -f {hosts} printenv PMI_SIZE")).lines(), ["2", "2"]);
    bash(format!("mkfifo silent; '{FARSIDE}' run -f silent true"))
        .assert_failed(1, "host file silent: it has not ended within 3 s");
}

#[test]
fn an_ipv6_address_reaches_the_remote_shell_without_brackets() {
    let mut command = with_shell("[ $0 = fd00::1 ] || exit");
    let outcome = run(command.args(["-H", "[fd00::1]:2"]).args(WHERE));
    assert_eq!(outcome.lines(), ["0 fd00::1 0", "1 fd00::1 1"]);
}
