"""Linear layers and the weight gradients of convolutions through oneDNN, whatever processor the tests run on."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import samestep
from harness import Run, assert_same_bits
from samestep.cpu_kernels import linear
from samestep.cpu_kernels.layers import faster_layers


def gradients_and_penalty(layer, x):
    y = layer(x).mul_(2)  # in place, as an activation may be
    (slope,) = torch.autograd.grad(y.tanh().mean(), x, create_graph=True)
    trained = [x, *(parameter for parameter in layer.parameters() if parameter.requires_grad)]
    return [y, *torch.autograd.grad(y.square().mean() + slope.square().sum(), trained)]


def conv1d(inputs, outputs):
    from transformers.pytorch_utils import Conv1D

    return Conv1D(outputs, inputs)


@pytest.mark.parametrize(
    "make",
    [nn.Linear, conv1d, lambda *s: nn.Linear(*s, bias=False), lambda *s: nn.Linear(*s).requires_grad_(False)],
    ids=["linear", "gpt-2's", "without bias", "frozen"],
)
@pytest.mark.parametrize("shape", [(350, 200), (7, 50, 200), (2, 5, 35, 200)])
def test_values_and_gradients_are_those_of_float64(make, shape):
    torch.manual_seed(0)
    layer, x = make(200, 257), torch.randn(shape[::-1]).permute(*reversed(range(len(shape))))
    x = (x.contiguous() if make is conv1d else x).requires_grad_()  # it takes no other
    wanted = gradients_and_penalty(copy.deepcopy(layer).double(), x.detach().double().requires_grad_())
    with faster_layers(layer, uses_onednn=True):
        assert layer(x).grad_fn.name() == "_ProductBackward"
        found = gradients_and_penalty(layer, x)
    for mine, theirs in zip(found, wanted, strict=True):
        assert mine.shape == theirs.shape and (mine - theirs).norm() < 1e-5 * theirs.norm()
    assert "forward" not in vars(layer)


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.Conv2d(256, 512, 3, padding=1),
        lambda: nn.Conv2d(512, 257, (3, 2), stride=2, bias=False),
        lambda: nn.Conv2d(512, 256, 3, padding=4, dilation=4),  # some taps meet only padding, others one row
        lambda: nn.ConvTranspose2d(256, 256, 3, stride=2, padding=1, output_padding=1),
    ],
    ids=["plain", "strided", "dilated", "transposed"],
)
@pytest.mark.parametrize("images", [1, 3])
def test_a_convolution_has_the_gradients_of_float64(make, images):
    torch.manual_seed(0)
    layer = make().to(memory_format=torch.channels_last)
    x = torch.randn(images, layer.in_channels, 5, 4, requires_grad=True)

    def results(layer, x):
        (slope,) = torch.autograd.grad(layer(x).tanh().sum(), layer.weight, create_graph=True)
        return [slope, *torch.autograd.grad(slope.square().sum(), [x, layer.weight])]

    wanted = results(copy.deepcopy(layer).double(), x.detach().double().requires_grad_())
    with faster_layers(layer, uses_onednn=True):
        assert layer(x).grad_fn.name() == "_OwnWeightGradientBackward"
        found = results(layer, x)
        assert layer.double()(x.double()).grad_fn.name() == "ConvolutionBackward0"
    for mine, theirs in zip(found, wanted, strict=True):
        assert mine.shape == theirs.shape and (mine - theirs).norm() < 1e-5 * theirs.norm()


def test_narrower_convolutions_are_left_to_pytorch():
    net = nn.Sequential(nn.Conv2d(128, 256, 3, 2), nn.Conv2d(256, 256, 3, padding=1))
    with faster_layers(net.to(memory_format=torch.channels_last), uses_onednn=True):
        assert not any("forward" in vars(layer) for layer in net)


def test_other_uses_get_what_they_would_without():
    layer, x = nn.Linear(256, 256), torch.randn(256, 256, requires_grad=True)
    uses = [
        lambda: torch.autograd.functional.jacobian(lambda x: layer(x)[0, :2], x, vectorize=True),
        lambda: torch.func.jvp(layer, (x,), (x,))[1],
        lambda: torch.autograd.grad(checkpoint(layer, x, use_reentrant=False).sum(), layer.weight)[0],
        lambda: torch.autocast("cpu")(layer)(x),
        lambda: torch.inference_mode()(layer)(x),
        lambda: layer(x[0]),
    ]
    wanted = [use() for use in uses]
    with faster_layers(layer, uses_onednn=True):
        torch.testing.assert_close([use() for use in uses], wanted, rtol=1e-4, atol=1e-4)
        with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
            layer(x[:, :200])


class Wide(samestep.Task):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.net, self.kernels = nn.Linear(512, 512), set()

    def loss(self, batch):
        self.kernels.add((y := self.net(batch)).grad_fn.name())
        return y.square().mean()


@pytest.mark.parametrize("at_first", [False, True])
def test_the_first_start_decides(at_first, tmp_path, monkeypatch):
    def fit(name, is_faster, stop_at=None):
        monkeypatch.setattr(linear, "outruns_mm", lambda: is_faster)
        job = samestep.Job(Wide(), list(torch.linspace(-1, 1, 64 * 512).view(64, 512)))
        config = {"steps": 2, "batch_size": 64, "micro_batch_size": 64, "workers": 0}
        samestep.Trainer(job, config, out=tmp_path / name).fit(stop_at=stop_at)
        assert ("_ProductBackward" in job.task.kernels) == at_first
        return Run(tmp_path / name)

    fit("moved", at_first, stop_at=1)
    assert_same_bits(fit("moved", not at_first), fit("stayed", at_first))
