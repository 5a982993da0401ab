"""DL-Art-School's data sets."""

from collections.abc import Callable
from typing import Any, NamedTuple

from samestep.compat.dlas_file import NEEDED, Section

_CORRUPTIONS = {"gaussian_blur": ("blur", [0, 1.5]), "jpeg-broad": ("jpeg", [15, 75])}


class Data(NamedTuple):
    folder: str | None
    entry: dict[str, Any]
    names: tuple[str, ...]
    """Those of the state with which a step starts."""


def read_dataset(given: Section, scale: int) -> Data | None:
    given.skip("name", "phase")
    given.without_effect("pin_memory", why="memory is pinned whenever there is a GPU.")
    read = given.choose("mode", _MODES, "data set")
    return read(given, given.get("scale", int, scale, least=1)) if read else None


def _images(given: Section, scale: int) -> Data:
    given.skip("strict", "eval", "force_multiple")  # any image will do, and is cut to a multiple of the scale
    given.without_effect("random_seed", why="a validation set is read in the same way every time.")
    folder = given.file("paths" if "dataroot_GT" not in given else "dataroot_GT", NEEDED)
    size, corruptions = given.get("target_size", int, 32 * scale, least=1), _corruptions(given)
    flip = {"flip": False} if given.get("disable_flip", bool) else {}
    if not given.get("rgb_n1_to_1", bool):
        entry = {"type": "image_pairs", "scale": scale, "crop": size, **flip}
        return Data(folder, entry | dict(_CORRUPTIONS[name] for name in corruptions), ("hq", "lq"))
    entry = {"type": "image_tiles", "size": size, "resize": size, **flip}
    if scale == 1 and not corruptions:
        return Data(folder, entry, ("hq",))
    if set(corruptions) != set(_CORRUPTIONS):
        given.problem("fixed_corruptions", "with rgb_n1_to_1, only [jpeg-broad, gaussian_blur] has a counterpart.")
    out = {"hq": "hq", "lq": "lq", "corruption": "corruption_entropy"}
    return Data(folder, entry | {"scale": scale, "out": out}, tuple(out.values()))


def _corruptions(given: Section) -> list[str]:
    given.skip("num_corrupts_per_image")  # it counts the random ones
    given.only("random_corruptions", ([], ["none"]), "List them under fixed_corruptions.")
    given.only("corruption_blur_scale", [1])
    given.only("corrupt_before_downsize", [False])
    names = [name for name in given.names("fixed_corruptions") if name != "none"]
    for name in names:
        if name not in _CORRUPTIONS:
            given.problem("fixed_corruptions", f"'{name}' has no counterpart. These have: {', '.join(_CORRUPTIONS)}.")
    return [name for name in names if name in _CORRUPTIONS]


def _two_views(given: Section, scale: int) -> Data:
    given.skip("normalize")  # the backbone scales its own input
    inner = read_dataset(given.section("dataset"), scale)
    out = {"view_a": "aug1", "view_b": "aug2"}
    entry = {"type": "two_views", "size": given.get("crop_size", int, 224, least=1), "out": out}
    return Data(inner.folder if inner else None, entry, tuple(out.values()))


def _audio(given: Section, scale: int) -> Data:
    given.without_effect("cache_path", why="the folder is listed anew, and no pickle is read.")
    given.only("extra_samples", [0], "Conditioning clips belong to the text-to-speech models, which are left out.")
    given.only("resample_clip", [False])
    rate = given.get("sampling_rate", int, 22050, least=1)
    crop = given.get("pad_to_samples", int, round(given.get("pad_to_seconds", float, 0, least=0) * rate), least=1)
    out = {"audio": "clip", "audio_lengths": "clip_lengths"}
    entry = {"type": "audio_folder", "sample_rate": rate, "crop": crop or None, "out": out}
    return Data(given.file("path", NEEDED), entry | {"exclude_file": given.file("exclusions")}, tuple(out.values()))


_MODES: dict[str, Callable[[Section, int], Data]] = {
    "single_image_extensible": _images,
    "imagefolder": _images,
    "fullimage": _images,
    "byol_dataset": _two_views,
    "unsupervised_audio": _audio,
}
