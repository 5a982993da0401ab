"""Trains a small GPT from scratch on a mixture of two packed corpora. Needs `transformers`.

Each corpus is JSONL or parquet files with a field `text`, local or at a URL. A token is a byte.
"""

from transformers import GPT2Config, GPT2LMHeadModel

import samestep

END = 256


class NextToken(samestep.Task):
    def __init__(self, length: int, width: int, layers: int) -> None:
        super().__init__()
        sizes = {"n_positions": length, "n_embd": width, "n_layer": layers, "n_head": 4}
        self.model = GPT2LMHeadModel(GPT2Config(vocab_size=END + 1, bos_token_id=END, eos_token_id=END, **sizes))

    def loss(self, batch):
        return {"loss": self.model(**batch).loss, "weight": (batch["labels"] != -100).sum()}


def tokenize(row: dict) -> list[int]:
    return [*row["text"].encode(), END]


def build(
    prose: str, code: str, val: str, code_share: float = 0.2, length: int = 256, width: int = 128, layers: int = 4
) -> samestep.Job:
    def packed(files: str) -> samestep.Packed:
        return samestep.Packed(samestep.Shards(files, tokenize, columns=["text"]), length)

    shares = {"prose": 1 - code_share, "code": code_share}
    train = samestep.Mixture({"prose": packed(prose), "code": packed(code)}, weights=shares)
    return samestep.Job(NextToken(length, width, layers), train=train, val=packed(val))
