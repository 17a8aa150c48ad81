#!/usr/bin/env python3
"""Times cells.c and workload.c, or sweep.c, on Farside and its peers in one run, and prints Farside's lead.

The lead of a cell is the fastest peer's time divided by Farside's. Farside and MPICH run the very
same binary, and all use the same builds of libfabric and UCX.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field, replace
from pathlib import Path

from chart import draw
from leads import WORST_CELL, Cell, Outcome, Times
from tables import as_markdown, as_text

HERE = Path(__file__).resolve().parent
SCRIPTS = HERE.parents[1] / "scripts"
TESTBED = SCRIPTS / "testbed"
RSH = str(TESTBED / "rsh")


@dataclass
class Placement:
    """Where a program runs. The chart and the Markdown show placements of one title together."""

    title: str
    source: str
    # What the program takes before the names of its cells.
    arguments: list[str]
    targets: dict[str, float]
    networked: bool = False
    testbed: list[str] = field(default_factory=list)
    ranks: int = 2


ALLOCATED, OWN_MEMORY, TWO_HOSTS = "One host, allocated window", "One host, own memory", "Two hosts"

# A placement runs the groups of cells that it has a target for: the geometric mean of their leads.
PLACEMENTS = {
    "node": Placement(ALLOCATED, "cells.c", ["allocate"], {
        "small": 1.5, "sync": 1.2, "burst": 3, "bulk": 1.1, "shape": 1.5,
    }),
    "node-create": Placement(OWN_MEMORY, "cells.c", ["create"], {
        "small": 1.1, "sync": 1.1, "burst": 8, "bulk": 1.2, "shape": 4, "busy": 10,
    }),
    "net": Placement(TWO_HOSTS, "cells.c", ["allocate"], {
        "small": 1.0, "sync": 1.4, "burst": 30, "bulk": 1.1, "shape": 1.5, "busy": 30,
    }, networked=True),
    "rails": Placement("Two hosts, four 1 Gbit/s rails", "cells.c", ["allocate"], {
        "bulk": 1.25,
    }, networked=True, testbed=["--rails", "4", "--rate", "1gbit"]),
    "programs-node": Placement(ALLOCATED, "workload.c", ["allocate"], {
        "message": 1.4, "collective": 1.2, "setup": 4, "middle": 1.25, "dynamic": 5, "kernel": 1.6, "threads": 2,
    }),
    "programs-create": Placement(OWN_MEMORY, "workload.c", ["create"], {
        "setup": 3.5, "middle": 1.5, "dynamic": 1.2, "kernel": 2.5, "threads": 15,
    }),
    "programs-net": Placement(TWO_HOSTS, "workload.c", ["allocate"], {
        "message": 1.3, "collective": 1.0, "setup": 1.6, "middle": 2.2, "dynamic": 1.0, "kernel": 5, "threads": 50,
    }, networked=True),
}
SWEEP_TARGETS = dict.fromkeys(["ping-pong", "stream", "allreduce", "broadcast", "allgather", "alltoall"], 1.0)
SWEEPS = {
    "node": Placement("One host", "sweep.c", [], SWEEP_TARGETS),
    "net": Placement(TWO_HOSTS, "sweep.c", [], SWEEP_TARGETS, networked=True),
}

# This flush returns before the data is at the target: it only waits for the socket.
NOT_COMPARABLE = {("net", "mpich-ofi", "small/8B-put")}
# This hangs, and waiting for it takes minutes.
SKIPPED = {("ompi-ucx", "kernel/mutex")}


@dataclass
class Contender:
    name: str
    launch: list[str]
    env: dict[str, str]
    binary: Path
    cells: str = ""


def contenders(place: Placement, peers: Path, prefix: Path | None, build: Path) -> list[Contender]:
    """Each peer appears once for every setting that may be its best in this placement."""
    net, ranks = place.networked, str(place.ranks)
    hosts = f"host1:{place.ranks - place.ranks // 2},host2:{place.ranks // 2}"
    mpich_lib = str(peers / "mpich/lib")
    shapes = {"SHAPE_SEED": os.environ.get("SHAPE_SEED", "0")}
    common = shapes | ({"UCX_TLS": "tcp,self", "FI_PROVIDER": "tcp"} if net else {})
    if "--rails" in place.testbed:
        common |= {
            "UCX_MAX_RMA_RAILS": "4", "UCX_MAX_RNDV_RAILS": "4", "UCX_MAX_EAGER_RAILS": "4",
            "UCX_NET_DEVICES": "rail0,rail1,rail2,rail3",
            "MPIR_CVAR_CH4_OFI_MAX_NICS": "-1", "MPIR_CVAR_CH4_OFI_ENABLE_MULTI_NIC_STRIPING": "1",
            "OMPI_MCA_btl_ofi_num_modules": "4",
        }

    def mpich(name: str, cells: str = "", **cvars: str) -> Contender:
        where = ["-launcher", "ssh", "-launcher-exec", RSH, "-hosts", hosts] if net else []
        env = {f"MPIR_CVAR_{key}": value for key, value in cvars.items()}
        return Contender(name, [str(peers / "mpich/bin/mpiexec"), "-n", ranks, *where],
                         common | env | {"LD_LIBRARY_PATH": mpich_lib}, build / "cells-abi", cells)

    def ompi(name: str, **mca: str) -> Contender:
        env = common | {f"OMPI_MCA_{key}": value for key, value in mca.items()}
        where = ["--prtemca", "plm_ssh_agent", RSH, "--prtemca", "plm_ssh_no_tree_spawn", "1",
                 "--host", hosts] if net else []
        crowded = ["--oversubscribe"] if place.ranks > 2 else []
        exports = [word for key in env for word in ("-x", key)]
        return Contender(name, [str(peers / "ompi/bin/mpirun"), "--allow-run-as-root", "--bind-to", "none",
                                "-n", ranks, *crowded, *where, *exports], env, build / "cells-ompi")

    def farside(name: str, **settings: str) -> Contender:
        where = ["--rsh", RSH, "--hosts", hosts] if net else []
        env = shapes | settings | {"LD_LIBRARY_PATH": f"{prefix}/lib:{mpich_lib}"}
        return Contender(name, [f"{prefix}/bin/mpiexec", "-n", ranks, "--bind-to", "none", *where],
                         env, build / "cells-abi")

    ours = [farside("farside")] if prefix else []
    if prefix and net:
        ours.append(farside("farside-ucx", FARSIDE_FABRIC="ucx"))
    return ours + [
        mpich("mpich-ofi", CH4_NETMOD="ofi"),
        mpich("mpich-ucx", CH4_NETMOD="ucx"),
        mpich("mpich-async", "busy/", CH4_NETMOD="ofi", ASYNC_PROGRESS="1"),
        ompi("ompi"),
        ompi("ompi-ucx", osc="ucx", opal_common_ucx_tls="any", opal_common_ucx_devices="any"),
    ]


def time_cells(who: Contender, place: Placement, cells: list[str], limit: int) -> Times:
    """A cell that hangs, crashes or moves wrong data gets no time; the rest run in a new job.

    A peer gets a second try at each cell, because Open MPI's daemons sometimes fail to start.
    """
    times: Times = {}
    failures = 0
    last_chance = set(cells) if who.name.startswith("farside") else set()
    while cells and failures < 4:
        job = ["timeout", "-k", "1", str(limit), "env", *(f"{k}={v}" for k, v in who.env.items()),
               *who.launch, str(who.binary), *place.arguments, *cells]
        done = subprocess.run([str(TESTBED / "with-hosts"), *place.testbed, "--", *job],
                              capture_output=True, text=True, stdin=subprocess.DEVNULL, check=False)
        fresh = {cell: float(us) for cell, us in re.findall(r"([\w-]+/[\w-]+) (\d+\.\d+)$", done.stdout, re.M)
                 if cell in cells}
        times |= fresh
        cells = [cell for cell in cells if cell not in times]
        # A job also ends well before a cell that needs another level of thread support.
        if not cells or (fresh and done.returncode in (0, 124)):
            continue
        if cells[0] not in last_chance:
            last_chance.add(cells[0])
        else:
            cause = "timed out" if done.returncode == 124 else " ".join((done.stderr + done.stdout).split())[:200]
            print(f"{who.name} failed {cells.pop(0)}: {cause}", file=sys.stderr)
            failures += 1
    return times


def build(source: Path, peers: Path, folder: Path) -> None:
    """Makes the two binaries, under the names that the contenders run."""
    lib = peers / "mpich/lib"
    subprocess.run(["cc", "-O2", "-pthread", "-DMPI_ABI", f"-I{peers}/mpich/include", source, f"-L{lib}", "-lmpi_abi",
                    f"-Wl,-rpath-link,{lib}", "-lm", "-o", folder / "cells-abi"], check=True)
    subprocess.run([peers / "ompi/bin/mpicc", "-O2", "-pthread", source, "-lm", "-o", folder / "cells-ompi"],
                   env=os.environ | {"OMPI_CC": "cc"}, check=True)


def list_cells(place: Placement, folder: Path) -> list[str]:
    """The cells of the program built in `folder` that this placement has a target for."""
    ranks = [str(place.ranks)] if place.source == "sweep.c" else []
    known = subprocess.check_output([str(folder / "cells-ompi"), "list", *ranks], text=True).split()
    return [cell for cell in known if cell.split("/")[0] in place.targets]


def race(name: str, place: Placement, entrants: list[Contender], cells: list[str], rounds: int, limit: int) -> Outcome:
    """Times the cells in interleaved rounds, and keeps each contender's best."""
    entrants = [who for who in entrants if any(cell.startswith(who.cells) for cell in cells)]
    results: dict[str, Times] = {who.name: {} for who in entrants}
    for who in entrants * rounds:
        own = [cell for cell in cells if cell.startswith(who.cells) and (who.name, cell) not in SKIPPED]
        for cell, us in time_cells(who, place, own, limit).items():
            results[who.name][cell] = min(us, results[who.name].get(cell, us))

    def summary(cell: str) -> Cell:
        times = {who: found[cell] for who, found in results.items() if cell in found}
        rivals = [who for who in times if not who.startswith("farside") and (name, who, cell) not in NOT_COMPARABLE]
        return Cell(cell, times, min(rivals, key=times.__getitem__, default=None))

    return Outcome(name, place.title, place.targets, list(results), [summary(cell) for cell in cells])


def meets_targets(outcome: Outcome) -> bool:
    """Prints each group's lead beside its target."""
    groups = outcome.groups()
    if not groups:
        return False
    worst = min(groups, key=lambda group: group.worst_lead)
    print(f"{outcome.placement} lead/target: " + ", ".join(f"{it.name} {it.lead:.2f}/{it.target}" for it in groups)
          + f"; worst cell {worst.worst_cell} {worst.worst_lead:.2f}/{WORST_CELL}", flush=True)
    return worst.worst_lead >= WORST_CELL and all(group.lead >= group.target for group in groups)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("placements", nargs="*", help=f"any of {', '.join(PLACEMENTS)} (default: all)")
    parser.add_argument("--prefix", type=Path, help="where `make install` put Farside (without it: peers only)")
    parser.add_argument("--sweep", action="store_true",
                        help=f"time messages and collectives at every power of two instead, in {' or '.join(SWEEPS)}")
    parser.add_argument("--ranks", type=int, default=2, help="the ranks of a sweep; two hosts get half each")
    parser.add_argument("--cells", default="", help="only cells whose name starts with this, such as shape/")
    parser.add_argument("--only", help="only these contenders, separated by commas")
    parser.add_argument("--rounds", type=int, default=1, help="interleaved rounds; each cell keeps its best")
    parser.add_argument("--limit", type=int, default=20, help="seconds that one job may take")
    parser.add_argument("--check", action="store_true", help="exit with 1 where a lead is below its target")
    parser.add_argument("--chart", type=Path, help="draw each group's lead in this SVG file")
    parser.add_argument("--markdown", type=Path, help="write the leads by group and by cell to this file, as tables")
    args = parser.parse_args()
    known = SWEEPS if args.sweep else PLACEMENTS
    if unknown := set(args.placements) - set(known):
        parser.error(f"unknown placement: {', '.join(unknown)}; choose from {', '.join(known)}")
    if args.ranks < 2 or (args.ranks > 2 and not args.sweep):
        parser.error(f"--ranks is {args.ranks}, but must be 2, or more with --sweep")
    args.placements = {name: replace(known[name], ranks=args.ranks) for name in args.placements or known}
    args.prefix = args.prefix and args.prefix.resolve()
    if args.prefix and not (args.prefix / "lib/libmpi_abi.so.1").exists():
        parser.error(f"{args.prefix} has no lib/libmpi_abi.so.1")
    return args


def main() -> int:
    args = parse_arguments()
    peers = Path(subprocess.check_output([str(SCRIPTS / "install-peers")], text=True).strip())
    if args.ranks > (cores := len(os.sched_getaffinity(0))):
        print(f"{args.ranks} ranks share {cores} cores, so the times show how each library waits, not how fast it is.")

    met = True
    outcomes = []
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        for name, place in args.placements.items():
            build(HERE / place.source, peers, folder)
            cells = [cell for cell in list_cells(place, folder) if cell.startswith(args.cells)]
            if not cells:
                continue
            entrants = [who for who in contenders(place, peers, args.prefix, folder)
                        if not args.only or who.name in args.only.split(",")]
            outcome = race(name, place, entrants, cells, args.rounds, args.limit)
            print(f"\n{as_text(outcome)}", flush=True)
            met &= meets_targets(outcome)
            outcomes.append(outcome)
    if not outcomes:
        sys.exit(f"no cell in {', '.join(args.placements)} has a name that starts with {args.cells}")
    if any(outcome.groups() for outcome in outcomes):
        if args.chart:
            args.chart.write_text(draw(outcomes))
        if args.markdown:
            args.markdown.write_text(as_markdown(outcomes), encoding="utf-8")
    return int(args.check and not met)


if __name__ == "__main__":
    sys.exit(main())
