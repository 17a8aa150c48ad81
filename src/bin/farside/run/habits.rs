//! The options of Hydra, Open MPI and Intel MPI, and what each means here.

use Meaning::*;

#[derive(Clone, Copy)]
pub enum Meaning {
    /// This option of ours, with the value in place of `{}`.
    Is(&'static str),
    /// The same, for each program of the job that does not say otherwise.
    ForEach(&'static str),
    /// The value names a file with one program a line.
    Programs,
    /// What it asks for is always so.
    Granted,
    /// It tunes another MPI or its launcher, and changes no result.
    Ignored,
    /// It cannot be honoured, and this is the way out.
    Refused(&'static str),
}

/// Names, the words that follow one, and the meaning. The first row that fits counts, and
/// `NAME=VALUE` fits only that value. Two words may also be given as one, joined by `=`.
#[rustfmt::skip]
const HABITS: &[(&str, usize, Meaning)] = &[
    ("c", 1, Is("--np={}")),
    ("host hostlist hosts-group", 1, Is("--hosts={}")),
    ("machinefile machine default-hostfile", 1, Is("--hostfile={}")),
    ("N npernode perhost grr", 1, Is("--ppn={}")),
    ("pernode", 0, Is("--ppn=1")),
    ("npersocket", 1, Is("--map-by=ppr:{}:socket")),
    ("ppr", 1, Is("--map-by=ppr:{}")),
    ("bynode rr loadbalance", 0, Is("--map-by=node")),
    ("byslot", 0, Is("--map-by=slot")),
    ("bycore", 0, Is("--map-by=core")),
    ("bysocket", 0, Is("--map-by=socket")),
    ("cpus-per-proc cpus-per-rank", 1, Is("--map-by=:PE={}")),
    ("use-hwthread-cpus", 0, Is("--map-by=:HWTCPUS")),
    ("oversubscribe", 0, Is("--map-by=:OVERSUBSCRIBE")),
    ("nooversubscribe", 0, Is("--map-by=:NOOVERSUBSCRIBE")),
    ("nolocal skip-launch-node", 0, Is("--map-by=:NOLOCAL")),
    ("bind-to-core", 0, Is("--bind-to=core")),
    ("bind-to-socket", 0, Is("--bind-to=socket")),
    ("bind-to-none", 0, Is("--bind-to=none")),
    ("launcher-exec bootstrap-exec", 1, Is("--rsh={}")),
    ("env", 2, Is("--env={}")),
    ("set-env", 1, Is("--env={}")),
    ("genv", 2, ForEach("--env={}")),
    ("envall", 0, Is("--envlist=*")),
    ("envnone", 0, Is("--envlist=")),
    ("genvlist", 1, ForEach("--envlist={}")),
    ("genvall", 0, ForEach("--envlist=*")),
    ("genvnone", 0, ForEach("--envlist=")),
    ("wd", 1, Is("--wdir={}")),
    ("gwdir", 1, ForEach("--wdir={}")),
    ("gpath", 1, ForEach("--path={}")),
    ("l prepend-rank", 0, Is("--tag-output")),
    ("output=tag", 1, Is("--tag-output")),
    ("display-map display-devel-map print-rank-map", 0, Is("--report-bindings")),
    ("display=bind display=bindings display=map display=map,bind", 1, Is("--report-bindings")),
    ("do-not-launch", 0, Is("--dry-run")),
    ("info", 0, Is("--version")),
    ("configfile app", 1, Programs),
    ("allow-run-as-root q quiet ordered-output report-state-on-timeout", 0, Granted),
    ("stdin=0 s=0", 1, Granted),
    ("mca=mca_base_env_list unset-env prepend-env append-env envexcl genvexcl", 1,
        Refused("use -x, or start the program through env")),
    ("mca gmca omca prtemca pmixmca gpmixmca", 2, Ignored),
    ("iface launcher bootstrap bootstrap-exec-args rmk demux topolib localhost membind binding \
      cpu-bind branch-count nameserver usize memory-alloc-kinds prefix pmix-prefix launch-agent \
      tmpdir am tune personality display", 1, Ignored),
    ("v verbose debug-devel debug-daemons leave-session-attached display-allocation noprefix \
      hetero-nodes get-stack-traces show-progress print-all-exitcodes silent-abort prot profile \
      enable-x disable-x disable-hostname-propagation pmi-port", 0, Ignored),
    ("rankfile rf rankmap order-nodes add-host add-hostfile", 1,
        Refused("list the hosts in the order of their ranks, and use --map-by seq")),
    ("cpu-set cpu-list slot-list", 1, Refused("start the program through taskset")),
    ("output output-filename outfile-pattern errfile-pattern prepend-pattern prepend-timestamp \
      timestamp-output merge-stderr-to-stdout xml", 0,
        Refused("use --tag-output, or redirect in a wrapper script that reads PMI_RANK")),
    ("stdin s", 1, Refused("standard input goes to rank 0")),
    ("preload-binary preload-files hybrid-hosts", 0, Refused("all hosts need the same paths")),
    ("disable-auto-cleanup enable-recovery continuous with-ft", 0,
        Refused("the first failure ends the job")),
    ("gdb tv debug xterm gtool gtoolfile aps mps trace-imbalance check_mpi gpus-per-proc", 0,
        Refused("start the program through the tool, or through a wrapper script")),
];

/// The number of words that follow the option `name`, and its meaning, given the word after it.
pub fn find(name: &str, next: &str) -> Option<(usize, Meaning)> {
    let fits = |known: &str| match known.split_once('=') {
        Some((known, value)) => known == name && value.eq_ignore_ascii_case(next),
        None => known == name,
    };
    let row = HABITS.iter().find(|(names, ..)| names.split(' ').any(fits))?;
    Some((row.1, row.2))
}
