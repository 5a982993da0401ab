"""Hugging Face folders, a user's own predictor and exports, and ONNX beyond protobuf's size."""

import json

import onnxruntime
import peft
import pytest
import tokenizers
import torch
import transformers

import samestep
from harness import NOISY, TASKS, Command
from samestep.cli.serving import export
from samestep.runs import export_formats
from samestep.runs.saved_run import SavedRun
from tasks import causal

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gpt2")
    sizes = {"vocab_size": 11, "n_positions": 8, "n_embd": 8, "n_layer": 1, "n_head": 2}
    torch.manual_seed(0)
    transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)).save_pretrained(
        folder
    )
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"no": 0, "yes": 1}, "no"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    return folder


@torch.no_grad()
def logits(model):
    return model.eval()(input_ids=causal.TOKENS).logits


def train(out, base, kind):
    """The trained logits."""
    config = {"recipe": f"{TASKS / 'causal.py'}:build", "options": {"base": str(base), "kind": kind}, "steps": 3}
    config |= {"batch_size": 8, "workers": 0, "device": "cpu", "optimizer": {"lr": 0.05}}
    job = causal.build(base, kind)
    before = logits(job.task.model)
    samestep.Trainer(job, config | {"checkpoint": {"weights": "trainable"}}, out).fit()
    assert (logits(job.task.model) - before).abs().max() > 0.01
    return logits(job.task.model)


def exported(run, out, *words, kind="folder", overwrite=False):
    return export(SavedRun(str(run)), list(words), out, kind, None, None, overwrite)


@pytest.mark.parametrize("kind", ["whole", "prompt", *causal.ADAPTERS])
def test_each_export_gives_the_trained_logits_or_is_refused(tmp_path, base, kind):
    expected, load = train(run := tmp_path / "run", base, kind), transformers.AutoModelForCausalLM.from_pretrained
    if kind.startswith("thawed"):
        with pytest.raises(samestep.InputError, match=r"(?s)would not hold these weights.*merge=true"):
            exported(run, tmp_path / "folder")
        assert not (tmp_path / "folder").exists()
    else:
        folder = exported(run, tmp_path / "folder")
        assert (folder / "adapter_config.json").exists() == (kind != "whole")
        model = load(folder) if kind == "whole" else peft.PeftModel.from_pretrained(load(base), folder)
        torch.testing.assert_close(logits(model), expected, rtol=0, atol=0)
        assert transformers.AutoTokenizer.from_pretrained(folder)("yes").input_ids == [1]
    if kind in ("whole", "prompt"):
        with pytest.raises(samestep.InputError, match="merge: "):
            exported(run, tmp_path / "merged", "merge=true")
    else:
        folder = exported(run, tmp_path / "merged", "merge=true")
        assert not (folder / "adapter_config.json").exists()
        torch.testing.assert_close(logits(load(folder)), expected)
    assert not list(tmp_path.glob(".export-*"))


def test_a_merged_state_dict_and_a_folder_that_is_in_use(tmp_path, base):
    expected, model = train(run := tmp_path / "run", base, "lora"), transformers.GPT2LMHeadModel.from_pretrained(base)
    model.load_state_dict(torch.load(exported(run, tmp_path / "merged.pth", "merge=true", kind="pth")))
    torch.testing.assert_close(logits(model), expected)
    folder = exported(run, None)
    before = {file: file.read_bytes() for file in folder.iterdir()}
    with pytest.raises(samestep.InputError, match="--overwrite"):
        exported(run, None)
    with pytest.raises(samestep.InputError, match=r"holds files of another model.*adapter_config\.json"):
        exported(run, None, "merge=true", overwrite=True)
    assert before == {file: file.read_bytes() for file in folder.iterdir()}


SERVING = """
from samestep.serving import Answer, Exports, Predictor

class Lengths(Predictor):
    def __init__(self, factor):
        self.factor = factor

    def read(self, path):
        return path.read_text()

    def answer(self, samples):
        return [Answer({"length": self.factor * len(text)}) for text in samples]

def predictor(model, factor: int = 1):
    return Lengths(factor)

def exports(model):
    return Exports(model.weights, save_folder=lambda folder: (folder / "keys.txt").write_text(" ".join(model.weights)))
"""


def test_a_recipe_of_ones_own_supplies_a_predictor_and_exports(new_run, tmp_path):
    run = new_run(NOISY, steps=1, serving="mine.py")
    run.start().expect_error(2, "serving", "there is no file")
    (tmp_path / "mine.py").write_text(SERVING)
    (tmp_path / "text.txt").write_text("four")
    run.train()
    Command(["predict", run.out, "text.txt", "factor=3", "--out", "table.json"], tmp_path).expect(0)
    assert json.loads((tmp_path / "table.json").read_text())[0]["length"] == 12
    Command(["predict", run.out, "text.txt", "factr=3"], tmp_path).expect_error(2, "Did you mean 'factor'")
    Command(["export", run.out, "--format", "folder"], tmp_path).expect(0)
    assert set((run.out / "export" / "model" / "keys.txt").read_text().split()) == run.weights().keys()
    (tmp_path / "mine.py").write_text("def predictor(model): pass")
    Command(["predict", run.out, "text.txt"], tmp_path).expect_error(2, "must return a samestep.serving.Predictor")
    Command(["export", run.out, "--format", "folder", "--out", "x"], tmp_path).expect_error(2, "no Hugging Face model")


WIDE = """
import samestep, torch

class Wide(samestep.Task):
    def loss(self, batch):
        return self.net(batch).square().mean()

def build(rows: int):
    task = Wide()
    task.net = torch.nn.Sequential(torch.nn.Embedding(rows, 256).requires_grad_(False), torch.nn.Linear(256, 1))
    return samestep.Job(task, *[torch.arange(4) * (rows // 4)] * 2)
"""


@pytest.mark.slow
@pytest.mark.parametrize("rows", [64, pytest.param(2_150_000, marks=pytest.mark.slow)])
def test_onnx_keeps_weights_that_protobuf_cannot_hold_in_a_second_file(new_run, tmp_path, monkeypatch, rows):
    if rows == 64:
        monkeypatch.setattr(export_formats, "LARGEST_ONNX_BYTES", 1000)
    (tmp_path / "wide.py").write_text(WIDE)
    config = {"recipe": "wide.py:build", "options": {"rows": rows}, "steps": 1, "batch_size": 4, "workers": 0}
    run = new_run(config, checkpoint={"weights": "trainable"}).train()
    file = exported(run.out, tmp_path / "out" / "wide.onnx", kind="onnx")
    assert sorted(path.name for path in file.parent.iterdir()) == ["wide.onnx", "wide.onnx.data"]
    (found,) = onnxruntime.InferenceSession(file).run(None, {"input": (torch.arange(4) * (rows // 4)).numpy()})
    (tmp_path / "out" / "wide.onnx.data").unlink()
    assert (found**2).mean() == pytest.approx(run.summary()["val"]["loss"], rel=1e-4)
