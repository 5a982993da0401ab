"""LoRA on a Llama that bitsandbytes holds in four bits."""

import peft
import torch
import transformers

import samestep

TOKENS = torch.randint(100, (8, 6), generator=torch.Generator().manual_seed(0))


class Language(samestep.Task):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def loss(self, batch):
        return self.net(batch, labels=batch).loss

    def predict(self, batch):
        return self.net(batch).logits[:, -1]


def load(folder):
    four_bits = transformers.BitsAndBytesConfig(load_in_4bit=True)
    return transformers.AutoModelForCausalLM.from_pretrained(folder, quantization_config=four_bits)


def build(folder: str):
    net = peft.get_peft_model(load(folder), peft.LoraConfig(task_type="CAUSAL_LM"))
    return samestep.Job(Language(net), list(TOKENS), list(TOKENS))
