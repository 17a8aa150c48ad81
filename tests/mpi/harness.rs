//! Installs the library once, and builds and runs C programs with it.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};
use std::sync::LazyLock;

use tempfile::TempDir;

use crate::support::Placement;

pub const ROOT: &str = env!("CARGO_MANIFEST_DIR");

/// Where `mpi/install` has put a debug build.
pub static PREFIX: LazyLock<PathBuf> = LazyLock::new(|| {
    let prefix = Path::new(env!("CARGO_TARGET_TMPDIR")).join("mpi");
    stdout_of(&mut install(&prefix));
    prefix
});

pub fn install(prefix: &Path) -> Command {
    let features = if cfg!(feature = "test-device") { "test-device" } else { "" };
    let mut command = Command::new(format!("{ROOT}/mpi/install"));
    command.arg(prefix).envs([("PROFILE", "dev"), ("FEATURES", features)]);
    command
}

/// Runs a command that must succeed.
pub fn stdout_of(command: &mut Command) -> String {
    let Output { status, stdout, stderr } =
        command.output().unwrap_or_else(|error| panic!("{command:?}: {error}"));
    let (stdout, stderr) = (String::from_utf8_lossy(&stdout), String::from_utf8_lossy(&stderr));
    assert!(status.success(), "{command:?}: {status}\n{stdout}{stderr}");
    stdout.into_owned()
}

pub fn tool(name: &str) -> Command {
    Command::new(PREFIX.join("bin").join(name))
}

#[derive(Clone, Copy, PartialEq)]
pub enum Abi {
    Standard,
    Mpich,
}

/// `TEST_ABI=mpich` builds the C programs for that ABI.
pub static ABI: LazyLock<Abi> = LazyLock::new(|| match std::env::var("TEST_ABI").as_deref() {
    Err(_) => Abi::Standard,
    Ok("mpich") => Abi::Mpich,
    Ok(other) => panic!("TEST_ABI is {other}, but can only be mpich"),
});

impl Abi {
    pub fn headers(self) -> PathBuf {
        PREFIX.join(if self == Self::Mpich { "include/mpich-abi" } else { "include" })
    }

    fn compiler(self, source: &Path) -> Command {
        if self == Self::Standard {
            let mut mpicc = tool("mpicc");
            mpicc.arg(source);
            return mpicc;
        }
        let (mut cc, folder) = (Command::new("cc"), PREFIX.join("lib/mpich-abi"));
        cc.arg(source).arg("-I").arg(self.headers()).arg("-L").arg(&folder).arg("-lmpi");
        cc.args(["-Xlinker", "-rpath", "-Xlinker"]).arg(folder);
        cc
    }
}

/// A C program.
pub struct Program {
    pub path: PathBuf,
    _folder: TempDir,
}

impl Program {
    /// `source` is a path in the repository.
    pub fn build(source: &str) -> Self {
        Self::build_for(*ABI, source)
    }

    pub fn build_for(abi: Abi, source: &str) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("program");
        let flags =
            ["-g", "-O1", "-pthread", "-Wall", "-Wextra", "-Wno-unused-parameter", "-Werror", "-o"];
        stdout_of(abi.compiler(&Path::new(ROOT).join(source)).args(flags).arg(&path));
        Self { path, _folder: folder }
    }

    pub fn test(name: &str) -> Self {
        Self::build(&format!("tests/mpi/c/{name}.c"))
    }

    /// The command that runs it with these numbers of ranks on each host, unless the test must skip.
    pub fn on(&self, hosts: &[u32]) -> Option<Command> {
        job(hosts, &self.path)
    }
}

pub fn job(hosts: &[u32], program: impl AsRef<OsStr>) -> Option<Command> {
    let mut command = Placement { hosts: hosts.into(), rails: 2 }.command("run")?;
    command.args(["--timeout", "120"]).arg(program);
    Some(command)
}

pub const ONE_HOST_AND_TWO: &[&[u32]] = &[&[2], &[2, 1]];

/// Runs a program of `c/` on each placement. It must print `ok`.
pub fn passes(name: &str, placements: &[&[u32]], arguments: &[&str]) {
    passes_on(*ABI, name, placements, arguments);
}

pub fn passes_on(abi: Abi, name: &str, placements: &[&[u32]], arguments: &[&str]) {
    let program = Program::build_for(abi, &format!("tests/mpi/c/{name}.c"));
    for mut command in placements.iter().filter_map(|hosts| program.on(hosts)) {
        assert_eq!(stdout_of(command.args(arguments)), "ok\n");
    }
}
