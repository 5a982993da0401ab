"""The key-value store at which the processes of a job meet: PyTorch's, hosted by rank 0 or by the launcher."""

import datetime
import functools

import torch.distributed as dist

from samestep.errors import RunError
from samestep.processes import Member

# Hosts of one job can start minutes apart.
_PATIENCE = datetime.timedelta(minutes=30)


@functools.cache
def meet(member: Member) -> dist.Store:
    if dist.is_initialized():
        return dist.PrefixStore("samestep", dist.distributed_c10d._get_default_store())
    hosts = member.hosts_store and member.rank == 0
    try:
        store = dist.TCPStore(member.address, member.port, None, hosts, _PATIENCE, wait_for_workers=False)
    except dist.DistError as error:
        action = "listen on" if hosts else "reach rank 0 at"
        raise RunError(
            f"Rank {member.rank} cannot {action} {member.address}:{member.port}: {str(error).splitlines()[0]}\n"
            "Set MASTER_ADDR to a name of rank 0's host that every host resolves, and MASTER_PORT to a free port."
        ) from None
    return dist.PrefixStore(f"samestep/{member.attempt}", store)
