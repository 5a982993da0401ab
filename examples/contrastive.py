"""Fine-tunes a text encoder for search, with the whole batch as each query's negatives. Needs `transformers`."""

import ast
import sysconfig
from pathlib import Path

import torch
from torch.nn.functional import cross_entropy, normalize
from torch.utils.data import random_split
from transformers import AutoModel, AutoTokenizer

import samestep


class Search(samestep.Task):
    def __init__(self, model: str) -> None:
        super().__init__()
        self.model = AutoModel.from_pretrained(model)

    def phases(self):
        return [samestep.Phase("search", self, self.contrast, encode=self.encode)]

    def encode(self, batch):  # one micro-batch
        return self.embed(batch[0]), self.embed(batch[1])

    def embed(self, tokens):
        return normalize((self.model(**tokens).last_hidden_state * tokens["attention_mask"][..., None]).sum(1))

    def contrast(self, encoded):  # the whole batch
        queries, passages = encoded
        scores, own = 20 * queries @ passages.T, torch.arange(len(queries), device=queries.device)
        return {"loss": cross_entropy(scores, own), "accuracy": (scores.argmax(1) == own).float().mean()}


def functions_of_python() -> list[tuple[str, str]]:
    """From the standard library: the first line of a function's docstring, and its code."""
    pairs = {}
    for file in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")):
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.FunctionDef) and (docstring := ast.get_docstring(node)) and node.body[1:]:
                del node.body[0]
                pairs[docstring.splitlines()[0]] = ast.unparse(node)
    return list(pairs.items())


def build(data: Path | None = None, model: str = "sentence-transformers/all-MiniLM-L6-v2", max_tokens: int = 32):
    """Each line of the file `data` has a query, a tab and its passage. Without one, it learns to search code."""
    tokenizer = AutoTokenizer.from_pretrained(model)
    pairs = [line.split("\t", 1) for line in data.read_text("utf-8").splitlines()] if data else functions_of_python()
    train, val = random_split(pairs, [0.8, 0.2])

    def collate(pairs: list[tuple[str, str]]):
        options = {"padding": True, "truncation": True, "max_length": max_tokens, "return_tensors": "pt"}
        return [tokenizer(list(texts), **options) for texts in zip(*pairs, strict=True)]

    return samestep.Job(Search(model), train=train, val=val, collate=collate, tokenizer=tokenizer)
