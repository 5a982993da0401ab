"""The three sets of names under which RRDB weights are published. The network's own are BasicSR's."""

import re
from collections.abc import Iterable

LAYOUTS = ("basicsr", "esrgan", "esrgan-old")


def public_names(keys: Iterable[str], layout: str, blocks: int, enlargements: int) -> dict[str, str]:
    """What each of the network's own keys is called in `layout`."""
    if layout == "basicsr":
        return {key: key for key in keys}
    steps = range(1, enlargements + 1)
    if layout == "esrgan":
        body = r"RRDB_trunk.\1.RDB\2.\3"
        layers = {"conv_body": "trunk_conv", "conv_hr": "HRconv", **{f"conv_up{n}": f"upconv{n}" for n in steps}}
    else:  # positions in one long sequence, in which enlargements and activations count too
        body = r"model.1.sub.\1.RDB\2.\3.0"
        layers = {
            "conv_first": "model.0",
            "conv_body": f"model.1.sub.{blocks}",
            **{f"conv_up{n}": f"model.{3 * n}" for n in steps},
            "conv_hr": f"model.{3 * enlargements + 2}",
            "conv_last": f"model.{3 * enlargements + 4}",
        }

    def rename(key: str) -> str:
        layer, _, tensor = key.rpartition(".")
        return (layers.get(layer) or re.sub(r"body\.(\d+)\.rdb(\d)\.(conv\d)", body, layer)) + f".{tensor}"

    return {key: rename(key) for key in keys}
