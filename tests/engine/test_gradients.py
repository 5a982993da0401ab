"""A step's gradient: its scale, its sum over micro-batches and processes, and its norm."""

import itertools
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from samestep import InputError, RunError
from samestep.data.source import MicroBatch
from samestep.engine.buffers import BufferChanges
from samestep.engine.flags import StepFlags
from samestep.engine.gradients import RunningSum, TreeSum
from samestep.engine.scale import GradientScale
from samestep.engine.update import GradientNorms
from samestep.parallel import tree
from samestep.parallel.parallelism import Parallelism
from samestep.results import LossResult
from thread_world import CPU, on_ranks, one_process

ROWS = torch.randn(40, 3, generator=torch.Generator().manual_seed(0), dtype=torch.float64)

# Each micro-batch's size, and the weight that its loss returns.
steps = st.lists(st.tuples(st.integers(1, 5), st.sampled_from([None, None, 0, 0.25, 7, 1e6])), min_size=1, max_size=8)
counted_steps = steps.filter(lambda step: any(weight != 0 for _, weight in step))


def make_scale(batch_size, dtype=torch.float64, *, fp16=False):
    return GradientScale("main", batch_size, dtype, CPU, is_cpu=True, fp16=fp16)


def make_parameters(dtype=torch.float64):
    """All micro-batches use the first, only those of an odd size the second, and none the third."""
    return [nn.Parameter(row.to(dtype, copy=True)) for row in ROWS[-3:]]


def micro_batches(step):
    stops = itertools.accumulate(size for size, _ in step)
    spans = [range(stop - size, stop) for stop, (size, _) in zip(stops, step, strict=True)]
    return [MicroBatch(position, list(span), ROWS[span]) for position, span in enumerate(spans)]


def loss_of(parameters, rows):
    rows = rows.to(parameters[0].dtype)
    return (rows @ parameters[0]).sin().mean() + ((rows * parameters[1]).square().mean() if len(rows) % 2 else 0)


def plain_step(step):
    """The weighted mean of the losses, and its gradients, from one backward pass."""
    parameters, weights = make_parameters(), [size if weight is None else weight for size, weight in step]
    pairs = zip(weights, micro_batches(step), strict=True)
    loss = sum(weight * loss_of(parameters, micro.batch) for weight, micro in pairs if weight) / sum(weights)
    loss.backward()
    return loss.item(), [parameter.grad for parameter in parameters]


class Rank:
    """One process's share of a phase, driven as the step drives it."""

    def __init__(self, kind, step, world, dtype=torch.float64, **scale):
        self.step, self.world, self.parameters = step, world, make_parameters(dtype)
        self.scale = make_scale(sum(size for size, _ in step), dtype, **scale)
        self.sum = kind(self.parameters, len(step), self.scale, Parallelism(world))

    def summed(self, loss=loss_of, updates=True):
        own = [micro_batches(self.step)[n] for n in tree.share(len(self.step), self.world.rank, self.world.size)]
        self.sum.begin(updates)
        with self.world.defer_errors():
            for micro in own:
                given = self.step[micro.position][1]
                self.sum.before_forward()
                returned = {"loss": loss(self.parameters, micro.batch), "weight": given and torch.tensor(given)}
                result = LossResult(returned, "main")
                weight = self.scale.weigh(result.weight, micro)
                with self.sum.collect(micro, weight, is_last=micro is own[-1]):
                    if self.sum.needs_backward(result.loss, weight):
                        self.scale.before_backward(result.loss, micro).backward()
                self.sum.add(micro, result, weight, BufferChanges([]))
        return self.sum.all_reduce(StepFlags(self.world))

    def loss_and_gradients(self, loss=loss_of):
        summed = self.summed(loss)
        factor = self.scale.after_sum(summed.weight, summed.is_weighted)
        found = {id(p): gradient * (1 if factor is None else factor) for p, gradient in summed.gradients}
        return float(summed.weighted_loss / summed.weight), [found.get(id(p)) for p in self.parameters]


both_sums = pytest.mark.parametrize("kind", [RunningSum, TreeSum])


@both_sums
@given(counted_steps, st.integers(1, 4))
def test_every_process_gets_the_gradient_of_the_weighted_mean(kind, step, processes):
    def two_steps(world):
        rank = Rank(kind, step, world)
        return [rank.loss_and_gradients() for _ in range(2)]  # nothing of the first may be left in the second

    torch.testing.assert_close(on_ranks(processes, two_steps), [[plain_step(step)] * 2] * processes)


@given(counted_steps, st.integers(2, 5))
def test_the_tree_s_sum_has_the_same_bits_on_any_number_of_processes(step, processes):
    alone = Rank(TreeSum, step, one_process(), torch.float32).loss_and_gradients()
    found = on_ranks(processes, lambda world: Rank(TreeSum, step, world, torch.float32).loss_and_gradients())
    torch.testing.assert_close(found, [alone] * processes, rtol=0, atol=0)


@both_sums
@given(counted_steps)
def test_the_loss_scale_leaves_no_trace_in_the_gradient(kind, step):
    found = Rank(kind, step, one_process(), torch.float32, fp16=True).loss_and_gradients()
    torch.testing.assert_close(found, plain_step(step), rtol=1e-4, atol=1e-5, check_dtype=False)


@both_sums
def test_a_micro_batch_of_weight_0_may_have_no_number_for_a_loss(kind):
    def loss(parameters, rows):
        return loss_of(parameters, rows) * (math.nan if len(rows) == 4 else 1)

    step = [(3, 2), (4, 0), (2, 5)]
    found = on_ranks(2, lambda world: Rank(kind, step, world).loss_and_gradients(loss))
    torch.testing.assert_close(found, [plain_step(step)] * 2)


@both_sums
def test_a_step_of_weight_0_has_neither_loss_nor_gradient(kind):
    summed = Rank(kind, [(3, 0), (2, 0)], one_process()).summed()
    assert (summed.has_finite_loss, summed.gradients, summed.num_micro_batches) == (False, [], 0)


@both_sums
def test_a_phase_that_does_not_update_sums_its_loss_alone(kind):
    step = [(3, None), (2, None)]
    summed = (rank := Rank(kind, step, one_process())).summed(updates=False)
    assert summed.weighted_loss / summed.weight == pytest.approx(plain_step(step)[0])
    assert not summed.gradients and all(parameter.grad is None for parameter in rank.parameters)


@both_sums
def test_a_parameter_may_be_frozen_and_thawed_between_steps(kind):
    def steps(world):
        rank, found = Rank(kind, step, world), []
        for is_trained in (True, False, True):
            rank.parameters[0].requires_grad = is_trained
            found.append(rank.loss_and_gradients()[1])
        return found

    wanted = plain_step(step := [(3, None), (1, None), (2, None)])[1]
    torch.testing.assert_close(on_ranks(2, steps), [[wanted, [None, *wanted[1:]], wanted]] * 2)


@both_sums
@pytest.mark.parametrize("failing", [0, 2])
def test_an_error_on_one_process_is_raised_on_all_by_the_sum(kind, failing):
    def fail(world):
        with pytest.raises((ZeroDivisionError, RunError), match="division by zero"):
            Rank(kind, [(2, None)] * 5, world).summed((lambda *_: 1 / 0) if world.rank == failing else loss_of)
        return world.has_failed

    assert on_ranks(3, fail) == [False] * 3


def test_padding_has_no_weight_whatever_its_loss_returns():
    padding = MicroBatch(0, [4, 5], None, is_padding=True)
    for returned in (None, 3.0, torch.tensor(3)):
        weight = make_scale(8).weigh(returned, padding)
        assert weight.value == 0 and not weight.counts


@pytest.mark.parametrize("weight", [-1, torch.tensor(-0.5)])
def test_a_negative_weight_is_refused(weight):
    with pytest.raises(InputError, match="'main' returned the weight -"):
        make_scale(8).weigh(weight, MicroBatch(0, [0], None))


def test_the_loss_scale_moves_as_pytorch_s():
    scale, plain = make_scale(1, torch.float32, fp16=True), torch.amp.GradScaler("cpu")
    optimizer = torch.optim.SGD([parameter := nn.Parameter(torch.ones(1))], 0.0)
    plain.scale(parameter)
    found, wanted = [], []
    for step in range(2100):
        overflows = step in (3, 4, 50, 2070)
        parameter.grad = torch.tensor([math.inf if overflows else 1.0])
        plain.step(optimizer)
        plain.update()
        result = scale.adapt(torch.tensor(not overflows), forward_ok=torch.tensor(True))
        found.append((result.value.item(), bool(result.backed_off)))
        wanted.append((plain.get_scale(), overflows))
    assert found == wanted and found[2060][0] == 2 * found[60][0]


def test_a_loss_that_is_not_finite_is_not_blamed_on_the_loss_scale():
    scale = make_scale(1, torch.float32, fp16=True)
    before = scale.loss_scale.value.item()
    result = scale.adapt(torch.tensor(False), forward_ok=torch.tensor(False))
    assert (result.value.item(), bool(result.backed_off)) == (before, False)


def make_norms(clip_norm, groups=None, *, uses_numbers=True, has_16_bit=False):
    return GradientNorms(clip_norm, groups or {}, Parallelism(one_process()).norms, uses_numbers, has_16_bit)


@given(st.sampled_from([None, 0.01, 2.0, 1e4]), st.sampled_from([None, 1e-3, 1.0, 40.0]), st.booleans())
def test_norms_and_clipping_are_pytorch_s(clip_norm, factor, uses_numbers):
    plain, parameters = make_parameters(), make_parameters()
    for parameter, row in zip(plain, ROWS, strict=False):
        parameter.grad = row * (factor or 1)
    head = nn.utils.get_total_norm([parameter.grad for parameter in plain[1:]])
    total = nn.utils.clip_grad_norm_(plain, clip_norm or math.inf)

    gradients = [(parameter, row.clone()) for parameter, row in zip(parameters, ROWS, strict=False)]
    norms = make_norms(clip_norm, {"head": set(parameters[1:]), "idle": set()}, uses_numbers=uses_numbers)
    found = norms.unscale_and_clip(gradients, factor)
    torch.testing.assert_close([gradient for _, gradient in gradients], [parameter.grad for parameter in plain])
    assert {name: float(norm) for name, norm in found.logged.items()} == pytest.approx(
        {"grad_norm": total.item(), "head": head.item()}
    )
    clipped = nn.utils.get_total_norm([parameter.grad for parameter in plain])
    assert [float(found.total), float(found.clipped)] == pytest.approx([total.item(), clipped.item()])


@pytest.mark.parametrize("uses_numbers", [True, False])
@pytest.mark.parametrize("value", [math.inf, math.nan])
def test_clipping_does_not_hide_a_gradient_that_is_not_finite(value, uses_numbers):
    gradients = list(zip(make_parameters(), [ROWS[0].clone(), ROWS[1] * value, ROWS[2].clone()], strict=True))
    assert not make_norms(1.0, uses_numbers=uses_numbers).unscale_and_clip(gradients, None).total < math.inf


def test_the_norm_of_16_bit_gradients_does_not_overflow():
    gradient = torch.full((100,), 2.0**15, dtype=torch.float16)
    found = make_norms(None, has_16_bit=True).unscale_and_clip([(nn.Parameter(gradient), gradient)], None)
    assert found.total == 10 * 2**15
