"""Fine-tunes a Hugging Face language model on the paragraphs of a text file. Needs `transformers`."""

from pathlib import Path

from torch.utils.data import random_split
from transformers import AutoModelForCausalLM, AutoTokenizer

import samestep


class NextToken(samestep.Task):
    def __init__(self, model: str) -> None:
        super().__init__()
        self.model = AutoModelForCausalLM.from_pretrained(model)

    def loss(self, batch):
        labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
        tokens = (labels[:, 1:] != -100).sum()
        return {"loss": self.model(**batch, labels=labels).loss, "weight": tokens}  # so every token counts alike


def build(data: Path, model: str = "distilbert/distilgpt2", max_tokens: int = 128) -> samestep.Job:
    tokenizer = AutoTokenizer.from_pretrained(model)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    paragraphs = [" ".join(part.split()) for part in data.read_text("utf-8").split("\n\n") if part.strip()]
    train, val = random_split(paragraphs, [0.9, 0.1])

    def collate(texts: list[str]):
        return tokenizer(texts, padding=True, truncation=True, max_length=max_tokens, return_tensors="pt")

    return samestep.Job(NextToken(model), train=train, val=val, collate=collate, unit="tokens")
