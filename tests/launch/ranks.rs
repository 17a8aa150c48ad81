//! What a rank is started with: program, arguments, environment, folder and cores.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::symlink;
use std::process::Command;

use farside_fabric::topology::Machine;

use crate::harness::{FARSIDE, Site, run};

#[test]
fn a_plain_program_runs_on_its_host() {
    for site in Site::all() {
        let (first, last) = (&site.first, &site.last);
        let expected = [0, 1, 2, 3].map(|r| format!("[{r}] {}", if r < 2 { first } else { last }));
        assert_eq!(run(&mut site.command(&["--tag-output", "uname", "-n"])).lines(), expected);
    }
}

#[test]
fn arguments_arrive_intact() {
    let arguments = ["two  words", "", "'$HOME' \"`id`\" * \\", "-np", "--", "--hosts"];
    for site in Site::all() {
        let mut command = site.script(&[], r#"printf '<%s>' "${@:2}"; printf %q "$1"; echo"#);
        command.arg(OsStr::from_bytes(b"\xff\n")).args(arguments);
        let expected = format!("<{}>$'\\377\\n'", arguments.join("><"));
        assert_eq!(run(&mut command).lines(), [&expected; 4]);
    }
}

#[test]
fn the_environment_and_the_working_folder_travel() {
    let scratch = tempfile::Builder::new().prefix("a folder").tempdir().unwrap();
    let folder = scratch.path().canonicalize().unwrap();
    for site in Site::all() {
        let options = ["-x", "SET=a=b c", "-x", "KEPT", "-x", "UNSET", "--netmap", "a+b"];
        let script = r#"echo "$(pwd -P)|$LD_LIBRARY_PATH|$SET|$KEPT|${UNSET-no}${HWLOC_PLUGINS_PATH+leaked}|$FARSIDE_NETMAP|${PMIX_RANK-no}""#;
        let mut command = site.script(&options, script);
        command.envs([
            ("LD_LIBRARY_PATH", "/l"),
            ("SET", "old"),
            ("KEPT", "$k"),
            ("PMIX_RANK", "7"),
        ]);
        let expected = format!("{}|/l|a=b c|$k|no|a+b|no", folder.display());
        assert_eq!(run(command.current_dir(&folder)).lines(), [&expected; 4]);
    }
}

#[test]
fn several_programs_form_one_job() {
    let show = "echo cmd=get_appnum >&$PMI_FD; read -r a <&$PMI_FD; echo $PMI_RANK/$PMI_SIZE $0 $A $B ${a##*=}";
    for site in Site::all() {
        let mut command = site.command(&["-np", "1", "-x", "A=all", "bash", "-c", show, "manager"]);
        command.args([":", "-np", "2", "-x", "B=own", "bash", "-c", show, "worker"]);
        let expected = ["0/3 manager all 0", "1/3 worker all own 1", "2/3 worker all own 1"];
        assert_eq!(run(&mut command).lines(), expected);
    }
}

#[test]
fn mpiexec_and_mpirun_are_farside_run_and_find_a_program_in_the_working_folder() {
    let folder = tempfile::tempdir().unwrap();
    symlink("/bin/sh", folder.path().join("my-program")).unwrap();
    for name in ["mpiexec", "mpirun"] {
        symlink(FARSIDE, folder.path().join(name)).unwrap();
        let mut command = Command::new(folder.path().join(name));
        command.args(["--allow-run-as-root", "--oversubscribe", "-host", "localhost", "-np", "2"]);
        command.args(["-bind-to", "none", "my-program", "-c", "echo $PMI_RANK"]);
        assert_eq!(run(command.current_dir(&folder)).lines(), ["0", "1"]);
    }
}

#[test]
fn ranks_are_bound_only_if_there_are_enough_cores() {
    let machine = Machine::discover_cpus().unwrap();
    let cores = machine.cores(&machine.binding());
    let mut all = cores.concat();
    all.sort_unstable();
    let list = |cpus: &[usize]| cpus.iter().map(usize::to_string).collect::<Vec<_>>().join(",");
    let script = r#"
        ranges=$(awk '/^Cpus_allowed_list/ { gsub(",", " "); $1 = ""; print }' /proc/self/status)
        echo $PMI_RANK $(for r in $ranges; do seq ${r%-*} ${r#*-}; done | paste -sd,) $FARSIDE_JOB_CPUS"#;
    let (each, crowd) = (cores.len(), cores.len() + 1);
    let by_default = [(each, None, true), (crowd, None, false), (1, None, false)];
    let by_name = [
        (each, "core", true),
        (crowd, "core", false),
        (1, "core", true),
        (1, "auto", false),
        (each, "none", false),
    ];
    let by_name = by_name.map(|(ranks, name, bound)| (ranks, Some(name), bound));
    for (ranks, binding, bound) in by_default.into_iter().chain(by_name) {
        let count = ranks.to_string();
        let mut options = vec!["-n", &count];
        options.extend(binding.into_iter().flat_map(|name| ["--bind-to", name]));
        let cpus = |rank: usize| list(if bound { &cores[rank] } else { &all });
        let mut expected: Vec<_> =
            (0..ranks).map(|r| format!("{r} {} {}", cpus(r), list(&all))).collect();
        expected.sort();
        assert_eq!(run(&mut Site::local().script(&options, script)).lines(), expected);
    }
}

#[test]
fn a_host_may_have_more_ranks_than_the_soft_limit_on_descriptors_allows() {
    let script =
        format!("ulimit -Sn 64; exec '{FARSIDE}' run -H localhost -n 40 printenv PMI_SIZE");
    assert_eq!(run(Command::new("bash").args(["-c", &script])).lines(), ["40"; 40]);
}

#[test]
fn a_bad_command_line_starts_nothing_and_says_why() {
    for (arguments, message) in [
        ("echo : -n 1 echo", "each program of a job with `:` needs its own -n"),
        ("-n 1 : -n 1 echo", "there is no program before `:`"),
        ("-n 1 echo : -n 1", "there is no program after `:`"),
        ("-wdri /tmp echo", "unknown option `-wdri`; --help lists the options"),
        ("--stdin all echo", "`--stdin` is not supported; standard input goes to rank 0"),
        ("-f /dev/zero echo", "host file /dev/zero: it has more than 64 MiB"),
        ("-configfile /dev/zero", "-configfile /dev/zero: it has more than 64 MiB"),
        ("-f / echo", "host file /: Is a directory"),
        ("-H a:16777216 echo", "a job has at most 1048576 ranks, not 16777216"),
        ("-H n[1-16777216] echo", "--hosts: more than 100000 hosts in `n[1-16777216]`"),
        ("-x =1 echo", "-x needs NAME or NAME=VALUE, not `=1`"),
        (
            "-x FARSIDE_PEER_TIMEOUT=soon echo",
            "FARSIDE_PEER_TIMEOUT=soon: expected a number of seconds above 0",
        ),
        ("--hosts a:0 echo", "--hosts: the slots must be a whole number above 0 in `a:0`"),
        ("--ppn 2 -n 3 echo", "--ppn leaves room for 2 ranks, not 3; raise it or add hosts"),
        ("--stats-json /dev/null/s echo", "cannot write /dev/null/s: Not a directory"),
        ("--trace /dev/full echo", "cannot write /dev/full: No space left on device"),
    ] {
        let outcome = run(Site::local().bare().args(arguments.split(' ')));
        outcome.assert_failed(1, message);
        assert_eq!(outcome.out, "");
    }
}
