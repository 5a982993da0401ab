"""Every flag of MLPerf's DeepCAM script."""

import json
import shlex

import pytest

import samestep
from harness import Command, Run
from samestep.compat.deepcam import translate
from samestep.config.changes import differences
from samestep.config.schema import Config
from samestep.optim.schedules import make_schedule
from samestep.recipes.climate.synthetic import write_set
from samestep.units import RunSize


def changes(line):
    """What the flags change on four processes, as the engine reads it."""
    before, now = (translate(shlex.split(text), 4) for text in ("", line))
    plain = (Config(**each.config).plain() | {"out": each.out} for each in (before, now))
    return {key: value for key, _, value in differences(*plain)}


def test_the_defaults_are_the_scripts():
    translation = translate([], 4)
    assert not translation.warnings and translation.config == {
        "recipe": "climate", "options": {"data": "/"}, "seed": 333, "epochs": 30, "batch_size": 4,
        "micro_batch_size": 1, "workers": 1, "schedule": {"name": "constant"}, "log": {"every": "1 epoch"},
        "optimizer": {"name": "adam", "lr": 1e-3, "betas": [0.9, 0.999], "eps": 1e-6, "weight_decay": 1e-6},
        "eval": {"every": "1 epoch", "monitor": "iou", "mode": "max", "target": 0.82, "batch_size": 1},
    }  # fmt: skip


HONOURED = {
    "--batchnorm_group_size 2": {"shared_batch_norm": Config(shared_batch_norm=2).plain()["shared_batch_norm"]},
    "--data_dir_prefix /data/cam/": {"options.data": "/data/cam"},
    "--channels 7 0 2": {"options.channels": [7, 0, 2]},
    "--output_dir /runs": {"out": "/runs"},
    "--output_dir /runs --run_tag one": {"out": "/runs/one", "options.mlperf": {"copy_path": "/runs/logs/one.log"}},
    "--checkpoint /old.cpt": {"init_from": {"path": "/old.cpt", "prefix": "", "into": "", "strict": True}},
    "--adam_eps 1e-8": {"optimizer.eps": 1e-8},
    "--save_frequency 3": {"checkpoint.keep_every": "3 epochs"},
    "--local_batch_size 2": {"batch_size": 8, "micro_batch_size": 2},
    "--gradient_accumulation_frequency 3": {"batch_size": 12},
    "--max_inter_threads 4 --local_batch_size 3": {"workers": 3, "batch_size": 12, "micro_batch_size": 3},
    "--max_epochs 7": {"epochs": 7},
    "--target_iou 0.5": {"eval.target": 0.5},
    "--seed 1": {"seed": 1},
    "--optimizer AdamW": {"optimizer.name": "adamw"},
    "--optimizer LAMB": {"optimizer.name": "lamb"},
    "--start_lr 4e-3": {"optimizer.lr": 0.004},
    "--optimizer_betas 0.8 0.9": {"optimizer.betas": [0.8, 0.9]},
    "--weight_decay=1e-2": {"optimizer.weight_decay": 0.01},
    "--logging_frequency 10": {"log.every": "10 steps"},
    "--logging_frequency 10 --gradient_accumulation_frequency 4": {"log.every": "3 steps", "batch_size": 16},
    "--logging_frequency -1 --save_frequency 0": {},
}


@pytest.mark.parametrize("line", HONOURED)
def test_a_flag_changes_its_settings_and_no_others(line):
    assert changes(line) == HONOURED[line]


MULTISTEP = '--lr_schedule type="multistep",milestones="3 5",decay_rate="0.1"'
RATES = {
    MULTISTEP: [1, 1, 0.1, 0.1, 0.01, 0.01],
    f"--lr_schedule '{MULTISTEP.partition(' ')[2]}'": [1, 1, 0.1, 0.1, 0.01],
    f"{MULTISTEP} --lr_warmup_steps 4": [0.25, 0.5, 0.75, 1, 1, 1, 1, 0.1, 0.1, 0.01],
    f"{MULTISTEP} --lr_warmup_steps 2 --lr_warmup_factor 3": [2, 3, 3, 3, 3, 0.3],
    f"{MULTISTEP} --lr_warmup_factor 3": [1, 1, 0.1],
    "--lr_schedule type=multistep,milestones=,decay_rate=0.1": [1, 1],
    "--lr_schedule type=cosine_annealing,t_max=2": [1, 0.5, 0, 0],
    "--lr_schedule type=cosine_annealing,t_max=2,eta_min=0.2 --lr_warmup_steps 2": [0.5, 1, 0.6, 0.2, 0.2],
    "--lr_warmup_steps 4 --lr_warmup_factor 3": [1, 1, 1, 1, 1],
}


@pytest.mark.parametrize("line", RATES)
def test_each_update_has_the_scripts_rate(line):
    config = Config(**translate(shlex.split(f"--start_lr 1 {line}"), 4).config)
    rate = make_schedule(config.schedule, config.optimizer.lr, RunSize(4, 7, 100))
    assert [rate(step) for step in range(len(RATES[line]))] == pytest.approx(RATES[line])


@pytest.mark.parametrize(
    "line",
    [
        *(f"--wireup_method {method}" for method in ("nccl-openmpi", "nccl-slurm", "nccl-slurm-pmi", "mpi")),
        "--model_prefix segmentation",
        "--wandb_certdir /opt/certs",
        "--resume_logging --resume_logging",
        "--lr_warmup_steps 100",
        "--lr_warmup_factor 2",
    ],
)
def test_a_flag_without_effect_gets_one_warning(line):
    (warning,) = translate(line.split(), 4).warnings
    assert warning.startswith(f"{line.split()[0]} has no effect") and not changes(line)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--wireup_method dummy", "for one process"),
        ("--wireup_method gloo", "invalid choice"),
        ("--batchnorm_group_size 3", "must divide the 4"),
        ("--run_tag one", "needs --output_dir"),
        ("--local_batch_size 0", "1 or more"),
        ("--lr_warmup_factor 0.5", "at least 1"),
        ("--optimizer SGD", "invalid choice"),
        ("--adam_epsilon 1e-8", "no flag --adam_epsilon"),
        ("--lr_schedule type=linear", "cannot be read"),
        ("--lr_schedule type=multistep,milestones=8", "cannot be read"),
        ("--lr_schedule type=cosine_annealing,t_max=soon", "cannot be read"),
        ("--lr_schedule type=cosine_annealing,t_max=9,decay_rate=0.1", "cannot be read"),
    ],
)
def test_what_cannot_be_honoured_is_refused(line, message):
    with pytest.raises(samestep.InputError, match=message):
        translate(line.split(), 4)


@pytest.mark.slow
def test_a_typical_command_line_trains_and_its_weights_start_another(tmp_path):
    write_set(tmp_path / "data", {"train": 8, "validation": 2}, (32, 48))
    line = """compat deepcam --set options.width=0.03 --set options.middle_blocks=1 --data_dir_prefix data
        --output_dir runs --model_prefix segmentation --optimizer LAMB --weight_decay 1e-2 --save_frequency 1
        --max_inter_threads 0 --channels 7 0 --seed 5"""
    first = f"""--run_tag one --wireup_method nccl-openmpi --start_lr 0.004 {MULTISTEP} --lr_warmup_steps 2
        --lr_warmup_factor 2 --logging_frequency 1 --max_epochs 2 --local_batch_size 2 --batchnorm_group_size 2"""
    command = Command([*shlex.split(f"{line} {first}"), "--nproc", 2], tmp_path).expect(0)
    assert command.output.count("--model_prefix has no effect") == 1
    run = Run(tmp_path / "runs" / "one")
    assert [line["lr"] for line in run.metrics("train")] == pytest.approx([0.006, 0.008, 0.008, 0.008])
    assert run.saved_steps() == [2, 4]
    text = (tmp_path / "runs" / "logs" / "one.log").read_text()
    assert text == (run.out / "mlperf" / "run-1.log").read_text()
    log = {record["key"]: record["value"] for record in map(json.loads, text.replace(":::MLLOG ", "").splitlines())}
    stated = {"global_batch_size": 4, "opt_lr": 0.004, "scheduler_lr_warmup_factor": 2, "batchnorm_group_size": 2}
    assert stated.items() <= log.items() and log["scheduler_milestones"] == [3, 5]

    Command(["export", run.out, "--out", "old.pth"], tmp_path).expect(0)
    second = "--run_tag two --wireup_method dummy --checkpoint old.pth --start_lr 0 --max_epochs 1 --local_batch_size 8"
    Command([*shlex.split(f"{line} {second}"), "--nproc", 1], tmp_path).expect(0, "only the weights")
    kept = Run(tmp_path / "runs" / "two").weights()
    assert all(kept[name].equal(value) for name, value in run.weights().items() if name.endswith(("weight", "scale")))
