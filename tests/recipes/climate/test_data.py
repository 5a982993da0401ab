"""Reading the files, and the commands that write them."""

import re
import shutil
import sys

import h5py
import numpy as np
import pytest
import torch

import samestep
from harness import Command
from samestep.recipes.climate import data, layout
from samestep.recipes.climate.recipe import build
from samestep.recipes.climate.stats import write_stats
from samestep.recipes.climate.synthetic import make_sample
from samestep.recipes.climate.task import class_ious

FIELDS, LABELS = "climate/data", "climate/labels_0"


def job(root, **options):
    return build(root, width=0.03, middle_blocks=0, **options)


def files(root, split="train"):
    return sorted((root / split).glob("*.h5"))


def read(path, name):
    with h5py.File(path) as file:
        return file[name][()]


def rewrite(path, name, change, **storage):
    with h5py.File(path, "r+") as file:
        values = change(file[name][()])
        del file[name]
        if values is not None:
            file.create_dataset(name, data=values, **storage)


def described_sample(root, path, channels):
    low, high = (read(root / "stats.h5", f"climate/{name}") for name in ("minval", "maxval"))
    fields = ((read(path, FIELDS).astype(np.float32) - low) / (high - low))[..., channels]
    return torch.tensor(fields).permute(2, 0, 1), torch.tensor(read(path, LABELS)).byte()


@pytest.mark.parametrize(
    ("given", "numbers"),
    [(None, list(range(16))), ([7, 0, 3], [7, 0, 3]), (["psl", "TMQ", 15], [7, 0, 15]), (range(15, -1, -1),) * 2],
)
@pytest.mark.parametrize("storage", [{}, {"compression": "gzip", "chunks": (7, 16, 4)}, {"dtype": ">f8"}])
def test_a_batch_holds_the_chosen_channels_scaled_by_their_range(own_set, monkeypatch, given, numbers, storage):
    monkeypatch.setattr(data, "_BLOCK_BYTES", 5 * 48 * 64)  # several blocks, the last one short
    paths = files(own_set, "validation")
    rewrite(paths[3], FIELDS, lambda fields: fields, **storage)
    dataset = job(own_set, channels=given).val
    expected = torch.utils.data.default_collate([described_sample(own_set, paths[i], list(numbers)) for i in (3, 1)])
    for batch in (data.collate(dataset.__getitems__([3, 1])), data.collate([dataset[3], dataset[1]])):
        torch.testing.assert_close(list(batch), expected, rtol=0, atol=0)
        assert batch.fields.is_contiguous(memory_format=torch.channels_last)


def test_forked_workers_read_what_their_parent_reads(tiny_set):
    dataset = job(tiny_set).train
    expected = dataset.__getitems__(range(25))
    batches = list(torch.utils.data.DataLoader(dataset, 4, num_workers=2, collate_fn=data.collate))
    assert torch.equal(torch.cat([batch.fields for batch in batches]), expected.fields)
    assert torch.equal(torch.cat([batch.labels for batch in batches]), expected.labels)


def test_a_constant_channel_is_fed_as_zero(own_set):
    for path in files(own_set):
        rewrite(path, FIELDS, lambda fields: np.where(np.arange(16) == 2, np.float32(7), fields))
    write_stats(own_set)
    fields, _ = job(own_set).train[0]
    assert not fields[2].any() and fields[3].any()


DAMAGE = {
    "no HDF5 file": lambda path: path.write_text("text"),
    "damaged": lambda path: path.write_bytes(path.read_bytes()[:5000]),
    "No such file": lambda path: path.unlink(),
    "no array of numbers called 'climate/labels_0'": lambda path: rewrite(path, LABELS, lambda _: None),
    "has the shape (16, 32, 48)": lambda path: rewrite(path, FIELDS, lambda fields: fields.transpose(2, 0, 1)),
    "it is 16×48": lambda path: rewrite(path, FIELDS, lambda fields: fields[:16]),
    "has the shape (48, 32)": lambda path: rewrite(path, LABELS, lambda labels: labels.T),
    "the label 256": lambda path: rewrite(path, LABELS, lambda labels: np.where(labels, 256, 0)),
    "the label -1": lambda path: rewrite(path, LABELS, lambda labels: labels - 1),
    "the label 0.5": lambda path: rewrite(path, LABELS, lambda labels: labels.clip(0.5)),
    "NaN or infinity": lambda path: rewrite(path, FIELDS, lambda x: np.where(x == x[-1, -1, -1], np.nan, x)),
}


@pytest.mark.parametrize("reason", DAMAGE)
def test_a_bad_sample_is_named_with_its_fault(own_set, reason):
    dataset, path = job(own_set).train, files(own_set)[4]
    DAMAGE[reason](path)
    with pytest.raises(samestep.SampleError, match=re.escape(reason)) as caught:
        dataset[4]
    assert caught.value.filename == str(path)


def test_a_damaged_first_file_can_be_skipped(own_set, tmp_path):
    files(own_set)[0].write_text("text")
    config = {"epochs": 1, "batch_size": 5, "workers": 0, "bad_samples": "skip", "max_bad_share": 0.1}
    summary = samestep.Trainer(job(own_set), config, tmp_path / "run").fit()
    assert (summary["status"], summary["skipped_samples"]) == ("finished", 1)


BAD_SETS = {
    "samestep climate synthesize": lambda root: shutil.rmtree(root),
    "validation holds no .h5 files": lambda root: [path.unlink() for path in files(root, "validation")],
    "Write it with: samestep climate stats": lambda root: (root / "stats.h5").unlink(),
    "16 numbers each": lambda root: rewrite(root / "stats.h5", "climate/minval", lambda low: low[:4]),
    "must be finite": lambda root: rewrite(root / "stats.h5", "climate/maxval", lambda high: high * np.nan),
    "needs multiples of 16": lambda root: [rewrite(path, FIELDS, lambda x: x[:30]) for path in files(root)],
}


@pytest.mark.parametrize("message", BAD_SETS)
def test_a_bad_data_folder_is_refused_before_training(own_set, message):
    BAD_SETS[message](own_set)
    with pytest.raises(samestep.InputError, match=re.escape(message)):
        job(own_set)


@pytest.mark.parametrize("channels", [[], [16], [-1], ["wind"], [0, "TMQ"]])
def test_bad_channels_are_refused(tiny_set, channels):
    with pytest.raises(samestep.InputError, match=r"options\.channels"):
        job(tiny_set, channels=channels)


@pytest.mark.parametrize("module", ["h5py", "mlperf_logging.mllog"])
def test_a_missing_extra_is_named(tiny_set, monkeypatch, module):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(samestep.InputError, match=re.escape("pip install 'samestep[climate]'")):
        job(tiny_set)


def test_the_stats_command_measures_the_training_set_alone(own_set, tiny_set, tmp_path):
    Command(["climate", "stats", own_set], tmp_path).expect_error(2, "--overwrite")
    rewrite(files(own_set, "validation")[0], FIELDS, lambda fields: fields * 100)
    (own_set / "stats.h5").write_text("stale")
    Command(["climate", "stats", "data", "--overwrite", "--workers", 2], tmp_path).expect(0, "25 training samples")
    cells = np.stack([read(path, FIELDS) for path in files(own_set)]).reshape(-1, 16).astype(np.float64)
    expected = {"mean": cells.mean(0), "sqmean": (cells**2).mean(0), "minval": cells.min(0), "maxval": cells.max(0)}
    for name, values in {**expected, "count": 25}.items():
        written = read(own_set / "stats.h5", f"climate/{name}")
        np.testing.assert_allclose(written, values, rtol=1e-10)
        np.testing.assert_array_equal(written, read(tiny_set / "stats.h5", f"climate/{name}"))  # by one process


def test_the_stats_command_names_a_bad_file_and_keeps_the_old_result(own_set, tmp_path):
    path, before = files(own_set)[9], {file: file.read_bytes() for file in own_set.glob("*.*")}
    DAMAGE["NaN or infinity"](path)
    Command(["climate", "stats", own_set, "--overwrite"], tmp_path).expect_error(2, path.name, "NaN")
    assert {file: file.read_bytes() for file in own_set.glob("*.*")} == before


def test_the_synthetic_set_has_the_real_format_and_says_what_it_is(tiny_set, tmp_path):
    arguments = ["climate", "synthesize", "made", "--train", 3, "--validation", 2, "--height", 32]
    Command([*arguments, "--width", 50], tmp_path).expect_error(2, "multiples of 16")
    Command([*arguments, "--width", 48], tmp_path).expect(0, "made-up")
    Command([*arguments, "--width", 48], tmp_path).expect_error(2, "new or empty folder")
    paths = files(tmp_path / "made") + files(tmp_path / "made", "validation")
    for path in paths:
        assert re.fullmatch(r"data-\d{4}-\d\d-\d\d-\d\d-\d\.h5", path.name)
        with h5py.File(path) as file:
            assert (file[FIELDS].shape, file[FIELDS].dtype, file[LABELS].shape) == ((32, 48, 16), "float32", (32, 48))
            assert "Made-up" in file.attrs[layout.SYNTHETIC]
    assert len({read(path, FIELDS).tobytes() for path in paths}) == 5
    np.testing.assert_array_equal(read(paths[2], FIELDS), read(files(tiny_set)[2], FIELDS))


def test_a_guess_that_ignores_the_fields_stays_far_below_the_target():
    labels = torch.tensor(np.stack([make_sample(64, 96, np.random.default_rng(seed))[1] for seed in range(32)]))
    assert labels.unique().tolist() == [0, 1, 2]
    assert max(class_ious(guess, labels).mean() for guess in (labels * 0, labels.roll(1, 0))) < 0.4
