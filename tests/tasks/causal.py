"""A small GPT-2 from a folder, trained whole or through a PEFT adapter."""

import copy
from pathlib import Path

import peft
import torch
from transformers import AutoModelForCausalLM

import samestep

TOKENS = torch.randint(11, (16, 6), generator=torch.Generator().manual_seed(0))
ADAPTERS = {
    "lora": {},
    "lora_on_head": {"target_modules": ["c_attn", "lm_head"]},
    "lora_on_embedding": {"target_modules": ["c_attn", "wte"]},
    "own_head": {"modules_to_save": ["lm_head"]},
    "own_tied_head": {"modules_to_save": ["lm_head", "wte"], "ensure_weight_tying": True},
    "thawed_head": {},
    "thawed_norm": {},
    "biases": {"bias": "all"},
}


class NextToken(samestep.Task):
    def loss(self, batch):
        return self.model(input_ids=batch, labels=batch).loss


def build(base: Path, kind: str = "whole"):
    task = NextToken()
    task.model = model = AutoModelForCausalLM.from_pretrained(base)
    if kind == "prompt":
        task.model = peft.get_peft_model(model, peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
    elif kind != "whole":
        options = {"target_modules": ["c_attn"], "r": 2, "task_type": "CAUSAL_LM"} | copy.deepcopy(ADAPTERS[kind])
        task.model = peft.get_peft_model(model, peft.LoraConfig(**options))
    if kind.startswith("thawed"):
        (model.lm_head if kind == "thawed_head" else model.transformer.ln_f).requires_grad_(True)
    return samestep.Job(task, TOKENS, tokenizer=str(base))
