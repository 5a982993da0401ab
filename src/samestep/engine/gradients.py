"""Summing one phase's gradients over micro-batches and processes, in a single exchange.

The loss, its weight, the buffers' changes and the step's flags travel with them. `GradientSum` says what all ways
have in common; `RunningSum`, `TreeSum` and `ShardedSum` say where a micro-batch's gradients go after backward.
"""

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from samestep.data.source import MicroBatch
from samestep.engine.buffers import BufferChanges
from samestep.engine.flags import StepFlags
from samestep.engine.scale import GradientScale, Scalar, Weight
from samestep.engine.side_results import SideResults
from samestep.engine.weighing import leave_out_if_zero, weigh
from samestep.optim.accumulation import Gradients
from samestep.parallel.exchange import Exchange, LocalSum, Terms, add_terms
from samestep.parallel.overlap import sending_early
from samestep.parallel.parallelism import FullySharded, Parallelism
from samestep.parallel.shards import is_sharded
from samestep.results import LossResult
from samestep.strides import dense_strides


class MicroBatchLoss(NamedTuple):
    """What the log needs of one micro-batch."""

    position: int
    indices: list[int]
    weight: Scalar
    values: dict[str, Any]


class Summed(NamedTuple):
    """One phase's totals over the whole batch. They are valid until its next step."""

    gradients: Gradients
    """Of the parameters that got one, as the optimiser knows them. They are not yet at their final scale."""
    buffer_changes: BufferChanges
    weight: Scalar
    weighted_loss: Scalar
    num_micro_batches: Scalar
    """Those whose weight is not 0."""
    is_weighted: bool
    has_outputs: bool
    sums: dict[str, Tensor]
    gather: dict[str, Any]
    """These two are for `after_update`."""
    own_losses: list[MicroBatchLoss]
    """Of this process's micro-batches alone."""

    @property
    def has_finite_loss(self) -> Scalar:
        """A step of weight 0 has none."""
        return (abs(self.weighted_loss) < math.inf) & (self.weight > 0)


class GradientSum:
    """For each step: `begin`; then `collect` and `add` for each micro-batch; then `all_reduce`."""

    is_exact = False

    def __init__(
        self,
        parameters: list[nn.Parameter],
        num_micro_batches: int,
        scale: GradientScale,
        parallelism: Parallelism,
        *,
        keeps_side_results: bool = False,
        update_writes_gradients: bool = True,
    ) -> None:
        self._parameters = parameters
        self._scale, self._parallelism, self._world = scale, parallelism, parallelism.world
        self._keeps_side_results = keeps_side_results
        self._whole = [parameter for parameter in parameters if not is_sharded(parameter)]
        self._shares = parallelism.shares(num_micro_batches)
        self._positions = self._shares.of(self._world.rank)
        # With several processes, the update works on the exchange's copies.
        self._writes_gradients = len(self._positions) > 1 or (self._world.size == 1 and update_writes_gradients)
        self._axes = torch.eye(3, dtype=scale.dtype, device=self._world.device).unbind()
        self._exchanges: dict[bool, tuple[list[Any], Exchange]] = {}

    def begin(self, updates: bool, buffer_terms: Sequence[Tensor] = ()) -> None:
        """A phase that does not update at this step sums no gradients. `buffer_terms` gives those terms' shapes."""
        self._updates = updates
        self._trained = [parameter for parameter in self._whole if parameter.requires_grad] if updates else []
        self._exchange = self._exchange_for(self._trained, buffer_terms)
        self._gradients = LocalSum(self._shares.leaves, self._positions, self.is_exact)
        self._other_terms = LocalSum(self._shares.leaves, self._positions, self.is_exact)
        self._side, self._losses = SideResults(), list[MicroBatchLoss]()
        self._is_weighted = self._has_outputs = self._is_late = False
        for parameter in self._parameters if updates else ():
            parameter.grad = None

    def _exchange_for(self, trained: list[nn.Parameter], buffer_terms: Sequence[Tensor]) -> Exchange:
        """Its layout follows from which parameters are trainable now, and from nothing that happened before."""
        key, known = (
            [*map(id, trained), *((term.shape, term.dtype) for term in buffer_terms)],
            self._exchanges.get(self._updates),
        )
        if known is None or known[0] != key:
            like = [*trained, *buffer_terms, self._axes[0]]
            # In lockstep, backward has collectives of its own, and the order of all must be the same everywhere.
            num_early = 0 if self._parallelism.in_lockstep else len(trained)
            num_counts = 3 + StepFlags.LENGTH  # see `all_reduce`
            exchange = Exchange(self._world, like, self._shares, self.is_exact, num_counts, num_early)
            self._exchanges[self._updates] = known = (key, exchange)
        return known[1]

    def forget_layout(self) -> None:
        self._exchanges.clear()

    def needs_backward(self, loss: Tensor, weight: Weight) -> bool:
        return self._updates and loss.requires_grad and (weight.counts or self._parallelism.in_lockstep)

    def before_forward(self) -> None:
        """A loss may call `backward` and `zero_grad` itself, and must find no other micro-batch's gradients."""

    def _before_backward(self, micro: MicroBatch, weight: Weight) -> None:
        """Gradients that the loss has left in `.grad` count, as in a plain loop, so they get the loss's scale."""
        for parameter in self._parameters if self._updates else ():
            if parameter.grad is not None:
                parameter.grad = self._scale.before_backward(parameter.grad, micro).to(parameter.grad.dtype)
        self._parallelism.expect_weight(weight.factor if weight.counts else 0.0)

    def collect(self, micro: MicroBatch, weight: Weight, *, is_last: bool) -> contextlib.AbstractContextManager[None]:
        """Around a micro-batch's backward pass."""
        raise NotImplementedError

    def _take_weighted(self, weight: Weight) -> Terms:
        """The gradients that lie in `.grad`, times the micro-batch's weight."""
        if not weight.counts:  # its backward pass was made only for the other processes' sake
            return [None for _ in _take_gradients(self._trained)]
        if self._writes_gradients or weight.factor is not None:
            _separate_gradients(self._trained)
        return weigh(_take_gradients(self._trained), weight.factor)

    def add(self, micro: MicroBatch, result: LossResult, weight: Weight, buffer_changes: BufferChanges) -> None:
        """All that a micro-batch gives beside its gradients."""
        self._is_weighted |= result.weight is not None
        self._has_outputs |= result.outputs is not None
        if not weight.counts:
            self._other_terms.add(micro.position, [None] * (len(buffer_changes.terms) + 1))
            return
        terms = [*buffer_changes.terms, self._loss_terms(result.loss, weight.value)]
        self._other_terms.add(micro.position, leave_out_if_zero(terms, weight.value))
        if (buffer_changes.sums or buffer_changes.records) and weight.value != 0:
            self._side.add(micro.position, buffer_changes.sums, buffer_changes.records)
        if self._updates:
            # Cloned, because a logged value may be a parameter that the update is about to change.
            values = {name: v.detach().clone() if isinstance(v, Tensor) else v for name, v in result.scalars.items()}
            values["loss"] = result.loss.detach()
            self._losses.append(MicroBatchLoss(micro.position, micro.indices, weight.value, values))
            if self._keeps_side_results and (result.sums or result.gather) and weight.value != 0:
                self._side.add(micro.position, _named(result.sums or {}), _named(result.gather or {}))

    def _loss_terms(self, loss: Tensor, weight: Scalar) -> Any:
        """The weight, the weighted loss and 1, in one tensor. An array will do where it is added to no other."""
        if self._world.is_cpu:
            dtype = np.float64 if self._scale.dtype == torch.float64 else np.float32
            terms = np.array([weight, weight * loss.item(), 1], dtype)
            is_alone = self._shares[:2] == (1, 1) and self._scale.uses_numbers
            return terms if is_alone else torch.from_numpy(terms)
        x, y, z = self._axes  # a GPU builds it without a copy from the host
        return torch.addcmul(x, y, loss.detach()).mul_(weight).add_(z)

    def all_reduce(self, flags: StepFlags) -> Summed:
        """A collective. It raises the errors that any process has deferred."""
        parts = self._exchange.nothing() if self._world.has_failed else self._own_parts()
        counts = [self._is_weighted, self._has_outputs, bool(self._side), *flags.own_counts()]
        totals, (is_weighted, has_outputs, has_side, *flag_totals) = self._exchange.sum(
            parts, counts, is_late=self._is_late
        )
        del parts
        flags.set_totals(flag_totals)
        sums, records = self._side.combine(self._world, self._shares, self.is_exact) if has_side else ({}, {})
        gradients, (*buffer_terms, loss_terms) = totals[: len(self._trained)], totals[len(self._trained) :]
        loss_terms = torch.zeros_like(self._axes[0]) if loss_terms is None else loss_terms
        weight, weighted_loss, count = loss_terms.tolist() if self._scale.uses_numbers else loss_terms.clone().unbind()
        return Summed(
            gradients=[(p, gradient) for p, gradient in self._with_parameters(gradients) if gradient is not None],
            buffer_changes=BufferChanges(buffer_terms, _of_buffers(sums), _of_buffers(records)),
            weight=weight,
            weighted_loss=weighted_loss,
            num_micro_batches=count,
            is_weighted=bool(is_weighted),
            has_outputs=bool(has_outputs),
            sums=_of_losses(sums),
            gather=_of_losses(records),
            own_losses=self._losses,
        )

    def _own_parts(self) -> list[Terms]:
        return [[*a, *b] for a, b in zip(self._gradients.take(), self._other_terms.take(), strict=True)]

    def _with_parameters(self, gradients: Terms) -> list[tuple[nn.Parameter, Tensor | None]]:
        return list(zip(self._trained, gradients, strict=True))


class RunningSum(GradientSum):
    """The default. Gradients pile up in `.grad`, which takes the least memory, and the last backward pass overlaps
    with their exchange."""

    def begin(self, updates: bool, buffer_terms: Sequence[Tensor] = ()) -> None:
        super().begin(updates, buffer_terms)
        self._has_pile = False
        self._pile: Terms = []

    def before_forward(self) -> None:
        if self._has_pile:
            self._pile, self._has_pile = [parameter.grad for parameter in self._trained], False
            for parameter in self._trained:
                parameter.grad = None

    def _put_pile_back(self, micro: MicroBatch, weight: Weight) -> None:
        pile, self._pile = self._pile, []
        if pile and weight.factor is not None:  # the factor must not reach the gradients of earlier micro-batches
            self._gradients.add(micro.position, [_dense(*pair) for pair in zip(pile, self._trained, strict=True)])
            return
        for parameter, earlier in zip(self._trained, pile, strict=False):
            if earlier is not None:
                parameter.grad = earlier if parameter.grad is None else earlier + parameter.grad

    @contextlib.contextmanager
    def collect(self, micro: MicroBatch, weight: Weight, *, is_last: bool) -> Iterator[None]:
        self._before_backward(micro, weight)
        self._put_pile_back(micro, weight)
        if is_last and self._exchange.early_buckets:
            with sending_early(self._exchange, self._trained, lambda indices: self._take_some(indices, weight)):
                yield
        else:
            yield
        if is_last or weight.factor is not None:
            self._gradients.add(micro.position, self._take_weighted(weight))
        else:
            _separate_gradients(self._trained)
            self._has_pile = True

    def _take_some(self, indices: list[int], weight: Weight) -> list[Terms]:
        """This process's whole sums for some parameters, while the last backward pass goes on."""
        latest = _take_gradients([self._trained[index] for index in indices])
        return [add_terms(self._gradients.take_some(indices), weigh(latest, weight.factor, in_place=False))]


class TreeSum(GradientSum):
    """For `bitwise`. Each micro-batch's gradients are a leaf of one fixed tree, whichever process computes them."""

    is_exact = True

    @contextlib.contextmanager
    def collect(self, micro: MicroBatch, weight: Weight, *, is_last: bool) -> Iterator[None]:
        self._before_backward(micro, weight)
        sent: list[tuple[nn.Parameter, Tensor, int]] = []

        def preview(indices: list[int]) -> list[Terms]:
            """The gradients stay where they are, since all must be summed again if one of them still changes."""
            parameters = [self._trained[index] for index in indices]
            sent.extend((p, p.grad, p.grad._version) for p in parameters if p.grad is not None)
            latest = weigh([_dense(p.grad, p) for p in parameters], weight.factor, in_place=False)
            return self._gradients.preview(indices, micro.position, latest)

        if is_last and self._exchange.early_buckets:
            with sending_early(self._exchange, self._trained, preview):
                yield
            self._is_late = any(p.grad is not gradient or gradient._version != then for p, gradient, then in sent)
        else:
            yield
        self._gradients.add(micro.position, self._take_weighted(weight))


class ShardedSum(GradientSum):
    """For `sharding: full`. FSDP2 reduces sharded gradients during backward, and only the others are exchanged."""

    _parallelism: FullySharded

    def begin(self, updates: bool, buffer_terms: Sequence[Tensor] = ()) -> None:
        super().begin(updates, buffer_terms)
        self._sharded = [p for p in self._parameters if updates and p.requires_grad and is_sharded(p)]
        self._shard_gradients: Terms = [None] * len(self._sharded)
        for parameter in self._parameters if updates else ():
            self._parallelism.local_shard(parameter).grad = None
        self._parallelism.reduction.begin(self._shares)

    @contextlib.contextmanager
    def collect(self, micro: MicroBatch, weight: Weight, *, is_last: bool) -> Iterator[None]:
        self._before_backward(micro, weight)
        with self._parallelism.reduction.turn():
            yield
        self._gradients.add(micro.position, self._take_weighted(weight))
        self._shard_gradients = add_terms(self._shard_gradients, self._parallelism.end_pass(self._sharded))

    def _with_parameters(self, gradients: Terms) -> list[tuple[nn.Parameter, Tensor | None]]:
        shards, self._shard_gradients = self._shard_gradients, []
        self._parallelism.reduction.end([shard for shard in shards if shard is not None])
        found = dict(zip([*self._trained, *self._sharded], [*gradients, *shards], strict=True))
        return [(self._parallelism.local_shard(p), found[p]) for p in self._parameters if p in found]


class ShardedTreeSum(ShardedSum):
    """For both. `parallel/reduction.py` has the tree for the shards."""

    is_exact = True


def choose_gradient_sum(parallelism: Parallelism, bitwise: bool) -> type[GradientSum]:
    if isinstance(parallelism, FullySharded):
        return ShardedTreeSum if bitwise else ShardedSum
    return TreeSum if bitwise else RunningSum


def _named(values: Mapping[Any, Any]) -> dict[Any, Any]:
    """A loss's `sums` or `gather`, under keys that those of buffers cannot meet."""
    return {("loss", name): value for name, value in values.items()}


def _of_losses(combined: dict[Any, Any]) -> dict[str, Any]:
    return {name: value for (kind, name), value in combined.items() if kind == "loss"} if combined else combined


def _of_buffers(combined: dict[Any, Any]) -> dict[Any, Any]:
    return {key: value for key, value in combined.items() if key[0] != "loss"} if combined else combined


def _separate_gradients(parameters: list[nn.Parameter]) -> None:
    """After `a.view(...) + b.view(...)`, autograd leaves both gradients in the same memory."""
    seen = set()
    for parameter in parameters:
        if (gradient := parameter.grad) is not None and gradient.layout == torch.strided:
            if (address := gradient.untyped_storage().data_ptr()) in seen:
                parameter.grad = gradient.clone()
            seen.add(address)


def _take_gradients(parameters: list[nn.Parameter]) -> Terms:
    gradients: Terms = []
    for parameter in parameters:
        if (gradient := parameter.grad) is not None:
            parameter.grad = None
        gradients.append(_dense(gradient, parameter) if gradient is not None and gradient.is_sparse else gradient)
    return gradients


def _dense(gradient: Tensor | None, parameter: nn.Parameter) -> Tensor | None:
    """Dense, a gradient can be exchanged with the rest and suits every optimiser."""
    if gradient is None or not gradient.is_sparse:
        return gradient
    dense = gradient.coalesce().to_dense()
    return dense.new_empty_strided(dense.shape, dense_strides(parameter)).copy_(dense)
