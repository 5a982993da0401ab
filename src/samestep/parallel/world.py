"""The processes of one job, and every collective between them."""

import atexit
import contextlib
import datetime
import functools
import json
import pickle
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from samestep.errors import BAD_INPUT, InputError, RunError, describe, exit_status
from samestep.parallel.rendezvous import meet
from samestep.parallel.watchdog import Watchdog
from samestep.processes import Member, die_with_parent

T = TypeVar("T")

# The watchdog decides when waiting has become hanging: it can tell a slow rank from a stuck one, and name it.
_NO_TIMEOUT = datetime.timedelta(days=20)
_JOINING_SECONDS = 600
_BROADCAST_BYTES = 64 << 20
_FIRST_MESSAGE_BYTES = 2048
_ALL_GATHER = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor  # its name in older releases


def told_elsewhere(error: BaseException) -> bool:
    """Whether another process prints this error."""
    return getattr(error, "_samestep_told_elsewhere", False)


def raised_everywhere(error: BaseException) -> bool:
    """Whether all processes raise this error at the same place, and so can still act together."""
    return getattr(error, "_samestep_raised_everywhere", False)


def _leave_to_others(error: Exception) -> Exception:
    error._samestep_told_elsewhere = True  # type: ignore[attr-defined]
    return error


def _as_real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


class World:
    """Tensors travel on the device's backend; counts and objects over gloo, so that they never wait for a device."""

    def __init__(self, member: Member, device: torch.device, store: dist.Store | None = None) -> None:
        self.member = member
        self.rank, self.size = member.rank, member.size
        self.device = device
        self.reads_freely = device.type == "cpu"
        """Whether a tensor's value can be read without waiting for an accelerator."""
        self.in_training_pass = False
        self.watchdog = Watchdog(member, store)
        self._store = store
        self._backend = "nccl" if device.type == "cuda" else "gloo"
        self._host_group: Any = None
        self._device_group: Any = None
        self._failure: Exception | None = None

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    def _join_groups(self) -> None:
        backend = self._backend
        if dist.is_initialized():  # by the user's script, with a timeout and backend of its own
            self._device_group = dist.new_group(backend=backend, timeout=_NO_TIMEOUT)
        else:
            dist.init_process_group(
                backend, store=self._store, rank=self.rank, world_size=self.size, timeout=_NO_TIMEOUT
            )
            atexit.register(lambda: dist.destroy_process_group() if dist.is_initialized() else None)
        self._host_group = self._device_group
        if backend != "gloo":
            self._host_group = dist.new_group(backend="gloo", timeout=_NO_TIMEOUT)

    def _collective(self, operation: Callable[..., T], *args: Any, **kwargs: Any) -> T:
        self.watchdog.start_waiting()
        try:
            return operation(*args, **kwargs)
        except RuntimeError as error:
            if isinstance(error, torch.OutOfMemoryError):
                raise
            verdict, is_news = self.watchdog.explain_lost_contact(str(error))
            raise (RunError(verdict) if is_news else _leave_to_others(RunError(verdict))) from None
        finally:
            self.watchdog.stop_waiting()

    def subgroup(self, size: int) -> Any:
        """A collective: this process's group, when neighbouring ranks form groups of this size."""
        if size == self.size:
            return self._device_group
        return self._collective(dist.new_subgroups, size, timeout=_NO_TIMEOUT, backend=self._backend)[0]

    def device_mesh(self) -> Any:
        from torch.distributed.device_mesh import DeviceMesh

        return DeviceMesh.from_group(self._device_group or dist.group.WORLD, self.device.type)  # type: ignore[arg-type]

    def partitioned(self, optimizer_class: Any, groups: list[dict[str, Any]], **defaults: Any) -> Any:
        """An optimiser whose state is shared out among the processes, each of which updates its own parameters."""
        from torch.distributed.optim import ZeroRedundancyOptimizer

        zero: Any = ZeroRedundancyOptimizer(groups, optimizer_class, self._device_group, **defaults)
        zero._sync_params = functools.partial(self._collective, zero._sync_params)
        return zero

    def all_reduce(self, tensor: Tensor, group: Any = None) -> None:
        self._collective(dist.all_reduce, _as_real(tensor), group=group or self._device_group)

    def all_reduce_later(self, tensor: Tensor) -> Callable[[], object]:
        """Start adding; the function returned waits for the end."""
        work = self._collective(dist.all_reduce, _as_real(tensor), group=self._device_group, async_op=True)
        return functools.partial(self._collective, work.wait)

    def reduce_scatter(self, own_part: Tensor, whole: Tensor) -> None:
        self._collective(dist.reduce_scatter, own_part, list(whole.view(self.size, -1)), group=self._device_group)

    def all_to_all(self, outgoing: Tensor, rows_from: list[int]) -> Tensor:
        """Send an equal number of rows to each process, and return those received."""
        incoming = outgoing.new_empty(sum(rows_from), *outgoing.shape[1:])
        rows_to = [len(outgoing) // self.size] * self.size
        self._collective(
            dist.all_to_all_single, _as_real(incoming), _as_real(outgoing), rows_from, rows_to, group=self._device_group
        )
        return incoming

    def all_gather(self, rows: Tensor, own_row: Tensor) -> None:
        self._collective(_ALL_GATHER, _as_real(rows).flatten(), _as_real(own_row).flatten(), group=self._device_group)

    def add_counts(self, counts: Sequence[int]) -> list[int]:
        return self.add_counts_later(counts)()

    def add_counts_later(self, counts: Sequence[int]) -> Callable[[], list[int]]:
        """Start adding; the function returned waits for the totals."""
        if self.size == 1:
            return lambda: list(counts)
        tensor = torch.tensor(counts, dtype=torch.int64)
        work = self._collective(dist.all_reduce, tensor, group=self._host_group, async_op=True)

        def wait() -> list[int]:
            self._collective(work.wait)
            return tensor.tolist()

        return wait

    def gather(self, value: T) -> list[T]:
        """Every process's value, on every process, in rank order. Tensors in it must be on the CPU."""
        values = [value] * self.size
        if self.size > 1:
            self._collective(dist.all_gather_object, values, value, group=self._host_group)
        return values

    def fold(self, value: T, join: Callable[[T, T], T]) -> T:
        """All values joined in rank order, on every process. Unlike `gather`, it takes each a logarithmic number of
        messages. `join` must not fail, and how its calls are grouped must not matter."""
        distance = 1
        while distance < self.size and not self.rank & distance:
            if (source := self.rank + distance) < self.size:
                value = join(value, self._receive(functools.partial(dist.recv, src=source)))
            distance *= 2
        if not self.is_first:
            self._send(value, functools.partial(dist.send, dst=self.rank - distance))
        return self.broadcast(value)

    def broadcast(self, value: T, source: int = 0) -> T:
        if self.size > 1 and self.rank != source:
            return self._receive(functools.partial(dist.broadcast, src=source))
        if self.size > 1:
            self._send(value, functools.partial(dist.broadcast, src=source))
        return value

    def _send(self, value: Any, operation: Callable[..., Any]) -> None:
        """A small object takes one message, which starts with its length. Only this job's own ranks read it."""
        content = pickle.dumps(value)
        message = bytearray((len(content).to_bytes(8) + content).ljust(_FIRST_MESSAGE_BYTES))
        whole = torch.frombuffer(message, dtype=torch.uint8)
        for piece in filter(len, whole.tensor_split([_FIRST_MESSAGE_BYTES])):
            self._collective(operation, piece, group=self._host_group)

    def _receive(self, operation: Callable[..., Any]) -> Any:
        def take(length: int) -> bytearray:
            piece = bytearray(max(length, 0))
            if piece:
                self._collective(operation, torch.frombuffer(piece, dtype=torch.uint8), group=self._host_group)
            return piece

        first = take(_FIRST_MESSAGE_BYTES)
        return pickle.loads(first[8:] + take(8 + int.from_bytes(first[:8]) - len(first)))

    def broadcast_tensors(self, tensors: Sequence[Tensor], source: int = 0) -> None:
        """Overwrite these tensors with those of `source`, bit for bit. They are all on the CPU or all on the device."""
        if self.size == 1:
            return
        chunk: list[Tensor] = []
        length = 0
        for tensor in tensors:
            chunk.append(tensor.detach())
            length += tensor.nbytes
            if length >= _BROADCAST_BYTES:
                self._broadcast_as_bytes(chunk, source)
                chunk, length = [], 0
        if length:
            self._broadcast_as_bytes(chunk, source)

    def _broadcast_as_bytes(self, tensors: list[Tensor], source: int) -> None:
        tensors = sorted((t for t in tensors if t.numel()), key=lambda t: -t.element_size())  # keeps each aligned
        flat = torch.empty(sum(t.nbytes for t in tensors), dtype=torch.uint8, device=tensors[0].device)
        pieces = flat.split([t.nbytes for t in tensors])
        views = [piece.view(t.dtype).view(t.shape) for piece, t in zip(pieces, tensors, strict=True)]
        if self.rank == source:
            torch._foreach_copy_(views, tensors)
        self._collective(dist.broadcast, flat, source, group=self._host_group if flat.is_cpu else self._device_group)
        if self.rank != source:
            torch._foreach_copy_(tensors, views)

    def from_first_on_host(self, key: str, value: Any) -> Any:
        """A collective. The plain value of the process that gives one under this key, or None if none does."""
        if self._store is None:
            return value
        if value is not None:
            self._store.set(key, json.dumps(value))
        self.add_counts([0])
        return json.loads(self._store.get(key)) if self._store.check([key]) else None

    def all_arrive(self, occasion: str, seconds: float) -> bool:
        """Whether every process gets here in time. For places that some may never reach; all get the same answer."""
        if self._store is None:
            return True
        arrived = self._store.add(f"arrived/{occasion}", 1)
        deadline = time.monotonic() + seconds
        while arrived < self.size and time.monotonic() < deadline:
            time.sleep(0.05)
            if self.watchdog.another_rank_is_waiting():  # it has gone on to the next step
                break
            arrived = self._store.add(f"arrived/{occasion}", 0)
        return self._store.compare_set(f"all/{occasion}", "", "yes" if arrived == self.size else "no") == b"yes"

    # A process that fails must not leave the others waiting. It holds its error, keeps to the order of collectives,
    # and says `has_failed` in the next one; then all call `raise_failures`.

    @property
    def has_failed(self) -> bool:
        return self._failure is not None

    def hold_failure(self, error: Exception) -> None:
        self._failure = self._failure or error

    def forget_failure(self) -> None:
        self._failure = None

    def raise_failures(self) -> None:
        """If any process holds an error, raise the first of them on all. Rank 0 is the one to print it."""
        own, self._failure = self._failure, None
        if self.size == 1:
            if own is not None:
                vars(own)["_samestep_raised_everywhere"] = True
                raise own
            return
        if not self.add_counts([own is not None])[0]:
            return
        failures = self.gather(None if own is None else (exit_status(own), describe(own)))
        rank, (status, text) = next((rank, failure) for rank, failure in enumerate(failures) if failure is not None)
        if own is None or rank != self.rank:
            own = (InputError if status == BAD_INPUT else RunError)(text if all(failures) else f"Rank {rank}: {text}")
        vars(own)["_samestep_raised_everywhere"] = True
        raise own if self.is_first else _leave_to_others(own)

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """A block without collectives that all processes leave the same way: an error in one is raised in all."""
        try:
            yield
        except Exception as error:
            self.hold_failure(error)
        self.raise_failures()


def choose_device(member: Member, wanted: str) -> torch.device:
    if wanted == "cpu" or (wanted == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    visible = torch.cuda.device_count()
    if visible == 0:
        raise InputError("device: cuda, but PyTorch sees no GPU. Check the driver and CUDA_VISIBLE_DEVICES.")
    # Slurm can give each task a GPU of its own, which is then its only one.
    bound = visible == 1 and member.launcher == "slurm"
    if member.local_size > visible and not bound:
        raise InputError(
            f"{member.local_size} processes on this host, but it has {visible} GPU(s). "
            "Start one process for each GPU, or set device=cpu."
        )
    device = torch.device("cuda", member.local_rank % visible)
    torch.cuda.set_device(device)
    torch.cuda.init()
    return device


@functools.cache
def connect(member: Member, wanted_device: str = "auto") -> World:
    """Meet the job's other processes. One connection serves every trainer in this process."""
    if member.launcher_pid is not None:
        die_with_parent(member.launcher_pid, parent_thread_lasts=False)
    device = choose_device(member, wanted_device)
    if member.size == 1 and not member.supervised:
        return World(member, device)
    world = World(member, device, meet(member))
    if member.size > 1:
        with world.watchdog.watching(_JOINING_SECONDS):
            world._collective(world._join_groups)
    return world
