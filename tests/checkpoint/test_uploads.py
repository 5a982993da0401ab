"""Uploads are whole or absent, are retried, and never go backwards."""

import contextlib
import functools
import io
import itertools
import threading
import time
import types
import uuid

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFile, MemoryFileSystem

import samestep
from harness import Command, Run, assert_same_bits, wait_until
from samestep.checkpoint import remote, store
from samestep.fileio import remote_files
from small_tasks import DATA, Fit


class Killed(BaseException):
    pass


class Bucket(MemoryFileSystem):
    """An object store, whose every change goes through `serve`."""

    protocol = ("memory", "oss")
    store, pseudo_dirs = {}, [""]

    @staticmethod
    def serve(path, change):
        change()

    def _keep(self, path, content):
        self.store[path] = MemoryFile(self, path, content)

    @contextlib.contextmanager
    def _upload(self, path):
        yield (file := io.BytesIO())
        self.serve(path, functools.partial(self._keep, path, file.getvalue()))

    def open(self, path, mode="rb", **more):
        return self._upload(path) if mode == "wb" else super().open(path, mode, **more)

    def cp_file(self, source, path, **_):
        self.serve(path, lambda: self._keep(path, self.cat_file(source)))

    def rm_file(self, path):
        self.serve(path, lambda: self.store.pop(path, None))


@pytest.fixture
def serve(monkeypatch):
    fsspec.register_implementation("memory", Bucket, clobber=True)
    monkeypatch.setattr(remote, "time", types.SimpleNamespace(monotonic=time.monotonic, sleep=lambda seconds: None))
    yield lambda function: monkeypatch.setattr(Bucket, "serve", staticmethod(function))
    fsspec.register_implementation("memory", MemoryFileSystem, clobber=True)
    Bucket.store.clear()


def send_a_run(url, folder, sent):
    """Three saves, of which the last two are of one step, with the same weights and another state."""
    there, checkpoints = remote.RemoteFolder(url, 5, is_mirror=True), store.CheckpointStore(folder / "checkpoints")
    for number, step in enumerate((1, 2, 2)):
        state = [str(number).encode()]
        parts = {store.MODEL: [bytes(step)], store.STATE: state, store.OPTIMIZERS: state}
        checkpoint = checkpoints.save(step, parts, keep_forever=False)
        checkpoints.prune(1)
        for name in (store.BEST, *[remote.SUMMARY] * (number == 2)):
            (folder / name).write_bytes(bytes(number + 1))
        there.send(folder, checkpoint, 1, is_last=number == 2)
        sent.append(number)


def visible(place):
    system, root = fsspec.url_to_fs(str(place))
    return {name.removeprefix(root): system.cat_file(name) for name in system.find(root) if "/." not in name}


@pytest.mark.parametrize("fault", ["refused", "unanswered", "late", "killed"])
def test_any_one_request_may_fail_or_be_carried_out_after_the_job_s_end(fault, serve, tmp_path):
    def fail_one(target, count, late, path, change):
        if next(count) != target:
            return change()
        late.append(change if fault == "late" else lambda: None)
        if fault == "unanswered":
            change()
        raise Killed if fault == "killed" else TimeoutError

    for target in itertools.count():
        url, folder, late, sent = f"memory://{target}", tmp_path / str(target), [], []
        serve(functools.partial(fail_one, target, itertools.count(), late))
        with contextlib.suppress(Killed):
            send_a_run(url, folder, sent)
        if not late:
            break
        with contextlib.suppress(FileNotFoundError):
            late[0]()
        if fault != "killed" or f"/{remote.SUMMARY}" in visible(url):
            assert visible(url) == visible(folder), f"request {target}"
        if sent:
            fetched = store.CheckpointStore(tmp_path / f"fetched-{target}")
            assert remote.RemoteFolder(url, 5).fetch_checkpoint(fetched), f"request {target}"
            assert int((fetched.newest()[0].folder / store.STATE).read_bytes()) >= sent[-1], f"request {target}"
    assert target > 50


def trainer(out, **more):
    config = {"steps": 6, "batch_size": 4, "workers": 0, "checkpoint": {"every": 2, "keep": 1}} | more
    return samestep.Trainer(samestep.Job(Fit(), DATA, DATA[:4]), config, out)


def test_a_slow_mirror_never_says_finished_before_it_is_whole(serve, tmp_path):
    seen = []

    def hold_the_first_checkpoint(path, change):
        if path.endswith(store.MANIFEST):
            wait_until((tmp_path / remote.SUMMARY).exists)
        change()
        if path.endswith(remote.SUMMARY):
            seen.append(visible("memory://mirror"))

    serve(hold_the_first_checkpoint)
    trainer(tmp_path, checkpoint={"every": 2, "mirror": "memory://mirror"}).fit()
    assert {"/model.safetensors", "/checkpoints/step-00000006/manifest.json"} <= seen[0].keys()


def test_a_save_to_a_url_makes_as_many_requests_however_many_checkpoints_are_kept(serve, tmp_path, monkeypatch):
    there, checkpoints = remote.RemoteFolder("memory://run", 5), store.CheckpointStore(tmp_path / "checkpoints")
    requests, counts = [], []
    serve(lambda path, change: (requests.append(path), change()))
    for name in ("ls", "cat_file"):
        own = getattr(Bucket, name)
        monkeypatch.setattr(Bucket, name, lambda *given, own=own, **more: requests.append(own) or own(*given, **more))
    for step in range(30):
        requests.clear()
        parts = dict.fromkeys(store.PARTS, (b"",))
        there.send(tmp_path, checkpoints.save(step, parts, keep_forever=step % 2 == 0), 1000, is_last=False)
        counts.append(len(requests))
    assert len(set(counts[1:])) == 1


def test_a_refusal_as_gcsfs_words_it_is_not_tried_again(serve):
    tries = []

    def forbid(path, change):
        tries.append(path)
        raise OSError("Forbidden: b/runs/o\nThe caller does not have storage.objects.create access")

    serve(forbid)
    with pytest.raises(samestep.InputError, match=r"(?s)Forbidden.*credentials"):
        trainer("memory://run").fit()
    assert len(tries) == 1 and not remote_files.is_refusal(ConnectionResetError())


@pytest.mark.filterwarnings("ignore::DeprecationWarning:pyftpdlib")
def test_a_run_on_an_ftp_server_which_has_folders_to_make(tmp_path):
    servers = pytest.importorskip("pyftpdlib.servers")
    from pyftpdlib.authorizers import DummyAuthorizer
    from pyftpdlib.handlers import FTPHandler

    (users := DummyAuthorizer()).add_user("user", "dummy", str(tmp_path), perm="elradfmw")
    server = servers.FTPServer(("127.0.0.1", 0), type("Handler", (FTPHandler,), {"authorizer": users}))
    done, url = threading.Event(), f"ftp://user:dummy@127.0.0.1:{server.address[1]}/{(name := uuid.uuid4().hex)}/run"

    def serve_until_done():
        while not done.is_set():
            server.serve_forever(0.05, blocking=False, handle_exit=False)
        server.close_all()

    threading.Thread(target=serve_until_done, daemon=True).start()
    try:
        Command(["doctor", "--out", url], tmp_path).expect(0, "is writable")
        trainer(url).fit(stop_at=3)
        trainer(url).fit()
    finally:
        done.set()
    trainer(tmp_path / "local").fit()
    assert_same_bits(stored := Run(tmp_path / name / "run"), Run(tmp_path / "local"))
    assert [path.name for path in (stored.out / "checkpoints").iterdir()] == ["step-00000006"]
    assert [event["step"] for event in stored.events("start")] == [0, 3]
