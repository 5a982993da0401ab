"""The network, loss and score, against their published descriptions."""

import math

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torchmetrics.functional.classification import multiclass_jaccard_index

from samestep.recipes.climate.network import DeepCam
from samestep.recipes.climate.task import CLASS_WEIGHTS, class_ious, sample_losses


def count(*modules):
    return sum(parameter.numel() for module in modules for parameter in module.parameters())


def test_every_part_has_its_published_size():
    with torch.device("meta"):
        net, on_four_channels = DeepCam(), DeepCam(4)
    backbone, decoder = net.backbone, net.decoder
    assert count(backbone.stem) == 23_232
    assert [count(block) for block in backbone.entry] == [52_800, 203_904, 1_452_480]
    assert [count(block) for block in backbone.middle] == [1_613_976] * 16
    assert (count(backbone.exit[0]), count(backbone.exit[1:])) == (3_097_376, 7_124_992)
    assert (count(net.pyramid), count(decoder.low_level)) == (15_535_104, 6_240)
    assert count(decoder.rise, decoder.fuse, decoder.head) == 3_134_976
    assert (count(net), len(list(net.parameters()))) == (56_454_720, 301)
    assert count(on_four_channels) == 56_454_720 - 12 * 288
    norms = [module for module in net.modules() if isinstance(module, nn.BatchNorm2d)]
    assert (len(norms), sum(2 * norm.num_features for norm in norms)) == (76, 97_760)


def test_a_full_size_sample_costs_the_published_multiply_adds():
    from torch.utils.flop_counter import FlopCounterMode

    with torch.device("meta"):
        net, fields = DeepCam().eval(), torch.empty(1, 16, 768, 1152)
    with FlopCounterMode(display=False) as counter:
        assert net(fields).shape == (1, 3, 768, 1152)
    assert round(counter.get_total_flops() / 2e9, 1) == 327.7


def described_forward(x, parameters, middle_blocks):
    """The published table, read row by row. Each layer takes the next parameters in line."""
    take = iter(parameters).__next__

    def conv(x, stride=1, dilation=1, groups=1):
        weight = take()
        return F.conv2d(x, weight, None, stride, dilation if weight.shape[-1] == 3 else 0, dilation, groups)

    def sep(x, stride=1, dilation=1):
        return conv(conv(x, stride, dilation, x.shape[1]))

    def b(x):
        return F.batch_norm(x, None, None, take(), take(), training=True)

    def br(x):
        return b(x).relu()

    def up(x):
        return F.conv_transpose2d(x, take(), stride=2, padding=1, output_padding=1)

    def block(x, stride):
        return sep(b(sep(br(sep(x)))), stride) + b(conv(x, stride))

    x = low = block(br(conv(br(conv(x, 2)))), 2).relu()
    x = block(block(x, 2).relu(), 2).relu()
    for _ in range(middle_blocks):
        x = (b(sep(br(sep(br(sep(x)))))) + x).relu()
    x = block(x, 1)
    for _ in range(3):
        x = br(sep(x, dilation=2))
    branches = [br(conv(x, dilation=dilation)) for dilation in (1, 6, 12, 18)]
    scale, shift = take()[:, None, None], take()[:, None, None]
    branches.append((conv(F.adaptive_avg_pool2d(x, 1)) * scale + shift).relu().expand_as(branches[0]))
    x = br(conv(torch.cat(branches, 1)))
    low = br(conv(low))
    x = br(conv(br(conv(torch.cat([br(up(br(up(x)))), low], 1)))))
    return up(br(up(conv(x) + take()[:, None, None])))


def test_outputs_and_gradients_follow_the_description():
    torch.manual_seed(0)
    net = DeepCam(5, width=0.03, middle_blocks=2).double().to(memory_format=torch.channels_last)
    parameters = list(net.parameters())
    for parameter in parameters:
        if parameter.dim() == 1:
            nn.init.uniform_(parameter, -0.5, 1.5)
    fields = torch.rand(2, 32, 320, 5, dtype=torch.float64).permute(0, 3, 1, 2)  # wider than the largest dilation
    mine, described = net(fields), described_forward(fields.contiguous(), parameters, 2)
    torch.testing.assert_close(mine, described)
    torch.testing.assert_close(*(torch.autograd.grad(out.square().mean(), parameters) for out in (mine, described)))


@pytest.mark.parametrize("size", [(16, 32), (48, 16), (80, 112)])
def test_one_sample_of_any_multiple_of_16_stays_channels_last(size):
    net = DeepCam(16, width=0.03, middle_blocks=1).to(memory_format=torch.channels_last)
    layouts = []
    for module in net.modules():
        if isinstance(module, nn.Conv2d | nn.ConvTranspose2d):
            module.register_forward_pre_hook(lambda _, x: layouts.append(x[0].permute(0, 2, 3, 1).is_contiguous()))
    assert net(torch.rand(1, *size, 16).permute(0, 3, 1, 2)).shape == (1, 3, *size)
    assert layouts and all(layouts)


def test_only_the_backbone_and_the_pyramids_convolutional_branches_start_kaiming_normal():
    torch.manual_seed(0)
    for name, weight in DeepCam(width=0.25, middle_blocks=1).named_parameters():
        if weight.dim() == 4:
            is_kaiming = name.startswith(("backbone.", "pyramid.branches."))
            expected = math.sqrt((2 if is_kaiming else 1 / 3) / weight[0].numel())
            assert weight.std().item() == pytest.approx(expected, rel=0.25), name


def test_the_loss_is_divided_by_the_number_of_cells():
    assert pytest.approx((1.0017299, 2.6146112, 1.7164197), abs=1e-7) == CLASS_WEIGHTS
    random = np.random.default_rng(0)
    logits, labels = random.normal(size=(2, 3, 4, 5)), random.integers(0, 3, (2, 4, 5))
    chances = np.exp(logits) / np.exp(logits).sum(1, keepdims=True)
    terms = -np.take(CLASS_WEIGHTS, labels) * np.log(np.take_along_axis(chances, labels[:, None], 1)[:, 0])
    weights = torch.tensor(CLASS_WEIGHTS, dtype=torch.float64)
    losses = sample_losses(torch.tensor(logits), torch.tensor(labels).byte(), weights)
    assert losses.tolist() == pytest.approx(terms.sum((1, 2)) / 20)


def test_the_published_iou_vectors():
    ious = class_ious(torch.tensor([[0, 0, 1, 1], [0, 0, 0, 0]]), torch.tensor([[0, 1, 1, 2], [0, 0, 0, 0]]))
    assert ious[0].mean().item() == pytest.approx(0.2778, abs=5e-5)
    assert ious.mean().item() == pytest.approx(0.6389, abs=5e-5)


def test_each_samples_iou_matches_torchmetrics():
    torch.manual_seed(0)
    predictions, labels = torch.randint(0, 3, (2, 6, 20, 30))
    labels[1:3][labels[1:3] == 1] = 0
    predictions[2:4][predictions[2:4] == 1] = 2
    pairs = zip(predictions, labels, strict=True)
    expected = torch.stack([multiclass_jaccard_index(*pair, 3, average="none", zero_division=1) for pair in pairs])
    torch.testing.assert_close(class_ious(predictions, labels).float(), expected)
