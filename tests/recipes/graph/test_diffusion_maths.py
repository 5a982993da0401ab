"""The diffusion's network, chain, loss and samplers against published figures and independent calculations."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.distributions import Normal, kl_divergence

import samestep
from samestep.config.draft import read_source
from samestep.recipes.graph.diffusion.chain import Chain, signal_shares
from samestep.recipes.graph.diffusion.layers import Attention
from samestep.recipes.graph.diffusion.process import DiffusionLoss, Process, Sampler, spread_timesteps
from samestep.recipes.graph.diffusion.unet import UNet


class Oracle(nn.Module):
    """The best possible denoiser for values drawn from N(mean, deviation²), with the true variance of each step."""

    def __init__(self, process, mean, deviation):
        super().__init__()
        self.process, self.mean, self.deviation, self.times = process, mean, deviation, []

    def forward(self, noisy, time):
        self.times.append(float(time[0]))
        share = self.process.chain.alpha_bar[(time * len(self.process.chain) / 1000).round().long()]
        signal, rest = share.sqrt().reshape(-1, 1, 1, 1), (1 - share).sqrt().reshape(-1, 1, 1, 1)
        noise = rest * (noisy - signal * self.mean) / (signal**2 * self.deviation**2 + rest**2)
        if self.process.predicts == "noise":
            return noise
        return signal * noise - rest * (noisy - rest * noise) / signal


def small_unet(**keys):
    torch.manual_seed(0)
    network = UNet(8, (1, 2), 1, (2,), heads=2, **keys)
    for parameter in network.parameters():
        nn.init.normal_(parameter, std=0.1)
    return network


@pytest.mark.parametrize(("preset", "count"), [("diffusion", 270_168_966), ("diffusion/cifar10", 52_546_438)])
def test_the_presets_have_the_published_parameter_counts(preset, count):
    keys = read_source(preset).values["options"]["networks"]["unet"]
    with torch.device("meta"):
        network = UNet(**{key: value for key, value in keys.items() if key != "type"})
    assert sum(parameter.numel() for parameter in network.parameters()) == count


def test_attention_splits_heads_before_queries_keys_and_values_as_public_files_do():
    layer, x = Attention(8, 2).double(), torch.randn(2, 8, 3, 5).double()
    nn.init.normal_(layer.proj_out.weight)
    mixed = []
    for head in layer.qkv(layer.norm(x.flatten(2))).chunk(2, 1):
        queries, keys, values = head.chunk(3, 1)
        mixed.append(values @ (queries.mT @ keys / 2).softmax(-1).mT)
    torch.testing.assert_close(layer(x), x + layer.proj_out(torch.cat(mixed, 1)).reshape(x.shape))


def test_the_schedules_have_the_published_values():
    linear, cosine = signal_shares("linear", 4000), signal_shares("cosine", 4000)
    assert linear[999] == pytest.approx(0.5238, abs=5e-5) and linear[-1] == pytest.approx(4.247e-5, abs=5e-9)
    curve = [math.cos(math.pi / 2 * (t / 4000 + 0.008) / 1.008) ** 2 for t in range(4000)]
    assert cosine[:-1].tolist() == pytest.approx([value / curve[0] for value in curve[1:]])
    assert cosine[-1] / cosine[-2] == pytest.approx(0.001)


@pytest.mark.parametrize("t", [0, 1, 40, 99])
def test_the_bound_is_the_divergence_from_the_posterior_that_bayes_rule_gives(t):
    torch.manual_seed(t)
    shares = signal_shares("linear", 100)
    clean = torch.tensor([0, 255, 3, 128, 200, 254]).double().reshape(1, 1, 2, 3) / 127.5 - 1
    noise, error, blend = torch.randn(3, *clean.shape, dtype=torch.float64)
    noisy = shares[t].sqrt() * clean + (1 - shares[t]).sqrt() * noise
    guess = noise + error / 3

    def posterior(t):
        kept = shares[t] / shares[t - 1]
        precision = 1 / (1 - shares[t - 1]) + kept / (1 - kept)
        mean = (shares[t - 1].sqrt() * clean / (1 - shares[t - 1]) + kept.sqrt() * noisy / (1 - kept)) / precision
        return Normal(mean, precision.rsqrt())

    beta = 1 - shares[t] / (shares[t - 1] if t else 1)
    variance = beta ** ((1 + blend) / 2) * posterior(max(t, 1)).variance ** ((1 - blend) / 2)
    model = Normal((noisy - beta / (1 - shares[t]).sqrt() * guess) / (1 - beta).sqrt(), variance.sqrt())
    if t:
        nats = kl_divergence(posterior(t), model)
    else:
        above, below = model.cdf(clean + 1 / 255).where(clean < 1, 1), model.cdf(clean - 1 / 255).where(clean > -1, 0)
        nats = -(above - below).log()
    bits = Chain(shares).bound_in_bits(clean, noisy, torch.tensor([t]), guess, blend)
    assert float(bits) == pytest.approx(float(nats.mean()) / math.log(2))


@given(st.integers(1, 70), st.integers(21, 4000), st.integers(0, 99))
def test_timesteps_are_evenly_spread(count, timesteps, seed):
    torch.manual_seed(seed)
    t = spread_timesteps(count, timesteps).sort().values
    gaps = torch.cat([t.diff(), t[:1] + timesteps - t[-1:]])
    assert t[0] >= 0 and t[-1] < timesteps and gaps.max() - gaps.min() <= 1


def test_each_sample_gets_every_timestep_equally_often():
    torch.manual_seed(0)
    for position in torch.stack([spread_timesteps(3, 5) for _ in range(2000)]).T:
        assert position.bincount().tolist() == pytest.approx([400] * 5, abs=70)


def test_the_bound_teaches_only_the_variance_and_the_quartiles_make_up_the_error():
    network, clean = small_unet(), torch.rand(8, 3, 4, 4) * 2 - 1
    result = DiffusionLoss(network, Process())(clean)
    for name, channels in {"mse": [True] * 3 + [False] * 3, "bound": [False] * 3 + [True] * 3}.items():
        (gradient,) = torch.autograd.grad(result[name], network.out[2].bias, retain_graph=True)
        assert (gradient != 0).tolist() == channels
    quartiles = [result[f"mse_q{number}"] for number in (1, 2, 3, 4)]
    assert result["loss"] == result["mse"] + result["bound"] and [part.weight for part in quartiles] == [2] * 4
    torch.testing.assert_close(sum(part.value for part in quartiles) / 4, result["mse"])


@pytest.mark.parametrize("predicts", ["noise", "velocity"])
def test_a_perfect_network_has_no_loss_and_implies_the_image(predicts):
    process, clean = Process("cosine", 100, predicts), torch.full((4, 1, 2, 2), 0.3, dtype=torch.float64)
    result = DiffusionLoss(Oracle(process, 0.3, 0), process)(clean)
    assert result["mse"] < 1e-20
    torch.testing.assert_close(result["implied"], clean)


@pytest.mark.parametrize("method", ["ancestral", "ddim"])
@pytest.mark.parametrize(("schedule", "predicts"), [("linear", "noise"), ("cosine", "velocity")])
def test_a_perfect_network_samples_the_distribution_of_its_data(method, schedule, predicts):
    torch.manual_seed(0)
    process = Process(schedule, 1000, predicts)
    samples = Sampler(Oracle(process, 0.2, 0.2), process, 250, method)(torch.zeros(1, 1, 64, 64).double())
    assert (float(samples.mean()), float(samples.std())) == pytest.approx((0.2, 0.2), abs=0.015)


@pytest.mark.parametrize(("steps", "times"), [(1, [999.75]), (4, [999.75, 666.5, 333.25, 0])])
def test_respaced_steps_tell_the_network_their_original_time(steps, times):
    oracle = Oracle(process := Process(), 0.5, 0)
    torch.testing.assert_close(Sampler(oracle, process, steps)(torch.zeros(1, 1, 2, 2).double()).mean().item(), 0.5)
    assert oracle.times == times


def test_without_rescaling_the_time_is_the_timesteps_number():
    def echo(noisy, time):
        return time.reshape(-1, 1, 1, 1)

    told, _ = Process(rescale_time=False).denoise(echo, torch.zeros(2, 1, 1, 1), torch.tensor([7, 3999]))
    assert told.flatten().tolist() == [7, 3999]


@pytest.mark.parametrize(("start", "repeats"), [("random", False), ("fixed", True), ("zero", True)])
def test_ddim_repeats_itself_from_a_set_start_even_with_dropout(start, repeats):
    network = small_unet(dropout=0.5, learn_variance=False)
    sampler = Sampler(network, Process(), 3, "ddim", start)
    assert torch.equal(*(sampler(torch.zeros(2, 3, 4, 4)) for _ in range(2))) == repeats
    assert all(module.training for module in network.modules())


@pytest.mark.parametrize(
    ("mistake", "text"),
    [
        (lambda: UNet(8, (1, 2), attention=(4,)), "attention: there is no level at 1/4"),
        (lambda: UNet(6, (1,), attention=()), "width: .* its 4 heads"),
        (lambda: small_unet()(torch.zeros(1, 3, 4, 5), torch.zeros(1)), "multiples of 2, not 5×4"),
        (lambda: small_unet()(torch.zeros(1, 3, 4, 4), torch.zeros(1), torch.zeros(1, 2)), "have 5 channels"),
        (lambda: Sampler(small_unet(), Process(timesteps=30)), "steps: 50 is more than the 30"),
        (lambda: Process().denoise(lambda x, _: x[:, :2], torch.zeros(1, 3, 2, 2), torch.zeros(1)), "twice the"),
    ],
)
def test_mistakes_are_named(mistake, text):
    with pytest.raises(samestep.InputError, match=text):
        mistake()
