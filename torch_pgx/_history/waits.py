"""Who waits for whom, by the unfinished calls of a job."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

from torch_pgx._findings import spell_ranks
from torch_pgx._history.reading import Call, Group
from torch_pgx._watch.operations import ANY

# A running job always has calls pending, and pgx_nccl learns of their end only every 100 ms.
_STANDSTILL_NS = 10**9


@dataclass(frozen=True)
class Wait:
    rank: int
    group: Group
    call: Call
    awaited: list[int]  # those who have not done their part

    @property
    def failed(self) -> bool:
        return self.call.state == "failed"

    @property
    def gone(self) -> bool:
        """Whether the rank exited or left in this call, with no error of its own."""
        return not self.failed and not self.group.rings[self.rank].present

    @property
    def place(self) -> str:
        return self.group.locate(self.rank, self.call)

    def act(self) -> tuple[int, str, None]:
        whom = f" for {spell_ranks(self.awaited)}" if self.awaited else ""
        return self.rank, f"waits{whom} in {self.place}", None


def is_moving(group: Group) -> bool:
    rings = [ring for ring in group.rings.values() if ring.calls]
    return any(ring.written_ns - ring.calls[-1].time_ns < _STANDSTILL_NS for ring in rings)


def waits_in(groups: list[Group]) -> Iterator[Wait]:
    calls = list(_blocking_calls(groups))
    busy = {wait.rank for wait in calls if not wait.gone}
    failed = {wait.group for wait in calls if wait.failed}
    moving = set(filter(is_moving, groups)) - failed
    for wait in calls:
        group, call = wait.group, wait.call
        if call.sequence:
            awaited = _absent(group, call.sequence)
        elif call.operations > 1:  # a ring has only the first peer of a batch
            awaited = [rank for rank in group.members if rank not in busy and rank != wait.rank]
        else:
            awaited = _unanswered(group, wait.rank, call)
        if wait.gone:  # it may have been killed because another had died
            yield replace(wait, awaited=list(filter(group.lost, awaited)))
        elif group not in moving or (awaited and (call.sequence or failed)):
            yield replace(wait, awaited=awaited)


def _blocking_calls(groups: list[Group]) -> Iterator[Wait]:
    """Each ring's first unfinished collective, and its first message that holds up the rank."""
    latest: dict[int, int] = defaultdict(int)
    for group in groups:
        for rank, ring in group.rings.items():
            latest[rank] = max([latest[rank], *(call.time_ns for call in ring.calls)])
    for group in groups:
        # Outside NCCL's streams, a message can stay posted while its rank goes on. A round-robin
        # group's is pending only while it is waited for.
        all_block = group.backend in ("pgx_nccl", "pgx_round_robin")
        for rank, ring in sorted(group.rings.items()):
            states = ("failed",) if ring.failed_ns else ("pending", "failed")
            blocking = [call for call in ring.calls if call.state in states]
            messages = [
                call
                for call in blocking
                if not call.sequence
                and (all_block or call.state == "failed" or call.time_ns == latest[rank])
            ]
            for call in [call for call in blocking if call.sequence][:1] + messages[:1]:
                yield Wait(rank, group, call, [])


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
