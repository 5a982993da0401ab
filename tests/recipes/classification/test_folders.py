"""Layouts, labels and the held-out share."""

import logging
import shutil
from collections import Counter
from pathlib import Path

import pytest
from torchvision.datasets import ImageFolder

import samestep
from harness import real_data
from samestep.recipes.classification.folders import find_splits


def make(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).mkdir() if name.endswith("/") else (root / name).touch()
    return root


def splits(data, val_data=None, share=0.1, seed=0):
    return find_splits(data, val_data, share, seed)


def labels(samples):
    return [label for _, label in samples]


def test_the_photos_are_labelled_as_torchvision_labels_them():
    photos = real_data("photos")
    found = splits(photos)
    assert found.classes == ImageFolder(photos / "train").classes
    assert found.train == ImageFolder(photos / "train").samples
    assert found.val == ImageFolder(photos / "val").samples


@pytest.mark.parametrize(("train", "val"), [("train", "val"), ("train", "valid"), ("Training", "Validation")])
def test_validation_labels_come_from_the_training_names(tmp_path, train, val, caplog):
    make(tmp_path, *(f"{train}/{name}/1.jpg" for name in ("a", "b b", "c", ".trash")), f"{val}/c/1.jpg", "test/x/1.jpg")
    found = splits(tmp_path)
    assert (found.classes, labels(found.train), labels(found.val)) == (["a", "b b", "c"], [0, 1, 2], [2])
    assert "no validation images of 'a', 'b b'" in caplog.text


def test_class_names_match_however_their_accents_are_stored(tmp_path):
    make(tmp_path, "train/e\u0301/1.jpg", "train/\xe9/2.jpg", "train/f/1.jpg", "val/e\u0301/1.jpg")
    found = splits(tmp_path)
    assert (found.classes, labels(found.train), labels(found.val)) == (["f", "\xe9"], [0, 1, 1], [1])


@pytest.mark.parametrize("val", ["elsewhere", "data/checks"])
def test_with_val_data_the_data_folder_may_hold_the_classes(tmp_path, val):
    make(tmp_path, "data/bus/1.jpg", "data/train/1.jpg", f"{val}/train/2.jpg")
    found = splits(tmp_path / "data", tmp_path / val)
    assert found.classes == ["bus", "train"]
    assert found.val == [(str(tmp_path / val / "train/2.jpg"), 1)]


def test_val_data_wins_over_a_val_folder(tmp_path):
    make(tmp_path, "train/a/1.jpg", "train/b/1.jpg", "val/a/1.jpg", "test/b/1.jpg")
    assert labels(splits(tmp_path, tmp_path / "test").val) == [1]


def test_val_data_may_be_another_data_sets_own_folder(tmp_path):
    make(tmp_path, "one/a/1.jpg", "one/b/1.jpg", "two/train/a/1.jpg", "two/val/b/1.jpg")
    assert splits(tmp_path / "one", tmp_path / "two").val == [(str(tmp_path / "two/val/b/1.jpg"), 1)]


def test_a_seeded_share_of_each_class_is_held_out(tmp_path, caplog):
    sizes = {"a": 50, "b": 20, "c": 2, "d": 1}
    data = make(tmp_path / "one", *(f"{name}/{n}.jpg" for name, size in sizes.items() for n in range(size)))
    with caplog.at_level(logging.INFO):
        found = splits(data, share=0.2)
    assert "15 of the 73 images are held out" in caplog.text
    assert Counter(labels(found.val)) == {0: 10, 1: 4, 2: 1}
    assert len({*found.train, *found.val}) == len(found.train) + len(found.val) == 73
    assert splits(data, share=0.2, seed=1).val != found.val

    shutil.copytree(data, tmp_path / "two" / "train")
    moved = splits(tmp_path / "two", share=0.2)
    assert [Path(file).parts[-2:] for file, _ in moved.val] == [Path(file).parts[-2:] for file, _ in found.val]


TWO = ["train/a/1.jpg", "train/b/1.jpg"]


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ([], "has no images"),
        (["train/", "val/"], "train has no images"),
        (["train/1.jpg", "val/1.jpg"], "none in a class folder"),
        (["train/a/1.jpg", "train/a/2.jpg"], "only the class 'a'"),
        ([*TWO, "train/c/.DS_Store"], "no images of 'c'"),
        ([*TWO, "val/"], "val has no images"),
        ([*TWO, "val/a/1.jpg", "val/zebra/1.jpg"], "'zebra', which training lacks"),
        ([*TWO, "val/a/1.jpg", "valid/a/1.jpg"], "both 'val' and 'valid'"),
        (["learn/a/1.jpg", "learn/b/1.jpg", "val/a/1.jpg"], "looks like a split"),
        (TWO, "none can be held out"),
    ],
)
def test_a_bad_layout_is_explained(tmp_path, names, message):
    with pytest.raises(samestep.InputError, match=message) as caught:
        splits(make(tmp_path, *names))
    assert str(tmp_path) in str(caught.value)


def test_a_missing_folder_is_named_with_its_key(tmp_path):
    make(tmp_path, *TWO)
    with pytest.raises(samestep.InputError, match=r"options\.data: there is no folder .*nowhere"):
        splits(tmp_path / "nowhere")
    with pytest.raises(samestep.InputError, match=r"options\.val_data: .*1\.jpg is not a folder"):
        splits(tmp_path, tmp_path / TWO[0])
