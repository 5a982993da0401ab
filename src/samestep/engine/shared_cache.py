"""Opening one sample cache for each host."""

import contextlib
import socket
import uuid
from collections.abc import Iterator

from samestep.cluster.resources import default_cache_bytes
from samestep.config.schema import Config
from samestep.data.cache import SampleCache
from samestep.parallel.world import World


@contextlib.contextmanager
def shared_cache(config: Config, world: World) -> Iterator[None]:
    """A collective. Trainers that are stepped in turn use the cache of the first."""
    if SampleCache.current is not None or config.cache == 0:
        yield
        return
    token, size = world.broadcast(uuid.uuid4().bytes), int(config.cache or default_cache_bytes())
    cache = None
    if world.member.local_rank == 0:
        cache = SampleCache.create(size, token)
    offer = world.from_first_on_host(f"cache/{token.hex()}/{socket.gethostname()}", cache and cache.address)
    if cache is None and offer is not None:
        cache = SampleCache.join(offer, token)
    cache = cache or SampleCache.create(size // world.member.local_size, token)
    SampleCache.current = cache
    try:
        yield
    finally:
        SampleCache.current = None
        cache.close()
