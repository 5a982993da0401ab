import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import made_up_scenes as made
import pytest
from made_up_scenes import assert_same_scene, read_scene

import harness
import samestep
from samestep.recipes.forecasting import cache, reader, source


@pytest.fixture
def data(tmp_path):
    made.write_av1_map(tmp_path / "data")
    return made.write_av1(tmp_path / "data", train=1)


def test_a_warm_cache_needs_no_preprocessing_even_for_a_copy_of_the_data(tmp_path, monkeypatch):
    data = harness.real_data("argoverse2")
    cold = read_scene(data, "val", cache_folder=tmp_path / "cache")
    assert_same_scene(cold, read_scene(data, "val"))
    shutil.copytree(data / "val", tmp_path / "copy" / "val", copy_function=shutil.copyfile)
    monkeypatch.delattr(reader, "make_scene")
    assert_same_scene(read_scene(tmp_path / "copy", "val", cache_folder=tmp_path / "cache"), cold)


def test_an_entry_is_renewed_when_a_file_or_a_setting_changes(tmp_path, data):
    def check(**options):
        scene = read_scene(data, cache_folder=tmp_path / "cache", **options)
        assert_same_scene(scene, read_scene(data, **options))
        return scene

    first, file = check(), data / "train" / "1.csv"
    before = file.stat()
    file.write_text(file.read_text().replace("2030.5", "2031.5"))
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))  # the same size and date
    assert check().actor_poses[3, 0] == first.actor_poses[3, 0] + 1
    made.write_av1_map(data, made.AV1_LANES[:1])
    assert len(check().lanes) == 3
    assert len(check(use_map=False).lanes) == 0
    assert check(backwards=True).actor_poses[0, 2] < 0


@pytest.mark.parametrize("spoil", [lambda b: b"", lambda b: b[:-99], lambda b: b[:-999] + b"\7" + b[-998:]])
def test_a_damaged_entry_is_written_again(tmp_path, data, spoil):
    scene = read_scene(data, cache_folder=tmp_path / "cache")
    (entry,) = (tmp_path / "cache").rglob("*.safetensors")
    whole = entry.read_bytes()
    entry.write_bytes(spoil(whole))
    assert_same_scene(read_scene(data, cache_folder=tmp_path / "cache"), scene)
    assert entry.read_bytes() == whole


def test_a_reader_never_sees_half_an_entry_of_racing_writers(tmp_path, data):
    scene, entry = read_scene(data), tmp_path / "cache" / "1.safetensors"

    def write_and_read(_):
        cache.save(entry, b"key", scene)
        return cache.load(entry, b"key")

    with ThreadPoolExecutor(6) as pool:
        assert all(found is not None for found in pool.map(write_and_read, range(200)))
    assert list(entry.parent.iterdir()) == [entry]


def test_a_cache_that_cannot_be_written_stops_only_the_command_that_fills_it(tmp_path, data):
    made.write_file(tmp_path / "cache" / "av1", "a file in the folder's place")
    scenes = source.Source(data, cache_folder=tmp_path / "cache")
    assert_same_scene(scenes.read(scenes.splits["train"], 0), read_scene(data))
    with pytest.raises(samestep.RunError, match="Cannot write to the cache"):
        scenes.read(scenes.splits["train"], 0, must_cache=True)
