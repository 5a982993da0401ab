"""What a graph's parts may subclass. None has to: a plain module, function or data set is a part as it is.

Every part is made from its keys in the config, which are checked against its signature. A parameter annotated as a
`torch.nn.Module`, or a subclass, takes the name of one of the graph's networks, and is given that network.
"""

from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from typing import Any, ClassVar, Protocol

from torch import Tensor, nn

import samestep
from samestep.serving import Traceable


class ActiveContext(Protocol):
    """What the graph is doing at the moment: a pass over a batch, or a round of hooks."""

    pictures_due: bool

    def will_update(self, part: nn.Module) -> bool: ...
    def record(self, kind: str, part: "Part", name: str, value: Any) -> None: ...
    def averaged(self, network: nn.Module) -> nn.Module: ...


current_context: ContextVar[ActiveContext | None] = ContextVar("current_context", default=None)


class Part(nn.Module):
    """A module that takes part in the run. It may lie anywhere inside a network, injector, loss or evaluator.

    `forward` must not change attributes, since each process sees only some micro-batches. It hands what it has
    learnt to `add_sums` or `add_gather`, and `after_update` makes the change. Buffers are checkpointed.
    Outside a graph, the methods that log or add do nothing.
    """

    step: int = 0
    """Steps done so far."""
    total_steps: int = 0
    _first_step: int | None = 0
    """Where training begins from nothing. None if it goes on from another program's state."""

    def before_step(self) -> None:
        """Called on every process before each step."""

    def after_update(self, sums: dict[str, Tensor], gather: dict[str, Any]) -> None:
        """Called on every process, without gradients, after each update of a phase that trains or holds this part."""

    def _after_update_if(self, applied: Tensor, sums: dict[str, Tensor], gather: dict[str, Any]) -> None:
        """In place of `after_update` on a GPU, where only the device knows whether the update was `applied`."""
        raise NotImplementedError

    @property
    def _has_update(self) -> bool:
        return type(self).after_update is not Part.after_update

    @property
    def _masks_update(self) -> bool:
        """Not if a subclass has replaced only the plain form."""
        return "_after_update_if" in next(vars(kind) for kind in type(self).__mro__ if "after_update" in vars(kind))

    @property
    def is_learning(self) -> bool:
        """Whether this pass ends in a call of `after_update`: not in evaluation, nor in another network's phase."""
        return (context := current_context.get()) is not None and context.will_update(self)

    @property
    def pictures_due(self) -> bool:
        """Whether `log_image` and `log_histogram` write anything now: in evaluation, and at `pictures_every`."""
        return (context := current_context.get()) is not None and context.pictures_due

    def add_sums(self, **tensors: Tensor | float) -> None:
        """Added up over the step's micro-batches, for this part's `after_update`."""
        self._record("sums", tensors)

    def add_gather(self, **tensors: Tensor) -> None:
        """Joined along the first dimension in micro-batch order, for this part's `after_update`."""
        self._record("gather", tensors)

    def log_value(self, name: str, value: Tensor | float) -> None:
        """Logged as `OWNER/name`, where the owner is the network, injector or loss as the config names it."""
        self._record("value", {name: value})

    def log_image(self, name: str, images: Tensor) -> None:
        """As `Task.log_image`, under `OWNER/name`."""
        self._record("image", {name: images})

    def log_histogram(self, name: str, values: Tensor) -> None:
        self._record("histogram", {name: values})

    def averaged(self, network: nn.Module) -> nn.Module:
        """The twin of one of the graph's networks that holds the EMA weights. An error if the run keeps none."""
        if (context := current_context.get()) is None:
            raise samestep.InputError("The averaged weights can be reached only while a graph trains or evaluates.")
        return context.averaged(network)

    def _record(self, kind: str, values: Mapping[str, Any]) -> None:
        if (context := current_context.get()) is not None:
            for name, value in values.items():
                context.record(kind, self, name, value)


class Network(Part):
    """Its keys in the task's state dict start with its name in the config."""

    @property
    def assumption(self) -> str:
        """What a weights file cannot show, and what is taken for it. It is logged when one is loaded."""
        return ""

    def import_weights(self, weights: dict[str, Any]) -> dict[str, Any]:
        """Turn the keys of a public file into this network's. Its own keys must pass unchanged."""
        return weights

    def export_weights(self, weights: dict[str, Any], layout: str | None) -> dict[str, Any]:
        """Turn its own keys into those that other tools expect. `layout` is the user's choice among several."""
        if layout is not None:
            raise samestep.InputError(f"{type(self).__name__} has only one layout of keys. Leave out 'layout'.")
        return weights

    def traceable(self) -> Traceable | None:
        """The network as ONNX is to hold it."""
        return None


class Injector(Part):
    """`forward` takes the state that `in` names, and returns what `out` names: a value, a tuple or a dict.

    Without `in`, the parameters of `forward` that have no default name the state themselves.
    """

    out: ClassVar[Sequence[str]] = ()
    """The names written where the config has no `out`. If there are none, it is the injector's own name."""


class Loss(Part):
    """`forward` takes state as an injector's does. It returns the micro-batch's mean, or a dict with it as "loss".

    The dict's other scalars are logged as `LOSS/key`, and the entries that `out` names join the state.
    """

    out: ClassVar[Sequence[str]] = ()


class Evaluator(Part):
    """`forward` takes state as an injector's does, and returns what `Task.evaluate` would.

    Results are logged under their own keys; one that is no dict, under the evaluator's name. An evaluator is neither
    saved nor averaged, so it may hold a large pretrained network of its own.
    """

    def summarize(self, totals: dict[str, Any]) -> Mapping[str, Any]:
        """Turn this evaluator's totals over the validation set into the numbers to log."""
        return totals


class Dataset:
    """A map-style data set whose samples are dicts. They are the state with which each step starts.

    The graph fills in the constructor's parameters `data` (this set's folder), `training`, `train_data` and
    `hold_out` (whether both sets are to be cut from one folder), where it has them. A sample's entry `counters` is no
    state but a dict for the log: so far, the mean of each number and the count of distinct values of each text.
    A tensor `x` that comes with a number `x_lengths` is padded with zeros along its last dimension.
    Optional methods: `length(index)`, for sorting a batch, and `collate(samples)`.
    """

    gives: Sequence[str] = ()
    """The names in each sample. An instance may set its own. If there are none, a sample is read to find them."""

    def __len__(self) -> int:
        raise NotImplementedError

    def __getitem__(self, index: int) -> dict[str, Any]:
        raise NotImplementedError
