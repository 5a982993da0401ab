"""Every flag of the SageMaker example script. tests/launch/test_sagemaker.py has them as hyperparameters."""

import functools
import json
import operator
import shlex

import pytest
from PIL import Image

from harness import Command, Run
from sagemaker_files import lay_out
from samestep import InputError
from samestep.compat.sagemaker import translate
from samestep.config.schema import Config

SCRIPT_FLAGS = """--model_name --lr --batch_size --num_epochs --num_workers --seed --log_interval -p --print-freq
--backend --channels_last --apex --sync_bn --hosts --current_host --num_gpus --train_dir --valid_dir --model_dir
--model_chkpt_dir --output_data_dir"""

# The flags, the processes, what changes from the defaults on that many, and the start of the one warning.
CASES = [
    ("--model_name mnasnet", 1, {"options.model": "mnasnet"}, None),
    ("--lr 0.01", 4, {"optimizer.lr": 0.04}, None),
    ("--batch_size 40", 3, {"batch_size": 120, "micro_batch_size": 40}, None),
    ("--num_epochs 9 --seed 5 --num_workers 0", 1, {"epochs": 9, "seed": 5, "workers": 0}, None),
    ("--log_interval 7", 1, {"log.every": "7 steps"}, None),
    ("--apex True", 4, {"precision": "fp16", "optimizer.lr": 0.001 * 128 * 4 / 256}, "--apex crashed"),
    ("--apex False --sync_bn False", 2, {}, None),
    ("--sync_bn", 2, {"shared_batch_norm.group_size": "all", "shared_batch_norm.match": ["*"]}, None),
    ("--sync_bn True", 2, {"shared_batch_norm.group_size": "all", "shared_batch_norm.match": ["*"]}, None),
    ("--num_gpus 8", 2, {"batch_size": 1024, "optimizer.lr": 0.008}, "--num_gpus gives"),
    ("--num_gpus 0", 1, {}, None),
    ("""--hosts '["algo-1", "algo-2"]' --num_gpus 4""", 8, {}, None),
    ("--hosts a,b --current_host b", 2, {}, "--current_host has no effect"),
    ("--train_dir /a --valid_dir /b", 1, {"options.data": "/a", "options.val_data": "/b"}, None),
    ("--model_dir /m --model_chkpt_dir /c", 1, {"checkpoint.mirror": "/c"}, None),
    ("-p 5 --print-freq 6", 1, {}, "--print-freq has no effect"),
    ("--backend gloo", 1, {}, "--backend has no effect"),
    ("--channels_last True", 1, {}, "--channels_last has no effect"),
    ("--output_data_dir /o", 1, {}, "--output_data_dir has no effect"),
]


def settings(line, processes=1):
    def flat(values, prefix=""):
        parts = (flat(v, f"{prefix}{k}.") if isinstance(v, dict) else {prefix + k: v} for k, v in values.items())
        return functools.reduce(operator.or_, parts, {})

    return flat(Config.model_validate(translate(shlex.split(line), processes).config).plain())


def test_the_cases_name_every_flag():
    assert set(SCRIPT_FLAGS.split()) == {word for line, *_ in CASES for word in line.split() if word[0] == "-"}


@pytest.mark.parametrize("processes", [1, 8])
def test_the_defaults_are_the_scripts(processes):
    expected = {"options.model": "mobilenetv2", "options.pretrained": True, "options.image_size": 224, "seed": 1}
    expected |= {"epochs": 3, "batch_size": 128 * processes, "micro_batch_size": 128, "schedule.name": "constant"}
    expected |= {"optimizer.lr": 0.001 * processes, "optimizer.momentum": 0.9, "optimizer.weight_decay": 0}
    assert expected.items() <= settings("", processes).items()


@pytest.mark.parametrize(("line", "processes", "changes", "warning"), CASES, ids=[case[0] for case in CASES])
def test_a_flag_changes_its_own_settings(line, processes, changes, warning):
    assert settings(line, processes) == settings("", processes) | changes
    warnings = translate(shlex.split(line), processes).warnings
    assert [text[: len(warning or text)] for text in warnings] == ([warning] if warning else [])


def test_folders_are_made_absolute_or_come_from_the_channels(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SM_CHANNEL_VALID", "/channel")
    assert {"options.data": str(tmp_path / "a"), "options.val_data": "/channel"}.items() <= settings(
        "--train_dir a"
    ).items()
    for line in ("--model_dir m", "--model_chkpt_dir m", "--model_dir m --model_chkpt_dir m"):
        assert translate(line.split(), 1).out == str(tmp_path / "m") and "checkpoint.mirror" not in settings(line)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--model_name vgg", "invalid choice: 'vgg'"),
        ("--backend smddp", "invalid choice"),
        ("--apex maybe", "expected true or false"),
        ("--batch_size 0", "1 or more"),
        ("--lr nan", "0 or more"),
        ("--hosts a,b", "the flag starts none"),
        ("--hosts [1]", "--hosts"),
        ("--hosts a --current_host b", "not among"),
        ("optimizer.lr=1", "give --set optimizer.lr=1"),
        ("--num_epoch 3", "Did you mean '--num_epochs'"),
    ],
)
def test_what_cannot_be_honoured_is_refused(line, message):
    with pytest.raises(InputError, match=message):
        translate(line.split(), 1)


def write_images(root):
    for number in range(12):
        (folder := root / ("train" if number < 8 else "valid") / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        Image.effect_noise((40, 36), 10 + 70 * (number % 2)).save(folder / f"{number}.png")


def test_the_flag_for_the_data_is_asked_for(tmp_path):
    Command(["compat", "sagemaker", "--out", "run"], tmp_path).expect_error(2, "--train_dir DIR is missing")


def test_on_sagemaker_the_toolkit_passes_the_hyperparameters_as_flags_too(tmp_path):
    given = {"batch_size": "8", "num_epochs": "1", "options.image_size": "32", "options.pretrained": "false"}
    run = lay_out(tmp_path, given, channels={"train": {}, "valid": {}})
    write_images(tmp_path / "input/data")
    appended = [word for key, value in given.items() for word in (f"--{key}", value)]
    environment = {"SAGEMAKER_BASE_DIR": tmp_path, "SM_USER_ARGS": json.dumps(appended)}
    Command(["compat", "sagemaker", "--lr", 0.002, *appended], tmp_path, environment).expect(0, "valid-acc: ")
    (train,), (val,) = run.metrics("train"), run.metrics("val")
    assert (train["step"], train["lr"], val["samples"]) == (1, 0.002, 4)
    assert (tmp_path / "model/best.safetensors").read_bytes() == (run.out / "best.safetensors").read_bytes()


def test_a_typical_command_line_trains(tmp_path):
    write_images(tmp_path)
    flags = "--model_name mobilenetv2 --lr 0.002 --batch_size 2 --num_epochs 1 --backend gloo --train_dir train"
    flags += " --valid_dir valid --model_dir model --model_chkpt_dir saved --nproc 2"
    flags += " --set options.pretrained=false --set options.image_size=64"
    output = Command(["compat", "sagemaker", *flags.split()], tmp_path).expect(0).output
    run = Run(tmp_path / "model")
    (train,), (val,) = run.metrics("train"), run.metrics("val")
    assert (train["step"], train["lr"], val["samples"]) == (2, 0.004, 4)
    assert output.count("--backend has no effect") == 1
    assert f"train-acc: {train['top1']:.4f}  train-loss: {train['loss']:.4f}  valid-acc: {val['top1']:.4f}" in output
    assert (run.out / "best.safetensors").exists() and Run(tmp_path / "saved").saved_steps() == [2]
