"""What examples/lora.yaml stores, beside the Hugging Face Trainer with the same adapter and as many checkpoints.

Sizes do not depend on a run's length, so each takes two short steps. It needs `transformers`, `peft` and `accelerate`,
and downloads distilgpt2.
"""

import runpy
import tempfile
from pathlib import Path

import transformers
from measuring import print_table, quiet

import samestep
from samestep.fileio import yaml_text

EXAMPLES = Path(__file__).parent.parent / "examples"
CONFIG = yaml_text.parse((EXAMPLES / "lora.yaml").read_text(), "lora.yaml")[0]
CHECKPOINTS = CONFIG["steps"] // CONFIG["checkpoint"]["every"]
build = runpy.run_path(str(EXAMPLES / "lora.py"))["build"]


def ours(out: Path, weights: str) -> None:
    short = {"steps": CHECKPOINTS, "batch_size": 1, "micro_batch_size": 1, "workers": 0, "eval": {"every": 1}}
    config = CONFIG | short | {"checkpoint": {"every": 1, "weights": weights}}
    samestep.Trainer(build(max_tokens=4), config, out).fit()
    assert len(list(out.glob("checkpoints/step-*"))) == CHECKPOINTS


def theirs(out: Path) -> None:
    job = build(max_tokens=4)
    settings = transformers.TrainingArguments(
        out, max_steps=CHECKPOINTS, save_steps=1, per_device_train_batch_size=1, report_to=[], use_cpu=True
    )

    def collate(texts: list[str]) -> dict[str, object]:
        return {**(batch := job.collate(texts)), "labels": batch["input_ids"]}

    trainer = transformers.Trainer(job.task.model, settings, collate, job.train, processing_class=job.tokenizer)
    trainer.train()
    trainer.save_model()
    assert len(list(out.glob("checkpoint-*"))) == CHECKPOINTS


def megabytes(folder: Path, but: str = "no file") -> float:
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file() and but not in file.name) / 1e6


if __name__ == "__main__":
    quiet()
    with tempfile.TemporaryDirectory() as scratch:
        theirs(trainer := Path(scratch, "trainer"))
        sizes = {
            "Hugging Face Trainer": megabytes(trainer),
            "The same, less its tokenizer files": megabytes(trainer, "tokenizer"),
        }
        for weights in ("trainable", "all"):
            ours(Path(scratch, weights), weights)
            sizes[f"samestep, `{weights}`"] = megabytes(Path(scratch, weights))
    small = sizes["samestep, `trainable`"]
    rows = [[name, f"{size:,.1f}", f"{small / size:.2f}"] for name, size in sizes.items()]
    print_table([f"{CHECKPOINTS} checkpoints and the final weights", "MB", "`trainable` ÷ this"], rows)
