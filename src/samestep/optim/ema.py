"""The exponential moving average of a task's weights."""

import contextlib
import copy
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from samestep.errors import InputError
from samestep.modes import set_attributes
from samestep.optim.settings import EmaSettings
from samestep.optim.shared_weights import SharedWeights


def copy_for_average(task: nn.Module, shared: Iterable[nn.Parameter] = ()) -> nn.Module:
    """The `shared` parameters, which must be frozen, are not copied."""
    # deepcopy refuses a CSR tensor, and the weight with its graph that weight_norm and spectral_norm keep.
    computed = {
        id(value): value.detach().clone()
        for module in task.modules()
        for value in (*vars(module).values(), *module.buffers(recurse=False))
        if isinstance(value, Tensor) and (not value.is_leaf or value.layout != torch.strided)
        if not isinstance(value, nn.Parameter)
    }
    try:
        with torch.no_grad():  # or the copies of TorchScript's parameters would be no leaves
            average = copy.deepcopy(task, computed | {id(parameter): parameter for parameter in shared})
    except (TypeError, RuntimeError, copy.Error) as error:
        raise InputError(
            f"ema: the task cannot be copied to hold the average: {error}. "
            "Keep open files, locks and tensors with a graph outside the task, or give it a __deepcopy__."
        ) from None
    return average.requires_grad_(False).eval()


class Ema:
    def __init__(
        self, task: nn.Module, average: nn.Module, settings: EmaSettings, own_part: Callable[[Any], Tensor]
    ) -> None:
        self.module = average
        self._every = settings.every
        self._decay = settings.decay**settings.every
        twins = zip(average.parameters(), task.parameters(), strict=True)
        self._parameters = [(own_part(mine), own_part(theirs)) for mine, theirs in twins if mine is not theirs]
        self.shared = SharedWeights(task, average, self._begin_to_average)
        self._modules = {
            path: (mine, theirs) for (path, theirs), mine in zip(task.named_modules(), average.modules(), strict=True)
        }
        self._with_extra_state = [
            (mine, theirs)
            for mine, theirs in zip(average.modules(), task.modules(), strict=True)
            if type(theirs).set_extra_state is not nn.Module.set_extra_state
        ]
        self._copied: set[str] = set()
        """The buffers that follow the live ones as they are."""
        self._caches: dict[str, dict[str, Any]] = {}
        self._sparse: dict[str, tuple[int, int]] = {}
        self._is_format_1, self._is_on_cpu = False, settings.device == "cpu"
        # A mask of -inf would average to NaN.
        self._unbounded = {id(average) for average, _ in self._parameters if not _is_finite(average)}

    def _begin_to_average(self, average: Tensor, live: Tensor) -> None:
        self._parameters.append((average, live))
        if not _is_finite(average):
            self._unbounded.add(id(average))

    def choose_copied(self, stored: dict[str, Any] | None, first_format: int) -> None:
        """Which buffers are not averaged. It is stored, since an observer's range is infinite only at first."""
        self._is_format_1 = first_format == 1
        self._copied = {key for key, mine, _, name in self._slots() if not _is_finite(_buffer(mine, name))}
        if stored:
            self._copied = set(stored["copied"])
            self._set_cache_attributes(stored["cache_attributes"])

    def state_dict(self) -> dict[str, Any]:
        return {"copied": sorted(self._copied), "cache_attributes": self._caches}

    def _slots(self) -> Iterator[tuple[str, Any, Any, str]]:
        """By module and name, because code may assign a new tensor to a buffer, or register one."""
        for path, (mine, theirs) in self._modules.items():
            for name in theirs._buffers.keys():  # noqa: SIM118 (TorchScript's is no dict)
                yield f"{path}.{name}", mine, theirs, name

    def _is_copied(self, key: str, theirs: Any, name: str) -> bool:
        """A non-persistent buffer is most likely a cache, whose average would be no table at all."""
        is_cache = name in theirs._non_persistent_buffers_set or key.rpartition(".")[0] in self._caches
        return key in self._copied or (is_cache and not self._is_format_1)

    def pairs(self) -> list[tuple[Tensor, Tensor]]:
        """Each tensor of the average with its live one, but for the caches, which go with their attributes."""
        pairs: dict[int, tuple[Tensor, Tensor]] = {id(live): (average, live) for average, live in self._parameters}
        for key, mine, theirs, name in self._slots():
            average, live = _buffer(mine, name), theirs._buffers[name]
            if _is_alike(average, live) and (self._is_format_1 or not self._is_copied(key, theirs, name)):
                pairs.setdefault(id(live), (average, live))
        return list(pairs.values())

    @contextlib.contextmanager
    def swapped_in(self, *, copies: bool) -> Iterator[None]:
        """The live task has the averaged weights for a while, so that its other attributes are up to date.

        A parameter points at its average, unless `copies`: FSDP2 knows its shards by address. Buffers get written to,
        so they are always copied.
        """
        pairs = self.pairs()
        lent = [not copies and isinstance(live, nn.Parameter) and mean.device == live.device for mean, live in pairs]
        live_data = [
            live.data if lends else live.data.to(average.device, copy=True)
            for (average, live), lends in zip(pairs, lent, strict=True)
        ]

        def put(values: list[Tensor]) -> None:
            for (_, live), lends, value in zip(pairs, lent, values, strict=True):
                live.data = value if lends else live.data.copy_(value)

        put([average.data for average, _ in pairs])
        try:
            yield
        finally:
            put(live_data)

    @torch.no_grad()
    def update(self, steps_done: int, cache_attributes: Callable[[], dict[str, dict[str, Any]]] = dict) -> None:
        """`cache_attributes` gives the modules whose buffers go with plain attributes, and those attributes."""
        if steps_done % self._every:
            return
        for mine, theirs in self._with_extra_state:
            mine.set_extra_state(theirs.get_extra_state())
        self._set_cache_attributes(cache_attributes())
        pairs = {id(live): (average, live, id(average) in self._unbounded) for average, live in self._parameters}
        for key, mine, theirs, name in self._slots():
            average, live = _buffer(mine, name), theirs._buffers[name]
            if _is_alike(average, live):
                pairs.setdefault(id(live), (average, live, self._is_copied(key, theirs, name)))
            elif live is None or live.layout == torch.strided or self._sparse.get(key) != (id(live), live._version):
                self._adopt(key, mine, theirs, name)
        averaged: list[tuple[Tensor, Tensor]] = []
        copied: list[tuple[Tensor, Tensor]] = []
        for average, live, is_copied in pairs.values():
            if is_copied or not (live.is_floating_point() or live.is_complex()):
                copied.append((average, live))
            elif average.device == live.device:
                averaged.append((average, live))
            else:
                average.lerp_(live.to(average.device), 1 - self._decay)
        if averaged:
            torch._foreach_lerp_([average for average, _ in averaged], [live for _, live in averaged], 1 - self._decay)
        if copied:
            torch._foreach_copy_([average for average, _ in copied], [live for _, live in copied])

    def _adopt(self, key: str, mine: Any, theirs: Any, name: str) -> None:
        """A buffer that is sparse, or has got another shape, starts again from the live one."""
        live = theirs._buffers[name]
        value = None if live is None else live.to("cpu" if self._is_on_cpu else live.device, copy=True)
        if name in mine._buffers:
            mine._buffers[name] = value
        else:
            mine.register_buffer(name, value, persistent=name not in theirs._non_persistent_buffers_set)
        if live is not None and live.layout != torch.strided:
            self._sparse[key] = (id(live), live._version)
        if not _is_finite(value):
            self._copied.add(key)

    def _set_cache_attributes(self, attributes: dict[str, dict[str, Any]]) -> None:
        self._caches = attributes
        for path in attributes.keys() & self._modules.keys():
            set_attributes(self._modules[path][0], attributes[path])


def _buffer(module: Any, name: str) -> Any:
    return module._buffers[name] if name in module._buffers else None  # noqa: SIM401


def _is_alike(average: Tensor | None, live: Tensor | None) -> bool:
    if average is None or live is None:
        return False
    return average.shape == live.shape and average.layout == live.layout == torch.strided


def _is_finite(tensor: Tensor | None) -> bool:
    is_float = tensor is not None and tensor.layout == torch.strided and tensor.is_floating_point()
    return not is_float or bool(tensor.isfinite().all())  # type: ignore[union-attr]
