"""Every flag of SIMPL's script, and its settings module."""

import pytest

import harness
import samestep
from harness import Command, Run
from samestep.compat.simpl import translate
from samestep.config.changes import differences
from samestep.config.schema import Config
from samestep.optim.schedules import make_schedule
from samestep.units import RunSize, StepInterval

USUAL = "--features_dir /argo/ --adv_cfg_path config.mine --train_epoches 50"
MODULE = """
import os

class AdvCfg():
    def __init__(self, is_ddp=False):
        self.g_cfg = dict()
        self.g_cfg['g_num_modes'] = 6

    def get_opt_cfg(self):
        "Settings are dicts that are filled key by key."
        cfg = {{}}
        cfg['data_ver'] = 'av2'
        cfg['scheduler'] = {scheduler!r}
        if cfg['scheduler'] == 'cosine':
            cfg['init_lr'] = 6e-4
            cfg['T_max'] = 40
        elif cfg['scheduler'] == 'cosine_warmup':
            cfg['eta_min'] = 1e-4
            cfg['T_max'] = 45
        else:
            cfg['step_size'] = 20
        {more}
        cfg.update(self.g_cfg)
        return cfg
"""


def write_module(folder, more="", scheduler="polyline"):
    (folder / "config").mkdir(exist_ok=True)
    (folder / "config" / "mine.py").write_text(MODULE.format(scheduler=scheduler, more=more))


@pytest.fixture(autouse=True)
def _in_the_scripts_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_module(tmp_path)


def translated(line=""):
    return translate(f"{USUAL} {line}".split(), 4)


def settings(line=""):
    return Config(**translated(line).config).plain()


def changes(now, before):
    return {key: value for key, _, value in differences(before, now)}


def test_the_defaults_are_the_scripts(tmp_path):
    translation = translate(["--features_dir", "/argo", "--adv_cfg_path", "config.simpl_cfg"], 4)
    config = Config(**translation.config)
    assert (config.seed, config.epochs, config.batch_size, config.micro_batch_size) == (42, 10, 64, 16)
    assert (config.eval.batch_size, config.eval.monitor, config.eval.mode) == (16, "brier_fde_k", "min")
    assert (config.optimizer.name, config.optimizer.lr, config.optimizer.weight_decay) == ("adam", 1e-3, 0)
    assert {"data": "/argo", "output": "raw", "mirror": 0, "yaw_loss": False}.items() <= config.options.items()
    assert translation.out == str(tmp_path / "saved_models" / "simpl_cfg")
    assert "published settings" in translation.warnings[0] and "come down at epoch 40" in translation.warnings[1]
    assert settings("--adv_cfg_path config.simpl_av2_cfg") == settings() == settings("--adv_cfg_path config/mine.py")
    assert {"output": "bezier", "yaw_loss": True}.items() <= settings()["options"].items()


HONOURED = {
    "--mode train": {},
    "--train_batch_size 4": {"batch_size": 16, "micro_batch_size": 4},
    "--val_batch_size 4": {"eval.batch_size": 4},
    "--rank_metric minade_1": {"eval.monitor": "minade_1"},
    "--data_aug": {"options.mirror": 0.3},
    "--seed 1": {"seed": 1},
    "--logger_writer": {"log.every": "1 step", "log.tensorboard": {}},
}


@pytest.mark.parametrize("line", HONOURED)
def test_a_flag_changes_its_settings_and_no_others(line):
    assert changes(settings(line), settings()) == HONOURED[line] and not translated(line).warnings


@pytest.mark.parametrize(("epochs", "interval"), [(50, 2), (10, 5), (7, 3), (9, 20)])
def test_the_run_is_evaluated_after_the_scripts_epochs(epochs, interval):
    config = Config(**translated(f"--train_epoches {epochs} --val_interval {interval}").config)
    size, ours = RunSize(64, 1, config.epochs), []
    for done in range(1, config.epochs + 1):
        latest = [rule for rule in config.eval.every if rule.after.steps(size) <= done][-1]
        ours.append(StepInterval(latest.every, size).ends_at(done))
    assert ours == [(epoch + 1) % interval == 0 or epoch > epochs // 2 for epoch in range(epochs)]


@pytest.mark.parametrize("line", ["--use_cuda", "--no_pbar", "--model_path old.tar --mode train"])
def test_a_flag_without_effect_gets_one_warning(line):
    (warning,) = translated(line).warnings
    assert warning.startswith(f"{line.split()[0]} has no effect") and settings(line) == settings()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--mode val", "samestep eval"),
        ("--mode test", "samestep predict"),
        ("--resume", "needs --model_path"),
        ("--rank_metric minfde_6", "invalid choice"),
        ("--val_interval 0", "1 or more"),
        ("--train_epochs 5", "Did you mean '--train_epoches'"),
        ("--adv_cfg_path config.other", "there is no file"),
        ("--features_dir pickles", "the script's pickles"),
        ("--features_dir av1", "is for Argoverse 2, but"),
    ],
)
def test_what_cannot_be_honoured_is_refused(tmp_path, line, message):
    for name in ("pickles/train/1.pkl", "av1/train/data/1.csv"):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).touch()
    with pytest.raises(samestep.InputError, match=message):
        translated(line)


@pytest.mark.parametrize(
    ("key", "value", "expected"),
    [
        ("param_out", "none", {"options.output": "raw"}),
        ("n_scene_layer", 2, {"options.fusion_layers": 2}),
        ("dropout", 0, {"options.dropout": 0}),
        ("yaw_loss", False, {"options.yaw_loss": False}),
        ("opt", "adamw", {"optimizer.name": "adamw"}),
        ("weight_decay", 0.1, {"optimizer.weight_decay": 0.1}),
        ("lr_scale_func", "linear", {"optimizer.lr": 4e-3}),
        ("lr_scale_func", "sqrt", {"optimizer.lr": 2e-3}),
        ("cls_coef", 0.1, {}),
    ],
)
def test_the_modules_settings_are_honoured(tmp_path, key, value, expected):
    before = settings()
    write_module(tmp_path, f"cfg[{key!r}] = {value!r}")
    assert changes(settings(), before) == expected


@pytest.mark.parametrize(
    ("scheduler", "by_epoch"),
    [
        ("polyline", {0: 2e-4, 1: 5.6e-4, 5: 2e-3, 35: 2e-3, 39: 5.6e-4, 49: 2e-4}),
        ("cosine", {0: 12e-4, 20: 6.1e-4, 40: 2e-5, 49: 2e-5}),
        ("cosine_warmup", {0: 1e-4, 1: 4.8e-4, 5: 2e-3, 25: 1.05e-3, 49: 1e-4}),
        ("step", {19: 2e-3, 20: 2e-4, 39: 2e-4, 40: 2e-5}),
        ("none", {0: 2e-3, 49: 2e-3}),
    ],
)
def test_each_epoch_begins_at_the_scripts_scaled_rate(tmp_path, scheduler, by_epoch):
    write_module(tmp_path, "cfg['lr_scale_func'] = 'sqrt'", scheduler)
    config = Config(**translated().config)
    rate = make_schedule(config.schedule, config.optimizer.lr, RunSize(64, 3000, 150_000))
    assert {epoch: rate(3000 * epoch) for epoch in by_epoch} == pytest.approx(by_epoch, rel=2e-3)


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ("open('ran', 'w')", "line 22: samestep reads this file without running it"),
        ("cfg['init_lr'] = float(open('ran', 'w'))", "line 22"),
        ("cfg['d_embed'] = 256", "samestep's SIMPL has 128"),
        ("cfg['dropuot'] = 0", "Did you mean 'dropout'"),
        ("cfg['opt'] = 'lamb'", "one of sgd, adam, adamw"),
        ("cfg['values'] = [1, 'two']", "of the same kind"),
        ("cfg['values'] = [1]", "one value for each milestone"),
        ("cfg[", "Cannot read"),
    ],
)
def test_a_module_that_asks_for_more_is_refused_and_never_run(tmp_path, more, message):
    write_module(tmp_path, more)
    with pytest.raises(samestep.InputError, match=message):
        translated()
    assert not (tmp_path / "ran").exists()


@pytest.mark.slow
def test_a_typical_command_line_trains_and_its_weights_start_another(tmp_path):
    small = ["--set", "options.width=16", "--set", "options.max_tokens=12", "--set", "options.pictures=0"]
    line = ["compat", "simpl", *small, "--set", "workers=0", "--features_dir", f"{harness.real_data('argoverse2')}/"]
    line += ["--adv_cfg_path", "config.mine", "--train_batch_size", 2]
    first = "--val_batch_size 4 --val_interval 2 --train_epoches 4 --data_aug --use_cuda --logger_writer --nproc 2"
    assert Command([*line, *first.split()], tmp_path).expect(0).output.count("--use_cuda has no effect") == 1
    run = Run(tmp_path / "saved_models" / "mine")
    assert [line["lr"] for line in run.metrics("train")] == pytest.approx([1e-4, 2.8e-4, 4.6e-4, 6.4e-4])
    assert [line["step"] for line in run.metrics("val")] == [2, 4]

    Command(["export", run.out, "--out", "old.pth"], tmp_path).expect(0)
    second = "--resume --model_path old.pth --train_epoches 1 --set optimizer.lr=0 --out second --nproc 1"
    Command([*line, *second.split()], tmp_path).expect(0, "only the weights")
    kept = Run(tmp_path / "second").weights()
    assert all(kept[name].equal(value) for name, value in run.weights().items())
