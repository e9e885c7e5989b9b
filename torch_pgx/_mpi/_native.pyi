from typing import Any

from torch._C._distributed_c10d import Backend

class Group(Backend):
    class Options(Backend.Options):
        shared_memory: bool
        def __init__(self, *, shared_memory: bool = True) -> None: ...

    def __init__(self, **wiring: Any) -> None: ...
    @property
    def uses_shared_memory(self) -> bool: ...
    @property
    def options(self) -> Options: ...
