"""The work of examples/lora.py on packed rows, as docs/data.md advises for text."""

from pathlib import Path

from peft import LoraConfig, get_peft_model
from torch import Tensor
from torch.utils.data import random_split
from transformers import AutoModelForCausalLM, AutoTokenizer

import samestep

MODEL = "distilbert/distilgpt2"


class NextToken(samestep.Task):
    def __init__(self) -> None:
        super().__init__()
        adapter = LoraConfig(task_type="CAUSAL_LM", r=8, lora_alpha=16, target_modules="all-linear")
        self.model = get_peft_model(AutoModelForCausalLM.from_pretrained(MODEL), adapter)

    def loss(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        return {"loss": self.model(**batch).loss, "weight": (batch["labels"] != -100).sum()}


def build(data: Path, max_tokens: int, row_length: int = 184) -> samestep.Job:
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    texts = sorted(data.read_text("utf-8").split("\n\n"))
    documents = tokenizer(texts, truncation=True, max_length=max_tokens).input_ids
    held_out = min(32, len(documents) // 10)
    parts = random_split(documents, [len(documents) - held_out, held_out])
    train, val = (samestep.Packed(part, row_length) for part in parts)
    return samestep.Job(NextToken(), train=train, val=val, tokenizer=tokenizer)
