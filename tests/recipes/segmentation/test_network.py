import pytest
import torch
import torch.nn.functional as F
from torch import nn

from samestep import InputError
from samestep.recipes.segmentation.architecture import PATHS, choose_architecture
from samestep.recipes.segmentation.network import AutoDeepLab, Head, Widths, drop_path
from samestep.recipes.segmentation.recipe import FILTERS, choose_layers

EVERY_OPERATION = [(1, 7), (0, 1), (3, 2), (2, 3), (6, 4), (8, 5), (13, 6), (9, 0), (19, 7), (15, 3)]
NARROW = Widths(filters=2, stem=8, aspp=4, skip=3, decoder=4)


def network(variant, widths=NARROW, path=None, genotype=None, **form):
    return AutoDeepLab(choose_architecture(variant, path, genotype), choose_layers(variant, **form), widths, 19, Head())


def count(*modules):
    return sum(parameter.numel() for module in modules for parameter in module.parameters() if parameter.requires_grad)


@pytest.mark.parametrize(
    ("variant", "form", "expected"),
    [
        ("upstream", {}, [5_565_323, 9_863_027, 17_929_619]),
        ("upstream", {"abn": False}, [5_561_963, 9_857_651, 17_921_555]),
        ("upstream", {"affine": True}, [5_593_883, 9_908_723, 17_998_163]),
        ("upstream", {"affine": True, "path": PATHS["official"]}, [5_559_263, 9_829_907, 17_833_091]),
        ("official", {}, [10_147_427, 21_622_451, 44_424_691]),
    ],
)
def test_published_parameter_counts(variant, form, expected, monkeypatch):
    for drawing in ("kaiming_normal_", "kaiming_uniform_"):  # memory that is never written to costs nothing
        monkeypatch.setattr(nn.init, drawing, lambda *arguments, **options: None)
    assert [count(network(variant, Widths(FILTERS[size]), **form)) for size in "SML"] == expected


def test_published_counts_of_the_parts():
    net = network("upstream", Widths(FILTERS["S"]))
    assert [count(net.stem, net.cells), count(net.aspp), count(net.decoder)] == [2_448_728, 1_815_552, 1_301_043]


def to_size(x, size):
    return F.interpolate(x, size, mode="bilinear", align_corners=True)


class Reading:
    """The description of a cell as functions, given only the weights in the order that they are used."""

    def __init__(self, form):
        self.form = form

    def norm(self, x):
        return F.batch_norm(x, None, None, training=True, eps=1e-3 if self.form == "official" else 1e-5)

    def project(self, x, module):
        (weight,) = kernels(module)
        if self.form == "abn":
            return F.leaky_relu(self.norm(F.conv2d(x, weight)), 0.01)
        return self.norm(F.conv2d(x.relu(), weight))

    def operate(self, number, x, weights, stride):
        def split(x, depthwise, pointwise, stride, dilation):
            padding = dilation * (depthwise.shape[-1] - 1) // 2
            return self.norm(F.conv2d(F.conv2d(x, depthwise, None, stride, padding, dilation, x.shape[1]), pointwise))

        if number in (0, 3):
            return x[..., ::stride, ::stride] * (number == 3)
        if number in (1, 2):
            return F.max_pool2d(x, 3, stride, 1) if number == 1 else F.avg_pool2d(x, 3, stride, 1, False, False)
        assert weights[0].shape[-1] == (3, 5)[number % 2]
        if number in (4, 5):
            return split(split(x.relu(), *weights[:2], stride, 1).relu(), *weights[2:], 1, 1)
        if self.form == "official":
            x = x.relu() if stride == 1 else to_size(x.relu(), [(side + 1) // 2 for side in x.shape[2:]])
            return self.norm(F.conv2d(x, weights[0], padding="same", dilation=2 if stride == 1 else 1))
        return F.leaky_relu(split(x, *weights, 1, 2), 0.01) if self.form == "abn" else split(x.relu(), *weights, 1, 2)

    def cell(self, cell, earlier, last, size, stride):
        states = [self.project(to_size(earlier, size), cell.project_earlier)]
        states.append(self.project(to_size(last, size), cell.project_last))
        for block, offset in enumerate((0, 2, 5, 9, 14)):
            total = 0
            for row in (2 * block, 2 * block + 1):
                source, number = EVERY_OPERATION[row][0] - offset, EVERY_OPERATION[row][1]
                total += self.operate(
                    number, states[source], kernels(cell.operations[row]), stride if source < 2 else 1
                )
            states.append(total)
        return torch.cat(states[2:], 1)


def kernels(module):
    return [parameter for parameter in module.parameters() if parameter.dim() == 4]


@pytest.mark.parametrize("form", ["abn", "plain", "official"])
def test_cells_compute_what_the_description_says(form):
    variant = "official" if form == "official" else "upstream"
    net = network(variant, path=[0, 1, 0, 0], genotype=EVERY_OPERATION, abn=form == "abn").double()
    seen = []
    for cell in net.cells:
        cell.register_forward_hook(lambda cell, inputs, output: seen.append((cell, *inputs[:2], output)))
    net(torch.randn(2, 3, 33, 40, dtype=torch.float64))
    down = ((9, 10), 2) if form == "official" else ((5, 5), 1)
    for (cell, earlier, last, output), shape in zip(seen, [((9, 10), 1), down, ((9, 9), 1), ((9, 9), 1)], strict=True):
        torch.testing.assert_close(output, Reading(form).cell(cell, earlier, last, *shape))


def test_the_head_computes_what_the_description_says():
    net, seen = network("upstream", path=[0, 0, 0, 1]).double().eval(), []
    for cell in net.cells:
        cell.register_forward_hook(lambda cell, inputs, output: seen.append(output))
    logits = net(torch.randn(1, 3, 161, 33, dtype=torch.float64))

    def layer(x, weight, slope, dilation=1):  # fresh running statistics are 0 and 1
        return F.leaky_relu(F.conv2d(x, weight, padding="same", dilation=dilation) / (1 + 1e-5) ** 0.5, slope)

    *branches, pooled, merge = kernels(net.aspp)
    parts = [layer(seen[-1], weight, 0.01, dilation) for weight, dilation in zip(branches, (1, 6, 12, 18), strict=True)]
    parts.append(layer(F.adaptive_avg_pool2d(seen[-1], 1), pooled, 0.01).expand_as(parts[0]))
    skip, first, second, classify = kernels(net.decoder)
    x = torch.cat([to_size(layer(torch.cat(parts, 1), merge, 0.01), (41, 9)), layer(seen[2], skip, 0)], 1)
    x = F.conv2d(layer(layer(x, first, 0), second, 0), classify, net.decoder.head.classify.bias)
    torch.testing.assert_close(logits, to_size(x, (161, 33)))


@pytest.mark.parametrize("variant", ["upstream", "official"])
@pytest.mark.parametrize(("size", "states"), [((65, 65), 5), ((50, 71), 7), ((3, 1), 1)])
def test_any_path_takes_any_size(variant, size, states):
    widths = Widths(filters=2, states=states, stem=8, aspp=4, skip=3, decoder=4)
    net = network(variant, widths, path=[1, 2, 3, 3, 2, 1, 0], genotype=EVERY_OPERATION)  # the tap is at level 3
    logits = net(torch.randn(2, 3, *size))
    logits.square().mean().backward()
    assert logits.shape == (2, 19, *size) and net.stem[0].conv.weight.grad.isfinite().all()


def test_norms_have_their_variants_constants(folders, tiny_job):
    def constants(module):
        return {(m.eps, m.momentum) for m in module.modules() if isinstance(m, nn.BatchNorm2d)}

    assert constants(tiny_job(folders).task) == {(1e-5, 0.1)}
    assert constants(tiny_job(folders, variant="official").task) == {(1e-3, 3e-4)}
    net = tiny_job(folders, bn_momentum=0.2, aspp_bn_momentum=3e-4).task.net
    assert constants(net.aspp) == {(1e-5, 3e-4)} and constants(net.cells) == {(1e-5, 0.2)}
    with pytest.raises(InputError, match=r"options.abn"):
        tiny_job(folders, variant="official", abn=True)


def test_drop_path_drops_whole_samples_and_keeps_the_mean():
    torch.manual_seed(0)
    dropped = drop_path(torch.ones(4000, 2, 2, 2), 0.8).flatten(1)
    assert set(dropped.unique().tolist()) == {0, 1.25} and (dropped == dropped[:, :1]).all()
    assert dropped.mean() == pytest.approx(1, abs=0.03)


def test_drop_path_grows_with_depth_and_time_and_spares_evaluation(folders, tiny_job):
    job = tiny_job(folders, network_path=None, drop_path_keep=0.6)
    task, keeps = job.task, []
    for cell in task.net.cells:
        cell.register_forward_pre_hook(lambda cell, inputs: keeps.append(inputs[2]))
    batch = job.collate([job.train[0], job.train[1]])
    task.total_steps = 100
    for task.step, progress, training in ((0, 0, True), (25, 0.25, True), (150, 1, True), (50, 0, False)):
        keeps.clear()
        task.train(training).loss(batch)
        assert keeps == pytest.approx([1 - 0.4 * cell / 12 * progress for cell in range(1, 13)])
