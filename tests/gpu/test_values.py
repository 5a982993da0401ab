"""One GPU's results beside a plain loop's and the CPU's, in this process."""

import copy
import functools
import gc
import json

import pytest
import torch
from PIL import Image

import samestep
from gpu import steady
from gpu.steady import STEADY, TOLERANCE
from harness import Run, assert_close
from samestep.data.order import DataOrder

pytestmark = pytest.mark.gpu

SGD = {"name": "sgd", "lr": 0.1, "momentum": 0.9}
ONE_PASS = {"steps": 6, "batch_size": 10, "workers": 0, "log": {"every": 1}, "device": "cuda"}


def fit(job, config, out, **more):
    samestep.Trainer(job, config | more, out=out).fit()
    return Run(out)


def batches_on_gpu(dataset):
    order = DataOrder(len(dataset), [10], seed=0)
    return [[tensor.cuda() for tensor in dataset[order.batch(step)]] for step in range(6)]


def assert_weights_are(weights, module, tolerance):
    torch.testing.assert_close(dict(weights), dict(module.state_dict()), rtol=0, atol=tolerance, check_device=False)


@pytest.mark.parametrize("bitwise", [False, True])
@pytest.mark.parametrize("name", ["Regression", "Weighted"])
def test_accumulation_clipping_and_the_average_equal_a_plain_loop(name, bitwise, tmp_path):
    job = steady.build(name)
    job.task.net[0][1] = torch.nn.LayerNorm(5, dtype=torch.float64)  # batch norm would see the micro-batches
    plain = copy.deepcopy(job.task).cuda()
    optimizer, average, losses = torch.optim.AdamW(plain.parameters(), 0.01), copy.deepcopy(plain), []
    for batch in batches_on_gpu(job.train):
        optimizer.zero_grad()
        loss = plain.loss(batch)["loss"] if name == "Weighted" else plain.loss(batch)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(plain.parameters(), 0.5)
        optimizer.step()
        losses.append(loss.item())
        for averaged, live in zip(average.parameters(), plain.parameters(), strict=True):
            averaged.detach().lerp_(live.detach(), 0.2)

    settings = {"optimizer": STEADY["optimizer"], "ema": STEADY["ema"], "micro_batch_size": 2, "bitwise": bitwise}
    run = fit(job, ONE_PASS, tmp_path, **settings)
    assert_weights_are(run.weights(), plain, TOLERANCE)
    assert_weights_are(run.weights("ema"), average, TOLERANCE)
    assert [line["loss"] for line in run.metrics("train")] == pytest.approx(losses, abs=TOLERANCE)
    assert max(line["grad_norm"] for line in run.metrics("train")) > 0.5


class Steep(steady.Regression):
    """Its gradients overflow float16 at the first loss scales."""

    def __init__(self):
        super().__init__()
        self.net[0][1] = torch.nn.Identity()  # a plain loop keeps a skipped step's statistics

    def loss(self, batch):
        return 10 * super().loss(batch)


@pytest.mark.parametrize(("precision", "dtype"), [("fp16", torch.float16), ("bf16", torch.bfloat16)])
def test_mixed_precision_equals_autocast_with_a_gradient_scaler(precision, dtype, tmp_path):
    data, plain = steady.points(50, torch.float32), Steep().cuda()
    optimizer = torch.optim.SGD(plain.parameters(), 0.01, momentum=0.9)
    scaler = torch.amp.GradScaler(enabled=precision == "fp16")
    for batch in batches_on_gpu(data):
        optimizer.zero_grad()
        with torch.autocast("cuda", dtype):
            loss = plain.loss(batch)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()

    run = fit(samestep.Job(Steep(), data), ONE_PASS, tmp_path, optimizer=SGD | {"lr": 0.01}, precision=precision)
    assert_weights_are(run.weights(), plain, 1e-5)
    if precision == "fp16":
        assert 0 < len(run.events("loss_scale")) < 6
        assert run.metrics("train")[-1]["loss_scale"] == scaler.get_scale()


JOBS = {
    "sgd": ("Regression", {"optimizer": SGD}),
    "lamb": ("Regression", {"optimizer": {"name": "lamb", "lr": 0.01, "weight_decay": 0.1}}),
    "lars": ("Regression", {"optimizer": SGD | {"name": "lars", "weight_decay": 0.1}}),
    "adaptive accumulation": ("Regression", {"optimizer": SGD | {"adaptive_accumulation": {"max_batches": 3}}}),
    "recomputed activations": ("Regression", {"activation_checkpointing": ["net.0"]}),
    "loss weights": ("Weighted", {"micro_batch_size": 2}),
    "phases": ("Distilled", {"phases": {"student": {"optimizer": SGD}}}),
    "evaluation": ("Scored", {"log": {"every": 2, "grad_norms": {"head": ["net.1"]}}}),
    "an average on the host": (
        "Regression",
        {"ema": {"decay": 0.8, "device": "cpu"}, "eval": {"every": 3, "weights": "ema"}},
    ),
}


@pytest.mark.parametrize("job", JOBS)
def test_a_job_has_the_values_of_the_cpu(job, tmp_path):
    name, settings = JOBS[job]
    gpu, cpu = (fit(steady.build(name), STEADY | settings, tmp_path / kind, device=kind) for kind in ("cuda", "cpu"))
    assert_close(gpu, cpu, TOLERANCE)
    assert gpu.summary()["hardware"]["device"] == "cuda"
    assert gpu.events("speed")[-1]["peak_device_memory_mb"] > 0


@pytest.mark.parametrize("optimizer", ["sgd", "adamw", "lamb", "lars", "adamax"])  # the host skips the last
def test_the_same_updates_are_skipped_as_on_the_cpu(optimizer, tmp_path):
    config = STEADY | {"optimizer": SGD if optimizer == "sgd" else {"name": optimizer, "lr": 0.01}}
    gpu, cpu = (fit(steady.build("NotFinite"), config, tmp_path / kind, device=kind) for kind in ("cuda", "cpu"))
    assert_close(gpu, cpu, TOLERANCE)
    skipped = [(event["step"], event["reason"]) for event in gpu.events("skipped_step")]
    assert skipped == [(2, "non-finite loss"), (4, "non-finite gradient")]


@pytest.mark.parametrize(("first", "second"), [("cuda", "cpu"), ("cpu", "cuda")])
def test_a_run_moves_between_the_gpu_and_the_cpu(first, second, tmp_path):
    samestep.Trainer(steady.build(), STEADY | {"device": first}, out=tmp_path / "moved").fit(stop_at=3)
    moved, stayed = (fit(steady.build(), STEADY, tmp_path / name, device=second) for name in ("moved", "stayed"))
    assert [event["step"] for event in moved.events("start")] == [0, 3]
    assert_close(moved, stayed, TOLERANCE)


def test_batches_from_workers_are_copied_from_pinned_memory_on_another_stream(tmp_path, monkeypatch):
    streams, record_stream = [], torch.Tensor.record_stream

    def note_stream(tensor, stream):
        streams.append(stream)
        record_stream(tensor, stream)

    gc.collect()  # a forked worker would abort if it freed the batches of an earlier test
    monkeypatch.setattr(torch.Tensor, "record_stream", note_stream)
    gpu = fit(steady.build(), STEADY, tmp_path / "cuda", device="cuda", workers=2)
    assert len(streams) >= 6 * 3 * 3  # steps, micro-batches, tensors
    assert set(streams) == {torch.cuda.current_stream()}
    assert_close(gpu, fit(steady.build(), STEADY, tmp_path / "cpu", device="cpu"), TOLERANCE)


@pytest.mark.parametrize("tf32", [False, True])
def test_tf32_holds_in_the_steps_alone(tf32, tmp_path):
    def flags():
        return torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32

    job, seen, before = steady.build(), set(), flags()
    job.task.net.register_forward_hook(lambda *_: seen.add(flags()))
    fit(job, ONE_PASS, tmp_path, tf32=tf32, steps=1)
    assert seen == {(tf32, tf32)} and flags() == before


def test_bitwise_names_a_cuda_kernel_that_is_not_deterministic(tmp_path):
    class Counted(steady.Regression):
        def loss(self, batch):
            return {"loss": super().loss(batch), "mode": batch[0].histc().argmax()}

    with pytest.raises(samestep.RunError, match="no deterministic _histc_cuda"):
        fit(samestep.Job(Counted(), steady.points(50, torch.float32)), ONE_PASS, tmp_path, bitwise=True)


def test_a_profile_is_written(tmp_path):
    fit(steady.build(), ONE_PASS, tmp_path, profile={"after": 1, "steps": 1})
    (trace,) = (tmp_path / "profile").iterdir()
    assert any(event.get("name") == "aten::addmm" for event in json.loads(trace.read_text())["traceEvents"])


def test_the_classification_recipe_has_the_values_of_the_cpu(tmp_path):
    from samestep.recipes.classification.recipe import build

    generator = torch.Generator().manual_seed(0)
    for number in range(24):
        file = tmp_path / "data" / ("train" if number < 16 else "val") / str(number % 2) / f"{number}.png"
        file.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(torch.randint(256, (40, 48, 3), generator=generator, dtype=torch.uint8).numpy()).save(file)
    options = {"model": "timm/test_resnet", "pretrained": False, "image_size": 32, "random_crop": 0.5, "flip": True}
    config = {"steps": 2, "batch_size": 8, "workers": 0, "optimizer": SGD | {"lr": 0.001}, "tf32": False}
    runs = []
    for device in ("cuda", "cpu"):
        torch.manual_seed(0)
        runs.append(fit(build(data=tmp_path / "data", **options), config, tmp_path / device, device=device))
    assert_close(*runs, 1e-3)  # float32


@pytest.mark.parametrize("tf32", [False, True])
def test_tf32_works_beside_the_newer_flags(tf32, tmp_path, request):
    def flags():
        return torch.backends.cuda.matmul.fp32_precision, torch.backends.cudnn.conv.fp32_precision

    for holder, value in ((torch.backends.cuda.matmul, "tf32"), (torch.backends.cudnn.conv, "ieee")):
        request.addfinalizer(functools.partial(setattr, holder, "fp32_precision", holder.fp32_precision))
        holder.fp32_precision = value
    job, seen = steady.build(), set()
    job.task.net.register_forward_hook(lambda *_: seen.add(flags()))
    fit(job, ONE_PASS, tmp_path, tf32=tf32, steps=1)
    assert seen == {("tf32" if tf32 else "ieee",) * 2} and flags() == ("tf32", "ieee")


@pytest.mark.parametrize("bitwise", [False, True])
def test_cudnn_benchmarks_unless_bitwise(bitwise, tmp_path):
    job, seen = steady.build(), set()
    job.task.net.register_forward_hook(lambda *_: seen.add(torch.backends.cudnn.benchmark))
    fit(job, ONE_PASS, tmp_path, cudnn_benchmark=True, bitwise=bitwise, steps=1)
    assert seen == {not bitwise} and not torch.backends.cudnn.benchmark


@pytest.mark.parametrize("use", [lambda task, total: total * task.net[1].bias, lambda task, total: total.numpy()])
def test_summarize_may_mix_its_totals_with_the_task_or_with_numpy(use, tmp_path):
    class Mixing(steady.Scored):
        def summarize(self, totals):
            return {"loss": float(use(self, totals.pop("signs")).sum())}

    jobs = (samestep.Job(Mixing().double(), steady.points(50), steady.points(13)) for _ in range(2))
    assert_close(*(fit(next(jobs), STEADY, tmp_path / kind, device=kind) for kind in ("cuda", "cpu")), TOLERANCE)


def test_micro_batches_go_to_the_gpu_one_at_a_time(tmp_path):
    class Watching(steady.Regression):
        def loss(self, batch):
            held.append(torch.cuda.memory_allocated() - before)
            return self.net(batch[:, :5]).square().mean()

    gc.collect()
    held, data = [], list(torch.ones(16, 1 << 20))
    fit(samestep.Job(steady.Regression(), steady.points(50, torch.float32)), ONE_PASS, tmp_path / "warm", steps=1)
    before = torch.cuda.memory_allocated()
    fit(samestep.Job(Watching(), data), ONE_PASS, tmp_path / "run", batch_size=16, micro_batch_size=2, steps=2)
    assert len(held) == 16 and max(held) < 3 * 2 * data[0].nbytes


def test_auto_gives_a_gpu_its_whole_share_in_half_precision(tmp_path):
    job = samestep.Job(steady.Regression(), steady.points(100, torch.float32))
    run = fit(job, ONE_PASS, tmp_path, steps=1, batch_size=100, micro_batch_size="auto", precision="auto")
    stored = (run.out / "config.yaml").read_text()
    assert "micro_batch_size: 100" in stored and "precision: bf16" in stored
