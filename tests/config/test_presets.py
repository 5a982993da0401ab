"""Every preset is a valid config, and every small one keeps the promises on real data."""

import json
import os
import subprocess
import sys

import jsonschema
import pytest

from harness import ROOT, Command, real_data
from samestep.config.check import check_config
from samestep.config.draft import read_source
from samestep.config.presets import preset_names
from samestep.config.reference import json_schema

SR = ("super-resolution", "options.data={}/T91", "options.val_data={}/Set5/HR")
DATA = {
    "audio-quantizer/small": ("audio", "options.data={}/recordings"),
    "byol/small": ("photos", "options.data={}"),
    "classification/small": ("photos", "options.data={}"),
    "climate/small": (None, "options.data={}"),
    "diffusion/small": ("photos", "options.data={}"),
    "esrgan/small": SR,
    "forecasting/small": ("argoverse1", "options.data={}"),
    "segmentation/small": ("streets", "options.data={}"),
    "super-resolution/small": SR,
}
SCHEMA = jsonschema.Draft202012Validator(json.loads(json_schema()))


@pytest.mark.parametrize("source", [*preset_names(), *map(str, (ROOT / "examples").glob("*.yaml"))])
def test_the_schema_takes_it_as_written_and_as_saved(source):
    draft = read_source(source)
    SCHEMA.validate(draft.values)
    SCHEMA.validate(check_config(draft).resolved().plain())


@pytest.mark.parametrize(
    "config",
    [{"epoch": 1}, {"batch_size": 0}, {"precision": "fp8"}, {"optimizer": {"rate": 1}}, {"eval": {"every": [{}]}}],
)
def test_the_schema_refuses_mistakes(config):
    SCHEMA.check_schema(SCHEMA.schema)
    assert not SCHEMA.is_valid(config)


def test_listing_and_printing(tmp_path):
    listed = Command(["presets"], tmp_path).expect(0).output.splitlines()
    assert [line.split()[0] for line in listed] == preset_names() and all(len(line.split()) > 4 for line in listed)
    (tmp_path / "copy.yaml").write_text(Command(["presets", "esrgan/small"], tmp_path).expect(0).output)
    assert read_source(str(tmp_path / "copy.yaml")).values == read_source("esrgan/small").values
    Command(["presets", "esrgn"], tmp_path).expect_error(2, "Did you mean 'esrgan'?")
    assert {name for name in preset_names() if name.endswith("/small")} == set(DATA)


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize("preset", DATA)
@pytest.mark.parametrize(
    ("command", "verdict"), [("verify", "The promises hold"), ("train --smoke", "has passed")], ids=["verify", "smoke"]
)
def test_it_passes(command, verdict, preset, tmp_path):
    name, *options = DATA[preset]
    folder = real_data(name) if name else tmp_path / "data"
    if name is None:
        Command(["climate", "synthesize", folder], tmp_path).expect(0)
    arguments = [*command.split(), preset, *(option.format(folder) for option in options)]
    print(Command(arguments, tmp_path).expect(0, verdict).output)


def test_showing_a_graph(tmp_path):
    Command(["graph", "show", "esrgan/small"], tmp_path).expect(0, "generator_gan(discriminator)", "psnr_ssim")
    misspelt = Command(["graph", "show", "esrgan/small", "phases.critic.optimizer.lr=1"], tmp_path)
    misspelt.expect_error(2, "phases.critic: the graph has no such phase")


def test_a_printed_config_is_utf8_in_any_locale(tmp_path):
    words = [sys.executable, "-m", "samestep", "compat", "sagemaker", "--train_dir", "Blüten", "--print-config"]
    (tmp_path / "printed.yaml").write_bytes(
        subprocess.check_output(words, env=os.environ | {"PYTHONIOENCODING": "ascii"})
    )
    assert read_source(str(tmp_path / "printed.yaml")).values["options"]["data"].endswith("Blüten")
