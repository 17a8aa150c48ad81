#!/usr/bin/env python3
"""Times cells.c on Farside, MPICH and Open MPI in one run, and prints Farside's lead.

The lead of a cell is the fastest peer's time divided by Farside's. Farside and MPICH run
the very same binary, and all three use the same builds of libfabric and UCX.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from statistics import geometric_mean

from chart import Bar, draw

HERE = Path(__file__).resolve().parent
SCRIPTS = HERE.parents[1] / "scripts"
TESTBED = SCRIPTS / "testbed"
RSH = str(TESTBED / "rsh")

Times = dict[str, float]


@dataclass
class Placement:
    window: str
    networked: bool
    targets: dict[str, float]
    testbed: list[str] = field(default_factory=list)


# A placement runs the groups of cells that it has a target for: the geometric mean of their leads.
PLACEMENTS = {
    "node": Placement("allocate", False, {"small": 1.5, "sync": 1.2, "burst": 3, "bulk": 1.1, "shape": 1.5}),
    "node-create": Placement("create", False, {"small": 1.1, "sync": 1.1, "burst": 8, "bulk": 1.2, "shape": 4, "busy": 10}),
    "net": Placement("allocate", True, {"small": 1.0, "sync": 1.4, "burst": 30, "bulk": 1.1, "shape": 1.5, "busy": 30}),
    "rails": Placement("allocate", True, {"bulk": 1.25}, ["--rails", "4", "--rate", "1gbit"]),
}
WORST_CELL = 0.8

# This flush returns before the data is at the target: it only waits for the socket.
NOT_COMPARABLE = {("net", "mpich-ofi", "small/8B-put")}


@dataclass
class Contender:
    name: str
    launch: list[str]
    env: dict[str, str]
    binary: Path
    cells: str = ""


def contenders(place: str, peers: Path, prefix: Path | None, build: Path) -> list[Contender]:
    """Each peer appears once for every setting that may be its best in this placement."""
    net = PLACEMENTS[place].networked
    mpich_lib = str(peers / "mpich/lib")
    shapes = {"SHAPE_SEED": os.environ.get("SHAPE_SEED", "0")}
    common = shapes | ({"UCX_TLS": "tcp,self", "FI_PROVIDER": "tcp"} if net else {})
    if place == "rails":
        common |= {
            "UCX_MAX_RMA_RAILS": "4", "UCX_MAX_RNDV_RAILS": "4", "UCX_MAX_EAGER_RAILS": "4",
            "UCX_NET_DEVICES": "rail0,rail1,rail2,rail3",
            "MPIR_CVAR_CH4_OFI_MAX_NICS": "-1", "MPIR_CVAR_CH4_OFI_ENABLE_MULTI_NIC_STRIPING": "1",
            "OMPI_MCA_btl_ofi_num_modules": "4",
        }

    def mpich(name: str, cells: str = "", **cvars: str) -> Contender:
        where = ["-launcher", "ssh", "-launcher-exec", RSH, "-hosts", "host1,host2"] if net else []
        env = {f"MPIR_CVAR_{key}": value for key, value in cvars.items()}
        return Contender(name, [str(peers / "mpich/bin/mpiexec"), "-n", "2", *where],
                         common | env | {"LD_LIBRARY_PATH": mpich_lib}, build / "cells-abi", cells)

    def ompi(name: str, **mca: str) -> Contender:
        env = common | {f"OMPI_MCA_{key}": value for key, value in mca.items()}
        where = ["--prtemca", "plm_ssh_agent", RSH, "--prtemca", "plm_ssh_no_tree_spawn", "1",
                 "--host", "host1,host2"] if net else []
        exports = [word for key in env for word in ("-x", key)]
        return Contender(name, [str(peers / "ompi/bin/mpirun"), "--allow-run-as-root", "--bind-to", "none",
                                "-n", "2", *where, *exports], env, build / "cells-ompi")

    def farside(name: str, **settings: str) -> Contender:
        where = ["--rsh", RSH, "--hosts", "host1,host2"] if net else []
        env = shapes | settings | {"LD_LIBRARY_PATH": f"{prefix}/lib:{mpich_lib}"}
        return Contender(name, [f"{prefix}/bin/mpiexec", "-n", "2", "--bind-to", "none", *where],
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
               *who.launch, str(who.binary), place.window, *cells]
        done = subprocess.run([str(TESTBED / "with-hosts"), *place.testbed, "--", *job],
                              capture_output=True, text=True, stdin=subprocess.DEVNULL, check=False)
        fresh = {cell: float(us) for cell, us in re.findall(r"(\w+/[\w-]+) (\d+\.\d+)$", done.stdout, re.M)
                 if cell in cells}
        times |= fresh
        cells = [cell for cell in cells if cell not in times]
        if not cells or (fresh and done.returncode == 124):
            continue
        if cells[0] not in last_chance:
            last_chance.add(cells[0])
        else:
            cause = "timed out" if done.returncode == 124 else " ".join((done.stderr + done.stdout).split())[:200]
            print(f"{who.name} failed {cells.pop(0)}: {cause}", file=sys.stderr)
            failures += 1
    return times


def build_cells(peers: Path, build: Path) -> list[str]:
    """Builds both binaries and returns the names of the cells."""
    lib = peers / "mpich/lib"
    source = str(HERE / "cells.c")
    subprocess.run(["cc", "-O2", "-DMPI_ABI", f"-I{peers}/mpich/include", source, f"-L{lib}", "-lmpi_abi",
                    f"-Wl,-rpath-link,{lib}", "-o", build / "cells-abi"], check=True)
    subprocess.run([peers / "ompi/bin/mpicc", "-O2", source, "-o", build / "cells-ompi"],
                   env=os.environ | {"OMPI_CC": "cc"}, check=True)
    return subprocess.check_output([build / "cells-ompi", "list"], text=True).split()


def report(place: str, cells: list[str], results: dict[str, Times]) -> dict[str, float]:
    """Prints the table and returns the leads; a cell that Farside failed has a lead near 0."""
    leads = {}
    print(f"\n{place + ' (microseconds)':28}" + "".join(f"{name:>13}" for name in results) + f"{'lead':>9}")
    for cell in cells:
        row = "".join(f"{times[cell]:13.3f}" if cell in times else f"{'-':>13}" for times in results.values())
        rivals = [times[cell] for name, times in results.items()
                  if cell in times and not name.startswith("farside") and (place, name, cell) not in NOT_COMPARABLE]
        if rivals and "farside" in results:
            leads[cell] = min(rivals) / results["farside"].get(cell, 1e12)
            row += f"{leads[cell]:9.2f}"
        print(f"{cell:28}{row}")
    return leads


def group_means(leads: dict[str, float]) -> dict[str, float]:
    """The geometric mean of the leads in each group of cells."""
    return {group: geometric_mean(lead for cell, lead in leads.items() if cell.startswith(group + "/"))
            for group in dict.fromkeys(cell.split("/")[0] for cell in leads)}


def meets_targets(place: str, leads: dict[str, float]) -> bool:
    """Prints each group's lead beside its target."""
    if not leads:
        return False
    targets = PLACEMENTS[place].targets
    means = group_means(leads)
    worst = min(leads, key=leads.__getitem__)
    print(f"{place} lead/target: " + ", ".join(f"{g} {mean:.2f}/{targets[g]}" for g, mean in means.items())
          + f"; worst cell {worst} {leads[worst]:.2f}/{WORST_CELL}")
    return leads[worst] >= WORST_CELL and all(mean >= targets[g] for g, mean in means.items())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("placements", nargs="*", help=f"any of {', '.join(PLACEMENTS)} (default: all)")
    parser.add_argument("--prefix", type=Path, help="where `make install` put Farside (without it: peers only)")
    parser.add_argument("--cells", default="", help="only cells whose name starts with this, such as shape/")
    parser.add_argument("--only", help="only these contenders, separated by commas")
    parser.add_argument("--rounds", type=int, default=1, help="interleaved rounds; each cell keeps its best")
    parser.add_argument("--limit", type=int, default=20, help="seconds that one job may take")
    parser.add_argument("--check", action="store_true", help="exit with 1 where a lead is below its target")
    parser.add_argument("--chart", type=Path, help="draw each group's lead in this SVG file")
    args = parser.parse_args()
    if unknown := set(args.placements) - set(PLACEMENTS):
        parser.error(f"unknown placement: {', '.join(unknown)}")
    prefix = args.prefix and args.prefix.resolve()
    if prefix and not (prefix / "lib/libmpi_abi.so.1").exists():
        parser.error(f"{prefix} has no lib/libmpi_abi.so.1")
    peers = Path(subprocess.check_output([SCRIPTS / "install-peers"], text=True).strip())

    met = True
    bars: list[Bar] = []
    with tempfile.TemporaryDirectory() as folder:
        known = build_cells(peers, Path(folder))
        for name in args.placements or PLACEMENTS:
            place = PLACEMENTS[name]
            cells = [c for c in known if c.split("/")[0] in place.targets and c.startswith(args.cells)]
            entrants = [who for who in contenders(name, peers, prefix, Path(folder))
                        if not args.only or who.name in args.only.split(",")]
            results: dict[str, Times] = {who.name: {} for who in entrants}
            for who in entrants * args.rounds:
                own = [cell for cell in cells if cell.startswith(who.cells)]
                for cell, us in time_cells(who, place, own, args.limit).items():
                    results[who.name][cell] = min(us, results[who.name].get(cell, us))
            leads = report(name, cells, results)
            met &= meets_targets(name, leads)
            bars += [Bar(name, group, lead, place.targets[group]) for group, lead in group_means(leads).items()]
    if args.chart and bars:
        args.chart.write_text(draw(bars))
    return int(args.check and not met)


if __name__ == "__main__":
    sys.exit(main())
