"""The CPU's faster layers give what plain PyTorch gives."""

import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.autograd import forward_ad

import samestep
from harness import assert_same_bits
from samestep.cpu_kernels import convolutions, weight_gradients
from samestep.cpu_kernels.layers import faster_layers


@st.composite
def layers(draw):
    size, stride, dilation = (draw(st.integers(1, most)) for most in (4, 2, 3))
    kind = draw(st.sampled_from(["winograd", "dense", "transposed", "depthwise"]))
    torch.manual_seed(0)
    if kind == "winograd":
        return nn.Conv2d(3, 4, 3, padding=1)
    if kind == "depthwise":
        side = draw(st.sampled_from([3, 5]))
        return nn.Conv2d(3, 6, side, padding=side // 2 * (dilation + 1), dilation=dilation + 1, groups=3)
    settings = {"stride": stride, "padding": (draw(st.integers(0, 2)), 1), "dilation": dilation}
    if kind == "transposed":
        return nn.ConvTranspose2d(3, 4, (size, 2), output_padding=stride - 1, **settings)
    return nn.Conv2d(3, 4, (size, 2), bias=False, **settings)


@given(layers(), st.integers(1, 3), st.integers(10, 23), st.integers(10, 23), st.sampled_from([3, 96]))
def test_faster_convolutions_have_the_same_first_and_second_derivatives(layer, images, height, width, piece):
    plain = layer.double()
    tuned = copy.deepcopy(plain).to(memory_format=torch.channels_last)
    x = torch.randn(images, 3, height, width, dtype=torch.float64, requires_grad=True)

    def results(layer):
        y = layer(x)
        first = torch.autograd.grad(y.sin().sum(), [x, *layer.parameters()], create_graph=True)
        return y, first, torch.autograd.grad(sum(g.square().sum() for g in first), [x, *layer.parameters()])

    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(
            convolutions._LIMITS, torch.backends.cpu.get_cpu_capability(), convolutions._Limits(1, 12, 1, 1e9)
        )
        patch.setattr(weight_gradients, "_TILES_FOR_EACH_THREAD", piece)
        with faster_layers(tuned):
            found = results(tuned)
    assert "Convolution" not in found[0].grad_fn.name() and "forward" not in vars(tuned)
    torch.testing.assert_close(found, results(plain), rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("kind", [nn.ReLU6, nn.SiLU, nn.Hardswish, nn.Mish])
def test_an_activation_leaves_its_place_only_where_nothing_can_tell(kind):
    plain = nn.Sequential(nn.BatchNorm2d(2), kind(inplace=True), nn.Dropout(0.0, inplace=True), kind(inplace=True))
    tuned, x, seen, versions = copy.deepcopy(plain), 4 * torch.randn(3, 2, 5, 5), [], []

    def results(net):
        y = net(x)
        return y, torch.autograd.grad(y.square().sum(), list(net.parameters()))

    with faster_layers(tuned):
        assert ["forward" in vars(layer) for layer in tuned] == [False] * 4 and "forward" in vars(tuned)
        torch.testing.assert_close(results(tuned), results(plain), rtol=0, atol=0)
        assert tuned[1](inputs := tuned[0](x)) is inputs  # a loop of the user's may keep each layer's result
        tuned[2].register_forward_pre_hook(lambda layer, inputs: versions.append(inputs[0]._version))
        tuned(x)
        assert versions == [0]
        tuned[0].register_forward_hook(lambda layer, inputs, output: seen.append(output))
        assert tuned(x) is seen[0]


@pytest.fixture
def narrow_layers_are_tuned(monkeypatch):
    limits = convolutions._Limits(1, 1, 1, 1e9)
    monkeypatch.setitem(convolutions._LIMITS, torch.backends.cpu.get_cpu_capability(), limits)


@pytest.mark.filterwarnings("ignore:`torch.jit.script`")  # forward-mode AD calls it
def test_faster_convolutions_take_other_kinds_of_derivative(narrow_layers_are_tuned):
    layer, x = nn.Conv2d(3, 3, 3, padding=1).to(memory_format=torch.channels_last), torch.randn(1, 3, 4, 4)

    def results():
        with forward_ad.dual_level():
            tangent = forward_ad.unpack_dual(layer(forward_ad.make_dual(x, x))).tangent
        return tangent, torch.autograd.functional.jacobian(layer, x, vectorize=True)

    with faster_layers(layer):
        found = results()
    torch.testing.assert_close(found, results())


def test_a_copy_of_a_tuned_layer_is_not_tuned(narrow_layers_are_tuned):
    layer, x = nn.Conv2d(3, 3, 3, padding=1).to(memory_format=torch.channels_last), torch.randn(1, 3, 4, 4)
    with faster_layers(layer):
        assert "Convolution" not in layer(x).grad_fn.name()
        assert (twin := copy.deepcopy(layer)).forward == nn.Conv2d.forward.__get__(twin)
    assert "forward" not in vars(layer)


class Pruned(samestep.Task):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Conv2d(3, 3, 3, padding=1), nn.Conv2d(3, 3, 3, padding=1))
        self.images = torch.randn(8, 3, 6, 6)

    def before_step(self):
        if self.step == 2:
            self.net[0].weight.data = torch.ones(3, 3, 3, 3).tril() * self.net[0].weight.data

    def loss(self, batch):
        return (self.net(batch) - batch).square().mean()

    def fit(self, folder, **config):
        config = {"batch_size": 2, "workers": 0, "memory_format": "channels_last", **config}
        samestep.Trainer(samestep.Job(self, self.images), config, folder).fit()
        return self.state_dict()


def test_a_weight_that_is_given_new_data_keeps_its_optimiser_state(tmp_path):
    torch.testing.assert_close(Pruned().fit(tmp_path / "a"), Pruned().fit(tmp_path / "b", memory_format="as_built"))


def test_a_recomputed_convolution_is_tuned_as_any_other(narrow_layers_are_tuned, tmp_path):
    recomputed = Pruned().fit(tmp_path / "a", activation_checkpointing="net.*")
    torch.testing.assert_close(recomputed, Pruned().fit(tmp_path / "b"), rtol=0, atol=0)


def test_winograd_rounds_about_as_a_plain_sum_does():
    torch.manual_seed(0)
    x, dy = torch.randn(4, 32, 30, 30).relu(), torch.randn(4, 32, 30, 30)
    exact = torch.nn.grad.conv2d_weight(x.double(), (32, 32, 3, 3), dy.double(), padding=1)
    found = weight_gradients.by_winograd(dy.permute(0, 2, 3, 1), x.permute(0, 2, 3, 1))
    assert (found - exact).norm() < 5e-6 * exact.norm()


DEEP = """
import samestep, torch
class Deep(samestep.Task):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Sequential(*(torch.nn.Conv2d(32, 32, 3, padding=1) for _ in range(6)))
    def loss(self, batch):
        flat = self.net(batch).FLATTEN(len(batch), -1)
        return {"loss": flat.square().mean(), "last": self.net[0].weight.stride(1) == 1}
def build():
    return samestep.Job(Deep(), torch.randn(12, 32, 12, 12))
"""


def test_channels_last_is_chosen_only_for_code_that_takes_it(new_run, tmp_path):
    config = {
        "steps": 4,
        "batch_size": 6,
        "micro_batch_size": 2,
        "optimizer": {"name": "sgd", "lr": 0.1},
        "bitwise": True,
    }
    for word in ("reshape", "view"):
        (tmp_path / f"with_{word}.py").write_text(DEEP.replace("FLATTEN", word))
    tuned, plain = (new_run(config, word, recipe=f"with_{word}.py:build") for word in ("reshape", "view"))
    plain.start().expect(0, "Convolutions are not made channels-last", "view size is not compatible")
    assert (tuned.train().metrics()[0]["last"], plain.metrics()[0]["last"]) == (1, 0)
    torch.testing.assert_close(tuned.weights(), plain.weights(), rtol=0, atol=1e-6)
    spread = new_run(config, "spread", recipe="with_reshape.py:build").train("--stop-at", 2, status=75, nproc=3)
    assert_same_bits(spread.train(nproc=2), tuned)
    forced = new_run(config, "forced", recipe="with_view.py:build", memory_format="channels_last")
    forced.start().expect(1, "set memory_format=as_built")
