"""LoRA on a Hugging Face language model. Needs `transformers` and `peft`."""

from pathlib import Path
from pydoc_data.topics import topics

from peft import LoraConfig, get_peft_model
from torch.utils.data import random_split
from transformers import AutoModelForCausalLM, AutoTokenizer

import samestep


class NextToken(samestep.Task):
    def __init__(self, model: str, rank: int) -> None:
        super().__init__()
        adapter = LoraConfig(task_type="CAUSAL_LM", r=rank, lora_alpha=2 * rank, target_modules="all-linear")
        self.model = get_peft_model(AutoModelForCausalLM.from_pretrained(model), adapter)

    def loss(self, batch):
        labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
        tokens = (labels[:, 1:] != -100).sum()
        return {"loss": self.model(**batch, labels=labels).loss, "weight": tokens}  # so every token counts alike


def build(data: Path | None = None, model: str = "distilbert/distilgpt2", rank: int = 8, max_tokens: int = 48):
    """It learns the paragraphs of the text file `data`; without one, those of Python's own `help()`."""
    tokenizer = AutoTokenizer.from_pretrained(model)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    text = data.read_text("utf-8") if data else "\n\n".join(topics.values())
    paragraphs = sorted({" ".join(part.split()) for part in text.split("\n\n") if len(part.split()) > 3})
    held_out = min(32, len(paragraphs) // 10)
    train, val = random_split(paragraphs, [len(paragraphs) - held_out, held_out])

    def collate(texts: list[str]):
        return tokenizer(texts, padding=True, truncation=True, max_length=max_tokens, return_tensors="pt")

    return samestep.Job(NextToken(model, rank), train=train, val=val, collate=collate, tokenizer=tokenizer)
