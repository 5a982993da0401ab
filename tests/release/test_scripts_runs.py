"""A run that a release began under `samestep compat` goes on with the same command, and keeps its bits."""

import numpy as np
import pytest
from PIL import Image

from harness import Command, Run, assert_same_bits
from samestep.fileio import yaml_text

pytestmark = pytest.mark.release

PROCESS = {
    "generator": "net",
    "beta_schedule": {"schedule_name": "cosine", "num_diffusion_timesteps": 40},
    "model_input_keys": {"low_res": "lq", "corruption_factor": "corruption_entropy"},
}
TILES = {"mode": "imagefolder", "paths": "photos", "target_size": 16, "scale": 2, "batch_size": 2, "n_workers": 0}
SIGNED = TILES | {"rgb_n1_to_1": True, "fixed_corruptions": ["jpeg-broad", "gaussian_blur"]}
UNET = {"model_channels": 32, "out_channels": 6, "num_res_blocks": 1, "attention_resolutions": [], "channel_mult": [1]}
SAMPLER = {"type": "gaussian_diffusion_inference", "respaced_timestep_spacing": 3, "use_ddim": True, **PROCESS}

# The data, the network, the step and the schedule, each of which a new run would take in another form.
FILES = {
    "rrdb": (
        {"train": TILES, "val": {"mode": "fullimage", "dataroot_GT": "photos", "scale": 2}},
        {"which_model_G": "RRDBNet", "nf": 4, "gc": 2, "nb": 1, "scale": 2},
        {
            "optimizer": "lars",
            "injectors": {"large": {"type": "generator", "generator": "net", "in": "lq", "out": "sr"}},
            "losses": {"pix": {"type": "pix", "criterion": "l1", "weight": 1, "real": "hq", "fake": "sr"}},
        },
        {"default_lr_scheme": "CosineAnnealingLR_Restart", "T_period": [2, 2], "restarts": [2], "restart_weights": [1]},
    ),
    "diffusion": (
        {"train": SIGNED},
        {"which_model_G": "unet_diffusion", "args": UNET | {"num_corruptions": 2}},
        {
            "injectors": {
                "noising": {"type": "gaussian_diffusion", "in": "hq", "out": "mse", **PROCESS},
                "sample": SAMPLER | {"out": "sample"},
            },
            "losses": {"mse": {"type": "direct", "key": "mse", "weight": 1}},
        },
        {"warmup_steps": 3, "gen_lr_steps": [3], "lr_gamma": 0.5},
    ),
}


def compare(release, words, folder):
    words = ["compat", *words, "--set=device=cpu", "--set=log.every=1"]
    release.command(["samestep", *words, "--out", "whole"], folder).expect(0)
    release.command(["samestep", *words, "--out", "cut", "--stop-at", 2], folder).expect(75)
    Command([*words, "--out", "cut", "--stop-at", 3], folder).expect(75, "Resuming from step 2.")
    Command([*words, "--out", "cut"], folder).expect(0, "Resuming from step 3.")
    assert_same_bits(Run(folder / "cut"), Run(folder / "whole"))


@pytest.mark.parametrize("name", FILES)
def test_dlas(name, release, tmp_path):
    (tmp_path / "photos").mkdir()
    for number, pixels in enumerate(np.random.default_rng(0).integers(256, size=(4, 24, 28, 3), dtype=np.uint8)):
        Image.fromarray(pixels).save(tmp_path / "photos" / f"{number}.png")
    datasets, network, step, schedule = FILES[name]
    file = {"name": name, "start_step": 0, "datasets": datasets, "networks": {"net": network}}
    file["steps"] = {"net": {"training": "net", "optimizer_params": {"lr": 0.01}, **step}}
    (tmp_path / "options.yml").write_text(yaml_text.dump(file | {"train": {"niter": 4, **schedule}}))
    compare(release, ["dlas", "-opt", "options.yml"], tmp_path)


def test_autodeeplab(release, tmp_path):
    for split, number in [("train", 0), ("train", 1), ("val", 2)]:
        ids = np.random.default_rng(number).choice([0, 7, 26], (6, 8)).astype(np.uint8).repeat(6, 0).repeat(6, 1)
        for kind, ending, values in (("leftImg8bit", "", ids * 9), ("gtFine", "_labelIds", ids)):
            (folder := tmp_path / "data" / kind / split / "town").mkdir(parents=True, exist_ok=True)
            Image.fromarray(values).save(folder / f"{number}_{kind}{ending}.png")
    line = "autodeeplab --data data --batch_size 2 --crop_size 33 --filter_multiplier 2 --initial-fm 4 --epochs 4"
    compare(release, [*line.split(), "--workers", 0, "--set=options.aspp_width=4"], tmp_path)
