#!/usr/bin/env python3
"""Counts what Farside and MPICH ask of an RDMA NIC for each operation in costs.c.

These are counts on a model (docs/imitation.md), not times on hardware. Both libraries run the very
same binary, over the same libfabric.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
TESTBED = ROOT / "scripts/testbed"
RSH = str(TESTBED / "rsh")
PROVIDERS = ["verbs", "cxi"]
COLUMNS = f"{'trips':>7}{'pins':>7}{'KiB':>8}{'RDMA':>6}{'msg bytes':>11}"


class Cost(NamedTuple):
    round_trips: float
    pins: float
    pinned_bytes: float
    rdma: float
    messages: float
    message_bytes: float


def measure(provider: str, launch: list[str], env: dict[str, str], program: list[str]) -> dict[str, Cost]:
    """Returns the operations that ended, and says why if that was not all of them."""
    command = [str(ROOT / "tests/imitation/run"), "--round-trips", provider, str(TESTBED / "with-hosts"), "--",
               "timeout", "-k", "1", "180", *launch, *program]
    inherited = {name: value for name, value in os.environ.items() if name != "FARSIDE_FABRIC"}
    done = subprocess.run(command, env=inherited | env, capture_output=True, text=True, stdin=subprocess.DEVNULL, check=False)
    if done.returncode:
        print(f"{launch[0]} on {provider} failed with {done.returncode}:\n{done.stderr}", file=sys.stderr)
    rows = [line.split() for line in done.stdout.splitlines()]
    return {row[0]: Cost(*map(float, row[1:])) for row in rows if len(row) == 7 and row[1][0].isdigit()}


def show(cost: Cost | None) -> str:
    if cost is None:
        return f"{'failed':>{len(COLUMNS)}}"
    return f"{cost.round_trips:7.1f}{cost.pins:7.1f}{cost.pinned_bytes / 1024:8.0f}{cost.rdma:6.0f}{cost.message_bytes:11.0f}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cells", nargs="*", help="default: all")
    parser.add_argument("--prefix", type=Path, required=True, help="where `make install` put Farside")
    args = parser.parse_args()
    prefix = args.prefix.resolve()
    mpich = Path(subprocess.check_output([ROOT / "scripts/install-peers"], text=True).strip()) / "mpich"
    is_complete = True

    with tempfile.TemporaryDirectory() as folder:
        program = [f"{folder}/costs", *args.cells]
        subprocess.run(["cc", "-O2", "-Wall", "-Wextra", "-Werror", "-DMPI_ABI", f"-I{mpich}/include", str(HERE / "costs.c"),
                        f"-L{mpich}/lib", "-lmpi_abi", f"-Wl,-rpath-link,{mpich}/lib", "-o", program[0]], check=True)
        for provider in PROVIDERS:
            ours = measure(provider, [f"{prefix}/bin/mpiexec", "-n", "2", "--bind-to", "none", "--rsh", RSH, "--hosts", "host1,host2"],
                           {"LD_LIBRARY_PATH": f"{prefix}/lib:{mpich}/lib"}, program)
            theirs = measure(provider, [f"{mpich}/bin/mpiexec", "-n", "2", "-launcher", "ssh", "-launcher-exec", RSH, "-hosts", "host1,host2"],
                             {"LD_LIBRARY_PATH": f"{mpich}/lib", "MPIR_CVAR_CH4_NETMOD": "ofi"}, program)
            is_complete &= bool(ours) and ours.keys() == theirs.keys()
            print(f"\n{provider:22}{'Farside':>{len(COLUMNS)}}  {'MPICH':>{len(COLUMNS)}}\n{'':22}{COLUMNS}  {COLUMNS}")
            for cell in ours | theirs:
                print(f"{cell:22}{show(ours.get(cell))}  {show(theirs.get(cell))}")
    return int(not is_complete)


if __name__ == "__main__":
    sys.exit(main())
