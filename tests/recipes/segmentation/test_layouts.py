"""Synthetic files in the formats of the published sets."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors
from PIL import Image

from harness import Run
from samestep import InputError, SampleError


def labels_of(dataset, index=0):
    return dataset.source.read(index)[1]


def stems(dataset):
    return [Path(file).stem for file in dataset.source.files]


@pytest.mark.parametrize(
    ("images", "masks"),
    [("{}", "{}annot"), ("{}", "{}_masks"), ("{}/images", "{}/labels"), ("images/{}", "annotations/{}")],
)
def test_folders_pair_by_stem_and_palettes_are_read_by_index(tmp_path, scenes, tiny_job, images, masks):
    expected = []
    for seed, (image, mask) in enumerate([("a.1.jpg", "a.1.png"), ("a.JPEG", "a.bmp"), ("city/a.png", "city/a.tif")]):
        for split in ("train", "val"):
            files = tmp_path / images.format(split) / image, tmp_path / masks.format(split) / mask
            values = scenes.pair(*files, (0, 1, 2, 7), seed=seed, mode="P")
        expected.append(np.where(values == 7, 255, values))
    (tmp_path / images.format("val") / "._a.jpg").touch()
    job = tiny_job(tmp_path, classes=["x", "y", "z"], ignore_label=7)
    assert len(job.train) == len(job.val) == 3 and job.metadata["classes"] == ["x", "y", "z"]
    assert all(np.array_equal(labels_of(job.val, n), expected[n]) for n in range(3))


@pytest.mark.parametrize(
    ("name", "stored", "ignore", "expected"),
    [
        ("0.png", np.array([True, False]), 255, [1, 0]),
        ("0.png", np.array([2, 65535], np.uint16), 65535, [2, 255]),
        ("0.tif", np.array([-1, 1], np.int32), [-1, 9], [255, 1]),
    ],
)
def test_masks_of_other_depths(folders, scenes, tiny_job, name, stored, ignore, expected):
    (folders / "valannot/0.png").unlink()
    scenes.save(folders / "valannot" / name, np.tile(stored, (40, 24)))
    assert labels_of(tiny_job(folders, ignore_label=ignore).val)[0, :2].tolist() == expected


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        (np.zeros((20, 24), np.uint8), r"the mask is 24×20, but its image .*0.png is 48×40"),
        (np.full((40, 48), 3, np.uint8), "the label 3 is out of range: options.classes gives the labels 0 to 2"),
        (np.full((40, 48), 511, np.uint16), "the label 511 is out of range"),
        (np.full((40, 48, 3), (9, 0, 0), np.uint8), r"colour mask \(RGB\)"),
    ],
)
def test_a_bad_mask_is_named_with_the_cause(folders, scenes, tiny_job, values, cause):
    file = scenes.save(folders / "trainannot/0.png", values)
    with pytest.raises(SampleError, match=cause) as caught:
        tiny_job(folders).train[0]
    assert caught.value.filename == str(file)


@pytest.mark.parametrize("length", [0, 60])
def test_a_damaged_mask_is_named(folders, tiny_job, length):
    file = folders / "valannot/1.png"
    file.write_bytes(file.read_bytes()[:length])
    with pytest.raises(SampleError, match=r"valannot/1.png: .*damaged"):
        tiny_job(folders).val[1]


def test_missing_and_doubled_masks_are_found_at_the_start(folders, tiny_job):
    Image.open(folders / "valannot/2.png").save(folders / "valannot/2.bmp")
    with pytest.raises(InputError, match=r"2.bmp and .*2.png are masks of the same image"):
        tiny_job(folders)
    (folders / "trainannot/1.png").unlink()
    with pytest.raises(InputError, match=r"train/1.png: its mask is missing; expected .*trainannot/1.png"):
        tiny_job(folders)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"classes": None}, "options.classes: this is needed"),
        ({"classes": 1}, "2 to 255 classes"),
        ({"classes": 256}, "2 to 255 classes"),
        ({"classes": ["a", "b", "a"]}, "'a' is there twice"),
        ({"val_split": "test"}, "no images and masks of the split 'test'"),
        ({"train_split": "a", "val_split": "b"}, "no known layout. It holds train, trainannot, val, valannot"),
        ({"train_split": None, "val_split": None}, "nothing to do"),
        ({"scale_range": (2, 1)}, "smaller scale first"),
    ],
)
def test_options_that_do_not_fit_are_refused(folders, tiny_job, options, cause):
    with pytest.raises(InputError, match=cause):
        tiny_job(folders, **options)


def test_a_class_whose_label_is_ignored_is_not_scored(folders, tiny_job):
    job = tiny_job(folders, ignore_label=0)
    assert set(np.unique(labels_of(job.val))) == {1, 2, 255}
    confusion = job.task.evaluate(job.collate([job.val[0], job.val[1]]))["confusion"].value
    confusion[1, 0] += 1
    assert "iou/0" not in job.task.summarize({"confusion": confusion, "loss": 0})


@pytest.fixture
def cityscapes(tmp_path, scenes):
    for split in ("train", "val"):
        scenes.pair(tmp_path / f"leftImg8bit/{split}/ulm/ulm_0_19_leftImg8bit.png", None, size=(8, 34))
        mask = tmp_path / f"gtFine/{split}/ulm/ulm_0_19_gtFine_labelIds.png"
        scenes.save(mask, np.tile(np.arange(34, dtype=np.uint8), (8, 1)))
        scenes.save(mask.with_name("ulm_0_19_gtFine_color.png"), np.zeros((8, 34, 3), np.uint8))
    return tmp_path


def test_cityscapes_brings_its_own_classes(cityscapes, tiny_job):
    job = tiny_job(cityscapes, classes=3, ignore_label=11)

    from torchvision.datasets import Cityscapes

    assert labels_of(job.val)[0].tolist() == [entry.train_id for entry in Cityscapes.classes[:34]]
    assert job.metadata["classes"] == [entry.name for entry in Cityscapes.classes if 0 <= entry.train_id < 255]
    (cityscapes / "gtFine/val/ulm/ulm_0_19_gtFine_labelIds.png").unlink()
    with pytest.raises(InputError, match=r"leftImg8bit.png: its mask is missing; expected .*labelIds.png"):
        tiny_job(cityscapes)


@pytest.fixture
def voc(tmp_path, scenes):
    io = pytest.importorskip("scipy.io")
    root, sbd = tmp_path / "VOCdevkit/VOC2012", tmp_path / "benchmark_RELEASE/dataset"
    (root / "ImageSets/Segmentation").mkdir(parents=True)
    (sbd / "cls").mkdir(parents=True)
    for split, own, extra in (("train", "ab", "bcd"), ("val", "c", "ade")):
        (root / f"ImageSets/Segmentation/{split}.txt").write_text("\r\n".join(own))
        (sbd / f"{split}.txt").write_text("\n".join(extra) + "\n")
        for key in own:
            scenes.pair(root / f"JPEGImages/{key}.jpg", root / f"SegmentationClass/{key}.png", (20, 255), mode="P")
        for key in extra:
            values = scenes.pair(sbd / f"img/{key}.jpg", None, (0, 15))
            io.savemat(sbd / f"cls/{key}.mat", {"GTcls": {"Boundaries": 0, "Segmentation": values}})
    return tmp_path


def test_sbd_joins_voc_without_duplicates_or_validation_images(voc, tiny_job):
    job = tiny_job(voc)
    assert stems(job.train) == list("abde") and stems(job.val) == ["c"]
    assert [np.unique(labels_of(job.train, n)).tolist() for n in (1, 2)] == [[20, 255], [0, 15]]
    assert len(job.metadata["classes"]) == 21 and job.metadata["classes"][15] == "person"
    assert len(tiny_job(voc, sbd=False).train) == len(tiny_job(voc / "VOCdevkit/VOC2012").train) == 2
    assert len(tiny_job(voc / "VOCdevkit", sbd=voc / "benchmark_RELEASE").train) == 4


def test_sbd_leaves_out_whichever_split_is_validated_on(voc, tiny_job):
    (voc / "VOCdevkit/VOC2012/ImageSets/Segmentation/own.txt").write_text("a\n")
    job = tiny_job(voc, train_split="val", val_split="own")
    assert stems(job.train) == list("bcde")


def test_faults_in_voc_and_sbd_are_named(voc, tiny_job, monkeypatch):
    (voc / "benchmark_RELEASE/dataset/cls/d.mat").write_text("not MATLAB's")
    with pytest.raises(SampleError, match=r"d.mat: this is no MATLAB file"):
        tiny_job(voc).train[2]
    with pytest.raises(InputError, match=r"test.txt: cannot read this list"):
        tiny_job(voc, val_split="test")
    with pytest.raises(InputError, match=r"options.sbd: .* has no folders"):
        tiny_job(voc, sbd=voc / "VOCdevkit")
    monkeypatch.setitem(sys.modules, "scipy.io", None)
    with pytest.raises(InputError, match=r"needs scipy.*samestep\[segmentation\]"):
        tiny_job(voc)


def box(left, top, right, bottom):
    return [[left, top, right, top, right, bottom, left, bottom]]


@pytest.fixture
def coco(tmp_path, scenes):
    pytest.importorskip("pycocotools")
    instances = [
        (1, 1, box(0, 0, 30, 30)),  # a person, before
        (1, 3, box(20, 20, 40, 40)),  # a car,
        (1, 10, box(0, 30, 20, 40)),  # a traffic light, which VOC lacks,
        (1, 72, {"size": [40, 48], "counts": [46 * 40, 80]}),  # a crowd of screens
        (1, 5, [[0, 0, 48, 40]]),  # and a polygon of two points
        (2, 1, box(0, 0, 25, 40)),  # exactly 1,000 pixels
    ]
    content = {
        "images": [{"id": n, "file_name": f"{n}.jpg", "height": 40, "width": 48} for n in (3, 2, 1)],
        "annotations": [{"image_id": n, "category_id": c, "segmentation": shape} for n, c, shape in instances],
    }
    (tmp_path / "annotations").mkdir()
    for split in ("train", "val"):
        scenes.pair(tmp_path / f"images/{split}2017/1.jpg", None)
        (tmp_path / f"annotations/instances_{split}2017.json").write_text(json.dumps(content))
    return tmp_path


def test_coco_paints_vocs_classes_and_keeps_images_with_enough_of_them(coco, tiny_job):
    expected = np.zeros((40, 48))
    expected[20:, 20:40], expected[:30, :30], expected[:, 46:] = 7, 15, 20
    for _ in range(2):  # the second time from the cache
        job = tiny_job(coco)
        assert len(job.train) == 1 and np.array_equal(labels_of(job.train), expected)
    assert len(list(coco.glob("cache/samestep/segmentation/*"))) == 2


def test_cocos_cache_may_be_damaged_stale_or_unwritable(coco, tiny_job, monkeypatch):
    tiny_job(coco)
    for file in coco.glob("cache/samestep/segmentation/*"):
        file.write_text("[[")
    assert len(tiny_job(coco).val) == 1
    (coco / "annotations/instances_val2017.json").write_text('{"images": []}')
    with pytest.raises(InputError, match=r"instances_val2017.json: .* the key 'annotations' is missing"):
        tiny_job(coco)
    monkeypatch.setenv("XDG_CACHE_HOME", str(coco / "images/val2017/1.jpg"))
    assert len(tiny_job(coco, val_split=None).train) == 1


@pytest.mark.parametrize(("layout", "count"), [("voc", 21), ("coco", 21), ("cityscapes", 19)])
def test_the_small_preset_needs_only_the_data(layout, count, request, tmp_path):
    folder = request.getfixturevalue(layout)
    run = Run(tmp_path / "run", "segmentation/small").train(f"options.data={folder}", "steps=1", "batch_size=1")
    classes = json.loads(safetensors.safe_open(run.out / "model.safetensors", "pt").metadata()["classes"])
    assert len(classes) == count and "miou" in run.summary()["val"]


@pytest.mark.parametrize(
    ("images", "masks", "named"),
    [
        ("val", "valannot", "."),
        ("night", "night_masks", "night"),
        ("images", "masks", "."),
        ("images/night", "labels/night", "images/night"),
    ],
)
def test_val_data_is_a_data_set_or_one_split(folders, tmp_path, scenes, tiny_job, images, masks, named):
    other = tmp_path / "other"
    values = scenes.pair(other / images / "a.png", other / masks / "a.png", labels=(0, 2), seed=9)
    job = tiny_job(folders, val_data=other / named)
    assert (len(job.train), len(job.val)) == (4, 1) and np.array_equal(labels_of(job.val), values)


def test_val_data_must_have_the_same_classes(folders, cityscapes, tiny_job):
    assert stems(tiny_job(cityscapes, val_data=cityscapes).val) == stems(tiny_job(cityscapes).val)
    with pytest.raises(InputError, match=r"options.val_data: .* Cityscapes, whose 19 classes are not the 3"):
        tiny_job(folders, val_data=cityscapes)
    with pytest.raises(InputError, match=r"options.val_data: .*valannot is in no known layout"):
        tiny_job(folders, val_data=folders / "valannot")


def test_a_class_that_only_the_other_validation_data_ignores_is_not_scored(cityscapes, scenes, tiny_job):
    other = scenes.folders(cityscapes / "other", train=0, val=1, labels=(0, 11))
    job = tiny_job(cityscapes, val_data=other, ignore_label=11)
    confusion = job.task.eval().evaluate(job.collate([job.val[0]]))["confusion"].value
    confusion[0, 11] += 1
    assert "iou/person" not in job.task.summarize({"confusion": confusion, "loss": 0})
