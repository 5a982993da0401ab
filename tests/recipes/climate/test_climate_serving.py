"""From a run through eval, predict and export."""

import csv
import json
import shutil

import h5py
import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image
from torch.nn import functional as F

import samestep
from harness import Command, Run
from samestep.recipes.climate.network import DeepCam
from samestep.recipes.climate.synthetic import make_sample
from samestep.recipes.climate.task import class_ious
from samestep.recipes.climate.upstream import from_upstream, to_upstream

CHANNELS = [7, 0, 10, 9]


@pytest.fixture(scope="module")
def run(tiny_set, tmp_path_factory):
    """Its own data folder is gone by the time that it is used."""
    folder = tmp_path_factory.mktemp("served")
    shutil.copytree(tiny_set, folder / "data")
    options = ["options.data=data", f"options.channels={CHANNELS}", "options.width=0.03", "options.middle_blocks=0"]
    trained = Run(folder / "run", "climate/small").train(*options, "steps=40", "eval.every=40", "options.mlperf=null")
    shutil.rmtree(folder / "data")
    return trained


def stored(path, name):
    with h5py.File(path) as file:
        return file[f"climate/{name}"][()]


def test_eval_repeats_the_logged_values(run, tiny_set, tmp_path):
    command = Command(["eval", run.out, f"options.data={tiny_set}"], tmp_path).expect(0)
    assert json.loads(command.output[command.output.index("{") :]) == {**run.summary()["val"], "step": 40}


def test_the_masks_score_as_the_run_did(run, tiny_set, tmp_path):
    command = Command(["predict", run.out, tiny_set / "validation", "--out", "out"], tmp_path).expect(0)
    files = sorted((tiny_set / "validation").iterdir())
    masks = np.stack([Image.open(tmp_path / "out" / f"{file.stem}.png") for file in files])
    labels = torch.tensor(np.stack([stored(file, "labels_0") for file in files]))
    assert class_ious(torch.tensor(masks), labels).mean().item() == pytest.approx(run.summary()["val"]["iou"], abs=1e-3)
    table = csv.DictReader(command.output[command.output.index('"input"') :].splitlines())
    shares = [float(row["river"]) for row in table]
    assert shares == pytest.approx((masks == 2).mean((1, 2)), abs=1e-6) and max(shares) > 0
    overlay = np.array(Image.open(tmp_path / "out" / f"{files[0].stem}.overlay.jpg"), float)
    blueness = overlay[..., 2] - overlay[..., 0]
    assert blueness[masks[0] == 2].mean() > 80 and abs(blueness[masks[0] == 0]).mean() < 10


def test_any_size_needs_no_labels_and_a_bad_file_spares_the_others(run, tmp_path):
    for name, size in (("a-odd", (30, 48)), ("b-tall", (64, 16))):
        with h5py.File(tmp_path / f"{name}.h5", "w") as file:
            file["climate/data"] = make_sample(*size, np.random.default_rng(0))[0]
    command = Command(["predict", run.out, ".", "overlays=false", "--out", "out"], tmp_path)
    command.expect(2, "a-odd.h5: it is 30×48, and the network needs multiples of 16")
    assert [path.name for path in (tmp_path / "out").glob("[ab]-*")] == ["b-tall.png"]
    assert Image.open(tmp_path / "out" / "b-tall.png").size == (16, 64)


def reference_forward(weights, x, middle_blocks):
    """The network by the names and shapes that MLPerf's reference has. It uses every tensor."""
    unused = {name: value for name, value in weights.items() if not name.endswith("num_batches_tracked")}

    def conv(name, x, stride=1, dilation=1, groups=1):
        weight = unused.pop(f"{name}.weight")
        bias, padding = unused.pop(f"{name}.bias", None), dilation * (weight.shape[-1] // 2)
        return F.conv2d(x, weight, bias, stride, padding, dilation, groups)

    def sep(name, x, stride=1, dilation=1):
        return conv(f"{name}.pointwise", conv(f"{name}.conv1", x, stride, dilation, x.shape[1]))

    def bn(name, x):
        return F.batch_norm(
            x, *(unused.pop(f"{name}.bn.{k}") for k in ("running_mean", "running_var", "weight", "bias"))
        )

    def up(name, x):
        return F.conv_transpose2d(x, unused.pop(f"upsample.{name}.weight"), None, 2, 1, 1)

    def block(number, x, stride=None):
        b = f"xception_features.block{number}"
        y = bn(f"{b}.rep.4", sep(f"{b}.rep.3", bn(f"{b}.rep.1", sep(f"{b}.rep.0", x)).relu()))
        if stride is None:
            return bn(f"{b}.rep.7", sep(f"{b}.rep.6", y.relu())) + x
        return sep(f"{b}.rep.5", y, stride) + bn(f"{b}.skipbn", conv(f"{b}.skip", x, stride))

    for n in (1, 2):
        x = bn(f"xception_features.bn{n}", conv(f"xception_features.conv{n}", x, 3 - n)).relu()
    x = low = block(1, x, 2).relu()
    for n in range(2, 4 + middle_blocks):
        x = block(n, x, 2 if n < 4 else None).relu()
    x = block(4 + middle_blocks, x, 1)
    for n in (3, 4, 5):
        x = bn(f"xception_features.bn{n}", sep(f"xception_features.conv{n}", x, dilation=2)).relu()
    branches = [
        bn(f"bottleneck.aspp{n}.bn", conv(f"bottleneck.aspp{n}.atrous_convolution", x, 1, dilation)).relu()
        for n, dilation in enumerate((1, 6, 12, 18), 1)
    ]
    pool = "bottleneck.global_avg_pool.global_average_pool"
    pooled = conv(f"{pool}.1", x.mean((2, 3), True)) * unused.pop(f"{pool}.2.weights") + unused.pop(f"{pool}.2.bias")
    x = torch.cat([*branches, pooled.relu().expand_as(branches[0])], 1)
    x = bn("bottleneck.bn", conv("bottleneck.conv", x)).relu()
    for n in (0, 3):
        x = bn(f"upsample.deconv1.{n + 1}", up(f"deconv1.{n}", x)).relu()
    x = torch.cat([x, bn("bn2", conv("conv2", low)).relu()], 1)
    for n in (0, 3):
        x = bn(f"upsample.conv1.{n + 1}", conv(f"upsample.conv1.{n}", x)).relu()
    x = up("last_deconv.0", bn("upsample.deconv2.1", up("deconv2.0", conv("upsample.conv1.6", x))).relu())
    assert not unused
    return x


@torch.no_grad()
def test_the_published_depth_goes_to_the_references_names_and_back():
    torch.manual_seed(0)
    net, fields = DeepCam(width=0.01).double(), torch.rand(2, 16, 32, 48).double()
    for parameter in net.parameters():
        if parameter.dim() == 1:
            parameter.uniform_(0.2, 0.8)
    net(fields)  # moves the running statistics
    weights = to_upstream(net.eval())
    torch.testing.assert_close(reference_forward(weights, fields, 16), net(fields))
    torch.testing.assert_close(from_upstream(net, weights), net.state_dict(prefix="net."))


@pytest.mark.slow
def test_onnx_takes_stored_fields_of_any_size_and_agrees_with_the_bare_weights(run, tiny_set, tmp_path):
    for name in ("model.pth", "model.onnx"):
        Command(["export", run.out, "--out", name], tmp_path).expect(0)
    session, weights = (
        onnxruntime.InferenceSession(tmp_path / "model.onnx"),
        samestep.load_weights(tmp_path / "model.pth"),
    )
    low, high = (stored(tiny_set / "stats.h5", name) for name in ("minval", "maxval"))
    for count, size in ((1, (16, 16)), (3, (80, 32))):
        fields = np.stack([make_sample(*size, np.random.default_rng(seed))[0] for seed in range(count)])
        scaled = torch.tensor((fields - low) / (high - low))[..., CHANNELS].permute(0, 3, 1, 2)
        (logits,) = session.run(["logits"], {"fields": fields})
        np.testing.assert_allclose(logits, reference_forward(weights, scaled, 0), atol=1e-3)
