"""The processes of one job, and every collective between them."""

import atexit
import contextlib
import datetime
import functools
import json
import logging
import os
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from samestep.errors import BAD_INPUT, FAILED, InputError, RunError, Stopped, describe, exit_status
from samestep.parallel.devices import check_one_rank_for_each_gpu, choose_device, nccl_advice, place_of
from samestep.parallel.rendezvous import meet
from samestep.parallel.watchdog import Watchdog
from samestep.processes import RankInfo, die_with_parent

T = TypeVar("T")

# The watchdog decides when waiting has become hanging: it can tell a slow rank from a stuck one, and name it.
_NO_TIMEOUT = datetime.timedelta(days=20)
NO_RESTART = "no-restart"
_JOINING_SECONDS = 600
_BROADCAST_BYTES = 64 << 20
_FEWEST_BYTES_TO_BROADCAST = 1 << 20
_TOLD_ELSEWHERE, _EVERYWHERE = "_samestep_told_elsewhere", "_samestep_raised_everywhere"
# Older releases have the second name.
_ALL_GATHER = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_REDUCE_SCATTER = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


def told_elsewhere(error: BaseException) -> bool:
    """Whether another process prints this error."""
    return getattr(error, _TOLD_ELSEWHERE, False)


def raised_everywhere(error: BaseException) -> bool:
    """Whether all processes raise this error at the same place, and so can still act together."""
    return getattr(error, _EVERYWHERE, False)


def _mark(error: Exception, name: str, value: bool = True) -> Exception:
    BaseException.__setattr__(error, name, value)  # the user's exception may be a frozen dataclass
    return error


def _leave_to_others(error: Exception) -> Exception:
    return _mark(error, _TOLD_ELSEWHERE)


def with_marks_of(original: BaseException, error: Exception) -> Exception:
    """For an error that is raised in place of another."""
    return _mark(_mark(error, _TOLD_ELSEWHERE, told_elsewhere(original)), _EVERYWHERE, raised_everywhere(original))


def _as_real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


class Catching:
    """Hands an exception to a function. A step enters several, and `contextmanager` would cost a tiny one too much."""

    def __init__(self, handle: Callable[[Exception], None]) -> None:
        self._handle = handle

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> Any:
        if error is not None and isinstance(error, Exception):
            self._handle(error)
            return True
        return False


class World:
    """Tensors travel on the device's backend; counts and objects over gloo, so that they never wait for a device."""

    def __init__(self, rank_info: RankInfo, device: torch.device, store: dist.Store | None = None) -> None:
        self.rank_info = rank_info
        self.rank, self.size = rank_info.rank, rank_info.size
        self.device = device
        self.is_cpu = device.type == "cpu"
        """Whether a tensor's value can be read without waiting for an accelerator."""
        self.watchdog = Watchdog(rank_info, store)
        self._store = store
        self._backend = "nccl" if device.type == "cuda" else "gloo"
        self._host_group: Any = None
        self._aside_group: Any = None
        self.device_group: Any = None
        self._failure: Exception | None = None
        self._deferring = Catching(self.hold_failure)
        self._may_be_out_of_step = False

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    def _join_groups(self) -> None:
        backend, is_ours = self._backend, not dist.is_initialized()
        # Or NCCL's thread would abort the process at a device-side assert, before the traceback is printed.
        os.environ.setdefault("TORCH_NCCL_RETHROW_CUDA_ERRORS", "0")
        if not is_ours:  # by the user's script, with a timeout and backend of its own
            self.device_group = dist.new_group(backend=backend, timeout=_NO_TIMEOUT)
        else:
            dist.init_process_group(
                backend, store=self._store, rank=self.rank, world_size=self.size, timeout=_NO_TIMEOUT
            )
        atexit.register(self._leave_groups, is_ours)
        self._host_group = self.device_group
        if backend != "gloo":
            self._host_group = dist.new_group(backend="gloo", timeout=_NO_TIMEOUT)

    def _leave_groups(self, is_ours: bool) -> None:
        """To destroy an NCCL group is to wait for its kernels, which never end if a peer has died."""
        if dist.is_initialized() and self._backend == "nccl" and self._may_be_out_of_step:
            self.abort()
        elif dist.is_initialized() and is_ours:
            dist.destroy_process_group()

    def abort(self) -> None:
        """Ends the kernels of all collectives. After that the device can be used again, but no group."""
        abort = getattr(dist.distributed_c10d, "_abort_process_group", None)
        if abort is None:  # a PyTorch that has no way but to wait
            os._exit(FAILED)
        abort()

    @contextlib.contextmanager
    def keeping_step(self) -> Iterator[None]:
        """Around all that processes do together. An error that not all of them raise leaves collectives unmatched."""
        try:
            yield
        except BaseException as error:
            if not raised_everywhere(error) and not isinstance(error, GeneratorExit | Stopped):
                self._may_be_out_of_step = True
            raise

    def collective(self, operation: Callable[..., T], *args: Any, **kwargs: Any) -> T:
        """Call one of `torch.distributed`, under the watchdog."""
        self.watchdog.start_waiting()
        try:
            return operation(*args, **kwargs)
        except RuntimeError as error:
            if isinstance(error, torch.OutOfMemoryError | torch.AcceleratorError):
                raise
            verdict, is_news = self.watchdog.explain_lost_contact(str(error))
            verdict += nccl_advice(str(error), self.rank_info)
            raise (RunError(verdict) if is_news else _leave_to_others(RunError(verdict))) from None
        finally:
            self.watchdog.stop_waiting()

    def subgroup(self, size: int) -> Any:
        """A collective: this process's group, when neighbouring ranks form groups of this size."""
        if size == self.size:
            return self.device_group or dist.group.WORLD
        return self.collective(dist.new_subgroups, size, timeout=_NO_TIMEOUT, backend=self._backend)[0]

    def across_subgroups(self, size: int) -> Any:
        """A collective: the ranks that have this one's place in their groups of this size."""
        members = [list(range(place, self.size, size)) for place in range(size)]
        return self.collective(dist.new_subgroups_by_enumeration, members, _NO_TIMEOUT, self._backend)[0]

    def device_mesh(self, group: Any) -> Any:
        from torch.distributed.device_mesh import DeviceMesh

        return DeviceMesh.from_group(group, self.device.type)

    # Each function that ends in `_later` starts a collective, and returns a function that waits for its end.

    def _later(self, operation: Callable[..., Any], *args: Any, group: Any = None) -> Callable[[], object]:
        work = self.collective(operation, *args, group=group or self.device_group, async_op=True)
        return functools.partial(self.collective, work.wait)

    def all_reduce(self, tensor: Tensor, group: Any = None) -> None:
        self.collective(dist.all_reduce, _as_real(tensor), group=group or self.device_group)

    def all_reduce_later(self, tensor: Tensor, group: Any = None) -> Callable[[], object]:
        return self._later(dist.all_reduce, _as_real(tensor), group=group)

    def reduce_scatter(self, own_part: Tensor, whole: Tensor, group: Any) -> None:
        """It may write to `whole`."""
        if self.is_cpu:  # gloo's own does the same, on copies
            slices = whole.view(group.size(), -1)
            for wait in [self.all_reduce_later(each, group) for each in slices]:
                wait()
            own_part.copy_(slices[group.rank()])
        else:
            self.collective(_REDUCE_SCATTER, own_part, whole, group=group)

    def all_to_all_later(self, incoming: Tensor, outgoing: Tensor, rows_from: list[int]) -> Callable[[], object]:
        """Each process is sent an equal number of rows."""
        rows_to = [len(outgoing) // self.size] * self.size
        return self._later(dist.all_to_all_single, _as_real(incoming), _as_real(outgoing), rows_from, rows_to)

    def all_gather(self, rows: Tensor, own_row: Tensor, group: Any = None) -> None:
        group = group or self.device_group or dist.group.WORLD
        whole, own = _as_real(rows).flatten(), _as_real(own_row).flatten()
        if not self.is_cpu or own.nbytes < _FEWEST_BYTES_TO_BROADCAST:
            self.collective(_ALL_GATHER, whole, own, group=group)
            return
        places = whole.view(group.size(), -1)  # gloo's own would gather into a copy
        places[group.rank()] = own
        for source, place in zip(dist.get_process_group_ranks(group), places, strict=True):
            self.collective(dist.broadcast, place, source, group=group)

    def all_gather_later(self, rows: Tensor, own_row: Tensor) -> Callable[[], object]:
        return self._later(_ALL_GATHER, _as_real(rows).flatten(), _as_real(own_row).flatten())

    def barrier(self) -> None:
        self.add_counts([0])

    def forbid_restart(self) -> None:
        """Tells our own launcher that the same command would not go on from here."""
        if self._store is not None:
            self._store.set(NO_RESTART, "")

    def add_counts(self, counts: Sequence[int]) -> list[int]:
        return self.add_counts_later(counts)()

    def add_counts_later(self, counts: Sequence[int]) -> Callable[[], list[int]]:
        """Start adding; the function returned waits for the totals."""
        if self.size == 1:
            return lambda: list(counts)
        tensor = torch.tensor(counts, dtype=torch.int64)
        work = self.collective(dist.all_reduce, tensor, group=self._host_group, async_op=True)

        def wait() -> list[int]:
            self.collective(work.wait)
            return tensor.tolist()

        return wait

    def gather(self, value: T) -> list[T]:
        """Every process's value, on every process, in rank order. Tensors in it must be on the CPU."""
        values = [value] * self.size
        if self.size > 1:
            self.collective(dist.all_gather_object, values, value, group=self._host_group)
        return values

    def prepare_aside(self) -> None:
        """A collective, before `gather_aside`."""
        if self._aside_group is None:
            self._aside_group = self.collective(dist.new_group, backend="gloo", timeout=_NO_TIMEOUT)

    def gather_aside(self, value: T) -> list[T]:
        """On rank 0 alone. It has a group of its own, so another thread may call it while training goes on."""
        values = [value] * self.size if self.is_first else None
        try:
            dist.gather_object(value, values, dst=0, group=self._aside_group)
        except RuntimeError as error:
            raise RunError(f"A process was lost during a save: {error}") from None
        return values or []

    def fold(self, value: T, join: Callable[[T, T], T]) -> T:
        """All values joined in rank order, on every process. Unlike `gather`, it takes each a logarithmic number of
        messages. `join` must not fail, and how its calls are grouped must not matter."""
        distance = 1
        while distance < self.size and not self.rank & distance:
            if (source := self.rank + distance) < self.size:
                value = join(value, self._pass_object(dist.recv_object_list, None, source))
            distance *= 2
        if not self.is_first:
            self._pass_object(dist.send_object_list, value, self.rank - distance)
        return self.broadcast(value)

    def broadcast(self, value: T, source: int = 0) -> T:
        return self._pass_object(dist.broadcast_object_list, value, source) if self.size > 1 else value

    def _pass_object(self, operation: Callable[..., Any], value: Any, peer: int) -> Any:
        """Objects are pickled. Only this job's own ranks read them."""
        objects = [value]
        self.collective(operation, objects, peer, group=self._host_group, device=torch.device("cpu"))
        return objects[0]

    def broadcast_tensors(self, tensors: Sequence[Tensor], source: int = 0, group: Any = None) -> None:
        """Overwrite these tensors with those of `source`, bit for bit. They are all on the CPU or all on the device,
        and for a `group` the second."""
        if self.size == 1:
            return
        chunk: list[Tensor] = []
        length = 0
        for tensor in tensors:
            chunk.append(tensor.detach())
            length += tensor.nbytes
            if length >= _BROADCAST_BYTES:
                self._broadcast_as_bytes(chunk, source, group)
                chunk, length = [], 0
        if length:
            self._broadcast_as_bytes(chunk, source, group)

    def _broadcast_as_bytes(self, tensors: list[Tensor], source: int, group: Any) -> None:
        tensors = sorted((t for t in tensors if t.numel()), key=lambda t: -t.element_size())  # keeps each aligned
        group = group or (self._host_group if tensors[0].is_cpu else self.device_group)
        if len(tensors) == 1 and tensors[0].is_contiguous() and not (tensors[0].is_conj() or tensors[0].is_neg()):
            alone = tensors[0].as_strided((tensors[0].numel(),), (1,))
            self.collective(dist.broadcast, alone.view(torch.uint8), source, group=group)
            return
        flat = torch.empty(sum(t.nbytes for t in tensors), dtype=torch.uint8, device=tensors[0].device)
        pieces = flat.split([t.nbytes for t in tensors])
        views = [piece.view(t.dtype).view(t.shape) for piece, t in zip(pieces, tensors, strict=True)]
        if self.rank == source:
            torch._foreach_copy_(views, tensors)
        self.collective(dist.broadcast, flat, source, group=group)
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
        if isinstance(error, torch.AcceleratorError):
            raise error  # such as a device-side assert: every later call to the device would fail in its place
        self._failure = self._failure or error

    def defer_errors(self) -> contextlib.AbstractContextManager[None]:
        return self._deferring

    def forget_failure(self) -> None:
        self._failure = None

    def raise_failures(self) -> None:
        """If any process holds an error, raise the first of them on all. Rank 0 is the one to print it."""
        own, self._failure = self._failure, None
        if self.size == 1:
            if own is not None:
                _mark(own, _EVERYWHERE)
                raise own
            return
        if not self.add_counts([own is not None])[0]:
            return
        failures = self.gather(None if own is None else (exit_status(own), describe(own)))
        rank, (status, text) = next((rank, failure) for rank, failure in enumerate(failures) if failure is not None)
        if own is None or rank != self.rank:
            own = (InputError if status == BAD_INPUT else RunError)(text if all(failures) else f"Rank {rank}: {text}")
        _mark(own, _EVERYWHERE)
        raise own if self.is_first else _leave_to_others(own)

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """A block without collectives that all processes leave the same way: an error in one is raised in all."""
        with self.defer_errors():
            yield
        self.raise_failures()


@functools.cache
def connect(rank_info: RankInfo, wanted_device: str = "auto") -> World:
    """Meet the job's other processes. One connection serves every trainer in this process."""
    if rank_info.warning:
        logging.getLogger(__name__).warning("%s", rank_info.warning)
    if rank_info.launcher_pid is not None:
        die_with_parent(rank_info.launcher_pid, parent_thread_lasts=False)
    device = choose_device(rank_info, wanted_device)
    if rank_info.size == 1 and not rank_info.supervised:
        return World(rank_info, device)
    world = World(rank_info, device, meet(rank_info))
    if rank_info.size > 1:
        with world.watchdog.watching(_JOINING_SECONDS):
            world.collective(world._join_groups)
            if device.type == "cuda" and rank_info.launcher != "slurm":  # there, each task may call its own GPU "0"
                places = world.gather(place_of(device))
                with world.together():
                    check_one_rank_for_each_gpu(places)
    return world
