"""The networks and losses, against the published sizes and plain formulas."""

import numpy as np
import pytest
import timm
import torch
import torchvision
from torch import nn
from torch.nn import functional as F

import samestep
from samestep.recipes.common import downloads
from samestep.recipes.graph.recipe import build
from samestep.recipes.graph.super_resolution.bicubic import resize
from samestep.recipes.graph.super_resolution.discriminator import VggDiscriminator
from samestep.recipes.graph.super_resolution.gan import DiscriminatorGan, GeneratorGan
from samestep.recipes.graph.super_resolution.patches import ImagePatch, Translational
from samestep.recipes.graph.super_resolution.perceptual import Feature, TimmFeatures, Vgg19Features
from samestep.recipes.graph.super_resolution.rrdb import RRDB, LightRRDB

# First, body, after the body, up 1, up 2, high resolution, last.
PUBLIC = {
    "esrgan-old": "model.0 model.1.sub.{}.RDB{}.conv{}.0 model.1.sub.23 model.3 model.6 model.8 model.10",
    "esrgan": "conv_first RRDB_trunk.{}.RDB{}.conv{} trunk_conv upconv1 upconv2 HRconv conv_last",
    "basicsr": "conv_first body.{}.rdb{}.conv{} conv_body conv_up1 conv_up2 conv_hr conv_last",
}
MEAN, STD = torch.tensor([0.485, 0.456, 0.406])[:, None, None], torch.tensor([0.229, 0.224, 0.225])[:, None, None]


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize(
    ("make", "count"),
    [
        (RRDB, 16_697_987),
        (lambda: RRDB(32, 16, 4), 758_755),
        (VggDiscriminator, 14_499_401),
        (lambda: VggDiscriminator(size=96, norm="group"), 14_141_001),
    ],
)
def test_parameter_counts_are_the_published_ones(make, count):
    with torch.device("meta"):
        assert sum(parameter.numel() for parameter in make().parameters()) == count


@pytest.mark.parametrize(
    ("layout", "scale"), [*((layout, 4) for layout in PUBLIC), ("basicsr", 2), ("basicsr", 1), ("dlas", 8)]
)
def test_a_public_file_loads_computes_as_published_and_is_exported_again(layout, scale):
    first, body, after, *ups, high, last = PUBLIC.get(layout, PUBLIC["basicsr"]).split()
    public = {}

    def conv(name, x, outputs=4):
        weight, bias = torch.randn(outputs, x.shape[1], 3, 3) / 8, torch.randn(outputs) / 8
        public.update({f"{name}.weight": weight, f"{name}.bias": bias})
        return F.conv2d(x, weight, bias, padding=1)

    images = torch.rand(1, 3, 4, 8)
    x = features = conv(first, F.pixel_unshuffle(images, max(4 // scale, 1)))
    for block in range(23):
        y = x
        for dense in (1, 2, 3):
            seen = [y]
            for number in (1, 2, 3, 4):
                seen.append(F.leaky_relu(conv(body.format(block, dense, number), torch.cat(seen, 1), 2), 0.2))
            y = y + 0.2 * conv(body.format(block, dense, 5), torch.cat(seen, 1))
        x = x + 0.2 * y
    x = (x if layout == "dlas" else features) + conv(after, x)
    for name in [*ups, "conv_up3"] if scale == 8 else ups:
        x = F.leaky_relu(conv(name, x.repeat_interleave(2, 2).repeat_interleave(2, 3)), 0.2)
    expected = conv(last, F.leaky_relu(conv(high, x), 0.2), 3)

    network = RRDB(width=4, growth=2, scale=scale, form="dlas" if layout == "dlas" else "esrgan")
    network.load_state_dict(network.import_weights(public))
    torch.testing.assert_close(network(images), expected, rtol=1e-4, atol=1e-3)
    assert len(public) == (704 if scale == 8 else 702)
    assert network(torch.rand(1, 3, 5, 7)).shape == (1, 3, 5 * scale, 7 * scale)
    torch.testing.assert_close(network.export_weights(network.state_dict(), layout), public, rtol=0, atol=0)


@pytest.mark.parametrize("scale", [1, 2, 3, 4, 8])
def test_both_generators_take_each_scale_and_the_light_one_starts_as_bicubic(scale):
    pixels = np.random.default_rng(0).integers(64, 192, (9, 7, 3), dtype=np.uint8)
    images = torch.from_numpy(pixels).permute(2, 0, 1)[None] / 255
    assert RRDB(4, 2, 1, scale)(images).shape == (1, 3, 9 * scale, 7 * scale)
    enlarged = LightRRDB(4, 2, 1, scale)(images)[0].permute(1, 2, 0) * 255
    difference = enlarged - torch.from_numpy(resize(pixels, 9 * scale, 7 * scale))
    assert difference[2 * scale : -2 * scale, 2 * scale : -2 * scale].abs().max() < 1.2


def test_the_discriminator_scores_whole_images_and_refuses_tiny_ones():
    network = VggDiscriminator(8, 64, "group")
    assert network(torch.rand(2, 3, 100, 45)).shape == (2, 1)
    with pytest.raises(samestep.InputError, match="needs 32 pixels"):
        network(torch.rand(2, 3, 64, 16))


@pytest.mark.parametrize("relativistic", [False, True])
def test_gan_losses_are_binary_cross_entropies(relativistic):
    critic = nn.Linear(5, 1)
    real, fake = torch.randn(6, 5), torch.randn(6, 5, requires_grad=True)
    r, f = critic(real), critic(fake)
    r, f = (r - f.mean(), f - r.mean()) if relativistic else (r, f)

    def entropy(logits, label):
        return F.binary_cross_entropy_with_logits(logits, torch.full_like(logits, label))

    expected = (entropy(r, 0) + entropy(f, 1)) / 2 if relativistic else entropy(f, 1)
    fooling = GeneratorGan(critic, relativistic)(fake, real)["loss"]
    torch.testing.assert_close(fooling, expected)
    torch.testing.assert_close(*(torch.autograd.grad(loss, fake) for loss in (fooling, expected)))
    telling = DiscriminatorGan(critic, relativistic)(fake, real)["loss"]
    torch.testing.assert_close(telling, entropy(r, 1) + entropy(f, 0))
    assert torch.autograd.grad(telling, fake, allow_unused=True) == (None,)


def test_the_penalty_of_a_linear_critic_is_that_of_its_weights():
    critic, real, fake = nn.Linear(5, 1), torch.randn(6, 5), torch.randn(6, 5)
    penalty, loss = (critic.weight.norm() - 1) ** 2, DiscriminatorGan(critic, gradient_penalty=10)
    added = loss(fake, real)["loss"] - DiscriminatorGan(critic)(fake, real)["loss"]
    torch.testing.assert_close(*(torch.autograd.grad(value, critic.weight) for value in (added, 10 * penalty)))
    with torch.no_grad():
        torch.testing.assert_close(loss(fake, real)["penalty"], penalty)


def test_noise_is_added_to_both_inputs():
    critic, seen = nn.Linear(500, 1), []
    critic.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    DiscriminatorGan(critic, noise=0.1)(torch.zeros(2, 500), torch.zeros(2, 500))
    assert len(seen) == 2 and all(0 <= x.min() < 0.01 and 0.09 < x.max() < 0.1 for x in seen)


def test_a_loss_rests_while_its_last_ten_values_are_under_the_floor(toy_trainer):
    def critic():
        return nn.Linear(1, 1)

    def samples():
        return [{"real": torch.ones(1), "fake": -torch.ones(1)}] * 6

    loss = {"type": "discriminator_gan", "network": "critic", "floor": 0.5}
    job = build(
        dataset={"type": samples}, networks={"critic": {"type": critic}}, phases={"critic": {"losses": {"gan": loss}}}
    )
    network, values, moved = job.task.critic, [], []
    steps = toy_trainer(job, steps=40, micro_batch_size=4, optimizer={"name": "adam", "lr": 0.2}).steps()
    for step in range(40):
        if step == 25:
            network.weight.data.fill_(-1)  # as if the generator had caught up
        weight, bias = network.weight.item(), network.bias.item()
        values.append(np.logaddexp(0, -weight - bias) + np.logaddexp(0, bias - weight))
        next(steps)
        moved.append(network.weight.item() != weight)
    steps.close()
    assert moved == [step < 10 or np.mean(values[step - 10 : step]) >= 0.5 for step in range(40)]
    assert not moved[25] and moved[30]


def test_patches_are_corners_and_only_a_network_that_minds_the_shift_has_a_translational_loss():
    whole = torch.rand(2, 3, 8, 9)
    patches = ImagePatch(6)(whole)
    expected = (whole[..., :6, :6], whole[..., :6, 3:], whole[..., 2:, :6], whole[..., 2:, 3:])
    torch.testing.assert_close(patches, expected)
    assert ImagePatch(6).eval()(whole)[0] is whole
    enlarge = nn.Upsample(scale_factor=4)

    def minding(images):
        return enlarge(images) + torch.arange(24) + 100 * torch.arange(24)[:, None]

    for network, losses in ((enlarge, {0}), (minding, {12, 800, 812})):
        loss = Translational(network)
        assert {round(loss(network(patches[0]), patches[0], whole).item(), 2) for _ in range(30)} == losses
    with pytest.raises(samestep.InputError, match="do not overlap"):
        loss(enlarge(whole[..., :4, :4]), whole[..., :4, :4], whole)


@torch.no_grad()
def test_the_perceptual_loss_is_that_of_torchvisions_vgg_before_the_relu(monkeypatch):
    with torch.device("meta"):
        vgg = torchvision.models.vgg19()
    for name, parameter in vgg.features.to_empty(device="cpu").named_parameters():
        parameter.uniform_(-0.04, 0.04) if "weight" in name else parameter.zero_()
    monkeypatch.setattr(downloads, "from_url", lambda url: url)
    monkeypatch.setattr(samestep, "load_weights", {torchvision.models.VGG19_Weights.DEFAULT.url: vgg.state_dict()}.get)
    images = torch.rand(2, 3, 16, 16)
    deep, early = (vgg.features[:end]((images - MEAN) / STD) for end in (35, 4))
    assert deep.min() < 0
    torch.testing.assert_close(Feature(Vgg19Features())(images[:1], images[1:]), F.l1_loss(deep[:1], deep[1:]))
    torch.testing.assert_close(Vgg19Features(["relu1_2"])(images), [early])
    with pytest.raises(samestep.InputError, match="no 'conv5_5'"):
        Vgg19Features(["conv5_5"])


@pytest.mark.parametrize("model", ["test_resnet", "test_convnext", "test_vit"])
@torch.no_grad()
def test_timm_features_come_from_the_published_file_or_from_the_users(tmp_path, monkeypatch, model):
    whole = timm.create_model(model).eval()
    torch.save(whole.state_dict(), tmp_path / "whole.pth")
    monkeypatch.setattr(downloads, "from_hub", lambda *_: tmp_path / "whole.pth")
    downloaded, filled = TimmFeatures(model, [1]).eval(), TimmFeatures(model, [1], pretrained=False).eval()
    filled.load_state_dict(filled.import_weights(whole.state_dict()))
    filled.load_state_dict(filled.import_weights(filled.state_dict()))
    images = torch.rand(1, 3, 160, 160)
    mean, std = (torch.tensor(whole.pretrained_cfg[key])[:, None, None] for key in ("mean", "std"))
    expected = whole.forward_intermediates((images - mean) / std, indices=[1], intermediates_only=True)
    torch.testing.assert_close([downloaded(images), filled(images)], [expected, expected])
    assert filled(images[..., :48, :64])[0].isfinite().all()


@pytest.mark.parametrize(
    ("model", "stage", "text"), [("resnet19", 0, "there is no network"), ("test_resnet", 9, "indices=.9")]
)
def test_a_wrong_timm_model_or_stage_is_explained(model, stage, text):
    with pytest.raises(samestep.InputError, match=text):
        TimmFeatures(model, [stage], pretrained=False)
