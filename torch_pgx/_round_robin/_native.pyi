from datetime import timedelta

from torch._C._distributed_c10d import Backend, ProcessGroup

class Group(Backend):
    def __init__(
        self,
        children: list[Backend],
        lenders: list[ProcessGroup],
        weights: list[float],
        stripe_from: int,
        one_at_a_time: bool,
        timeout: timedelta,
        /,
    ) -> None: ...
