"""The tools as functions. Each runs its command in a new process, and returns the JSON report.

docs/plan.md, docs/check.md and docs/replay.md explain the options and the reports.
"""

import json as _json
import os as _os
import subprocess as _subprocess
import sys as _sys
from collections.abc import Iterable, Sequence
from typing import Any, Literal

__all__ = [
    "ToolError",
    "check",
    "check_history",
    "links",
    "plan",
    "read_trace",
    "record",
    "replay",
    "sweep",
]

_Path = str | _os.PathLike[str]
_Ranks = Iterable[int] | Literal["all"]
_Device = Literal["cuda", "cpu"]


class ToolError(RuntimeError):
    """The tool gave no report. The text says why."""


def plan(
    script: _Path,
    args: Sequence[object] = (),
    *,
    world_size: int,
    rank: int = 0,
    peers: _Ranks = (0,),
    links: _Path | None = None,
    trace: _Path | None = None,
    ranks_per_host: int = 8,
    steps: int | None = None,
    fake_tensors: bool = False,
    device: _Device = "cuda",
    timeout: int = 600,
    allow_writes: bool = False,
    scratch: _Path | None = None,
    module: bool = False,
) -> dict[str, Any]:
    """The memory and the traffic of one rank."""
    return _run("plan", **locals())


def sweep(
    script: _Path,
    args: Sequence[object] = (),
    *,
    world_sizes: Iterable[int],
    plot: _Path | None = None,
    **options: Any,
) -> list[dict[str, Any]]:
    """A plan for each world size, from the smallest up. It takes the options of `plan`."""
    report = _run("plan", script=script, args=args, world_size=world_sizes, plot=plot, **options)
    return list(report.get("sweep", [report]))


def read_trace(trace: _Path, *, links: _Path | None = None) -> dict[str, Any]:
    """The plan in a trace, with the times of any link model."""
    return _run("plan", from_trace=trace, links=links)


def links(
    output: _Path,
    *,
    nproc: int,
    backend: str = "pgx_mpi",
    device: str = "cpu",
    largest: int = 2**26,
) -> dict[str, Any]:
    """Measures the link inside this host, and writes the model."""
    return _run("links", **locals())


def check(
    script: _Path,
    args: Sequence[object] = (),
    *,
    world_size: int,
    ranks: _Ranks | None = None,
    ranks_per_host: int = 8,
    steps: int | None = None,
    fake_tensors: bool = False,
    device: _Device = "cuda",
    timeout: int = 600,
    allow_writes: bool = False,
    scratch: _Path | None = None,
    module: bool = False,
) -> dict[str, Any]:
    """Whether the job would hang. Its "verdict" is "clean", "finding" or "inconclusive"."""
    return _run("check", **locals())


def check_history(*paths: _Path) -> dict[str, Any]:
    """Why a real job failed or hung, from the folders or files with its last calls."""
    return _run("check", args=["--history", *map(_os.path.abspath, paths)])


def record(
    script: _Path,
    args: Sequence[object] = (),
    *,
    nproc: int,
    output: _Path,
    rank: int = 0,
    module: bool = False,
) -> dict[str, Any]:
    """Runs a real job on this host, and records one of its ranks."""
    return _run("record", **locals())


def replay(
    recording: _Path,
    script: _Path,
    args: Sequence[object] = (),
    *,
    ignore_values: bool = False,
    allow_writes: bool = False,
    scratch: _Path | None = None,
    module: bool = False,
) -> dict[str, Any]:
    """Runs the recorded rank alone. Its "outcome" is "complete" if nothing differed."""
    return _run("replay", **locals())


def _run(command: str, /, **given: Any) -> dict[str, Any]:
    if isinstance(arguments := given.pop("args", ()), str):
        raise TypeError(f"`args` must be a list, such as {arguments.split()}.")
    last = [given.pop(name) for name in ("recording", "script") if name in given]
    words = [_sys.executable, "-m", "torch_pgx", command, "--json"]
    for name, value in given.items():
        flag = f"--{name.replace('_', '-')}"
        if isinstance(value, Iterable) and not isinstance(value, str):
            value = ",".join(map(str, value)) or "none"
        if value is not None and value is not False:
            words.append(flag if value is True else f"{flag}={value}")
    # Inside a job, these would make the new process take itself for one of the ranks.
    environment = {k: v for k, v in _os.environ.items() if k not in ("RANK", "WORLD_SIZE")}
    words += map(str, [*last, *arguments])
    done = _subprocess.run(words, stdout=_subprocess.PIPE, env=environment, text=True, check=False)
    try:
        report: dict[str, Any] = _json.JSONDecoder().raw_decode(done.stdout)[0]
    except ValueError:
        raise ToolError(
            f"{command} ended with status {done.returncode}. Its cause is on standard error."
        ) from None
    if "error" in report:
        raise ToolError(report["error"])
    return report
