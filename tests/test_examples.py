import json
import runpy
import shutil
import subprocess
import sys

import pytest
import torch

from harness import ROOT, Command, Run

EXAMPLES = ROOT / "examples"


def test_the_demo_learns_the_digits(tmp_path):
    run = Run(tmp_path / "run", EXAMPLES / "digits.yaml").train("epochs=3", "device=cpu", nproc=2)
    assert run.summary()["val"]["samples"] == 359 and run.summary()["val"]["accuracy"] > 0.95


@pytest.mark.slow
def test_a_hugging_face_model_fine_tunes_with_its_loss_weighted_by_tokens(tmp_path):
    transformers = pytest.importorskip("transformers")
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
        model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").eval()
    except OSError:
        pytest.skip("distilbert/distilgpt2 cannot be downloaded")
    assert len((EXAMPLES / "language_model.py").read_text().splitlines()) < 40
    paragraphs = ["A step is a step" + ", on any cluster" * (number % 4) + "." for number in range(40)]
    (tmp_path / "text.txt").write_text("\n\n".join(paragraphs))
    settings = ("options.data=text.txt", "steps=2", "optimizer.lr=3e-4", "device=cpu", "eval.batch_size=2")
    run = Run(tmp_path / "run", EXAMPLES / "language_model.yaml").train(*settings, nproc=2)

    torch.manual_seed(0)
    held_out = [
        tokenizer(text, return_tensors="pt").input_ids
        for text in torch.utils.data.random_split(paragraphs, [0.9, 0.1])[1]
    ]

    @torch.no_grad()
    def loss_per_token():
        return sum(model(ids, labels=ids).loss.item() * (ids.numel() - 1) for ids in held_out) / sum(
            ids.numel() - 1 for ids in held_out
        )

    before = loss_per_token()
    model.load_state_dict({name.removeprefix("model."): value for name, value in run.weights().items()})
    assert run.summary()["val"]["loss"] == pytest.approx(loss_per_token(), rel=1e-4)
    assert run.summary()["val"]["loss"] < 0.8 * before
    shutil.rmtree(run.out)  # some gigabytes


@pytest.mark.slow
def test_a_small_gpt_learns_from_a_mixture_of_packed_text(tmp_path):
    def write(name, texts):
        (tmp_path / name).write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))

    paragraphs = [part for page in sorted(ROOT.glob("docs/*.md")) for part in page.read_text().split("\n\n")]
    write("prose.jsonl", paragraphs[20:])
    write("val.jsonl", paragraphs[:20])
    write("code.jsonl", [file.read_text() for file in sorted(EXAMPLES.glob("*.py"))])
    settings = [f"options.{name}={name}.jsonl" for name in ("prose", "code", "val")]
    settings += ["steps=40", "options.length=64", "options.width=32", "options.layers=2", "optimizer.lr=1e-2"]
    run = Run(tmp_path / "run", EXAMPLES / "packed_gpt.yaml")
    line = run.train(*settings, "device=cpu", nproc=2, env={"XDG_CACHE_HOME": tmp_path}).metrics("train")[-1]
    assert line["data/prose/samples"] == pytest.approx(4 * line["data/code/samples"], abs=4)
    assert run.summary()["val"]["loss"] < 3.6  # 5.5 by chance


def download(name):
    transformers = pytest.importorskip("transformers")
    try:
        transformers.AutoConfig.from_pretrained(name)
    except OSError:
        pytest.skip(f"{name} cannot be downloaded")
    return transformers


WITHOUT_SAMESTEP = """
import sys
sys.modules["samestep"] = None
import peft, torch, transformers

ids = transformers.AutoTokenizer.from_pretrained("merged")("The class is callable", return_tensors="pt").input_ids
assert transformers.AutoTokenizer.from_pretrained("adapter")("The class is callable").input_ids == ids[0].tolist()
adapted = peft.AutoPeftModelForCausalLM.from_pretrained("adapter")
merged = transformers.AutoModelForCausalLM.from_pretrained("merged")
torch.save([ids, adapted(ids).logits, merged(ids).logits], "logits.pt")
"""


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_lora_stores_only_its_adapter_and_its_exports_give_the_trained_logits(tmp_path):
    download("distilbert/distilgpt2")
    run = Run(tmp_path / "run", EXAMPLES / "lora.yaml")
    short = ("steps=2", "options.max_tokens=8", "schedule=constant", "device=cpu")
    run.train(*short, "--stop-at", 1, nproc=2, status=75).train(*short)
    assert sum(file.stat().st_size for file in run.out.rglob("*")) < 25e6
    Command(["export", run.out, "--format", "folder", "--out", "adapter"], tmp_path).expect(0)
    Command(["export", run.out, "--format", "folder", "--out", "merged", "merge=true"], tmp_path).expect(0)
    subprocess.run([sys.executable, "-c", WITHOUT_SAMESTEP], cwd=tmp_path, check=True)
    shutil.rmtree(tmp_path / "merged")

    ids, adapter, merged = torch.load(tmp_path / "logits.pt")
    task = runpy.run_path(str(EXAMPLES / "lora.py"))["build"]().task.eval()
    before = task.model(ids).logits
    task.load_state_dict(run.weights(), strict=False)
    trained = task.model(ids).logits
    assert (trained - before).abs().max() > 0.1 and torch.equal(adapter, trained)
    torch.testing.assert_close(merged, trained, rtol=0, atol=1e-3)


@pytest.mark.slow
def test_the_contrastive_example_exports_an_encoder_with_the_logged_loss(tmp_path):
    transformers = download("sentence-transformers/all-MiniLM-L6-v2")
    pairs = [(f"ticket {number}", f"desk {number}" + " upstairs" * (number % 3)) for number in range(40)]
    (tmp_path / "pairs.tsv").write_text("".join(f"{query}\t{passage}\n" for query, passage in pairs))
    settings = ("options.data=pairs.tsv", "steps=2", "batch_size=32", "micro_batch_size=12", "device=cpu")
    run = Run(tmp_path / "run", EXAMPLES / "contrastive.yaml").train(*settings, nproc=2)
    Command(["export", run.out, "--format", "folder", "--out", "encoder"], tmp_path).expect(0)
    model = transformers.AutoModel.from_pretrained(tmp_path / "encoder")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "encoder")

    def embed(texts):
        means = [model(**tokenizer(text, return_tensors="pt")).last_hidden_state[0].mean(0) for text in texts]
        return torch.nn.functional.normalize(torch.stack(means))

    torch.manual_seed(0)
    queries, passages = map(embed, zip(*torch.utils.data.random_split(pairs, [0.8, 0.2])[1], strict=True))
    loss = torch.nn.functional.cross_entropy(20 * queries @ passages.T, torch.arange(8)).item()
    first, last = (line["loss"] for line in run.metrics("val"))
    assert last == pytest.approx(loss, rel=1e-3) and last != pytest.approx(first, rel=1e-2)
    shutil.rmtree(run.out)
