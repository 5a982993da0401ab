import json
import shutil

import pytest
import torch

from harness import ROOT, Run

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
