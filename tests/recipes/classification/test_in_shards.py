"""Images in tar and parquet files, as the `webdataset` and `datasets` packages write them."""

import io

import numpy as np
import pytest
import torch
from PIL import Image

import samestep
from file_server import serving
from harness import make_run
from samestep.recipes.classification.recipe import build
from tasks.sharded import write_tar

CLASSES = ["ant", "bee", "cat"]
OPTIONS = {"model": "resnet10t", "pretrained": False, "image_size": 32, "flip": True}


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def picture(seed, kind="PNG"):
    pixels = np.random.default_rng(seed).integers(0, 255, (40, 50, 3), np.uint8)
    Image.fromarray(pixels).save(content := io.BytesIO(), kind)
    return content.getvalue()


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    import datasets
    import webdataset

    folder = tmp_path_factory.mktemp("images")
    features = datasets.Features(image=datasets.Image(), label=datasets.ClassLabel(names=CLASSES))
    for label, name in enumerate(CLASSES):
        (folder / "folders" / name).mkdir(parents=True)
        images = {f"{n}.{'jpg' if n % 2 else 'png'}": picture((label, n), "JPEG" if n % 2 else "PNG") for n in range(6)}
        with webdataset.TarWriter(str(folder / f"{label}.tar")) as writer:
            for file, content in images.items():
                (folder / "folders" / name / file).write_bytes(content)
                writer.write({"__key__": file[0], file[2:]: content, "cls": name.encode()})
        table = {"image": [{"bytes": content, "path": None} for content in images.values()], "label": [label] * 6}
        datasets.Dataset.from_dict(table, features).to_parquet(folder / f"{label}.parquet")
    return folder


@pytest.mark.parametrize("ending", ["tar", "parquet"])
def test_shards_give_the_samples_of_their_folder(ending, data):
    wanted, job = (build(own, own, **OPTIONS) for own in (data / "folders", data / f"*.{ending}"))
    assert job.metadata == wanted.metadata and len(job.val) == 18
    assert all(job.val[n][0].equal(wanted.val[n][0]) and job.val[n][1] == wanted.val[n][1] for n in range(18))


def test_a_share_of_each_class_is_held_out(data):
    job = build(data / "*.parquet", val_share=0.34, balance=True, **OPTIONS)
    train, val = ({own[n].origin[1] for n in range(len(own))} for own in (job.train, job.val))
    assert len(train | val) == 18 and job.val.labels.tolist() == [0, 0, 1, 1, 2, 2] and len(job.sample_weights) == 12


def test_numbers_are_classes_in_their_order_and_a_bad_sample_is_named(tmp_path):
    members = [(f"{n}.{end}", own) for n in (10, 9, 2) for end, own in (("png", picture(n)), ("cls", b"%d\n" % n))]
    path = write_tar(tmp_path / "a.tar", [*members, ("x.png", b"text"), ("x.cls", b"2"), ("y.png", picture(0))])
    job = build(path, path, **OPTIONS)
    assert job.metadata["classes"] == ["2", "9", "10"] and [job.val[n][1] for n in range(3)] == [2, 1, 0]
    for index, message in ((3, "key x: the file is empty, damaged or not an image"), (4, "key y: it has no class")):
        with pytest.raises(samestep.SampleError, match=message):
            job.val[index]


@pytest.mark.parametrize(
    ("train", "options", "message"),
    [
        ("*.tar", {"label_column": "clss"}, "Did you mean 'cls'"),
        ("*.tar", {"group_column": "cls"}, "options.group_column: .* for a table"),
        ("[01].tar", {"val_data": "2.tar"}, "'cat', which training lacks"),
        ("0.tar", {}, "needs two"),
        ("*.tar", {"val_data": "folders"}, "all must be"),
        ("*.tra", {}, "No shard matches"),
    ],
)
def test_mistakes_are_explained(train, options, message, data):
    options = {name: data / value if name == "val_data" else value for name, value in options.items()}
    with pytest.raises(samestep.InputError, match=message):
        build(data / train, **OPTIONS, **options)


@pytest.mark.slow
def test_a_run_from_a_url_on_two_processes_equals_one_from_the_files(data, tmp_path):
    config = {"recipe": "classification", "steps": 3, "batch_size": 4, "micro_batch_size": 2, "bitwise": True}
    local = make_run(tmp_path, "local", config, options={"data": f"{data}/*.tar", **OPTIONS}).train()
    with serving(data) as server:
        remote = make_run(tmp_path, "remote", config, options={"data": f"{server.url}/*.tar", **OPTIONS})
        remote.train("workers=1", nproc=2)
    torch.testing.assert_close(remote.weights(), local.weights(), rtol=0, atol=0)
    assert remote.metrics() == local.metrics() and (remote.out / "review" / "val.json").exists()
