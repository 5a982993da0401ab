"""DL-Art-School's data sets."""

from collections.abc import Callable
from typing import Any, NamedTuple

from samestep.compat.dlas_file import NEEDED, Section
from samestep.compat.values import place

_CORRUPTIONS = {"gaussian_blur": ("blur", [0, 1.5]), "jpeg-broad": ("jpeg", [15, 75])}


class Data(NamedTuple):
    folder: str | None
    entry: dict[str, Any]
    names: tuple[str, ...]
    """Those of the state with which a step starts."""


def read_dataset(given: Section, scale: int) -> Data | None:
    given.skip("name", "phase")
    given.without_effect("pin_memory", why="memory is pinned whenever there is a GPU.")
    if own := given.own_code("mode"):
        given.skip("batch_size", "n_workers")
        return Data(given.file("paths" if "paths" in given else "path"), {"type": own, **given.rest()}, ())
    read = given.choose("mode", _MODES, "data set")
    return read(given, given.get("scale", int, scale, least=1)) if read else None


def _images(given: Section, scale: int) -> Data:
    given.skip("strict", "eval", "force_multiple")  # any image will do
    given.without_effect("random_seed", why="a validation set is read in the same way every time.")
    is_whole = given.get("mode") == "fullimage"
    return _crops(given, scale) if is_whole or given.report.is_first_form else _resized(given, scale)


def _resized(given: Section, scale: int) -> Data:
    given.only("fetch_alt_image", [False])
    folders = [place(path) for path in given.names("paths" if "dataroot_GT" not in given else "dataroot_GT", NEEDED)]
    tiles = given.get("mode") == "single_image_extensible"
    entry: dict[str, Any] = {
        "type": "dlas_images",
        "size": given.get("target_size", int, 32 * scale, least=1),
        "scale": scale,
    }
    entry |= {"tiles": tiles, "square": given.get("force_square", bool, not tiles)}
    entry |= {"flip": not (given.get("disable_flip", bool) or tiles), "more_data": folders[1:]}
    entry |= {"repeats": given.numbers("weights", int)}
    if entry["repeats"] and len(entry["repeats"]) != len(folders):
        given.problem("weights", "there must be one for each of 'paths'.")
    for ours, theirs in (("corruptions", "fixed_corruptions"), ("random_corruptions", "random_corruptions")):
        entry[ours] = given.names(theirs)
        for name in set(entry[ours]) - {"none", *_CORRUPTIONS}:
            given.problem(theirs, f"'{name}' has no counterpart. These have: {', '.join(_CORRUPTIONS)}.")
    entry |= given.renamed(num_random="num_corrupts_per_image", blur_scale="corruption_blur_scale")
    entry |= given.renamed(corrupt_first="corrupt_before_downsize", center_crop="center_crop_hq_sz")
    entry |= given.renamed(skip_lq="skip_lq", normalize="normalize", signed="rgb_n1_to_1")
    names = ("hq",) if entry.get("skip_lq") else ("hq", "lq", "corruption_entropy")
    return Data(folders[0] if folders else None, {key: value for key, value in entry.items() if value != []}, names)


def _crops(given: Section, scale: int) -> Data:
    """Random crops in training, and whole images in validation."""
    given.skip("min_tile_size")
    folder = given.file("paths" if "dataroot_GT" not in given else "dataroot_GT", NEEDED)
    size, corruptions = given.get("target_size", int, 32 * scale, least=1), _corruptions(given)
    flip = {"flip": False} if given.get("disable_flip", bool) else {}
    if not given.get("rgb_n1_to_1", bool):
        entry = {"type": "image_pairs", "scale": scale, "crop": size, **flip}
        entry |= given.form(**given.renamed(multiple="force_multiple"))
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
    inner, normalize = read_dataset(given.section("dataset"), scale), given.get("normalize", bool)
    keys = [given.get("key1", str, "hq"), given.get("key2", str, "lq")]
    if inner is not None and inner.entry["type"] == "dlas_images":
        images = {key: value for key, value in inner.entry.items() if key not in ("type", "normalize", "signed")}
        # The views are cut from pictures in [0, 1], and scaled afterwards.
        scaling = inner.entry.get("normalize") or ("stylegan2_norm" if inner.entry.get("signed") else None)
        entry: dict[str, Any] = {
            "type": "dlas_views",
            "images": images,
            "keys": keys,
            "colours": not given.get("for_sr", bool),
        }
        entry |= {"size": given.get("crop_size", int, 224, least=1)}
        entry |= {"normalize": "imagenet" if normalize else scaling}
        return Data(inner.folder, entry, (*inner.names, "aug1", "aug2"))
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
