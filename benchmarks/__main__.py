"""Launches the benchmarks several times, and reports the medians."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from tqdm import tqdm

from benchmarks import report, targets
from benchmarks.collectives import OPERATIONS
from benchmarks.peers import Row, load_do_nothing

CASES = [*OPERATIONS, "decode", "ddp"]


def launch(ranks: int, cases: list[str]) -> list[Row]:
    with tempfile.NamedTemporaryFile("r") as output:
        command = [sys.executable, "-m", "torch_pgx", "run", "-n", str(ranks), "--no-bind", "-m"]
        command += ["benchmarks.rank", output.name, *cases]
        environment = {"GLOO_SOCKET_IFNAME": "lo", **os.environ}
        subprocess.run(command, check=True, timeout=3600, env=environment)
        rows: list[Row] = json.load(output)
        return rows


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    parser.add_argument("--ranks", nargs="+", type=int, help="default: 2, and all_reduce at 4")
    parser.add_argument("--launches", type=int, default=3)
    parser.add_argument("--output", type=Path, default=Path("benchmarks/results"))
    arguments = parser.parse_args()

    plan = [(ranks, arguments.cases) for ranks in arguments.ranks or [2]]
    if arguments.ranks is None and "all_reduce" in arguments.cases:
        plan.append((4, ["all_reduce"]))
    load_do_nothing()
    rows = []
    for number, (ranks, cases) in enumerate(tqdm(plan * arguments.launches, unit="launch")):
        rows += [{"launch": number, **row} for row in launch(ranks, cases)]

    results, verdicts = report.medians(rows), list(targets.judge(rows))
    text = report.tables(results, verdicts)
    record = {"version": 1, "torch": torch.__version__, "cores": len(os.sched_getaffinity(0))}
    record |= {"results": results, "targets": verdicts, "launches": rows}
    arguments.output.mkdir(parents=True, exist_ok=True)
    (arguments.output / "results.json").write_text(json.dumps(record, indent=1))
    (arguments.output / "results.md").write_text(text)
    report.plot(results, arguments.output / "results.png")
    print(f"{text}\nThe tables, JSON and plot are in {arguments.output}.")


if __name__ == "__main__":
    main()
