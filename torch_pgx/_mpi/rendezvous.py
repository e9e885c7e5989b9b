"""init_method="mpi://": MPI gives the rank and size, and carries the address of a store."""

import os
import socket
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import timedelta
from urllib.parse import parse_qsl, urlparse

import torch.distributed as dist

from torch_pgx._mpi import job
from torch_pgx._mpi.loader import native


@dataclass(frozen=True)
class Venue:
    hosts: list[str]  # by rank
    address: str
    port: int
    server: dist.TCPStore | None  # on rank 0


def open_venue(timeout: timedelta) -> Venue:
    """Start MPI and a store on rank 0. Every process of the job must call this."""
    job.start(timeout)
    mpi = native()
    hosts = mpi.all_gather_text(socket.gethostname(), timeout)
    server, announcement = None, ""
    if mpi.world_rank() == 0:
        if len(set(hosts)) == 1:
            # A job on one host opens no port to the network.
            with socket.create_server(("127.0.0.1", 0)) as listener:
                address, port = listener.getsockname()
                descriptor = listener.detach()
        else:
            address, port, descriptor = os.environ.get("MASTER_ADDR", hosts[0]), 0, None
        server = dist.TCPStore(
            address,
            port,
            is_master=True,
            timeout=timeout,
            wait_for_workers=False,
            master_listen_fd=descriptor,
        )
        announcement = f"{address} {server.port}"
    address, port = mpi.all_gather_text(announcement, timeout)[0].split()
    return Venue(hosts, address, int(port), server)


def handle(
    url: str, timeout: timedelta = dist.default_pg_timeout, **_: object
) -> Iterator[tuple[dist.Store, int, int]]:
    venue = open_venue(timeout)
    facts = {"rank": native().world_rank(), "world_size": native().world_size()}
    for name, given in parse_qsl(urlparse(url).query):
        if name in facts and int(given) not in (-1, facts[name]):
            raise ValueError(
                f'init_method="mpi://" was given {name}={given}, but MPI says {facts[name]}. '
                f"Leave {name} out. {job.HOW_TO_LAUNCH}"
            )
    store = venue.server or dist.TCPStore(venue.address, venue.port, timeout=timeout)
    # The server must not go away, with a short-lived group on rank 0, before all have connected.
    native().all_gather_text("", timeout)
    yield store, facts["rank"], facts["world_size"]
    raise RuntimeError("mpi:// gives one store for each call of init_process_group.")
