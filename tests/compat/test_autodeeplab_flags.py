"""Every flag of Auto-DeepLab's two retraining scripts."""

import functools
import inspect
import math
import operator

import numpy as np
import pytest
from PIL import Image

from harness import Command, Run
from samestep import InputError
from samestep.compat.autodeeplab import translate
from samestep.config.schema import Config
from samestep.optim.schedules import make_schedule
from samestep.recipes.segmentation.recipe import build
from samestep.units import RunSize

SCRIPT_FLAGS = """--dataset --batch_size --crop_size --workers --resume --filter_multiplier --block_multiplier
--initial-fm --use-ABN --affine --net_arch --cell_arch --dist --autodeeplab --local_rank --train_mode --epochs --base_lr
--warmup_start_lr --warmup-iters --mode --lr-step --min-lr --criterion --freeze_bn --exp --backbone --gpu --train --seed
--port --max-iteration --resize --groups --last_mult --scratch --weight_std --beta"""
UNSHARED = {"shared_batch_norm.group_size": None, "shared_batch_norm.match": None}
IDLE = ["--train", "--scratch", "--weight_std", "--beta", "--port 1", "--max-iteration 5", "--resize 9", "--groups 2"]

# The flags, the processes, what changes from the defaults on that many, and the start of the one warning.
CASES = [
    ("--dataset cityscapes --autodeeplab train --backbone autodeeplab --exp one --dist False", 1, {}, None),
    ("--dataset pascal", 1, {"options.base_size": 769, "options.blur": 0.5, "options.eval_crop": True}, None),
    ("--batch_size 2", 8, {"batch_size": 16, "micro_batch_size": 2}, None),
    ("--crop_size 65 --workers 0", 1, {"options.crop_size": 65, "workers": 0}, None),
    ("--filter_multiplier 20 --block_multiplier 4", 1, {"options.size": 20, "options.block_multiplier": 4}, None),
    ("--initial-fm 64 --affine True", 1, {"options.stem_width": 64, "options.affine": True}, None),
    ("--use-ABN False --affine False", 2, {"options.abn": False, "options.aspp_bn_eps": None, **UNSHARED}, None),
    ("--net_arch /p.npy --cell_arch /g.npy", 1, {"options.network_path": "/p.npy", "options.genotype": "/g.npy"}, None),
    ("--train_mode epoch", 2, {"steps": None, "epochs": 8000}, None),
    ("--train_mode iter --dist True", 2, {}, None),
    ("--dist False", 2, {}, "--dist false has no effect"),
    ("--local_rank 1", 2, {}, "--local_rank has no effect"),
    ("--epochs 3 --base_lr 0.2", 1, {"epochs": 3, "optimizer.lr": 0.2}, None),
    (
        "--epochs 3 --base_lr 0.2",
        2,
        {"steps": None, "epochs": 3, "optimizer.lr": 0.2},
        "The distributed script ignored",
    ),
    ("--warmup-iters 0", 1, {"schedule.warmup": "0 steps"}, None),
    ("--warmup_start_lr 0.001 --min-lr 0.01", 1, {"schedule.warmup_start_lr": 0.001, "schedule.min_lr": 0.01}, None),
    ("--mode cos", 1, {"schedule.name": "cosine", "schedule.power": None}, None),
    ("--mode poly --lr-step 5", 1, {}, "--lr-step has no effect"),
    ("--criterion Ohem", 1, {}, None),
    ("--criterion crossentropy", 1, {"options.criterion": "cross_entropy"}, None),
    ("--freeze_bn", 1, {"options.freeze_bn": True}, None),
    ("--gpu 0,1", 1, {"options.ohem_min_share": 1 / 48}, "--gpu chooses no device"),
    ("--gpu 1", 1, {}, "--gpu has no effect"),
    ("--gpu 0,1", 2, {}, "--gpu has no effect"),
    ("--seed 7", 1, {"seed": 7}, "--seed had no effect upstream"),
    ("--resume s3://bucket/run", 1, {}, None),
    *((f"{line} {line}", 1, {}, f"{line.split()[0]} has no effect") for line in [*IDLE, "--last_mult 10"]),
]


def checked(line, processes=1):
    return Config.model_validate(translate(line.split(), processes).config)


def settings(line, processes=1):
    def flat(values, prefix=""):
        parts = (flat(v, f"{prefix}{k}.") if isinstance(v, dict) else {prefix + k: v} for k, v in values.items())
        return functools.reduce(operator.or_, parts, {})

    config = checked(line, processes)
    inspect.signature(build).bind_partial(**config.options)
    return flat(config.plain())


def test_the_cases_name_every_flag():
    assert set(SCRIPT_FLAGS.split()) == {word for line, *_ in CASES for word in line.split() if word[0] == "-"}


def test_the_defaults_are_those_of_the_script_that_is_meant(monkeypatch):
    both = {"options.size": 32, "options.crop_size": 769, "options.abn": True, "options.criterion": "ohem"}
    both |= {"micro_batch_size": 14, "schedule.warmup": "1000 steps", "schedule.warmup_start_lr": 5e-6}
    single = {"epochs": 4000, "batch_size": 14, "optimizer.lr": 0.05, "optimizer.weight_decay": 1e-4}
    distributed = {"steps": 41000, "optimizer.lr": 0.03, "optimizer.weight_decay": 5e-4}
    assert (both | single).items() <= settings("").items() and checked("").shared_batch_norm is None
    assert (both | distributed | {"batch_size": 112, "shared_batch_norm.group_size": "all"}).items() <= settings(
        "", 8
    ).items()
    monkeypatch.setenv("LOCAL_RANK", "0")
    for line in ("--dist True", "--train_mode iter", "--local-rank=0"):
        assert distributed.items() <= settings(line).items() and not translate(line.split(), 1).warnings


@pytest.mark.parametrize(("line", "processes", "changes", "warning"), CASES, ids=[case[0] for case in CASES])
def test_a_flag_changes_its_own_settings(line, processes, changes, warning):
    expected = {key: value for key, value in (settings("", processes) | changes).items() if value is not None}
    assert settings(line, processes) == expected
    warnings = translate(line.split(), processes).warnings
    assert [text[: len(warning or text)] for text in warnings] == ([warning] if warning else [])


@pytest.mark.parametrize(
    ("line", "formula"),
    [
        ("--mode poly", lambda t: 0.05 * (1 - t / 100) ** 0.9),
        ("--mode cos", lambda t: 0.05 * (1 + math.cos(math.pi * t / 100)) / 2),
        ("--mode step --lr-step 3", lambda t: 0.05 * 0.1 ** (t // 10 // 3)),
        ("--mode step --lr-step 1.5 --min-lr 2e-4", lambda t: max(0.05 * 0.1 ** (t // 10 // 1.5), 2e-4)),
    ],
)
def test_the_rate_follows_the_scripts_formula(line, formula):
    config = checked(f"{line} --warmup-iters 0")
    rate = make_schedule(config.schedule, config.optimizer.lr, RunSize(14, 10, 100))
    assert list(map(rate, range(100))) == pytest.approx(list(map(formula, range(100))))


def test_the_run_folder_is_named_or_resumed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert translate(["--exp", "one"], 1).out == str(tmp_path / "runs/autodeeplab_cityscapes_one")
    (tmp_path / "config.yaml").touch()
    assert translate(["--resume", "."], 1).out == str(tmp_path)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--autodeeplab search", "search upstream"),
        ("--dataset kd", "not published"),
        ("--backbone resnet101", "invalid choice"),
        ("--mode step", "needs --lr-step"),
        ("--resume /", "neither a run folder"),
        ("--use-abn 1", "no flag --use-abn"),
    ],
)
def test_what_cannot_be_honoured_is_refused(line, message):
    with pytest.raises(InputError, match=message):
        translate(line.split(), 1)


def test_a_typical_command_line_trains(tmp_path):
    """On synthetic files in Cityscapes' layout."""
    for split, number in [("train", n) for n in range(4)] + [("val", 0)]:
        ids = np.random.default_rng(number).choice([0, 7, 26], (6, 8)).astype(np.uint8).repeat(6, 0).repeat(6, 1)
        for kind, ending, values in (("leftImg8bit", "", ids * 9), ("gtFine", "_labelIds", ids)):
            (folder := tmp_path / kind / split / "town").mkdir(parents=True, exist_ok=True)
            Image.fromarray(values).save(folder / f"{number}_{kind}{ending}.png")
    np.save(tmp_path / "path.npy", np.array([0, 0, 1, 1, 1, 2, 2, 1, 1, 1, 1, 1], np.uint8))
    np.save(tmp_path / "cell.npy", [[1, 6], [0, 3], [4, 3], [3, 3], [8, 1], [7, 3], [13, 2], [12, 3], [19, 3], [18, 3]])
    flags = (
        "--data . --dataset cityscapes --batch_size 2 --crop_size 33 --workers 0 --filter_multiplier 2 --initial-fm 4"
    )
    flags += " --net_arch path.npy --cell_arch cell.npy --train_mode iter --exp try --port 6000 --nproc 2 --set steps=2"
    output = Command(["compat", "autodeeplab", *flags.split()], tmp_path).expect(0, "in batches of 4").output
    run = Run(tmp_path / "runs/autodeeplab_cityscapes_try")
    assert output.count("--port has no effect") == 1 and "iou/road" in run.metrics("val")[-1]
    assert run.metrics("train")[-1]["lr"] == pytest.approx(5e-6 * (0.03 / 5e-6) ** (1 / 1000))
