"""The presets, trained as a user would."""

import copy
import json

import numpy as np
import pytest
import torch
from PIL import Image
from torch.nn import functional as F

import samestep
from harness import Command, Run, assert_same_bits
from samestep.config import presets
from samestep.fileio import yaml_text
from samestep.recipes.graph.recipe import build
from samestep.recipes.graph.super_resolution.rrdb import RRDB, LightRRDB

NO_DOWNLOAD = "options.networks.features.pretrained=false"
GENERATOR = "options.phases.generator"
# The published preset at a toy size, with every loss and option that draws numbers or keeps state.
EVERYTHING = [
    "options.vars.crop=32",
    "options.dataset={type: image_pairs, crop: 48, min_zoom: 0.7, blur: [0, 1], noise: [0, 5], jpeg: [50, 90]}",
    *(f"options.networks.generator.{size}" for size in ("width=4", "growth=2", "blocks=1")),
    "options.networks.discriminator.width=2",
    "options.networks.features.layers=[conv1_1]",
    NO_DOWNLOAD,
    f"{GENERATOR}.injectors.sr=null",
    f"{GENERATOR}.injectors.lq_patch={{type: image_patch, size: 8, in: lq, out: [lq_patch]}}",
    f"{GENERATOR}.injectors.hq_patch={{type: image_patch, size: 32, in: hq, out: [hq_patch]}}",
    f"{GENERATOR}.injectors.enlarge={{network: generator, in: lq_patch, out: sr}}",
    *(f"{GENERATOR}.losses.{name}.in=[sr, hq_patch]" for name in ("pixel", "perceptual", "gan")),
    f"{GENERATOR}.losses.shift={{type: translational, network: generator, in: [sr, lq_patch, lq], after: 3}}",
    *(
        f"options.phases.discriminator.losses.gan.{key}"
        for key in ("in=[sr, hq_patch]", "noise=0.004", "gradient_penalty=10", "floor=5")
    ),
    *("steps=12", "batch_size=6", "micro_batch_size=2", "eval.every=6", "log.every=1", "bitwise=true", "workers=0"),
]


def options_of(preset):
    return yaml_text.parse(presets.find_preset(preset).read_text(), preset)[0]["options"]


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    folder, generator = tmp_path_factory.mktemp("photos"), np.random.default_rng(0)
    for number, (size, mode) in enumerate([((101, 110), "RGB"), ((50, 37), "L"), ((64, 70), "RGB")]):
        blotches = Image.fromarray(generator.integers(0, 256, (9, 9, 3), dtype=np.uint8))
        blotches.resize(size, Image.Resampling.NEAREST).convert(mode).save(folder / f"{number}.png")
    return folder


@pytest.fixture(scope="module")
def first_stage(tmp_path_factory, photos):
    run = Run(tmp_path_factory.mktemp("first") / "run", "super-resolution/small")
    return run.train(f"options.data={photos}", f"options.val_data={photos}", "steps=6", "batch_size=2", "eval.every=3")


def test_the_first_stage_learns_and_draws(first_stage):
    first, last = first_stage.metrics("val")
    assert last["samples"] == 3 and last["psnr"] > first["psnr"] and 0 < last["ssim"] < 1
    assert list((first_stage.out / "images" / "sr").glob("*.png"))


def test_eval_repeats_the_log_and_the_exported_network_gives_the_predicted_image(first_stage, photos, tmp_path):
    output = Command(["eval", first_stage.out], tmp_path).expect(0).output
    assert {"split": "val", **json.loads(output[output.index("{") :])} == first_stage.metrics("val")[-1]
    Command(["predict", first_stage.out, photos / "1.png", "tile=32", "--out", "large"], tmp_path).expect(0)
    Command(["export", first_stage.out, "--out", "net.pth"], tmp_path).expect(0)
    keys = options_of("super-resolution/small")["networks"]["generator"]
    network = LightRRDB(keys["width"], keys["growth"], keys["blocks"])
    network.load_state_dict(torch.load(tmp_path / "net.pth", weights_only=True))
    small, large = (np.array(Image.open(folder / "1.png").convert("RGB")) for folder in (photos, tmp_path / "large"))
    with torch.no_grad():
        whole = network(torch.from_numpy(small).permute(2, 0, 1)[None] / 255)[0].permute(1, 2, 0).clamp(0, 1) * 255
    assert np.abs(large - whole.numpy()).max() < 0.6


def test_a_run_keeps_the_form_that_its_file_had(photos, tmp_path):
    public = RRDB(4, 2, 1, scale=2, form="unshuffled")
    torch.save({"params_ema": public.state_dict()}, tmp_path / "x2.pth")
    words = [f"options.networks.generator.{key}" for key in ("width=4", "growth=2", "blocks=1", "weights=x2.pth")]
    words += [f"options.data={photos}", "options.vars.scale=2", "options.dataset.crop=16", "ema=true", "bitwise=true"]
    words += ["steps=2", "batch_size=4", "micro_batch_size=2", "workers=0", "precision=fp32"]
    whole, cut = (Run(tmp_path / name, "super-resolution") for name in ("whole", "cut"))
    whole.train(*words)
    cut.train(*words, "--stop-at", 1, status=75)
    (tmp_path / "x2.pth").unlink()
    assert_same_bits(cut.train(*words, nproc=2), whole)
    Command(["predict", cut.out, photos / "1.png", "--out", "large"], tmp_path).expect(0)
    assert Image.open(tmp_path / "large" / "1.png").size == (100, 74)
    Command(["export", cut.out, "--out", "new.pth"], tmp_path).expect(0)
    torch.testing.assert_close(torch.load(tmp_path / "new.pth"), public.state_dict(), atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("start", "smaller"),
    [
        ("options.networks.generator.weights", []),
        ("init_from", ["options.vars.crop=32", "options.networks.features.model=test_resnet"]),
    ],
)
def test_esrgan_goes_on_from_the_first_stage(tmp_path, photos, first_stage, start, smaller):
    run = Run(tmp_path / "run", "esrgan/small")
    timing = [f"{GENERATOR}.losses.gan.after=2", f"{GENERATOR}.losses.perceptual.after=1", "steps=3", "log.every=1"]
    arguments = [f"options.data={photos}", f"{start}={first_stage.out}", NO_DOWNLOAD, "batch_size=2", *timing]
    run.train(*arguments, *smaller, "eval.every=null", "checkpoint.every=1")
    lines = run.metrics("train")
    for name, begins in {"generator/pixel": 0, "generator/perceptual": 1, "generator/gan": 2}.items():
        assert [name in line for line in lines] == [step >= begins for step in range(3)]
    assert run.metrics("val")[0]["samples"] == 1  # held out
    early, late = samestep.load_weights(run.checkpoints()[0]), run.weights()
    assert all(torch.allclose(late[key], value, atol=2e-3) for key, value in first_stage.weights().items())
    for key in (key for key in late if key.endswith("weight") or key.startswith("features.")):
        assert torch.equal(early[key], late[key]) == key.startswith("features."), key


def test_a_step_of_esrgan_equals_one_written_by_hand(photos, toy_trainer):
    options = options_of("esrgan/small")
    options["vars"]["crop"] = 32
    options["networks"]["features"] |= {"model": "test_resnet", "pretrained": False}
    options["networks"]["generator"] |= {"width": 8, "growth": 4}
    options["phases"]["generator"]["losses"]["gan"]["after"] = 0
    torch.manual_seed(0)
    job = build(**options | {"data": photos, "val_dataset": None})
    torch.nn.init.normal_(job.task.double().generator.conv_last.weight, std=0.01)  # or no gradient would pass it
    samples = [{name: image.double() for name, image in job.train[index].items()} for index in range(4)]
    generator, critic, features = copy.deepcopy([job.task.generator, job.task.discriminator, job.task.features])
    toy_trainer(samestep.Job(job.task, samples), steps=1, batch_size=4).fit()

    def entropy(logits, label):
        return F.binary_cross_entropy_with_logits(logits, torch.full_like(logits, label))

    lq, hq = (torch.stack([sample[name] for sample in samples]) for name in ("lq", "hq"))
    sr = generator(lq)
    real, fake = critic(hq).detach(), critic(sr)
    fooling = (entropy(real - fake.mean(), 0) + entropy(fake - real.mean(), 1)) / 2
    weights = {name: loss["weight"] for name, loss in options["phases"]["generator"]["losses"].items()}
    perceptual = sum(map(F.l1_loss, features(sr), features(hq)))
    (weights["pixel"] * F.l1_loss(sr, hq) + weights["perceptual"] * perceptual + weights["gan"] * fooling).backward()
    torch.optim.SGD(generator.parameters(), 0.1).step()
    critic.zero_grad()
    real, fake = critic(hq), critic(sr.detach())
    (entropy(real - fake.mean(), 1) + entropy(fake - real.mean(), 0)).backward()
    torch.optim.SGD(critic.parameters(), 0.1).step()
    for ours, theirs in ((job.task.generator, generator), (job.task.discriminator, critic)):
        torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=1e-7)


@pytest.mark.slow
def test_esrgan_has_the_same_bits_on_one_two_and_three_processes_and_across_a_resume(tmp_path, photos):
    arguments = [f"options.data={photos}", f"options.val_data={photos}", *EVERYTHING]
    unbroken, moved = Run(tmp_path / "unbroken", "esrgan").train(*arguments), Run(tmp_path / "moved", "esrgan")
    moved.train(*arguments, "--stop-at", 7, nproc=3, status=75).train(*arguments, nproc=2)
    assert_same_bits(moved, unbroken)
    lines = unbroken.metrics("train")
    assert [line["discriminator/gan/resting"] for line in lines] == [0] * 10 + [1] * 2
    assert lines[-1]["generator/shift"] > 0 and lines[-1]["discriminator/gan/penalty"] > 0


@pytest.mark.parametrize(("name", "trained"), [("super-resolution", 16_697_987), ("esrgan", 31_197_388)])
def test_the_published_presets_build(photos, name, trained):
    options = options_of(name)
    if "features" in options["networks"]:
        options["networks"]["features"]["pretrained"] = False
    with torch.device("meta"):
        task = build(**options | {"data": photos}).task
    assert sum(parameter.numel() for parameter in task.parameters() if parameter.requires_grad) == trained
