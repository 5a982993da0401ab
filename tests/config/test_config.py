"""Settings as people write them, and the errors for those that are wrong."""

import subprocess
import sys
from pathlib import Path
from typing import Literal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness import GAN, NOISY
from samestep import InputError
from samestep.cli.train import read_command
from samestep.config.check import check_config
from samestep.config.direction import usual_mode
from samestep.config.draft import Draft, read_source
from samestep.config.presets import preset_names
from samestep.config.recipe import check_options
from samestep.config.schema import Config

TEXT = "recipe: task.py:build\nbitwise: False\noptimizer:\n  name: sgd\n  lr: 1e-3\n  momentum: 0.9\nepochs: 3\n"


@pytest.fixture
def read(tmp_path):
    (tmp_path / "task.py").touch()

    def read(content=TEXT, *overrides):
        (tmp_path / "run.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_command(read_source(str(tmp_path / "run.yaml"), overrides))

    return read


@pytest.mark.parametrize(
    "content",
    [
        TEXT.encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        TEXT.replace("\n", "\r\n"),
        TEXT.replace("False", "false"),
        TEXT.replace("False", "no"),
        TEXT.replace(" ", "\xa0"),
        TEXT.replace("1e-3", "'0.001'").replace("sgd", "SGD"),
        "---\n" + TEXT + "schedule:\nema:\n",
    ],
)
def test_forms_that_mean_the_same(content, read, tmp_path):
    config = read(content)
    assert config == read()
    assert (config.bitwise, config.optimizer.lr, config.recipe) == (False, 0.001, f"{tmp_path}/task.py:build")


def test_overrides(read):
    config = read(
        TEXT,
        "steps=1e3",
        "optimizer.name=adamw",
        "optimizer.betas=[0.5, 0.9]",
        "log.every=2 epochs",
        "options.data=a: b #c",
    )
    assert (config.steps, config.epochs, config.optimizer.momentum, config.optimizer.betas) == (
        1000,
        None,
        None,
        (0.5, 0.9),
    )
    assert (str(config.log.every), config.options, config.optimizer.lr) == ("2 epochs", {"data": "a: b #c"}, 0.001)


LAUGHS = "options:\n  a0: &a0 [x, x, x, x, x, x, x, x, x]\n" + "".join(
    f"  a{n}: &a{n} [{f'*a{n - 1}, ' * 9}]\n" for n in range(1, 12)
)
CHAIN = "options:\n  a0: &a0 [x]\n" + "".join(f"  a{n}: &a{n} [*a{n - 1}]\n" for n in range(1, 60))


@pytest.mark.parametrize(
    ("content", "overrides", "message"),
    [
        (TEXT + "bach_size: 4\n", [], r"run.yaml, line 8: bach_size: unknown key. Did you mean 'batch_size'\?"),
        (TEXT.replace("momentum", "momentun"), [], "line 6: optimizer.momentun: .*'momentum'"),
        (TEXT, ["lr=0.1"], "command line: lr: .*'optimizer.lr'"),
        (TEXT, ["phases.g.optimizer.clip=1"], "command line: phases.g.optimizer.clip: .*'clip_norm'"),
        (TEXT.replace("epochs: 3", "epochs: three"), [], "line 7: epochs: .*integer.*'three'"),
        (TEXT.replace("epochs: 3", "epochs: true"), [], "line 7: epochs: expected a number"),
        (TEXT + "steps: 5\n", [], "line 8: steps: .*given twice"),
        (TEXT + "epochs: 5\n", [], "line 8: .*duplicate key"),
        (TEXT.replace("sgd", "adam"), [], "line 6: optimizer.momentum: 'adam' does not use"),
        (TEXT + "schedule: {name: cosine, gamma: 1}\n", [], "line 8: schedule.gamma: 'cosine' does not use"),
        (TEXT + "eval: {every: 5 minutes}\n", [], "line 8: eval.every: .*steps, epochs, samples"),
        (TEXT, ["log.every=0"], "log.every: expected more than zero"),
        (TEXT, ["optimizer.lr=.nan"], "optimizer.lr"),
        (TEXT, ["precision=half"], "'fp32', 'bf16', 'fp16'"),
        (TEXT, ["eval.weights=ema"], "no average"),
        (TEXT, ["log.tensorboard.dir=s3://bucket/board"], "log.tensorboard.dir: .*not the URL"),
        (TEXT, ["batch_size=1000000000000"], "batch_size: .*limit of 100,000,000"),
        (TEXT, ["batch_size=50000000", "micro_batch_size=1"], "micro-batches, and the limit is 1,000,000"),
        (TEXT, ["workers=100000"], "workers: .*limit of 1,024"),
        (TEXT, ["threads=100000"], "threads: .*limit of 2,048"),
        (TEXT, ["epochs"], "Write key=value"),
        (TEXT.replace("  lr", "\tlr"), [], "line 5: .*not tabs"),
        (TEXT.replace("task.py", "gone.py"), [], "line 1: recipe: there is no file"),
        (TEXT + "options: !!python/object/apply:os.getcwd []\n", [], "line 8: not valid YAML"),
        ("epochs: 1\n", [], "recipe: this is needed"),
        ("", [], "is empty"),
        (b"recipe: caf\xe9", [], "line 1: .*UTF-8"),
        pytest.param("#" * 1_000_001, [], "over 1 MB", id="large"),
        pytest.param("options: " + "[" * 5000 + "]" * 5000, [], "more than 50 deep", id="deep"),
        pytest.param(CHAIN, [], "more than 50 deep", id="deep by aliases"),
        pytest.param(LAUGHS, [], "aliases are expanded", id="laughs"),
        ("options: &loop {a: *loop}", [], "inside its own value"),
    ],
)
def test_mistakes_are_placed_and_explained(content, overrides, message, read):
    with pytest.raises(InputError, match=message):
        read(content, *overrides)


WORDS = st.sampled_from([*Config.model_fields, "name", "every", "lr", "groups", "match", "points", "path", "after"])
VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.text(max_size=6)
    | st.sampled_from(["2 epochs", "cosine"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(WORDS, inner, max_size=3),
    max_leaves=6,
)


@given(st.dictionaries(WORDS, VALUES, max_size=2))
def test_any_settings_are_taken_or_explained(values):
    try:
        config = check_config(Draft(values))
    except InputError as error:
        assert str(error).startswith("the config: ")
    else:
        assert Config(**config.resolved().plain()).plain() == config.resolved().plain()


@pytest.mark.parametrize("name", preset_names())
def test_every_preset_is_valid_and_states_its_choices(name):
    config = read_command(read_source(name))
    assert config.micro_batch_size and (
        config.eval.monitor is None or config.eval.mode or usual_mode(config.eval.monitor)
    )


def test_a_switch_is_no_number():
    def build(share: float = 0.5, either: bool | float = False): ...

    assert check_options(build, Draft({"options": {"either": True}}))[0] == {"either": True}
    with pytest.raises(InputError, match=r"options.share: expected a number, not true"):
        check_options(build, Draft({"options": {"share": True}}))


def test_options_are_checked_against_the_signature(tmp_path, monkeypatch):
    def build(
        data: Path, extra: "Path | None" = None, kind: Literal["a", "b"] = "a", json: str = "", flip=False, scale=1
    ): ...

    monkeypatch.chdir(tmp_path)
    draft = Draft({"options": {"extra": "beside"}}, folder=tmp_path / "configs")
    with pytest.raises(InputError, match=r"options.data: this is needed"):
        check_options(build, draft)
    for assignment in ("options.data=2024", "options.json=007", "options.flip=no", "options.scale=0.5"):
        draft.override(assignment)
    arguments, record = check_options(build, draft)
    assert arguments == {
        "data": tmp_path / "2024",
        "extra": tmp_path / "configs/beside",
        "json": "007",
        "flip": False,
        "scale": 0.5,
    }
    assert (record["kind"], record["data"]) == ("a", str(tmp_path / "2024"))
    draft.override("options.knd=b")
    with pytest.raises(InputError, match=r"command line: options.knd: unknown key. Did you mean 'kind'"):
        check_options(build, draft)


@pytest.mark.parametrize(
    ("arguments", "status"), [(["--help"], 0), (["train", "classification/small", "sed=1", "--out", "x"], 2)]
)
def test_pytorch_is_not_imported_for_help_or_a_mistake(arguments, status, tmp_path):
    command = [sys.executable, "-X", "importtime", "-m", "samestep", *arguments]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert result.returncode == status and "samestep.cli.main" in result.stderr and " torch" not in result.stderr
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("config", "overrides", "texts"),
    [
        (NOISY, ["options.widht=3"], ["options.widht", "Did you mean 'width'"]),
        (NOISY, ["batch_size=96"], ["only 95 samples"]),
        (NOISY, ["eval.monitor=acuracy"], ["eval.monitor", "Did you mean 'accuracy'"]),
        (NOISY, ["optimizer.name=adabeleif"], ["Did you mean 'adabelief'"]),
        (NOISY, ["optimizer.groups=[{match: head}]"], ["'head' matches no parameter"]),
        (GAN, ["phases.critik.optimizer.lr=1"], ["Did you mean 'critic'"]),
        (GAN, ["batch_size=9"], ["micro-batch of one sample"]),
    ],
)
def test_what_needs_the_task_is_checked_before_the_first_step(config, overrides, texts, new_run):
    run = new_run(config)
    run.start(*overrides, nproc=2).expect_error(2, *texts)
    assert not (run.out / "metrics.jsonl").exists()


def test_a_micro_batch_of_one_image_and_a_long_warm_up_are_valid(new_run):
    new_run(NOISY, batch_size=9, steps=2).start().expect(0, "inside its warm-up")
