"""How torchrun's ranks find each other."""

import ipaddress
import os
import socket
import time
import uuid
from datetime import timedelta

import psutil
import torch.distributed as dist

from f2c.errors import UserError

_START_UP = timedelta(minutes=10)


def _ask_for_attempt(store: dist.Store, rank: int) -> str:
    """Leave a question that no earlier process can have asked, so that its answer cannot be an old one."""
    question = uuid.uuid4().hex
    store.set(f"f2c/question/{rank}", question)
    attempt = store.get(f"f2c/answer/{question}").decode()
    store.add(f"f2c/informed/{attempt}", 1)
    return attempt


def _announce_attempt(store: dist.Store, ranks: int) -> str:
    """Answer every rank's question. Some may be a dead rank's, so keep going until all the live ones have heard."""
    attempt, deadline = uuid.uuid4().hex, time.monotonic() + _START_UP.total_seconds()
    while store.add(f"f2c/informed/{attempt}", 0) < ranks - 1:
        if time.monotonic() > deadline:
            raise dist.DistStoreError("Timed out waiting for every rank to start")
        for rank in range(1, ranks):
            question = store.get(f"f2c/question/{rank}").decode()
            store.set(f"f2c/answer/{question}", attempt)
        time.sleep(0.02)
    return attempt


def _address(host: str) -> str | None:
    """One that other nodes could reach."""
    try:
        address = str(socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)[0][4][0])
    except OSError:
        return None
    return None if ipaddress.ip_address(address).is_loopback else address


def _interface_towards(address: str) -> str | None:
    with socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((address, 1))  # this only looks up the route: nothing is sent
        own = probe.getsockname()[0]
    return next((name for name, held in psutil.net_if_addrs().items() if own in (a.address for a in held)), None)


def _gloo_settings(store: dist.Store, rank: int, ranks: int) -> dict[str, str]:
    """gloo listens on the address of its host's name, which Debian maps to 127.0.1.1. Then name it an interface.

    The first node may know even the meeting place only as loopback, so the last rank says what it has reached.
    """
    if rank == ranks - 1:
        store.set("first node", _address(os.environ["MASTER_ADDR"]) or "")
    first_node = store.get("first node").decode()
    if not first_node or "GLOO_SOCKET_IFNAME" in os.environ or _address(socket.gethostname()):
        return {}
    interface = _interface_towards(first_node)
    return {"GLOO_SOCKET_IFNAME": interface} if interface else {}


def join(backend: str, timeout: float) -> None:
    try:
        store, rank, ranks = next(dist.rendezvous("env://", timeout=_START_UP))
        # After a restart, torchrun's store still holds the dead ranks' addresses. So each attempt uses a new part.
        store = dist.PrefixStore(_ask_for_attempt(store, rank) if rank else _announce_attempt(store, ranks), store)
        os.environ.update(_gloo_settings(store, rank, ranks))  # they stay, since any later group needs them too
        dist.init_process_group(backend, timeout=timedelta(seconds=timeout), store=store, rank=rank, world_size=ranks)
    except RuntimeError as error:
        raise UserError(
            f"Rank {os.environ.get('RANK')} could not connect to the others ({str(error).splitlines()[0][:300]}). "
            "Check that every node has started and can reach the first one. If the nodes have several networks, name "
            "the one to use in GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME."
        ) from None
