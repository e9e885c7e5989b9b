from datetime import timedelta

from torch._C._distributed_c10d import Backend, Store

class Group(Backend):
    def __init__(self, rank: int, size: int, timeout: timedelta) -> None: ...

class FakeStore(Store):
    def __init__(self) -> None: ...
