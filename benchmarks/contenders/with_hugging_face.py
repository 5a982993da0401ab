"""The work of examples/lora.py in the Hugging Face Trainer: with_hugging_face.py FORM TEXT_FILE MAX_TOKENS OUT

FORM is `defaults` or `flattened`. Of the two ways that its docs advise to spare padding, flattening is faster than
grouping by length. Its optimiser is fused anyway.
"""

import sys
from pathlib import Path

import torch
import transformers
from peft import LoraConfig, get_peft_model
from torch.utils.data import random_split

MODEL = "distilbert/distilgpt2"


def train(form: str, file: Path, max_tokens: int, out: Path) -> None:
    torch.manual_seed(0)  # for the same held-out texts
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    tokenizer.pad_token = tokenizer.eos_token
    texts = sorted(file.read_text("utf-8").split("\n\n"))
    samples = [dict(tokenizer(text, truncation=True, max_length=max_tokens)) for text in texts]
    held_out = min(32, len(samples) // 10)
    train_set, val_set = map(list, random_split(samples, [len(samples) - held_out, held_out]))
    adapter = LoraConfig(task_type="CAUSAL_LM", r=8, lora_alpha=16, target_modules="all-linear")
    model = get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(MODEL, use_cache=False), adapter)
    settings = transformers.TrainingArguments(
        out,
        num_train_epochs=1,
        per_device_train_batch_size=8,
        dataloader_drop_last=True,
        learning_rate=1e-3,
        lr_scheduler_type="cosine",
        warmup_steps=0.1,
        eval_strategy="epoch",
        report_to=[],
    )
    if form == "flattened":
        collate = transformers.DataCollatorWithFlattening()
    else:
        collate = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
    transformers.Trainer(model, settings, collate, train_set, val_set, processing_class=tokenizer).train()


if __name__ == "__main__":
    train(sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]), Path(sys.argv[4]))
