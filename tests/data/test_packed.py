import copy
import json
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import samestep
from harness import Run
from samestep import InputError, Mixture, Packed, RunError, Shards
from tasks.sampled import SETTINGS, fit
from tasks.sharded import by_rows, shards, tokens


def pieces(row):
    """The parts of documents in a row, and its padding, as tokens and labels."""
    starts = np.flatnonzero(row["position_ids"].numpy() == 0)[1:].tolist()
    assert all(own.tolist() == [*range(len(own))] for own in row["position_ids"].tensor_split(starts))
    return list(zip(row["input_ids"].tensor_split(starts), row["labels"].tensor_split(starts), strict=True))


@given(st.lists(st.integers(0, 25), max_size=12), st.integers(2, 9))
def test_rows_hold_every_token_once_and_nothing_is_predicted_across_documents(lengths, length):
    documents = [[1000 * number + place for place in range(1, size + 1)] for number, size in enumerate(lengths)]
    given = [{"input_ids": torch.tensor(ids), "labels": [-token for token in ids]} for ids in documents]
    rows = list(Packed(given, length))
    assert len(rows) == -(-sum(lengths) // length)
    assert [token for row in rows for token in row["input_ids"].tolist() if token] == [t for d in documents for t in d]
    for ids, labels in (piece for row in rows for piece in pieces(row)):
        assert len(set((ids // 1000).tolist())) == 1 and labels[0] == -100
        assert labels[1:].tolist() == [-token or -100 for token in ids[1:].tolist()]


def test_every_format_packs_to_the_same_rows(written):
    wanted = [row["input_ids"].tolist() for row in Packed([tokens(number) for number in range(95)], 16)]
    for documents in (shards(written, "parquet", None), shards(written, "npy", None, eos=0)):
        assert [row["input_ids"].tolist() for row in Packed(documents, 16)] == wanted
        len(packed := Packed(documents, 16))
        assert pickle.loads(pickle.dumps(packed))[3]["input_ids"].tolist() == wanted[3]


def test_no_row_crosses_from_one_block_into_the_next(tmp_path):
    lines = [json.dumps([number + 1] * (number % 5 + 1)) for number in range(4000)]
    (tmp_path / "a.jsonl").write_text("\n".join(lines))
    packed = Packed(Shards(tmp_path / "a.jsonl"), 16)
    blocks = [{(token - 1) // 1000 for token in row["input_ids"].tolist() if token} for row in packed]
    assert blocks == [{block} for block in range(4) for _ in range(188)]
    assert packed.blocks(None).edges.tolist() == [0, 188, 376, 564, 752]


def test_lengths_are_counted_once_and_never_trusted(written, tmp_path):
    calls = []

    def packed(longer=None):
        def transform(row):
            calls.append(row["number"])
            return row["input_ids"] * (1 + (row["number"] == longer))

        return Packed(shards(written, "jsonl", transform, cache_dir=tmp_path), 16)

    len(packed()), calls.clear(), len(packed())
    assert calls == list(range(64))
    with pytest.raises(RunError, match=r"3\.jsonl, line 44, which now has"):
        list(packed(longer=90))
    assert sum((row["input_ids"] == 91).sum() for row in packed(longer=90)) == 2 * (len(tokens(90)) - 1)


def test_a_packed_mixture_keeps_the_shares_of_its_documents(tmp_path):
    mixture = Mixture({"short": [[1] * 2] * 40, "long": [[2] * 8] * 40}, {"short": 0.5, "long": 0.5})
    fit(tmp_path, Packed(mixture, 8), job={"collate": by_rows}, steps=2)
    line = Run(tmp_path).metrics("train")[-1]
    assert (4 * line["data/short/samples"], line["data/long/samples"]) == (16, 16)


def test_a_document_that_cannot_be_read_is_named_or_skipped_with_its_row(tmp_path):
    (path := tmp_path / "a.jsonl").write_text("[1, 2, 3]\n" * 30 + "[1,\n" + "[4, 5]\n" * 30)
    with pytest.raises(InputError, match=r"a\.jsonl, line 31"):
        fit(tmp_path / "stopped", Packed(Shards(path), 8), job={"collate": by_rows})
    fit(tmp_path / "run", Packed(Shards(path), 8), job={"collate": by_rows}, batch_size=19, bad_samples="skip")
    assert [event["file"] for event in Run(tmp_path / "run").events("skipped_sample")] == [f"{path}, line 31"]


@pytest.mark.parametrize(
    ("documents", "length", "message"),
    [
        (["some text"], 8, "Tokenise it"),
        ([{"text": "a"}], 8, "dict with input_ids"),
        ([[[1, 2]]], 8, "one row of whole numbers"),
        ([[1]], 1, "at least 2"),
        (iter([[1]]), 8, "map-style"),
    ],
)
def test_what_is_no_document_is_explained(documents, length, message):
    with pytest.raises(InputError, match=message):
        len(Packed(documents, length))


class Language(samestep.Task):
    def __init__(self, kind="Llama", **arguments):
        import transformers

        super().__init__()
        sizes = {"vocab_size": 100, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
        config = getattr(transformers, f"{kind}Config")(intermediate_size=32, **sizes)
        self.model, self.arguments = transformers.AutoModelForCausalLM.from_config(config).double(), arguments

    def loss(self, batch):
        return self.model(**batch, **self.arguments).loss


DOCUMENTS = [[number + 1 + place for place in range(size)] for number, size in enumerate((5, 9, 2, 12))]
ONE_STEP = SETTINGS | {"steps": 1, "batch_size": 1, "optimizer": {"name": "sgd", "lr": 1, "momentum": 0}}


def test_a_packed_row_in_a_llama_has_the_loss_and_gradient_of_its_documents_apart(tmp_path):
    task = Language()
    plain, predicted = copy.deepcopy(task.model), sum(len(ids) - 1 for ids in DOCUMENTS)
    assert plain.config.use_cache
    samestep.Trainer(samestep.Job(task, Packed(DOCUMENTS, 32)), ONE_STEP, tmp_path).fit()
    loss = sum(plain(ids, labels=ids).loss * (ids.numel() - 1) for ids in (torch.tensor([d]) for d in DOCUMENTS))
    (loss / predicted).backward()
    assert Run(tmp_path).metrics("train")[0]["loss"] == pytest.approx(loss.item() / predicted, rel=1e-6)
    for before, after in zip(plain.parameters(), task.model.parameters(), strict=True):
        torch.testing.assert_close(before - after, before.grad, rtol=0, atol=1e-7)  # its loss is in float32


@pytest.mark.parametrize(
    ("kind", "arguments", "message"),
    [
        ("Llama", {"use_cache": True}, "without use_cache=True"),
        ("Llama", {"attention_mask": torch.ones(1, 32)}, "without an attention_mask"),
        ("Bloom", {}, "This architecture"),
    ],
)
def test_a_model_that_would_attend_across_documents_is_refused(kind, arguments, message, tmp_path):
    with pytest.raises(InputError, match=message):
        samestep.Trainer(samestep.Job(Language(kind, **arguments), Packed(DOCUMENTS, 32)), ONE_STEP, tmp_path).fit()
    assert not Run(tmp_path).metrics()
