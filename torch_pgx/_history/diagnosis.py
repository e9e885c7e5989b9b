"""Names the ranks and the call at fault in the last calls of a job."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from torch_pgx._findings import Finding, finding, spell_ranks
from torch_pgx._history.reading import Call, Group
from torch_pgx._watch.operations import ANY

Verdict = tuple[Finding, list[int]]  # with the ranks at fault

# Kinds whose sizes may differ between ranks.
_UNEVEN = ("all_to_all", "gather", "scatter")

# A running job always has calls pending, and pgx_nccl learns of their end only every 100 ms.
_OVERDUE_NS = 10**9


@dataclass(frozen=True)
class Wait:
    rank: int
    group: Group
    call: Call
    awaited: list[int]  # those who have not done their part

    @property
    def place(self) -> str:
        return self.group.locate(self.rank, self.call)

    @property
    def overdue(self) -> bool:
        written = self.group.rings[self.rank].written_ns
        # A round-robin group learns of a call's end only if its handle is asked.
        known = written is not None and self.group.backend != "pgx_round_robin"
        waited = (written or 0) - self.call.time_ns
        return self.call.state == "failed" or (known and waited >= _OVERDUE_NS)

    def act(self) -> tuple[int, str, None]:
        whom = f" for {spell_ranks(self.awaited)}" if self.awaited else ""
        return self.rank, f"waits{whom} in {self.place}", None


def diagnose(groups: list[Group]) -> Verdict | None:
    """Of several failures that the job went on after, the last."""
    latest = _latest_times(groups)

    def failures(group: Group) -> list[bool]:
        """For each rank on which the group failed, whether that rank has made a call since."""
        rings = [each for each in group.rings.items() if each[1].failed]
        return [latest[rank] > ring.calls[-1].time_ns for rank, ring in rings]

    fresh = [group.name for group in groups if not all(failures(group))]

    def is_over(group: Group) -> bool:
        # A round-robin group's entry comes just before its child's, and so never looks fresh.
        related = any(group.name in (name, name.rpartition(".")[0]) for name in fresh)
        return bool(failures(group)) and not related

    verdict = _diagnose([group for group in groups if not is_over(group)]) if fresh else None
    return verdict or _diagnose(groups)


def _latest_times(groups: list[Group]) -> dict[int, int]:
    latest: dict[int, int] = defaultdict(int)
    for group in groups:
        for rank, ring in group.rings.items():
            latest[rank] = max([latest[rank], *(call.time_ns for call in ring.calls)])
    return latest


def _diagnose(groups: list[Group]) -> Verdict | None:
    # A round-robin group's calls are the user's, and those of its children only follow from them.
    groups = sorted(groups, key=lambda group: group.backend != "pgx_round_robin")
    mismatches = [each for group in groups for each in _mismatches(group)]
    # One that was raised on the spot may have been put right, and counts last.
    unnoticed = [verdict for raised, verdict in mismatches if not raised]
    found = [*unnoticed, _stuck(groups), *(verdict for _, verdict in reversed(mismatches))]
    return next(filter(None, found), None)


def _mismatches(group: Group) -> Iterator[tuple[bool, Verdict]]:
    by_sequence: dict[int, dict[int, Call]] = defaultdict(dict)
    for rank, ring in sorted(group.rings.items()):
        for call in ring.calls:
            by_sequence[call.sequence][rank] = call
    by_sequence.pop(0, None)
    for sequence, calls in sorted(by_sequence.items()):
        camps: dict[object, list[int]] = defaultdict(list)
        for rank, call in calls.items():
            camps[_common_part(call)].append(rank)
        raised = any(call.state == "disagreed" for call in calls.values())
        if len(camps) == 1 and not raised and _balanced(group, calls):
            continue
        sizes = sorted(map(len, camps.values()))
        usual = sizes[-1] if len(sizes) > 1 and sizes[-1] > sizes[-2] else None
        found = finding(
            "mismatch",
            f'Ranks disagree on collective {sequence} of group "{group.name}".',
            ((rank, group.spell(call), None) for rank, call in calls.items()),
            "Every member must call the same collectives in the same order, and expect from each "
            "peer as much as that peer sends.",
        )
        odd = sorted(rank for camp in camps.values() if len(camp) != usual for rank in camp)
        yield raised, (found, odd)


def _common_part(call: Call) -> object:
    size = call.input_bytes if call.kind == "reduce_scatter" else call.output_bytes
    if call.kind in _UNEVEN:
        size = 0
    return call.kind, call.dtype, call.reduction, call.root, call.operations, size


def _balanced(group: Group, calls: dict[int, Call]) -> bool:
    """Whether as much is sent as is expected, where no one rank knows all sizes."""
    return len(calls) < len(group.members) or not sum(
        call.input_bytes - call.output_bytes for call in calls.values() if call.kind in _UNEVEN
    )


def _waits(groups: list[Group]) -> Iterator[Wait]:
    latest = _latest_times(groups)
    for group in groups:
        for rank, ring in sorted(group.rings.items()):
            unfinished = [call for call in ring.calls if call.unfinished]
            if first := next((call for call in unfinished if call.sequence), None):
                yield Wait(rank, group, first, _absent(group, first.sequence))
            # Outside NCCL's streams, a message can stay posted while its rank goes on.
            for call in unfinished:
                blocks = group.backend == "pgx_nccl" or call.time_ns == latest[rank]
                if not call.sequence and (blocks or call.state == "failed"):
                    yield Wait(rank, group, call, _unanswered(group, rank, call))
                    break


def _absent(group: Group, sequence: int) -> list[int]:
    rings = group.rings
    return [r for r in group.members if r not in rings or rings[r].collectives < sequence]


def _unanswered(group: Group, rank: int, call: Call) -> list[int]:
    def answers(other: Call) -> bool:
        addressed = other.root == ANY or group.members[other.root or 0] == rank
        opposite = not other.sequence and other.kind != call.kind and other.tag == call.tag
        return other.unfinished and addressed and opposite

    peers = group.members if call.root == ANY else [group.members[call.root or 0]]
    if any(any(map(answers, group.rings[peer].calls)) for peer in peers if peer in group.rings):
        return []
    return [peer for peer in peers if peer != rank]


def _stuck(groups: list[Group]) -> Verdict | None:
    waits = sorted(_waits(groups), key=lambda w: (w.call.state != "failed", w.call.time_ns))
    # A rank that is gone waits for nobody, unless its call had failed before.
    dead = {
        w.rank for w in waits if w.call.state == "pending" and not w.group.rings[w.rank].present
    }
    dead &= {w.rank for w in waits if not w.awaited}
    blocked = [wait for wait in waits if wait.awaited]
    acts = sorted({wait.rank: wait.act() for wait in reversed(blocked or waits)}.values())
    awaited = {rank for wait in blocked for rank in wait.awaited}
    if missing := sorted(awaited - {wait.rank for wait in blocked} if blocked else dead):
        first = next((w for w in blocked if missing[0] in w.awaited), waits[0])
        verb = "join" if blocked else "finish"
        summary = f"{spell_ranks(missing).capitalize()} did not {verb} {first.place}."
        acts = [act for act in acts if act[0] not in missing]
        acts += [(rank, _last_seen(groups, rank), None) for rank in missing]
        advice = "Look there for an error, a slow step, or a branch that skips the call."
        return finding("missing", summary, acts, advice), missing
    if blocked:
        ranks = sorted(awaited)
        summary = f"{spell_ranks(ranks).capitalize()} wait for each other."
        advice = "Ranks that share groups or messages must call them in one order."
        return finding("cycle", summary, acts, advice), ranks
    if overdue := [wait for wait in waits if wait.overdue]:
        # Which child it was says which rail to look at.
        first = next((wait for wait in overdue if wait.group.parents), overdue[0])
        child = f" on child {first.group.name.rpartition('.')[2]}" * bool(first.group.parents)
        summary = f"No rank is missing, yet {first.place} did not end{child}."
        advice = "Look for a link that is down, a device that hangs, or a process that is stopped."
        return finding("stalled", summary, acts, advice), []
    return None


def _last_seen(groups: list[Group], rank: int) -> str:
    rings = [(group, group.rings[rank]) for group in groups if rank in group.rings]
    if not rings:
        return "has no file here: its host saw no failure, or has a folder of its own"
    state = "was still there" if any(ring.present for _, ring in rings) else "had exited or left"
    calls = [(group, ring.calls[-1]) for group, ring in rings if ring.calls]
    if not calls:
        return f"{state}, and had made no call"
    group, call = max(calls, key=lambda each: each[1].time_ns)
    return f"{state}, and last called {group.locate(rank, call)}"
