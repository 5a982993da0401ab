"""The working tree beside a release, on the same machine. The tasks are the release's too."""

import shutil

import pytest
from PIL import Image

from harness import GAN, NOISY, Command, Run, assert_same_bits, make_run, real_data
from samestep.config.draft import read_source
from samestep.config.format_1_presets import as_in_format_1
from samestep.cpu_kernels.linear import outruns_mm

pytestmark = pytest.mark.release

BLOCKS = {
    **NOISY,
    "recipe": "blocks.py:build",
    "batch_size": 10,
    "micro_batch_size": 2,
    "eval": {"every": 4, "batch_size": 3},
}
OVERLAP = {"recipe": "overlap.py:build", "steps": 12, "batch_size": 12, "micro_batch_size": 2, "workers": 0}
LAMB = {"name": "lamb", "lr": 0.01, "groups": [{"match": "*.bias", "lr_scale": 2, "weight_decay": 0}]}
ADAPTIVE = {"name": "sgd", "lr": 0.05, "clip_norm": 0.5, "adaptive_accumulation": {"max_batches": 3}}

# Each with the processes that it runs on.
JOBS = {
    "buffers and ema": (NOISY, 1, 3),
    "bitwise": ({**NOISY, "bitwise": True, "workers": 1}, 1, 3),
    "phases": (GAN, 1, 3),
    "phases, bitwise": ({**GAN, "bitwise": True}, 3),
    "loss weights": (BLOCKS, 1, 3),
    "loss weights, bitwise": ({**BLOCKS, "bitwise": True, "optimizer": LAMB}, 3),
    "fp16": ({**NOISY, "precision": "fp16"}, 1, 3),
    "bf16, averaged evaluation": ({**NOISY, "precision": "bf16", "eval": {"every": 4, "weights": "ema"}}, 1),
    "sharded optimizer": ({**GAN, "sharding": "optimizer"}, 3),
    "sharded fully": ({**BLOCKS, "sharding": "full", "sharding_units": ["blocks"]}, 3),
    "shared batch norm": ({**NOISY, "micro_batch_size": 6, "shared_batch_norm": True}, 3),
    "recomputed, adaptive": ({**NOISY, "activation_checkpointing": ["net"], "optimizer": ADAPTIVE}, 1),
    "overlapped": ({**OVERLAP, "options": {"twist": "weighted"}}, 3),
    "an idle process": ({**NOISY, "micro_batch_size": 9, "optimizer": {"name": "lion"}}, 3),
}

# The data set, its place in the options, and what keeps a few steps short.
PHOTOS, SMALL_BATCH = ("photos", "options.data={}"), ("batch_size=4", "micro_batch_size=2")
PAIRS = ("super-resolution", "options.data={}/T91", "options.val_data={}/Set5/HR")
RECIPES = {
    "audio-quantizer/small": ("audio", "options.data={}/recordings"),
    "audio-quantizer/music": (
        *("audio", "options.data={}/recordings", "options.vars.bands=16", "options.networks.log_mel.fft=1024"),
        *(f"options.networks.quantizer.{key}" for key in ("width=16", "blocks=1", "layers=1", "codes=64")),
    ),
    "byol/small": (*PHOTOS, "options.val_dataset.limit=20"),
    "classification/small": (*PHOTOS, "options.pretrained=false", "options.image_size=64", "options.eval_size=32"),
    "climate/small": (None, "options.data={}"),
    "diffusion/small": (*PHOTOS, "options.val_dataset.limit=2", "options.vars.sampling_steps=2"),
    "esrgan/small": (*PAIRS, "options.networks.features.pretrained=false"),
    "forecasting/small": ("argoverse1", "options.data={}"),
    "segmentation/small": ("streets", "options.data={}", "options.eval_scales=[0.1]"),
    "super-resolution/small": PAIRS,
}


def killed_at(run, step, out):
    """A copy of a finished run, as a kill soon after this step's checkpoint would have left it."""
    shutil.copytree(run.out, out)
    for file in (*out.glob("*.safetensors"), out / "summary.json"):
        file.unlink()
    killed = Run(out, run.config)
    assert step in killed.saved_steps()
    for saved, folder in zip(killed.saved_steps(), killed.checkpoints(), strict=True):
        if saved > step:
            shutil.rmtree(folder)
    return killed


def compare(release, source, settings, step, nproc, folder, *, has_new_kernels=False):
    settings = [*settings, f"checkpoint.keep_every={step}", "device=cpu"]
    released = Run(folder / "released", source)
    release.command(["samestep", "train", source, *settings, "--out", released.out, "--nproc", nproc], folder).expect(0)
    fresh, resumed = Run(folder / "fresh", source), killed_at(released, step, folder / "resumed")
    fresh.train(*settings, nproc=nproc)
    resumed.start(*settings, nproc=nproc).expect(0, f"Resuming from step {step}.")
    for run in (resumed,) if has_new_kernels else (fresh, resumed):
        assert_same_bits(run, released)
        assert (run.out / "metrics.jsonl").read_bytes() == (released.out / "metrics.jsonl").read_bytes()


@pytest.mark.parametrize(("job", "nproc"), [(job, n) for job, (_, *counts) in JOBS.items() for n in counts])
def test_a_job_has_the_bits_of_the_release(job, nproc, release, tmp_path):
    config = JOBS[job][0]
    recipe = release.root / "tests" / "tasks" / config["recipe"].rpartition("/")[2]
    compare(release, make_run(tmp_path, "job", config, recipe=str(recipe)).config, [], 7, nproc, tmp_path)


@pytest.mark.quick_cases(4)
@pytest.mark.parametrize("preset", RECIPES)
def test_a_recipe_has_the_bits_of_the_release(preset, release, tmp_path):
    name, *options = RECIPES[preset]
    data = real_data(name) if name else tmp_path / "data"
    if name is None:
        Command(["climate", "synthesize", data], tmp_path).expect(0)
    source = shutil.copy(next(release.root.glob(f"src/samestep/recipes/*/presets/{preset}.yaml")), tmp_path)
    settings = [option.format(data) for option in options]
    settings += [*SMALL_BATCH, "steps=3", "eval.every=null", "log.every=1", "workers=0"]
    # Where oneDNN outruns `mm`, only a stored run keeps the release's kernels for convolutions of 128 channels.
    has_new_kernels = preset in ("classification/small", "esrgan/small") and outruns_mm()
    compare(release, source, settings, 2, 1, tmp_path, has_new_kernels=has_new_kernels)


def test_a_run_keeps_what_its_preset_now_leaves_to_the_machine(release, tmp_path):
    words = ["train", "diffusion/cifar10", f"options.data={real_data('photos')}", "options.vars.size=4", "device=cpu"]
    words += [f"options.networks.unet.{key}" for key in ("width=8", "multipliers=[1]", "blocks=1", "attention=[]")]
    words += ["options.val_dataset=null", "eval={every: null}", "steps=2", "batch_size=40", "workers=0"]
    release.command(["samestep", *words, "--out", "whole"], tmp_path).expect(0)
    release.command(["samestep", *words, "--out", "cut", "--stop-at", 1], tmp_path).expect(75)
    Command([*words, "--out", "cut"], tmp_path).expect(0, "Resuming from step 1.")
    assert_same_bits(Run(tmp_path / "cut"), Run(tmp_path / "whole"))


@pytest.mark.parametrize("name", ["audio-quantizer", "byol", "climate", "forecasting", "segmentation"])
@pytest.mark.parametrize("overrides", [[], ["epochs=2", "optimizer.lr=0.1"], ["optimizer=sgd", "schedule=constant"]])
def test_a_preset_that_has_changed_can_be_read_as_it_was(name, overrides, release):
    file = next(release.root.glob(f"src/samestep/recipes/*/presets/{name}/small.yaml"))
    now = read_source(f"{name}/small", overrides)
    assert (as_in_format_1(now) or now).values == read_source(str(file), overrides).values
    assert as_in_format_1(read_source(str(file), overrides)) is None


def test_a_run_keeps_the_preset_that_it_began_with(release, tmp_path):
    words = ["train", "segmentation/small", f"options.data={real_data('streets')}", "options.val_split=null"]
    words += ["eval={every: null}", "steps=3", "checkpoint.keep_every=1", *SMALL_BATCH, "device=cpu", "--out"]
    release.command(["samestep", *words, "whole"], tmp_path).expect(0)
    cut = killed_at(whole := Run(tmp_path / "whole"), 1, tmp_path / "cut")
    Command([*words, "cut", "--stop-at", 2], tmp_path).expect(75, "Resuming from step 1.")
    Command([*words, "cut"], tmp_path).expect(0, "Resuming from step 2.")
    assert_same_bits(cut, whole)
    shutil.rmtree(whole.out / "checkpoints")
    Command([*words, "whole"], tmp_path).expect(0, "has already finished")


def test_a_run_of_the_release_keeps_the_file_endings_that_it_began_with(release, tmp_path):
    for number, ending in enumerate(["jpg", "jfif", "png"] * 6):
        (folder := tmp_path / "data" / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        Image.effect_noise((32, 32), 10 + number).save(folder / f"{number}.{ending}")
    settings = ["data=data", "model=test_resnet", "pretrained=false", "image_size=32", "all_scores=false"]
    settings = [
        *SMALL_BATCH,
        "steps=3",
        "workers=0",
        "checkpoint.keep_every=2",
        *(f"options.{own}" for own in settings),
    ]
    released = Run(tmp_path / "released", "classification")
    release.command(["samestep", "train", "classification", *settings[:-1], "--out", released.out], tmp_path).expect(0)
    resumed = killed_at(released, 2, tmp_path / "resumed")
    resumed.start(*settings).expect(0, "Resuming from step 2.", "this run began without them")
    assert_same_bits(resumed, released)
