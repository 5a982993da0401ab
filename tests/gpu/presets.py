"""The presets on made-up data, at toy sizes or with their real networks."""

import wave

import numpy as np
from PIL import Image

from recipes.forecasting.made_up_scenes import write_av1, write_av1_map
from samestep.cli.job import call_recipe
from samestep.cli.train import read_command
from samestep.config import presets
from samestep.config.draft import Draft
from samestep.fileio import yaml_text
from samestep.recipes.climate.synthetic import write_set


def network(name, *keys):
    return [f"networks.{name}.{key}" for key in keys]


RRDB = network("generator", "width=4", "growth=2", "blocks=1")
DEEPLAB = ["classes=3", "size=2", "network_path=[0,1,0]", "stem_width=4", "aspp_width=4", "skip_width=4"]
DEEPLAB += ["decoder_width=4", "crop_size=17"]
RESNET = ["model=timm/test_resnet", "pretrained=false", "image_size=32", "eval_size=32"]
SHORT_CLIPS = ["dataset.crop=2048", "dataset.val_share=0.2", "vars.bands=8"]
# The data and the options of each.
PRESETS = {
    "classification": ("photos", *RESNET, "mixup=1", "cutmix=1"),
    "classification/small": ("numbers.csv", *RESNET, "target=number"),
    "segmentation/pretrained": (
        *("streets", "classes=3", "backbone=timm/test_resnet", "pretrained=false", "decoder_width=4", "crop_size=32"),
    ),
    "segmentation": ("streets", *DEEPLAB),
    "segmentation/official": ("streets", *DEEPLAB, "class_balance=0.4", "dice_weight=0.5"),
    "climate": ("climate", "width=0.03", "middle_blocks=1", "mlperf.division=open"),
    "forecasting": ("scenes", "width=16", "fusion_layers=2", "max_tokens=12"),
    "super-resolution": ("photos", *RRDB, "dataset.crop=16"),
    "esrgan": (
        *("photos", *RRDB, "vars.crop=32", "networks.discriminator.width=2"),
        *network("features", "pretrained=false", "layers=[conv1_1]"),
    ),
    "diffusion": (
        *("photos", "vars.size=8", "evaluators.frechet.features=random"),
        *network("unet", "width=8", "multipliers=[1]", "blocks=1", "attention=[1]"),
    ),
    "byol": ("photos", "vars.size=32", "networks.backbone.model=test_resnet", *network("byol", "hidden=8", "output=4")),
    "audio-quantizer": ("clips", *SHORT_CLIPS, *network("vae", "width=4", "blocks=1", "codes=16", "code_width=4")),
    "audio-quantizer/music": (
        *("clips", *SHORT_CLIPS, "networks.log_mel.fft=512"),
        *network("quantizer", "width=8", "blocks=1", "layers=1", "codes=16", "rounds=2"),
    ),
}


# With their real networks, and nothing to download.
FULL_SIZE = {
    "classification": ["pretrained=false"],
    "segmentation": ["classes=3"],
    "climate": ["mlperf.division=open"],
    "esrgan": network("features", "pretrained=false"),
    "diffusion": ["evaluators.frechet.features=random"],
    "audio-quantizer": ["dataset.val_share=0.2"],
}


def write_data(root, *, is_small=True):
    generator = np.random.default_rng(0)
    photo, street = ((40, 40), (20, 24)) if is_small else ((600, 600), (800, 800))
    root.mkdir(exist_ok=True)

    def save(name, *shape, levels=256):
        (file := root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(generator.integers(levels, size=shape, dtype=np.uint8)).save(file)

    (root / "clips").mkdir()
    for number in range(12):
        save(f"photos/{'ab'[number % 2]}/{number}.png", *photo, 3)
        for split in ("train", "val"):
            save(f"streets/{split}/{number}.png", *street, 3)
            save(f"streets/{split}annot/{number}.png", *street, levels=3)
        with wave.open(str(root / "clips" / f"{number}.wav"), "wb") as clip:  # most are shorter than a crop
            clip.setparams((1, 2, 22050, 0, "NONE", ""))
            clip.writeframes(
                generator.integers(
                    -9999, 9999, (900 + 150 * number) * (1 if is_small else 30), dtype=np.int16
                ).tobytes()
            )
    (root / "numbers.csv").write_text("file,size\n" + "".join(f"photos/{'ab'[n % 2]}/{n}.png,{n}\n" for n in range(12)))
    write_set(root / "climate", {"train": 8, "validation": 2}, (32, 48) if is_small else (384, 576))
    write_av1(root / "scenes", train=8, val=2)
    write_av1_map(root / "scenes")


def build(preset, data, *settings, is_small=True):
    """A job, and its settings."""
    folder, *options = PRESETS[preset]
    draft = Draft(yaml_text.parse(presets.find_preset(preset).read_text(), preset)[0])
    common = ["steps=999", "epochs=null", "batch_size=4", "micro_batch_size=2", "workers=0", "device=cuda"]
    common += ["log.every=999", "eval.every=null", f"options.data={data / folder}"]
    options = options if is_small else FULL_SIZE.get(preset, [])
    for assignment in (*common, *(f"options.{option}" for option in options), *settings):
        draft.override(assignment)
    job = call_recipe(draft, read_command(draft)).job
    return job, {key: value for key, value in draft.values.items() if key not in ("recipe", "options")}
