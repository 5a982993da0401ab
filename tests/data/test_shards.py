"""Reading each format, and what becomes of damaged and changed files."""

import gzip
import json
import os
import pickle
import shutil
import tarfile

import numpy as np
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

import samestep
from harness import Run
from samestep import InputError, RunError, Shards
from samestep.data.shards import parquet, shard
from tasks.sampled import fit
from tasks.sharded import by_number, shards, tokens, write_tar
from thread_world import on_ranks


@pytest.mark.parametrize("ending", ["tar", "tar.gz"])
def test_tar_samples_are_those_of_webdataset(ending, written):
    import webdataset

    theirs = webdataset.WebDataset(sorted(map(str, written.glob(f"*.{ending}"))), shardshuffle=False)
    wanted = [
        {key: value for key, value in each.items() if key not in ("__url__", "__local_path__")} for each in theirs
    ]
    assert list(shards(written, ending, None)) == wanted and len(wanted) == 95


@pytest.mark.parametrize("ending", ["parquet", "jsonl", "jsonl.gz", "jsonl.zst"])
def test_a_table_s_samples_are_its_rows(ending, written):
    assert list(shards(written, ending, None)) == [{"number": n, "input_ids": tokens(n)} for n in range(95)]
    assert shards(written, ending, None, columns=["number"])[-1] == {"number": 94}


@pytest.mark.parametrize(("ending", "dtype"), [("bin", "uint16"), ("npy", None)])
def test_tokens_are_cut_at_each_end_or_to_one_length(ending, dtype, written):
    documents = shards(written, ending, None, dtype=dtype, eos=0)
    assert [sample["input_ids"].tolist() for sample in documents] == [tokens(number) for number in range(95)]
    rows, flat = Shards(written / f"0.{ending}", dtype=dtype, length=16), np.fromfile(written / "0.bin", np.uint16)
    assert np.array_equal([row["input_ids"] for row in rows], flat[: len(flat) // 16 * 16].reshape(-1, 16))


names = st.text("ab é/", min_size=1, max_size=130).map(lambda text: f"x{text}x")


@given(
    st.dictionaries(names, st.tuples(st.binary(max_size=600), st.binary(max_size=3)), min_size=1, max_size=4),
    st.sampled_from([tarfile.PAX_FORMAT, tarfile.GNU_FORMAT]),
)
def test_any_names_and_sizes_come_back(tmp_path_factory, samples, kind):
    members = [(f"{key}.{ending}", own[at]) for key, own in samples.items() for at, ending in enumerate(("A.b", "c"))]
    members.insert(1, ("x/._hidden.c", b"of macOS"))
    path = write_tar(tmp_path_factory.mktemp("tar") / "a.tar", members, format=kind)
    assert list(Shards(path)) == [{"__key__": key, "a.b": a, "c": c} for key, (a, c) in samples.items()]


def test_files_are_named_by_folder_list_or_braces(written, tmp_path):
    for name in ("0.tar", "2.tar"):
        shutil.copy(written / name, tmp_path)
    (tmp_path / "dataset_info.json").write_text("{}")
    for files in (
        tmp_path,
        [tmp_path / "2.tar", tmp_path / "0.tar"],
        f"{written}/{{0..2}}.tar",
        f"{written}/{{2,0}}.tar",
    ):
        assert [int(sample["number"]) for sample in pickle.loads(pickle.dumps(Shards(files)))] == list(range(47))


@pytest.mark.parametrize("ending", ["tar", "parquet", "jsonl.gz"])
def test_an_epoch_has_each_sample_once_and_so_has_validation(ending, written, tmp_path):
    seen = fit(
        tmp_path, shards(written, ending), job={"val": shards(written, ending)}, epochs=2, batch_size=19
    ).samples()
    assert sorted(seen[:95]) == sorted(seen[95:]) == list(range(95)) and seen[:95] != seen[95:]
    assert Run(tmp_path).summary()["val"]["total"] == sum(range(95))


def test_a_selection_is_read_by_blocks_too(written, tmp_path):
    chosen = shards(written, "parquet").select(range(94, 0, -2))
    assert sorted(fit(tmp_path, chosen, batch_size=47).samples()) == list(range(2, 95, 2))
    assert chosen.blocks(None).edges[:4].tolist() == [0, 4, 8, 13]
    with pytest.raises(InputError, match="only 95"):
        len(shards(written, "parquet").select([95]))


def test_a_member_s_name_is_never_a_path(tmp_path):
    (tmp_path / "data").mkdir()
    path = write_tar(tmp_path / "data" / "a.tar", [("../out.txt", b"1"), (f"{tmp_path}/absolute.txt", b"2")])
    (packed := path.with_suffix(".tgz")).write_bytes(gzip.compress(path.read_bytes()))
    assert [sample["txt"] for sample in Shards(packed, cache_dir=tmp_path / "data")] == [b"1", b"2"]
    assert os.listdir(tmp_path) == ["data"]  # noqa: PTH208


def members(count):
    return [(f"{number:03d}.{ending}", str(number).encode()) for number in range(count) for ending in ("number", "x")]


def lines(count):
    return b"".join(b'{"number": %d}\n' % number for number in range(count))


def cut(path, size):
    os.truncate(path, size)
    return path


def holding(path, content):
    path.write_bytes(content)
    return path


def damaged_parquet(path):
    pyarrow.parquet.write_table(pyarrow.table({"number": range(30)}), path, row_group_size=1)
    start = pyarrow.parquet.read_metadata(path).row_group(7).column(0).dictionary_page_offset
    return holding(path, (content := path.read_bytes())[:start] + b"\xff" * 20 + content[start + 20 :])


FAULTS = {
    "a.tar, key 025.*cut short": lambda at: cut(write_tar(at / "a.tar", members(30)), 25 * 2048 + 600),
    "b.tar, key 024.*cut short": lambda at: cut(write_tar(at / "b.tar", members(30)), 25 * 2048),
    "key 000.*lie apart": lambda at: write_tar(at / "a.tar", [*members(30)[1:], members(1)[0]]),
    "key 029.*two members of one name": lambda at: write_tar(at / "a.tar", [*members(30), ("029.x", b"")]),
    "key 000.*no member 'number', only x": lambda at: write_tar(at / "a.tar", members(30)[1:]),
    "a.jsonl, line 33.*not JSON": lambda at: holding(at / "a.jsonl", b"\n" + lines(30) + b" \n{oops\n"),
    "a.jsonl.gz.*cut short": lambda at: holding(at / "a.jsonl.gz", gzip.compress(lines(30))[:-6]),
    "a.parquet, row group 7.*damaged": lambda at: damaged_parquet(at / "a.parquet"),
}


@pytest.mark.parametrize("message", FAULTS)
def test_bad_input_is_named_and_can_be_skipped(message, tmp_path):
    path = FAULTS[message](tmp_path)
    with pytest.raises((InputError, RunError), match=message):
        fit(tmp_path / "stopped", Shards(path, by_number), batch_size=1, micro_batch_size=1)
    task = fit(tmp_path / "run", Shards(path, by_number), batch_size=1, micro_batch_size=1, bad_samples="skip")
    skipped = Run(tmp_path / "run").events("skipped_sample")
    assert len(set(task.samples())) >= 24 and 1 <= len(skipped) <= 2 and path.name in skipped[0]["file"]


@pytest.mark.parametrize("ending", ["tar", "tar.gz", "parquet", "jsonl.gz", "jsonl.zst", "npy"])
def test_a_file_that_is_cut_anywhere_is_refused_before_the_first_step(ending, written, tmp_path):
    content = (written / f"0.{ending}").read_bytes()
    end = len(content.rstrip(b"\0")) if ending == "tar" else len(content)
    for size in range(end - 1, 128, -max(end // 12, 1)):
        data = Shards(holding(tmp_path / f"{size}.{ending}", content[:size]), eos=0 if ending == "npy" else None)
        with pytest.raises(InputError, match=f"{size}.{ending}.*cut short"):
            fit(tmp_path / "run", data, batch_size=1)


def test_without_a_transform_a_sample_must_have_the_usual_members(tmp_path):
    path = write_tar(tmp_path / "a.tar", members(3)[:-1])
    with pytest.raises(samestep.SampleError, match="key 002: it has no member 'x'"):
        Shards(path)[2]
    assert Shards(path, lambda sample: sample.get("x"))[2] is None


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("*.tra", {}, r"No shard matches .*\*\.tra"),
        ("{0..4}.tar", {}, r"No shard matches .*4\.tar"),
        ("1.tar", {}, "training set is empty"),
        ("0.bin", {}, "length=1024, or eos"),
        ("0.bin", {"length": 4}, "dtype='uint16'"),
        ("0.bin", {"length": 4, "dtype": "float32"}, "whole numbers"),
        ("0.tar", {"eos": 0}, "for files of tokens"),
        ("0.parquet", {"columns": ["numbr"]}, "Did you mean 'number'"),
        ("0.parquet", {"columns": "number"}, "a list of names"),
        ("0.tar", {"cache_size": "plenty"}, "such as '50GB'"),
        ("0.tar", {"cache_dir": __file__}, "another cache_dir"),
    ],
)
def test_wrong_arguments_are_explained(name, options, message, written, tmp_path):
    with pytest.raises(InputError, match=message):
        fit(tmp_path, Shards(written / name, **options))


def test_a_changed_file_is_named_on_resuming_and_a_moved_one_is_no_change(tmp_path):
    for folder in ("first", "second"):
        (tmp_path / folder).mkdir()
        holding(tmp_path / folder / "a.jsonl", lines(20))
        status = holding(path := tmp_path / folder / "b.jsonl", lines(20)).stat()
    fit(tmp_path / "run", shards(tmp_path / "first", "jsonl"), stop_at=1)
    fit(tmp_path / "run", data := shards(tmp_path / "second", "jsonl"), stop_at=2)
    holding(path, lines(20).replace(b"17", b"71"))
    with pytest.raises(RunError, match=r"b\.jsonl has changed while"):
        data[30]
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    with pytest.raises(InputError, match=r"training data\.b\.jsonl: 20 samples, checksum"):
        fit(tmp_path / "run", data)


def test_each_file_is_indexed_once_by_one_of_all_processes(written, tmp_path, monkeypatch):
    made, make = [], shard.Shard._make_index
    monkeypatch.setattr(shard.Shard, "_make_index", lambda self: made.append(self._cache) or make(self))

    def prepare(world):
        (data := shards(written, "tar", None, cache_dir=tmp_path / str(world.rank // 2))).prepare(world)
        return json.dumps(data.describe()), data[94]["number"]

    assert len(set(on_ranks(4, prepare, hosts=2))) == 1 and len(made) == len(set(made)) == 4
    assert len(set(on_ranks(6, prepare, hosts=3))) == 1 and len(made) == 4


@pytest.mark.parametrize("room", [1, 10**6])
def test_row_groups_are_held_until_they_are_read_and_the_rest_go_to_the_disk(room, written, tmp_path, monkeypatch):
    monkeypatch.setattr(parquet, "_MOST_HELD_BYTES", room)
    monkeypatch.setattr(parquet, "_held", {})
    data, order = (
        shards(written, "parquet", None, cache_dir=tmp_path),
        np.random.default_rng(0).permutation(95).tolist(),
    )
    assert [data[index]["number"] for index in order] == order and not parquet._held
    assert any(tmp_path.glob("*/parts/*")) == (room == 1)


def test_a_cache_that_is_cleared_or_cut_short_is_made_again(written, tmp_path):
    len(data := shards(written, "parquet", None, cache_dir=tmp_path))
    shutil.rmtree(tmp_path)
    assert data[50]["number"] == 50
    for index in tmp_path.glob("*/indexes/*"):
        os.truncate(index, index.stat().st_size - 5)
    assert shards(written, "parquet", None, cache_dir=tmp_path)[50]["number"] == 50
