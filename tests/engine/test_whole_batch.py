"""`Phase(encode=)`: a loss over the whole batch."""

import weakref

import pytest
import torch
from torch import nn
from torch.utils.data import default_collate

import samestep
from harness import TASKS, Run, assert_close, assert_same_bits
from tasks.contrastive import Clip, pairs

CONFIG = {
    "steps": 4,
    "batch_size": 18,
    "micro_batch_size": 4,
    "workers": 0,
    "device": "cpu",
    "optimizer": {"name": "sgd", "lr": 0.1},
    "eval": {"every": 2, "batch_size": 10},
    "log": {"every": 1},
}
COMMAND = CONFIG | {"recipe": f"{TASKS / 'contrastive.py'}:build"}


def new(kind=Clip, **options):
    torch.manual_seed(0)
    return kind(**options).double()


def fit(out, task, **config):
    samestep.Trainer(samestep.Job(task, pairs(18), pairs(10)), CONFIG | config, out).fit()
    return Run(out)


def assert_is_one_big_batch(run):
    task, losses = new(), []
    optimizer = torch.optim.SGD(task.parameters(), lr=0.1)
    for _ in range(4):
        optimizer.zero_grad()
        (loss := task.contrast(task.encode(default_collate(pairs(18))))["loss"]).backward()
        optimizer.step()
        losses.append(loss.item())
    # At a rate of 0.1, this is 1e-11 in the gradient.
    torch.testing.assert_close(run.weights(), task.state_dict(), rtol=0, atol=1e-12)
    assert [line["loss"] for line in run.metrics("train")] == pytest.approx(losses, abs=1e-12)
    validation = task.eval().contrast(task.encode(default_collate(pairs(10))))["loss"].item()
    assert run.summary()["val"]["loss"] == pytest.approx(validation, abs=1e-12)
    assert abs(task.temperature.item() - 0.5) > 0.01


@pytest.mark.parametrize(
    "config", [{}, {"bitwise": True}, {"micro_batch_size": 18}, {"activation_checkpointing": "image"}]
)
def test_the_gradient_is_that_of_one_big_batch(tmp_path, config):
    assert_is_one_big_batch(fit(tmp_path, new(), **config))


@pytest.mark.parametrize(
    "config",
    [
        {},
        pytest.param({"micro_batch_size": 10}, marks=pytest.mark.slow, id="one is idle"),
        pytest.param({"sharding": "optimizer"}, marks=pytest.mark.slow),
        pytest.param({"sharding": "full"}, marks=pytest.mark.slow),
    ],
)
def test_also_with_uneven_micro_batches_on_three_processes(new_run, config):
    assert_is_one_big_batch(new_run(COMMAND | config).train(nproc=3))


@pytest.mark.parametrize("micro_batch_size", [6, pytest.param(4, marks=pytest.mark.slow)])
def test_the_same_bits_on_any_process_count_and_across_resumes(new_run, unbroken, micro_batch_size):
    options = {"noisy": True, "dtype": "float32", "samples": 40}
    config = COMMAND | {"options": options, "bitwise": True, "optimizer": "adamw", "micro_batch_size": micro_batch_size}
    run = new_run(config).train("--stop-at", 2, nproc=3, status=75).train("--stop-at", 3, nproc=2, status=75).train()
    assert_same_bits(run, unbroken(config))


@pytest.mark.slow
def test_the_same_steps_in_float64_with_a_closure_too(new_run, unbroken):
    optimizer = {"name": "torch.optim:LBFGS", "lr": 0.1, "closure": True, "args": {"max_iter": 2}}
    config = COMMAND | {"options": {"noisy": True}, "optimizer": optimizer}
    assert_close(new_run(config).train("--stop-at", 2, nproc=3, status=75).train(nproc=2), unbroken(config))


@pytest.mark.slow
def test_an_error_on_one_process_ends_all(new_run):
    new_run(COMMAND, options={"fails": True}).start(nproc=3).expect_error(1, "pair 3 is cursed")


class Apart(Clip):
    """A loss that does not compare samples, which may therefore be computed in either way."""

    def __init__(self, whole):
        super().__init__(noisy=True)
        self.whole = whole

    def phases(self):
        def encode(batch):
            return self.image(batch["image"]), self.text(batch["text"])

        def first(encoded):
            errors = (encoded[0] - encoded[1]).square().mean(1)
            sums = {"errors": errors.sum()}
            return {"loss": errors.mean() * self.temperature, "outputs": {"image": encoded[0]}, "sums": sums}

        def second(batch, outputs):
            return (self.head(outputs["image"]) - batch["image"][:, :4]).square().mean()

        loss, options = (first, {"encode": encode}) if self.whole else (lambda batch: first(encode(batch)), {})
        return [samestep.Phase("a", self, loss, every=2, **options), samestep.Phase("b", self.head, second)]

    def after_update(self, phase, sums, gather):
        self.centre += sums.get("errors", 0)


def test_dropout_buffers_outputs_and_sums_are_as_without_encode(tmp_path):
    whole, apart = (fit(tmp_path / str(whole), new(Apart, whole=whole)) for whole in (True, False))
    assert_close(whole, apart, 1e-12)
    assert whole.weights()["image.1.num_batches_tracked"] == 4


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_in_16_bits(tmp_path, precision):
    def move(out, **config):
        task = new().float()
        job = samestep.Job(task, pairs(18, torch.float32))
        samestep.Trainer(job, CONFIG | {"steps": 8, "optimizer": {"name": "sgd", "lr": 1e-3}} | config, out).fit()
        return nn.utils.parameters_to_vector(task.parameters()) - nn.utils.parameters_to_vector(new().parameters())

    low = move(tmp_path / "low", precision=precision)
    steps = 8 - len(Run(tmp_path / "low").events("loss_scale"))
    assert steps > 2 and (low - move(tmp_path / "full", steps=steps)).norm() < 0.05 * low.norm()


@pytest.mark.parametrize(("micro_batch_size", "passes"), [(18, 1), (6, 5)])
def test_one_graph_is_alive_at_a_time_and_the_first_is_not_repeated(tmp_path, micro_batch_size, passes):
    hidden = []

    class Watched(Clip):
        def encode(self, batch):
            assert all(earlier() is None for earlier in hidden)
            wide = self.image(batch["image"]).repeat(1, 100).exp()
            hidden.append(weakref.ref(wide.untyped_storage()))
            return {"image": wide[:, :4], "text": self.text(batch["text"]), "name": batch["name"]}

    job = samestep.Job(new(Watched), pairs(18))
    samestep.Trainer(job, CONFIG | {"micro_batch_size": micro_batch_size}, tmp_path).fit()
    assert len(hidden) == 4 * passes


OWN = torch.Generator()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda task, image: {"scale": task.temperature}, "a tensor without dimensions as 'scale'"),
        (lambda task, image: {"image": image @ image.T}, r"rows of \(4,\) as 'image' .* rows of \(2,\)"),
        (lambda task, image: {"image": image * torch.rand(4, generator=OWN)}, "other values when it is repeated"),
    ],
)
def test_mistakes_are_named(tmp_path, change, message):
    class Wrong(Clip):
        def encode(self, batch):
            encoded = super().encode(batch)
            return encoded | change(self, encoded["image"])

    with pytest.raises(samestep.InputError, match=message):
        fit(tmp_path, new(Wrong))


class Rotary(nn.Module):
    """A table that grows, with an attribute that says how far."""

    def __init__(self):
        super().__init__()
        self.length = 0

    def forward(self, x, length):
        if length > self.length:
            self.length = length
            self.register_buffer("table", torch.arange(length, dtype=x.dtype).cos(), persistent=False)
        return x * self.table[length - 1]


class Queued(Clip):
    """MoCo's queue of negatives, with a plain attribute for its end, and a large buffer that nothing writes."""

    def __init__(self):
        super().__init__()
        self.rotary, self.end = Rotary(), 0
        self.register_buffer("queue", torch.zeros(54, 4))
        self.register_buffer("large", torch.ones(100_000))

    def encode(self, batch):
        encoded = super().encode(batch)
        return encoded | {"image": self.rotary(encoded["image"], 3 + self.step) * self.large[0]}

    def contrast(self, encoded):
        result = super().contrast(encoded)
        result["loss"] = result["loss"] + (encoded["image"] @ self.queue.clone().T).logsumexp(1).mean()
        if self.training:
            self.queue[self.end : self.end + 18] = encoded["text"].detach()
            self.end = (self.end + 18) % 54
        return result


@pytest.mark.parametrize("micro_batch_size", [4, 18])
def test_a_cache_in_encode_and_a_queue_in_the_loss_are_as_in_a_plain_loop(tmp_path, micro_batch_size):
    plain = new(Queued)
    optimizer = torch.optim.SGD(plain.parameters(), lr=0.1)
    for plain.step in range(4):
        optimizer.zero_grad()
        plain.contrast(plain.encode(default_collate(pairs(18))))["loss"].backward()
        optimizer.step()
    for stop_at in (2, None):
        job = samestep.Job(task := new(Queued), pairs(18))
        samestep.Trainer(job, CONFIG | {"micro_batch_size": micro_batch_size}, tmp_path).fit(stop_at=stop_at)
    for own in (task, plain):  # the shuffle orders it
        own.queue.copy_(own.queue.sort(0).values)
    torch.testing.assert_close(task.state_dict(), plain.state_dict(), rtol=0, atol=1e-12)
    assert (task.end, task.rotary.length) == (plain.end, plain.rotary.length) == (18, 6)
