import io
import subprocess
import tarfile
from dataclasses import dataclass
from pathlib import Path

import pytest

from harness import ROOT, Command

RELEASES = ["afef389"]


@dataclass
class Release:
    """A released commit, unpacked from the git history."""

    root: Path

    def command(self, arguments, folder):
        return Command([self.root / "src", *arguments], folder, script=Path(__file__).with_name("as_released.py"))


@pytest.fixture(scope="session", params=RELEASES)
def release(request, tmp_path_factory):
    words = ["git", "archive", request.param, "src", "tests/tasks", "examples"]
    done = subprocess.run(words, cwd=ROOT, capture_output=True)
    assert done.returncode == 0, f"This test needs the git history: run `git fetch --unshallow`.\n{done.stderr}"
    root = tmp_path_factory.mktemp("release")
    with tarfile.open(fileobj=io.BytesIO(done.stdout)) as archive:
        archive.extractall(root, filter="data")
    return Release(root)
