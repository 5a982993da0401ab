"""The key-value store at which the processes of a job meet: PyTorch's, hosted by rank 0 or by the launcher."""

import contextlib
import datetime
import functools
import logging
import os
import socket
import sys
import time
import uuid
from collections.abc import Callable, Iterator

import psutil
import torch.distributed as dist

from samestep.errors import RunError, Stopped, abridge
from samestep.processes import LOOPBACK, RankInfo, stop_request

logger = logging.getLogger(__name__)

# Hosts of one job can start minutes apart, and their names may not resolve until then.
_PATIENCE = datetime.timedelta(minutes=30)
_FAN_OUT = 32
_ADVICE = "Set MASTER_ADDR to a name of rank 0's host that every host resolves, and MASTER_PORT to a free port."


@functools.cache
def meet(rank_info: RankInfo) -> dist.Store:
    if dist.is_initialized():
        return dist.PrefixStore("samestep", dist.distributed_c10d._get_default_store())
    hosts = rank_info.hosts_store and rank_info.rank == 0
    try:
        store = _host_store(rank_info) if hosts else _reach_store(rank_info)
        prefix = "samestep" if rank_info.supervised else _fresh_prefix(store, rank_info)
    except (dist.DistError, OSError) as error:
        place = f"{'listen on' if hosts else 'reach the others at'} {rank_info.address}:{rank_info.port}"
        raise RunError(f"Rank {rank_info.rank} cannot {place}: {str(error).splitlines()[0]}\n{_ADVICE}") from None
    _choose_interface(rank_info)
    return dist.PrefixStore(prefix, store)


def _host_store(rank_info: RankInfo) -> dist.Store:
    # A job on one host is not opened to the network.
    listener = socket.create_server((LOOPBACK, rank_info.port)).detach() if rank_info.address == LOOPBACK else None
    return dist.TCPStore(LOOPBACK, rank_info.port, None, True, _PATIENCE, False, master_listen_fd=listener)


def _reach_store(rank_info: RankInfo) -> dist.Store:
    # PyTorch would wait too, but deaf to signals.
    for _ in _waiting(rank_info, lambda: f"{rank_info.address}:{rank_info.port}") if rank_info.hosts_store else ():
        with contextlib.suppress(OSError), socket.create_connection((rank_info.address, rank_info.port), 5):
            break
    return dist.TCPStore(rank_info.address, rank_info.port, None, False, _PATIENCE)


def _waiting(rank_info: RankInfo, for_what: Callable[[], str]) -> Iterator[None]:
    """Yields now and then, until the caller has what it waits for."""
    started = time.monotonic()
    next_notice = 30.0
    while (waited := time.monotonic() - started) < _PATIENCE.total_seconds():
        yield
        if stop_request.signal_name and waited > 5:  # the others may be a moment behind, and can then stop properly
            raise Stopped
        if waited > next_notice:
            next_notice *= 2
            logger.info("Waiting for %s.", for_what())
        time.sleep(min(0.005 + waited / 10, 1.0))
    raise RunError(f"Rank {rank_info.rank} has waited {_PATIENCE.seconds // 60} minutes for {for_what()}.\n{_ADVICE}")


def _fresh_prefix(store: dist.Store, rank_info: RankInfo) -> str:
    """A launcher may keep one store through restarts, with the addresses of dead ranks in it. So rank 0 picks new
    keys, which are handed down a tree: to each rank under a name that the rank has just made up."""
    desk = f"samestep/{rank_info.job_id}"
    prefix = own = uuid.uuid4().hex
    if rank_info.rank > 0:
        store.set(f"{desk}/asks/{rank_info.rank}", own)
        for _ in _waiting(rank_info, lambda: f"rank {(rank_info.rank - 1) // _FAN_OUT}"):
            if store.check([f"{desk}/answer/{own}"]):
                break
        prefix = store.get(f"{desk}/answer/{own}").decode()
        store.set(f"{prefix}/here/{rank_info.rank}", "")
    absent = set(range(rank_info.rank * _FAN_OUT + 1, min((rank_info.rank + 1) * _FAN_OUT + 1, rank_info.size)))
    for _ in _waiting(rank_info, lambda: f"rank {abridge(sorted(absent))}"):
        absent.difference_update([rank for rank in absent if store.check([f"{prefix}/here/{rank}"])])
        if not absent:
            break
        for key in (key for rank in absent if store.check([key := f"{desk}/asks/{rank}"])):
            store.set(f"{desk}/answer/{store.get(key).decode()}", prefix)
    return prefix


def _choose_interface(rank_info: RankInfo) -> None:
    """gloo listens where the host's name points, which on many systems is the loopback."""
    interface = rank_info.interface
    if rank_info.interface:
        os.environ.setdefault("NCCL_SOCKET_IFNAME", interface)
    elif rank_info.local_size == rank_info.size:
        interface = "lo0" if sys.platform == "darwin" else "lo"
    elif sys.platform == "linux" and not _own_name_is_reachable():
        interface = _interface_towards(rank_info.address, rank_info.port)
    if interface:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)


def _own_name_is_reachable() -> bool:
    try:
        return not socket.gethostbyname(socket.gethostname()).startswith("127.")
    except OSError:
        return False


def _interface_towards(address: str, port: int) -> str:
    with contextlib.suppress(OSError), socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((address, port))  # this only looks up the route
        own = probe.getsockname()[0]
        for name, addresses in psutil.net_if_addrs().items():
            if any(found.address == own for found in addresses):
                return name
    return ""
