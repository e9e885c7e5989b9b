"""The speed targets. A figure is worked out for each round, then the median over launches of the
median over rounds is taken.
"""

import operator
import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from benchmarks.collectives import KIB, LARGE, SMALL
from benchmarks.peers import GLOO, MPI, NOTHING, OURS, Row

Seconds = Callable[[str], float]  # by peer
_RELATIONS = {"<=": operator.le, "<": operator.lt, ">=": operator.ge}


@dataclass(frozen=True)
class Target:
    name: str
    case: str
    sizes: list[int | None]
    figure: Callable[[Seconds], float]
    over_sizes: Callable[[list[float]], float]
    relation: str
    bound: float
    ranks: int = 2


def _speedup(peer: str, ours: str = OURS) -> Callable[[Seconds], float]:
    return lambda seconds: seconds(peer) / seconds(ours)


def _added(seconds: Seconds, peer: str = OURS) -> float:
    return seconds(peer) - seconds(NOTHING)


def _targets() -> Iterator[Target]:
    mean = statistics.geometric_mean
    tiny: list[int | None] = [*SMALL[:4]]
    large: list[int | None] = [*LARGE]

    def versus(case: str, peer: str, over: Callable[[list[float]], float], bound: float) -> Target:
        how = "geometric mean" if over is mean else "worst size"
        return Target(
            f"{case}, 1 to 128 MiB: speed over {peer}, {how}",
            case,
            large,
            _speedup(peer),
            over,
            ">=",
            bound,
        )

    yield Target(
        "all_reduce, 8 B to 4 KiB: µs over do-nothing, worst size",
        "all_reduce",
        tiny,
        lambda s: 1e6 * _added(s),
        max,
        "<=",
        2,
    )
    yield Target(
        "all_reduce, 64 KiB: time over do-nothing / Open MPI's time",
        "all_reduce",
        [64 * KIB],
        lambda s: _added(s) / s(MPI),
        max,
        "<=",
        0.5,
    )
    yield versus("all_reduce", MPI, mean, 2)
    yield versus("all_reduce", MPI, min, 1.3)
    yield versus("all_reduce", GLOO, min, 4)
    yield versus("reduce_scatter", MPI, min, 2)
    for case in ("all_gather", "broadcast", "all_to_all", "send_recv"):
        yield versus(case, MPI, mean, 1.2)
        yield versus(case, GLOO, mean, 3)
    for dtype in ("bfloat16", "float16"):
        yield Target(
            f"all_reduce, 1 to 128 MiB: {dtype} bytes/s over float32, worst size",
            "all_reduce",
            large,
            _speedup(OURS, f"{OURS} {dtype}"),
            min,
            ">=",
            0.8,
        )
    yield Target(
        "all_reduce, 4 ranks: speed over Gloo, worst size",
        "all_reduce",
        [*SMALL, *LARGE],
        _speedup(GLOO),
        min,
        ">=",
        2,
        ranks=4,
    )
    yield Target(
        "DDP step: time added / time that Gloo adds",
        "ddp",
        [None],
        lambda s: _added(s) / _added(s, GLOO),
        max,
        "<=",
        1 / 3,
    )
    yield Target(
        "decoding: % of the step in collectives",
        "decode",
        [None],
        lambda s: 100 * s(f"{OURS}, in collectives") / s(OURS),
        max,
        "<",
        5,
    )


def _median(target: Target, rows: list[Row]) -> float:
    launches: dict[int, dict[str, list[float]]] = {}
    for row in rows:
        launches.setdefault(row["launch"], {})[row["peer"]] = row["seconds"]
    medians = []
    for samples in launches.values():
        rounds = [
            dict(zip(samples, times, strict=True)) for times in zip(*samples.values(), strict=True)
        ]
        medians.append(statistics.median(target.figure(times.__getitem__) for times in rounds))
    return statistics.median(medians)


def judge(rows: list[Row]) -> Iterator[Row]:
    """A verdict for each target whose case was run."""
    for target in _targets():
        own = [row for row in rows if (row["ranks"], row["case"]) == (target.ranks, target.case)]
        if not own:
            continue
        value = target.over_sizes(
            [
                _median(target, [row for row in own if row.get("bytes") == size])
                for size in target.sizes
            ]
        )
        yield {
            "target": target.name,
            "wanted": f"{target.relation} {target.bound:.3g}",
            "measured": value,
            "met": _RELATIONS[target.relation](value, target.bound),
        }
