"""The audio presets as a user runs them, on made-up recordings of several formats, rates and lengths."""

import copy
import json

import numpy as np
import pytest
import soundfile
import torch
from PIL import Image

import samestep
from harness import ROOT, Command, Run, assert_same_bits, lines
from samestep.fileio import yaml_text
from samestep.recipes.graph.audio.files import read_audio
from samestep.recipes.graph.audio.mel import LogMel
from samestep.recipes.graph.audio.speech_vae import SpeechVae
from samestep.recipes.graph.recipe import build

PRESETS = ROOT / "src" / "samestep" / "recipes" / "graph" / "presets"
SHORT = ["steps=4", "batch_size=7", "micro_batch_size=2", "bitwise=true", "workers=0", "log.every=1", "eval.every=2"]
SHORT += ["options.dataset.val_share=0.25", "options.pictures_every=2", "ema.decay=0.5"]
NARROW = {
    "small": ["options.networks.vae.width=8"],
    "music": [
        *(f"options.networks.quantizer.{key}" for key in ("width=8", "blocks=1", "layers=1", "heads=1", "codes=64")),
        *("options.vars.bands=16", "options.networks.log_mel.fft=512", "options.dataset.crop=4000"),
    ],
}


@pytest.fixture(scope="module")
def recordings(tmp_path_factory):
    folder, random = tmp_path_factory.mktemp("recordings"), np.random.default_rng(0)
    for number in range(12):
        suffix, rate, channels = [("wav", 8000, 1), ("flac", 44100, 2), ("mp3", 16000, 2)][number % 3]
        time = np.arange(int(rate * (0.1 + number**2 / 80)))[:, None] / rate
        sound = np.sin(random.uniform(500, 5000, channels) * time * (1 + time)) * np.sin(9 * time) / 2
        soundfile.write(folder / f"{number:02}.{suffix}", sound + random.normal(0, 0.01, sound.shape), rate)
    return folder


@pytest.fixture(scope="module")
def trained(recordings, tmp_path_factory):
    """A finished run of a preset, and its arguments."""
    runs = {}

    def get(size):
        arguments = [f"options.data={recordings}", *SHORT, *NARROW[size]]
        if size not in runs:
            runs[size] = Run(tmp_path_factory.mktemp(size) / "run", f"audio-quantizer/{size}").train(*arguments)
        return runs[size], arguments

    return get


@pytest.mark.slow
@pytest.mark.parametrize(("size", "network"), [("small", "vae"), ("music", "quantizer")])
def test_the_same_bits_on_one_two_and_three_processes_and_across_a_resume(trained, tmp_path, size, network):
    reference, arguments = trained(size)
    run = Run(tmp_path / "run", reference.config).train(*arguments, "--stop-at", 2, nproc=2, status=75)
    halfway = samestep.load_weights(run.out)[f"{network}.codebook.embed"]
    assert_same_bits(run.train(*arguments, nproc=3), reference)
    assert not torch.equal(halfway, run.weights()[f"{network}.codebook.embed"])

    assert {"mse", "mean_mel_mse", "relative_mse", "codes_used", "perplexity"} < run.metrics("val")[-1].keys()
    assert run.metrics("train")[-1]["data/files"] == 9 and run.metrics("train")[-1][f"{network}/perplexity"] > 1
    assert {line["name"] for line in lines(run.out / "histograms.jsonl")} == {"use/codes", f"train/{network}/codes"}
    with Image.open(run.out / "images" / "mels" / "step-00000004.png") as picture:
        assert len(picture.getcolors(1 << 16)) > 50


def test_eval_repeats_the_log_and_the_exported_vae_gives_the_predicted_codes(trained, recordings, tmp_path):
    run, _ = trained("small")
    printed = Command(["eval", run.out], tmp_path).expect(0).output
    scores, logged = json.loads(printed[printed.index("{") :]), run.metrics("val")[-1]
    assert scores == {name: value for name, value in logged.items() if name != "split"}

    Command(["export", run.out, "--out", "dvae.pth"], tmp_path).expect(0, "dvae.pth")
    vae = SpeechVae(width=8, blocks=1, codes=256, code_width=16)
    vae.load_state_dict(vae.import_weights(torch.load(tmp_path / "dvae.pth", weights_only=True)))

    (tmp_path / "broken.mp3").write_text("not audio")
    Command(["predict", run.out, "broken.mp3", recordings, "--out", "codes.json"], tmp_path).expect(2, "broken.mp3")
    broken, *rows = json.loads((tmp_path / "codes.json").read_text())
    assert "no known audio format" in broken["error"]
    for row, file in zip(rows, sorted(recordings.iterdir()), strict=True):
        mel = LogMel(rescale=True)(torch.from_numpy(read_audio(file, 22050, "first"))[None])
        assert row["input"] == str(file) and row["codes"] == vae.encode(mel)[0].tolist()


def options_of(preset, data):
    options = yaml_text.parse((PRESETS / f"{preset}.yaml").read_text(), preset)[0]["options"]
    return options | {"data": data}


def test_the_codebook_moves_once_a_step_by_the_sums_over_all_micro_batches(recordings, toy_trainer):
    options = options_of("audio-quantizer", recordings)
    options["networks"]["vae"] |= {"width": 8, "blocks": 0, "codes": 16, "code_width": 3, "revive_below": 0}
    options["dataset"]["crop"] = None
    options |= {"val_dataset": None, "evaluators": {}, "pictures": {}}
    torch.manual_seed(0)
    job = build(**options)
    mels = [job.task.log_mel(job.train[index]["audio"][None]) for index in range(12)]
    before, counts, sums = copy.deepcopy(job.task.vae), torch.zeros(16), torch.zeros(16, 3)
    for _ in toy_trainer(job, steps=2, batch_size=12, micro_batch_size=5, optimizer={"lr": 1e-4}).steps():
        vectors = torch.cat([before._encode(mel, None)[0][0] for mel in mels]).detach()
        expected = before.codebook.embed.T.clone()
        nearest = torch.cdist(vectors, expected).argmin(1)
        for code in range(16):
            counts[code] = 0.99 * counts[code] + 0.01 * (nearest == code).sum()
            sums[code] = 0.99 * sums[code] + 0.01 * vectors[nearest == code].sum(0)
        smoothed = (counts + 1e-5) * counts.sum() / (counts.sum() + 16e-5)
        expected[counts > 0] = (sums / smoothed[:, None])[counts > 0]
        torch.testing.assert_close(job.task.vae.codebook.cluster_size, counts)
        torch.testing.assert_close(job.task.vae.codebook.embed.T, expected, rtol=1e-4, atol=1e-4)
        before = copy.deepcopy(job.task.vae)


def test_a_frozen_vae_gives_another_network_its_targets(trained, recordings, toy_trainer, tmp_path):
    run, _ = trained("small")
    vae = {"type": "speech_vae", "width": 8, "blocks": 1, "codes": 256, "code_width": 16}
    guesser = {"type": torch.nn.Conv1d, "in_channels": 80, "out_channels": 256, "kernel_size": 1, "stride": 4}
    injectors = {
        "mel": {"type": "log_mel", "rescale": True, "in": ["audio", "audio_lengths"], "out": ["mel", "mel_lengths"]},
        "codes": {"type": "discrete_token", "network": "vae", "padding": -100, "in": ["mel", "mel_lengths"]},
        "logits": {"network": "guesser", "in": "mel"},
    }
    injectors["codes"]["out"] = ["codes", "codes_lengths"]
    loss = {"type": torch.nn.CrossEntropyLoss, "in": ["logits", "codes"]}
    job = build(
        data=recordings,
        dataset={"type": "audio_folder"},
        networks={"vae": vae | {"frozen": True, "weights": str(run.out)}, "guesser": guesser},
        phases={"guesser": {"injectors": injectors, "losses": {"guess": loss}}},
    )
    trainer = toy_trainer(job, steps=3, batch_size=12, optimizer={"name": "sgd", "lr": 0.05})
    trainer.fit()
    losses = [line["loss"] for line in Run(tmp_path / "run").metrics("train")]
    assert losses == sorted(losses, reverse=True)
    stored = {key[4:]: value for key, value in run.weights().items() if key.startswith("vae.")}
    torch.testing.assert_close(job.task.vae.state_dict(), stored, rtol=0, atol=0)
