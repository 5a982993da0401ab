"""The package as a user gets it: from a wheel or a git URL, with nothing of the checkout in reach."""

import json
import os
import subprocess
import sys
import sysconfig

import pytest

from harness import ROOT, real_data

pytestmark = [pytest.mark.install, pytest.mark.timeout(900)]


@pytest.mark.parametrize(("source", "seed"), [("wheel", 1), ("git", 2)])
def test_it_fine_tunes_on_the_photos(source, seed, tmp_path):
    def run(*arguments):
        environment = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
        return subprocess.run(
            arguments, cwd=tmp_path, env=environment, check=True, stdout=subprocess.PIPE, text=True
        ).stdout

    photos, home = real_data("photos"), tmp_path / "venv"
    package = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        run(sys.executable, "-m", "build", "--outdir", tmp_path, ROOT)
        (package,) = tmp_path.glob("*.whl")
    run(sys.executable, "-m", "venv", home)
    # The dependencies are borrowed, as they are gigabytes. A plain path does not bring the editable install along.
    (next(home.glob("lib/*/site-packages")) / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    run(home / "bin/pip", "install", "--force-reinstall", "--no-deps", package)
    assert run(home / "bin/python", "-c", "import samestep; print(samestep.__file__)").startswith(str(home))
    run(
        home / "bin/samestep",
        "train",
        "classification/small",
        f"options.data={photos}",
        f"seed={seed}",
        "--out",
        "run",
        "--nproc",
        "2",
    )
    scores = json.loads((tmp_path / "run/summary.json").read_text())["val"]
    assert scores["samples"] == 300 and scores["top1"] > 0.84
