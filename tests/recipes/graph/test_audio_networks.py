"""The two quantisers, their codebook and their scores, against plain versions written from the formulas."""

import numpy as np
import pytest
import torch
from torch.nn import functional as F

import samestep
from samestep.recipes.graph.audio import coding
from samestep.recipes.graph.audio.codebook import Codebook
from samestep.recipes.graph.audio.mel import LogMel
from samestep.recipes.graph.audio.music_quantizer import MusicQuantizer
from samestep.recipes.graph.audio.scores import CodeUse, MelError, mel_mse
from samestep.recipes.graph.audio.speech_vae import SpeechVae


def speech(**options):
    torch.manual_seed(0)
    vae = SpeechVae(**{"bands": 6, "width": 4, "blocks": 2, "codes": 32, "code_width": 3} | options).double()
    for weight in vae.parameters():
        torch.nn.init.normal_(weight, std=0.4)
    return vae


def music(**options):
    torch.manual_seed(0)
    sizes = {"bands": 6, "width": 8, "blocks": 2, "layers": 2, "heads": 2, "codes": 32, "dropout": 0}
    quantizer = MusicQuantizer(**sizes | options).double()
    for weight in quantizer.parameters():
        torch.nn.init.normal_(weight, std=0.3)
    quantizer.codebook.embed -= 1.5
    return quantizer


def mels(clips, frames):
    return torch.rand(clips, 6, frames, dtype=torch.float64) * 2 - 1


def test_the_published_parameter_counts():
    with torch.device("meta"):
        vae, quantizer = SpeechVae(), MusicQuantizer()
    assert sum(weight.numel() for weight in vae.parameters()) == 51_567_184
    assert sum(weight.numel() for weight in quantizer.parameters()) == 19_309_824
    assert vae.codebook.embed.shape == (512, 8192) and quantizer.codebook.embed.shape == (256, 4096)


def plain_vae(weights, mel):
    """From the weights under Tortoise's names."""

    def conv(name, x, stride=1):
        kernel = weights[f"{name}.weight"]
        return F.conv1d(x, kernel, weights[f"{name}.bias"], stride, kernel.shape[-1] // 2)

    def block(name, x):
        return x + conv(f"{name}.net.4", conv(f"{name}.net.2", conv(f"{name}.net.0", x).relu()).relu())

    x = conv("encoder.1.0", conv("encoder.0.0", mel, 2).relu(), 2).relu()
    z = conv("encoder.4", block("encoder.3", block("encoder.2", x)))
    codes = torch.cdist(z.mT, weights["codebook.embed"].T[None]).argmin(-1)
    chosen = weights["codebook.embed"].T[codes].mT
    x = block("decoder.2", block("decoder.1", conv("decoder.0", z + (chosen - z).detach())))
    for name in ("decoder.3.0.conv", "decoder.4.0.conv"):
        x = conv(name, F.interpolate(x, scale_factor=2)).relu()
    return conv("decoder.5", x), codes, F.mse_loss(z, chosen)


def test_the_speech_vae_and_its_gradients_equal_a_plain_one():
    vae, mel = speech(), mels(3, 24)
    results = [vae(mel), plain_vae(vae.state_dict(keep_vars=True), mel)]
    torch.testing.assert_close(*results, check_dtype=False)
    losses = [F.mse_loss(reconstruction, mel) + commitment / 4 for reconstruction, _, commitment in results]
    torch.testing.assert_close(*(torch.autograd.grad(loss, list(vae.parameters())) for loss in losses))
    assert len(results[0][1].unique()) > 2


def test_upstreams_unused_buffers_are_added_on_export_and_dropped_on_import():
    vae = speech()
    exported = vae.export_weights(vae.state_dict(), None)
    assert exported["discrete_loss.accumulator"].shape == (100, 32)
    assert vae.import_weights(exported).keys() == vae.state_dict().keys()


@pytest.mark.parametrize("make", [speech, music])
def test_a_clip_gets_in_a_padded_batch_what_it_gets_alone(make):
    network, mel, lengths = make().eval(), mels(5, 23), torch.tensor([23, 20, 13, 6, 1])
    reconstruction, codes, *terms = network(mel, lengths)
    alone = [network(clip[None, :, :length]) for clip, length in zip(mel, lengths, strict=True)]
    for index, (own_mel, own_codes, *_) in enumerate(alone):
        count = network.count_codes(lengths[index])
        torch.testing.assert_close(reconstruction[index, :, : lengths[index]], own_mel[0])
        torch.testing.assert_close(network.decode(codes)[index, :, : lengths[index]], own_mel[0])
        assert torch.equal(codes[index, ..., :count], own_codes[0]) and (codes[index, ..., count:] == -1).all()
    for place, term in enumerate(terms, 2):
        torch.testing.assert_close(term, sum(own[place] for own in alone) / 5)
    errors = [F.mse_loss(own[0][0], clip[:, :length]) for own, clip, length in zip(alone, mel, lengths, strict=True)]
    assert mel_mse(reconstruction, mel, lengths).item() == pytest.approx(sum(errors).item() / 5)
    tokens, counts = coding.DiscreteToken(network, padding=99)(mel, lengths)
    assert torch.equal(tokens, codes.where(codes >= 0, 99)) and counts.tolist() == [own[1].shape[-1] for own in alone]
    with pytest.raises(samestep.InputError, match="6 bands"):
        network(mel[:, :5])


def plain_music(net, frame):
    """One frame, with the whole causal transformer run again for each round."""
    tokens, total, codes, errors = [net.encoder(frame[None])[0]], 0, [], []
    taken = torch.zeros(32, dtype=torch.bool)
    for _ in range(5):
        x = torch.stack(tokens)
        for layer in net.transformer:
            heads = layer.query_key_value(layer.norm(x)).reshape(len(x), 3, 2, 64).permute(1, 2, 0, 3)
            mixed = F.scaled_dot_product_attention(*heads, is_causal=True).transpose(0, 1).flatten(1)
            x = layer.feed_forward(x + layer.project(mixed))
        code = (net.codebook.embed.T - net.to_code(x[-1])).norm(dim=1).masked_fill(taken, torch.inf).argmin()
        taken[code] = True
        share = net.codebook.embed[:, code].sigmoid()
        if errors and F.mse_loss(total + share, frame) > errors[-1]:
            code, share = -1, share * 0
        total = total + share
        codes.append(int(code))
        errors.append(F.mse_loss(total, frame).item())
        tokens.append(net.to_token(share))
    return codes, errors


def test_the_music_quantizer_equals_a_plain_one_and_discards_only_harmful_rounds():
    net, mel = music().eval(), mels(1, 12)
    _, codes, errors, _ = net(mel)
    plain_codes, plain_errors = zip(*(plain_music(net, (frame + 1) / 2) for frame in mel[0].T), strict=True)
    assert codes[0].T.tolist() == list(plain_codes)
    assert errors.tolist() == pytest.approx(np.mean(plain_errors, 0) * [0.2, 0.4, 0.6, 0.8, 1])
    assert (codes[:, 1:] == -1).any() and (codes[:, 1:] >= 0).any()


def test_music_codes_are_sampled_by_distance_and_temperature_and_never_twice():
    net = music(codes=5)
    net.step = 1000
    assert net.temperature == pytest.approx(10 * 0.999**1000)
    wanted = torch.full((20000, 6), -1.5, dtype=torch.float64)
    odds = (-(net.codebook.embed.T + 1.5).square().sum(1) / net.temperature).softmax(0)
    assert (net._pick(wanted, []).bincount(minlength=5) / 20000).tolist() == pytest.approx(odds.tolist(), abs=0.012)
    for frame in net.encode(mels(1, 50))[0].T:
        assert len(frame[frame >= 0].unique()) == len(frame[frame >= 0])
    net.step = 5000
    assert net.temperature == 1


def test_padding_does_not_reach_the_music_quantizers_batch_norm():
    mel, padded, packed = mels(2, 9), music(), music()
    padded(mel, torch.tensor([9, 4]))
    packed(torch.cat([mel[0], mel[1, :, :4]], 1)[None])
    torch.testing.assert_close(padded.state_dict(), packed.state_dict())


def test_dead_codes_move_to_vectors_of_the_step_and_stay_there():
    book = Codebook(4, 1, decay=0.8, revive_below=2)
    book.cluster_size.copy_(torch.tensor([60, 2.4, 2.6, 0.5]))
    book.embed_avg.copy_(book.cluster_size * 3)
    sums = {"counts": torch.tensor([60, 0, 0, 0]), "vectors": torch.tensor([[180.0], [0], [0], [0]])}
    for spares in ([10.0, 20], [30.0, 40]):
        book.after_update(sums, {"spares": torch.tensor(spares)[:, None]})
        assert book.embed[0].tolist() == pytest.approx([3, 20, 3 if spares[0] == 10 else 30, 10], rel=1e-4)


def test_a_batch_with_fewer_vectors_than_codes_does_not_kill_them_all():
    book = Codebook(100, 2, decay=0.8, revive_below=2)
    book.cluster_size.fill_(0.1)
    book.embed_avg.copy_(book.embed * 0.1)
    before, counts = book.embed.clone(), (torch.arange(100) < 10).long()
    book.after_update({"counts": counts, "vectors": before.T * counts[:, None]}, {"spares": torch.full((10, 2), 9.0)})
    torch.testing.assert_close(book.embed, before, atol=1e-3, rtol=0)


def test_neither_padding_nor_empty_bands_lower_the_relative_error():
    def score(reconstruction, mel, lengths=None):
        halves = [MelError()(*(x[part] for x in (reconstruction, mel, lengths) if x is not None)) for part in parts]
        return MelError().summarize({name: sum(half[name].value for half in halves) for name in halves[0]})

    torch.manual_seed(0)
    parts = (slice(0, 1), slice(1, 3))
    mel = mels(3, 10) + torch.arange(6)[:, None]
    reconstruction = mel + mels(3, 10) / 2
    plain = score(reconstruction, mel)
    assert plain["mse"] == pytest.approx(F.mse_loss(reconstruction, mel))
    assert plain["mean_mel_mse"] == pytest.approx((mel - mel.mean((0, 2), keepdim=True)).square().mean())
    wider = (F.pad(x, (0, 7, 0, 4), value=-11.5) for x in (reconstruction, mel))
    assert score(*wider, torch.full((3,), 10))["relative_mse"] == pytest.approx(plain["relative_mse"])


def test_codes_in_use_and_perplexity():
    use = CodeUse(speech())
    counts = use(torch.tensor([[0, 0, 0, 0, 5], [5, 7, 31, -1, -1]]))["counts"].value
    assert use.summarize({"counts": counts}) == pytest.approx({"codes_used": 4 / 32, "perplexity": 2**1.75})


@pytest.mark.parametrize("make", [speech, music])
@pytest.mark.parametrize("samples", [1, 767, 768, 769, 5000])
def test_a_long_file_gets_in_windows_the_codes_of_one_pass(monkeypatch, make, samples):
    monkeypatch.setattr(coding, "_FRAMES_AT_ONCE", 48)
    network, mel = make().eval(), LogMel(bands=6, fft=128, hop=16, rescale=True).double()
    audio = (torch.randn(samples) * torch.randn(samples // 40 + 1).mul(3).exp().repeat_interleave(40)[:samples]) / 10
    (answer,) = coding.AudioCodes(network, mel).answer([audio.numpy()])
    assert answer.record["codes"] == network.encode(mel(audio[None]))[0].movedim(-1, 0).tolist()
