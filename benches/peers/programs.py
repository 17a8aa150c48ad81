#!/usr/bin/env python3
"""Times whole programs, from the launcher's start to its end, on Farside, MPICH and Open MPI."""

import argparse
import os
import subprocess
import tempfile
from pathlib import Path

from compare import HERE, PLACEMENTS, SCRIPTS, TESTBED, Contender, build, contenders

EXAMPLES = HERE.parents[1] / "examples"
PROGRAMS = {
    "empty": (HERE / "empty.c", []),
    "halo": (EXAMPLES / "halo.c", ["24", "3000"]),
    "matmul": (EXAMPLES / "matmul.c", ["16"]),
}
# The clock runs inside the testbed, so that making the hosts does not count.
TIMED = 'start=$EPOCHREALTIME; timeout -k 1 20 "$@" >/dev/null && echo "$start $EPOCHREALTIME"'


def seconds(who: Contender, arguments: list[str]) -> float:
    """A run that fails, or takes over 20 s, counts as endless."""
    job = ["env", *(f"{name}={value}" for name, value in who.env.items()), *who.launch, str(who.binary), *arguments]
    done = subprocess.run([str(TESTBED / "with-hosts"), "--", "bash", "-c", TIMED, "bash", *job],
                          env=os.environ | {"LC_ALL": "C"},
                          capture_output=True, text=True, stdin=subprocess.DEVNULL, check=False)
    if done.returncode != 0:
        return float("inf")
    start, end = map(float, done.stdout.split())
    return end - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prefix", type=Path, help="where `make install` put Farside")
    parser.add_argument("--rounds", type=int, default=3, help="interleaved rounds; each keeps its best")
    args = parser.parse_args()
    peers = Path(subprocess.check_output([SCRIPTS / "install-peers"], text=True).strip())
    names = ["farside", "mpich-ofi", "mpich-ucx", "ompi"]
    print(f"\n{'whole program (seconds)':24}" + "".join(f"{name:>11}" for name in names) + f"{'lead':>8}")
    for program, (source, arguments) in PROGRAMS.items():
        with tempfile.TemporaryDirectory() as folder:
            build(source, peers, Path(folder))
            for place in ("node", "net"):
                best: dict[str, float] = {}
                for who in contenders(PLACEMENTS[place], peers, args.prefix.resolve(), Path(folder)) * args.rounds:
                    if who.name in names and best.get(who.name, 0) < 5:
                        best[who.name] = min(seconds(who, arguments), best.get(who.name, float("inf")))
                lead = min(best[name] for name in names[1:]) / best["farside"]
                print(f"{program + ', ' + place:24}" + "".join(f"{best[name]:11.3f}" for name in names)
                      + f"{lead:8.2f}", flush=True)


if __name__ == "__main__":
    main()
