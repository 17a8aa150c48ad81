//! Which launcher has started this process, and with how many others, by the variables that it sets.

use std::io::Read;
use std::{env, fs};

struct Launcher {
    name: &'static str,
    /// The variable by which a task of this launcher is known.
    sign: &'static str,
    rank: &'static str,
    /// The number of tasks, where a task can learn it.
    size: fn() -> Option<u32>,
    /// How it is made to offer PMI-1 or PMIx, as the start of a list of choices.
    remedy: &'static str,
    /// Whether a shell that Slurm has started for the user may have the sign too.
    is_slurms_too: bool,
}

/// A launcher that may run inside another, or that sets another's variables too, comes before it.
const LAUNCHERS: [Launcher; 9] = [
    Launcher {
        name: "Flux",
        sign: "FLUX_JOB_SIZE",
        rank: "FLUX_TASK_RANK",
        size: || number("FLUX_JOB_SIZE"),
        remedy: "`flux run -o pmi=simple` or ",
        is_slurms_too: false,
    },
    Launcher {
        name: "jsrun",
        sign: "JSM_NAMESPACE_SIZE",
        rank: "JSM_NAMESPACE_RANK",
        size: || number("JSM_NAMESPACE_SIZE"),
        remedy: "",
        is_slurms_too: false,
    },
    Launcher {
        name: "Open MPI's mpirun",
        sign: "OMPI_COMM_WORLD_SIZE",
        rank: "OMPI_COMM_WORLD_RANK",
        size: || number("OMPI_COMM_WORLD_SIZE"),
        remedy: "",
        is_slurms_too: false,
    },
    Launcher {
        name: "MVAPICH's mpirun_rsh",
        sign: "MV2_COMM_WORLD_SIZE",
        rank: "MV2_COMM_WORLD_RANK",
        size: || number("MV2_COMM_WORLD_SIZE"),
        remedy: "",
        is_slurms_too: false,
    },
    Launcher {
        name: "Hydra",
        sign: "PMI_PORT",
        rank: "PMI_ID",
        size: || None,
        remedy: "`mpiexec` without `-pmi-port`, or ",
        is_slurms_too: false,
    },
    Launcher {
        name: "Slurm's srun",
        sign: "SLURM_STEP_NUM_TASKS",
        rank: "SLURM_PROCID",
        size: || number("SLURM_STEP_NUM_TASKS"),
        remedy: "`srun --mpi=pmi2`, `srun --mpi=pmix` or ",
        is_slurms_too: true,
    },
    Launcher {
        name: "Cray PALS",
        sign: "PALS_RANKID",
        rank: "PALS_RANKID",
        size: || number("PMI_SIZE").or_else(pals_size),
        remedy: "`mpiexec --pmi=pmix` or ",
        is_slurms_too: true,
    },
    Launcher {
        name: "Cray's aprun",
        sign: "ALPS_APP_PE",
        rank: "ALPS_APP_PE",
        size: || number("PMI_SIZE"),
        remedy: "",
        is_slurms_too: true,
    },
    Launcher {
        name: "a launcher",
        sign: "PMI_SIZE",
        rank: "PMI_RANK",
        size: || number("PMI_SIZE"),
        remedy: "",
        is_slurms_too: true,
    },
];

/// This process, as a launcher's variables describe it.
pub(super) struct Task {
    launcher: &'static Launcher,
    size: Option<u32>,
}

impl Task {
    /// Launchers nest, and a task inherits the outer one's variables. So any that speaks of several
    /// tasks outweighs those that speak of one.
    pub fn find() -> Option<Self> {
        let by_hand = is_in_slurms_shell();
        let signed = LAUNCHERS.iter().filter(|launcher| env::var_os(launcher.sign).is_some());
        let tasks = signed.map(|launcher| Self {
            launcher,
            size: if by_hand && launcher.is_slurms_too { Some(1) } else { (launcher.size)() },
        });
        tasks.min_by_key(Self::is_alone)
    }

    pub fn launcher(&self) -> &'static str {
        self.launcher.name
    }

    pub fn rank(&self) -> u32 {
        number(self.launcher.rank).unwrap_or(0)
    }

    pub fn size(&self) -> Option<u32> {
        self.size
    }

    pub fn is_alone(&self) -> bool {
        self.size == Some(1)
    }

    /// Why this task cannot run, if its launcher offers no protocol, and what to do.
    pub fn refusal(&self) -> String {
        let Launcher { name, sign, remedy, .. } = self.launcher;
        let tasks = self.size.map_or("its tasks".into(), |size| format!("{size} tasks"));
        format!(
            "{name} started this process as one of {tasks} ({sign} is set), but offers neither \
             PMI_FD nor PMIx to reach the others; use {remedy}`farside run`, or \
             make each task `farside run -H localhost PROGRAM` to get jobs of one rank"
        )
    }
}

fn number(name: &str) -> Option<u32> {
    env::var(name).ok()?.parse().ok()
}

/// PALS sets no variable for the size. It is `npes` in the `pals_header_t` that opens this file.
fn pals_size() -> Option<u32> {
    const NPES: usize = 80;
    let mut header = [0; NPES + 4];
    fs::File::open(env::var_os("PALS_APINFO")?).ok()?.read_exact(&mut header).ok()?;
    let field = |at: usize| bytemuck::pod_read_unaligned::<u32>(&header[at..at + 4]);
    (1..=5).contains(&field(0)).then(|| field(NPES))
}

/// Whether this process descends from the shell of `srun --pty`, whose step may have any size, or
/// from a batch script, which has the variables of the step that it was submitted from.
///
/// The variables cannot tell, since a step that is started from there inherits them. The task can.
fn is_in_slurms_shell() -> bool {
    let has_pty = env::var_os("SLURM_PTY_PORT").is_some();
    let task = number("SLURM_TASK_PID");
    if number("SLURM_PROCID").is_some_and(|rank| rank > 0) || task == Some(std::process::id()) {
        return false;
    }
    let about_task = |file| {
        let bytes = fs::read(format!("/proc/{}/{file}", task?)).ok()?;
        Some(String::from_utf8_lossy(&bytes).into_owned())
    };
    // The name before the state may hold anything.
    let terminal = |stat: String| Some(stat.rsplit_once(") ")?.1.split(' ').nth(4)? != "0");
    about_task("cmdline").is_some_and(|words| words.contains("/slurm_script\0"))
        || (has_pty && about_task("stat").and_then(terminal).unwrap_or(true))
}
