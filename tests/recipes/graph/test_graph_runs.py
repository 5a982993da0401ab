"""A graph through the real command."""

import json

import pytest
import torch

import harness

BUSY = {
    "dataset.jitter": 0.1,
    "dataset.counted": True,
    "val_dataset": {},
    "networks.generator": {"type": "@centred_mlp"},
    "networks.critic.norm": True,
    "phases.generator.every": 2,
    "phases.generator.losses.gan.after": 3,
    "phases.critic.losses.gan.penalty": 0.1,
    "evaluators.scores": {"type": "@Worst"},
    "val_losses": True,
    "pictures": {"fake": "histogram", "squares": {"type": "@as_picture", "in": "fake"}},
    "pictures_every": 4,
}
SETTINGS = {
    "recipe": "graph",
    "steps": 8,
    "batch_size": 8,
    "micro_batch_size": 3,
    "bitwise": True,
    "workers": 0,
    "optimizer": {"name": "sgd", "lr": 0.1, "momentum": 0.9},
    "ema": {"decay": 0.9},
    "eval": {"every": 4, "monitor": "worst", "mode": "min", "batch_size": 3},
    "log": {"every": 2},
}


@pytest.fixture(scope="module")
def config(toy_gan):
    return {**SETTINGS, "options": toy_gan(BUSY)}


def test_the_same_bits_on_other_process_counts_and_across_a_resume(config, unbroken, new_run):
    run = new_run(config).train("--stop-at", 3, nproc=2, status=75)
    run.train("options.pictures_every=3", nproc=3)  # looking changes nothing
    harness.assert_same_bits(run, unbroken(config))


def test_everything_is_logged_with_no_code(config, unbroken):
    run = unbroken(config)
    first, *_, last = run.metrics("train")
    assert "generator/gan" not in first
    assert last.keys() >= {
        *("generator/pixel", "generator/gan", "generator/grad_norm", "generator/generator/size"),
        *("critic/gan", "critic/gan/real", "critic/grad_norm"),
    }
    assert last["generator/loss"] == pytest.approx(0.5 * last["generator/pixel"] + 0.1 * last["generator/gan"])
    assert last["generator/seen"] == 8
    assert last["data/files"] == 8  # 64 samples were read, from 8 files
    assert last["data/odd"] == pytest.approx(0.5, abs=0.1)
    val = run.metrics("val")[-1]
    assert val.keys() >= {"worst", "loss", "generator/pixel", "critic/gan"} and val["samples"] == 7
    pictures = {path.relative_to(run.out / "images").as_posix() for path in (run.out / "images").glob("*/*.png")}
    assert {name.partition("/")[0] for name in pictures} == {"squares", "train_squares"} and len(pictures) == 4
    histograms = {line["name"] for line in harness.lines(run.out / "histograms.jsonl")}
    assert histograms == {"fake", "train/fake", "train/generator/mean"}
    assert {key.partition(".")[0] for key in run.weights()} == {"generator", "critic", "parts"}


def test_a_fault_in_the_graph_is_reported_with_its_line(tmp_path):
    (tmp_path / "mine.py").write_text((harness.TASKS / "graph_parts.py").read_text())
    (tmp_path / "graph.yaml").write_text(
        "recipe: graph\n"
        "options:\n"
        "  dataset: mine.py:Pairs\n"
        "  networks: {net: mine.py:mlp}\n"
        "  phases:\n"
        "    net:\n"
        "      injectors: {guess: {network: net, in: x}}\n"
        "      losses:\n"
        "        error: {type: pix, in: [gues, y]}\n"
    )
    run = harness.Run(tmp_path / "elsewhere" / "run", tmp_path / "graph.yaml")
    run.out.parent.mkdir()
    run.start().expect_error(2, "graph.yaml, line 9", "nothing has produced 'gues'", "Did you mean 'guess'?")
    assert not run.out.exists()
    run.train("options.phases.net.losses.error.in=[guess, y]", "batch_size=8", "workers=0")
    assert run.metrics("train")[-1].keys() >= {"error", "loss"}


def test_sharding_recomputing_and_loader_workers_change_nothing(config, unbroken, new_run):
    machine = {"sharding": "full", "activation_checkpointing": ["generator", "critic"], "workers": 1, "bitwise": False}
    run = new_run(config, **machine).train(nproc=2)
    for mine, theirs in zip(run.metrics(), unbroken(config).metrics(), strict=True):
        assert mine == pytest.approx(theirs, abs=1e-4)


def test_a_part_is_imported_only_when_it_is_used(toy_gan, tmp_path):
    (tmp_path / "imports.py").write_text(
        "import sys\n"
        "sys.modules.pop('timm', None)\n"  # the harness has imported it
        "from samestep.recipes.graph.recipe import build\n"
        f"build(**{toy_gan()!r})\n"
        "inside = {name.split('.')[4] for name in sys.modules if name.count('.') > 3 and '.graph.' in name and "
        "name.startswith('samestep')}\n"
        "print('loaded:', *sorted(inside | {'timm', 'soundfile'} & sys.modules.keys()), 'and no more')\n"
    )
    harness.Command([], tmp_path, script=tmp_path / "imports.py").expect(0, "loaded: catalog and no more")


def test_eval_repeats_the_log_and_each_network_exports_bare(config, unbroken, tmp_path):
    run = unbroken(config)
    output = harness.Command(["eval", run.out], tmp_path).expect(0).output
    logged = {name: value for name, value in run.metrics("val")[-1].items() if name != "split"}
    assert json.loads(output[output.index("{") :]) == logged
    harness.Command(["export", run.out, "network=critic", "--weights", "ema", "--out", "c.pth"], tmp_path).expect(0)
    averaged = {key.removeprefix("critic."): value for key, value in run.weights("ema").items() if "critic." in key}
    torch.testing.assert_close(torch.load(tmp_path / "c.pth", weights_only=True), averaged, rtol=0, atol=0)
