"""Shards at a URL, and the cache on the disk. `tests/cluster` has them on a real S3 server."""

import itertools
import os
import shutil
import signal
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow.parquet
import pytest

from file_server import serving
from samestep import InputError, Mixture, Packed, RunError, Shards
from samestep.data.order import DataOrder
from samestep.data.sequences import Arrangement
from samestep.data.settings import ShuffleSettings
from samestep.data.shards import store
from samestep.data.shards.disk_cache import DiskCache
from tasks.sampled import fit
from tasks.sharded import by_number, shards, write_tar

pytestmark = pytest.mark.filterwarnings("ignore:code property is deprecated")


@pytest.fixture
def server(written):
    with serving(written) as made:
        yield made


@pytest.fixture
def quick_retries(monkeypatch):
    """Time passes only in the pauses."""
    pauses = []
    monkeypatch.setattr(store, "time", types.SimpleNamespace(sleep=pauses.append, monotonic=lambda: sum(pauses)))
    return pauses


@pytest.mark.parametrize("ending", ["tar", "tar.gz", "parquet", "jsonl", "jsonl.zst"])
def test_a_url_gives_the_steps_of_the_local_files_even_if_the_store_fails(
    ending, server, written, quick_retries, tmp_path
):
    requests = itertools.count()
    server.fails = lambda: next(requests) % 23 in (2, 3, 4, 5)
    settings = {"shuffle": {"block": 12}, "bad_samples": "skip"}
    remote = fit(tmp_path / "remote", Shards(f"{server.url}/{{0..3}}.{ending}", by_number), **settings)
    assert remote.weight.equal(fit(tmp_path / "local", shards(written, ending), **settings).weight) and quick_retries


def test_workers_fetch_each_byte_once_between_them(server, written, tmp_path):
    len(data := shards(server.url, "jsonl"))
    server.sent.clear()
    fit(tmp_path, data, workers=2, batch_size=19, shuffle={"block": 5})
    assert sum(server.sent) == sum(path.stat().st_size for path in written.glob("*.jsonl"))


@pytest.mark.parametrize("ending", ["tar", "parquet", "jsonl.gz", "jsonl.zst"])
def test_a_store_that_stays_down_ends_the_run_and_no_sample_is_skipped(ending, server, quick_retries, tmp_path):
    len(data := Shards(f"{server.url}/0.{ending}", by_number))
    server.fails = lambda: True
    with pytest.raises(RunError, match=r"Cannot read http.*/0\."):
        data.__getitems__([0])
    assert 500 < sum(quick_retries) <= 600
    with pytest.raises(InputError, match="Check the URL"):
        fit(tmp_path, data, bad_samples="skip")


def test_a_missing_file_and_a_server_without_ranges_are_named(server):
    with pytest.raises(InputError, match=r"4\.tar"):
        len(Shards(f"{server.url}/4.tar"))
    server.has_ranges = False
    with pytest.raises(RunError, match=r"0\.parquet gave .* Download it first"):
        len(Shards(f"{server.url}/0.parquet"))


def test_a_remote_file_that_is_replaced_is_noticed(written, tmp_path):
    shutil.copy(written / "0.tar", tmp_path)
    with serving(tmp_path) as server:
        len(data := Shards(f"{server.url}/0.tar"))
        os.utime(tmp_path / "0.tar", (1, 1))
        with pytest.raises(RunError, match="has changed while"):
            data[0]


@pytest.fixture(scope="module")
def larger(tmp_path_factory):
    folder = tmp_path_factory.mktemp("larger")
    for part in range(24):
        write_tar(folder / f"{part}.tar", [(f"{number}.x", b"1") for number in range(20)])
        table = pyarrow.table({"input_ids": np.random.default_rng(part).integers(1, 99, (40, 32)).tolist()})
        pyarrow.parquet.write_table(table, folder / f"{part}.parquet", row_group_size=20)
    return folder


@pytest.mark.parametrize("nested", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_four_hosts_fetch_little_more_than_the_data(nested, larger, tmp_path):
    def build(host):
        tars, tables = (
            shards(server.url, ending, None, cache_dir=tmp_path / str(host)) for ending in ("tar", "parquet")
        )
        return Mixture({"tars": tars, "rows": Packed(tables, 5)}) if nested else tars

    with serving(larger) as server:
        len(build("first"))
        for host in range(4):
            shutil.copytree(tmp_path / "first", tmp_path / str(host), ignore=shutil.ignore_patterns("parts"))
        hosts, lanes, sent = [build(host) for host in range(4)], np.repeat(np.arange(8), 12), []
        for host, data in enumerate(hosts):
            sequence = len(data) and data.sequence(Arrangement(0, ShuffleSettings(), lanes))
            order = DataOrder(len(data), [12] * 8, 0, sequence=sequence, lanes=lanes)
            shutil.rmtree(tmp_path / str(host) / "samestep-shards" / "parts", ignore_errors=True)
            server.sent.clear()
            for step, position in itertools.product(range(order.steps_per_epoch), (2 * host, 2 * host + 1)):
                data.__getitems__(order.micro_batch(step, position))
            sent += server.sent
    whole = sum(path.stat().st_size for path in larger.glob("*" if nested else "*.tar"))
    assert 0.6 * whole < sum(sent) < 1.2 * whole


def used(cache):
    return sum(path.stat().st_size for path in (cache.folder / "parts").iterdir())


def read(cache, name, size=100):
    with os.fdopen(cache.open(name, lambda file: file.write(name.encode() * size)), "rb") as file:
        return os.pread(file.fileno(), 10**6, 0)


def test_the_cache_keeps_to_its_limit_and_to_what_was_used_last(tmp_path):
    cache = DiskCache(tmp_path, 1000)
    for number, name in enumerate("bcdefghijklmnopqrstuvwxyz"):
        assert read(cache, "a") + read(cache, name) == b"a" * 100 + name.encode() * 100 and used(cache) <= 1000
        os.utime(cache.path(name), (number, number))
    assert cache.touch("a") and cache.touch("z") and not cache.touch("b")


def test_readers_get_whole_entries_while_others_evict_them(tmp_path):
    def keep_reading(seed):
        cache = DiskCache(tmp_path, 300)
        return all(
            read(cache, name) == name.encode() * 100 for name in np.random.default_rng(seed).choice([*"abcdef"], 150)
        )

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(keep_reading, range(4)))
    assert used(DiskCache(tmp_path, 0)) <= 300


@pytest.mark.filterwarnings("ignore:.*multi-threaded")
def test_a_kill_while_writing_leaves_no_entry_and_no_lock(tmp_path):
    def die(file):
        os.write(file.fileno(), b"half" * 200)
        os.kill(os.getpid(), signal.SIGKILL)

    cache = DiskCache(tmp_path, 250)
    for name in "ab":
        if not (child := os.fork()):
            cache.open(name, die)
        os.waitpid(child, 0)
    assert [read(cache, name) for name in "acd"] == [b"a" * 100, b"c" * 100, b"d" * 100] and used(cache) <= 250
