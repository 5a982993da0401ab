"""The log-mel against librosa, and its picture."""

import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import samestep
from samestep.recipes.graph.audio.mel import LogMel
from samestep.recipes.graph.audio.pictures import draw_mel


@pytest.fixture(scope="module", autouse=True)
def _librosa_without_numba():
    """Importing librosa compiles for 40 s, and its mel calls nothing that is compiled."""

    def uncompiled(*arguments, **_):
        return arguments[0] if arguments and callable(arguments[0]) else lambda function: function

    stand_in = SimpleNamespace(**dict.fromkeys(("jit", "njit", "vectorize", "guvectorize", "stencil"), uncompiled))
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "numba", stand_in)
        yield


def chirp(samples, seed=0):
    time = np.arange(samples) / 22050
    noise = np.random.default_rng(seed).normal(size=samples)
    return torch.tensor(0.5 * np.sin(2 * np.pi * (200 + 3000 * time) * time) + 0.02 * noise, dtype=torch.float32)


def librosa_mel(audio, fft=1024, window=None, bands=80, lowest=0, highest=8000, gain=1):
    import librosa

    power = librosa.feature.melspectrogram(
        y=audio.double().numpy(),
        sr=22050,
        n_fft=fft,
        win_length=window,
        hop_length=256,
        pad_mode="reflect",
        n_mels=bands,
        fmin=lowest,
        fmax=highest,
        htk=True,
        norm="slaney",
    )
    return torch.tensor(np.log(np.maximum(power * gain, 1e-5)), dtype=torch.float32)


def test_the_speech_mel_is_librosas():
    audio = chirp(9000)
    torch.testing.assert_close(LogMel()(audio[None])[0], librosa_mel(audio), atol=1e-3, rtol=0)
    other = LogMel(window=800, bands=40, min_frequency=90, max_frequency=11025)(audio[None, None])[0]
    torch.testing.assert_close(other, librosa_mel(audio, 1024, 800, 40, 90, 11025), atol=1e-3, rtol=0)


def test_the_music_mel_is_librosas_with_a_window_of_unit_energy():
    audio = chirp(17000) * 10
    mel = LogMel(bands=256, fft=16000, max_frequency=11000, normalize_window=True, rescale=True)(audio[None])[0]
    reference = librosa_mel(audio, 16000, None, 256, 0, 11000, gain=1 / (16000 * 3 / 8))
    torch.testing.assert_close(mel, 2 * (reference + 11.5129) / (4.82 + 11.5129) - 1, atol=1e-4, rtol=0)


@pytest.mark.filterwarnings("ignore:n_fft=1024 is too large")
def test_a_padded_clip_has_the_frames_it_has_alone_however_short():
    lengths = [4000, 3999, 2560, 513, 300, 2, 1]
    batch = torch.stack([chirp(4000, seed) for seed in lengths])  # what lies beyond a length is not even silence
    mel, frames = LogMel()(batch, torch.tensor(lengths))
    for clip, length, rows, count in zip(batch, lengths, mel, frames, strict=True):
        torch.testing.assert_close(rows[:, :count], librosa_mel(clip[:length]), atol=2e-3, rtol=0)
        assert (rows[:, count:] == torch.tensor(1e-5).log()).all()


def test_autocast_does_not_touch_it():
    audio = chirp(3000)[None]
    with torch.autocast("cpu", torch.bfloat16):
        inside = LogMel()(audio)
    assert torch.equal(inside, LogMel()(audio))


def test_bands_are_divided_by_stored_scales(tmp_path):
    scales, file = -1 - torch.rand(80), tmp_path / "mel_norms.pth"
    torch.save(scales, file)
    audio = chirp(3000)[None]
    torch.testing.assert_close(LogMel(band_scales_file=file)(audio), LogMel()(audio) / scales[:, None])
    with pytest.raises(samestep.InputError, match="each of the 64 bands"):
        LogMel(bands=64, band_scales_file=file)
    file.write_text("no tensor")
    with pytest.raises(samestep.InputError, match="PyTorch file with one tensor"):
        LogMel(band_scales_file=file)


def test_settings_and_inputs_that_cannot_work_are_refused():
    with pytest.raises(samestep.InputError, match="half the sample rate: 4000 Hz"):
        LogMel(sample_rate=8000)
    with pytest.raises(samestep.InputError, match="no smaller than window"):
        LogMel(window=2048)
    with pytest.raises(samestep.InputError, match="mono audio"):
        LogMel()(torch.zeros(1, 2, 3000))


def test_the_picture_has_low_bands_at_the_bottom_the_other_mel_below_and_grey_padding():
    mel = torch.zeros(2, 160, 6)
    mel[:, 0] = 1
    mel[1, :, 4:] = 100  # padding, which must not set the colour scale
    picture = draw_mel(mel, mel / 2, torch.tensor([6, 4]))
    assert picture.shape == (2, 3, 322, 6)
    brightness = picture[0].mean((0, 2))
    assert brightness[159] > 0.9 > brightness[320] > 0.1 > brightness[0]
    assert (picture[1, :, :, 4:] == 0.5).all() and torch.equal(picture[0, ..., :4], picture[1, ..., :4])
    assert draw_mel(torch.zeros(1, 80, 5)).isfinite().all()
