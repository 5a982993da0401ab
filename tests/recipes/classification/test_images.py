"""Listing and decoding image files."""

import struct
import warnings
import zlib

import numpy as np
import pytest
import torchvision
from PIL import Image, ImageOps

import samestep
from harness import real_data
from samestep.fileio.listing import building
from samestep.recipes.common import images
from samestep.recipes.common.folders import PackedPaths
from samestep.recipes.common.images import MAX_PIXELS, list_images, open_rgb


def decode_independently(file, mode):
    if not hasattr(torchvision.io, "decode_image"):
        pytest.skip("this torchvision has no decoders of its own")
    with warnings.catch_warnings(action="ignore"):  # they are deprecated
        return torchvision.io.decode_image(str(file), mode, apply_exif_orientation=True).permute(1, 2, 0).numpy()


def touch(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()


def listed(root):
    return [file.relative_to(root).as_posix() for file in list_images(root)]


def test_listing_takes_images_in_any_case_and_leaves_out_what_is_hidden(tmp_path):
    wanted = ["B.JPG", "a b.Png", "deep/er/x.webp", "folder.jpg/y.TIFF", "花.jpeg"]
    touch(tmp_path, *reversed(wanted), ".DS_Store", "._B.JPG", ".cache/z.jpg", "@eaDir/t.jpg", "notes.txt")
    assert listed(tmp_path) == wanted


def test_order_does_not_depend_on_how_accents_are_stored(tmp_path):
    touch(tmp_path, "mac/e\u0301.jpg", "mac/f.jpg", "linux/\xe9.jpg", "linux/f.jpg")
    assert listed(tmp_path / "mac")[0] == listed(tmp_path / "linux")[0] == "f.jpg"


def test_links_are_followed_but_never_back_up(tmp_path):
    touch(tmp_path, "train/cat/a.jpg", "train/dog/b.jpg", "elsewhere/c.jpg")
    cat = tmp_path / "train" / "cat"
    for name, target in {"up": "..", "here": ".", "self": "self", "more": "../../elsewhere", "gone.jpg": "no"}.items():
        (cat / name).symlink_to(target)
    (tmp_path / "elsewhere" / "back").symlink_to(cat)
    assert listed(cat) == ["a.jpg", "gone.jpg", "more/c.jpg"]


def test_packed_paths_give_back_any_name():
    names = ["/a/花.jpg", "b", "/not utf-8/\udcff.png"]
    assert list(PackedPaths(names)) == names and PackedPaths(names)[-1] == names[2] and not list(PackedPaths([]))


def test_every_png_of_the_suite_matches_libpng_on_white():
    files = list_images(real_data("odd-images") / "pngsuite")
    assert len(files) > 150
    for file in files:
        mine = np.asarray(open_rgb(file))
        assert mine.dtype == np.uint8 and mine.shape[2] == 3
        # Decoders differ on transparency without an alpha channel; the next test covers a palette's.
        if file.name.startswith(("tb", "tm", "tp1")):
            continue
        has_alpha = file.name[4] in "46"  # the PNG colour type
        raw = decode_independently(file, "RGBA" if has_alpha else "RGB")
        values = raw / np.iinfo(raw.dtype).max
        alpha = values[..., 3:] if has_alpha else 1
        expected = 255 * (values[..., :3] * alpha + 1 - alpha)
        assert np.abs(mine - expected).max() <= 2, file.name


def test_a_transparent_palette_entry_is_white(tmp_path):
    image = Image.fromarray(np.array([[0, 1]], np.uint8)).convert("P")
    image.putpalette([0, 0, 0, 200, 0, 0])
    image.save(tmp_path / "logo.png", transparency=0)
    assert np.asarray(open_rgb(tmp_path / "logo.png")).tolist() == [[[255, 255, 255], [200, 0, 0]]]


@pytest.mark.parametrize("orientation", range(1, 9))
def test_photos_are_turned_upright(orientation):
    file = real_data("odd-images") / "exif-orientation" / f"Landscape_{orientation}.jpg"
    with Image.open(file) as image:
        expected = np.asarray(ImageOps.exif_transpose(image).convert("RGB"))
    assert expected.shape[1] > expected.shape[0]
    assert np.array_equal(np.asarray(open_rgb(file)), expected)


@pytest.mark.parametrize("suffix", ["tif", "png", "webp"])
def test_other_formats_are_turned_exactly_once(tmp_path, suffix):
    pixels = np.random.default_rng(0).integers(0, 256, (4, 6, 3), np.uint8)
    exif = Image.Exif()
    exif[0x112] = 6
    Image.fromarray(pixels).save(tmp_path / f"a.{suffix}", exif=exif, lossless=True)
    assert np.array_equal(np.asarray(open_rgb(tmp_path / f"a.{suffix}")), np.rot90(pixels, -1))


def test_cmyk_matches_libjpeg():
    file = real_data("odd-images") / "zune-jpeg" / "cymk.jpg"
    expected = decode_independently(file, "RGB")
    assert np.abs(np.asarray(open_rgb(file), int) - expected).mean() < 1


@pytest.mark.parametrize(
    ("name", "values"),
    [
        *((f"a.{suffix}", np.array([[0, 25700, 65535]], np.uint16)) for suffix in ("png", "tif", "pgm")),
        ("float.tif", np.array([[0, 100 / 255, 1]], np.float32)),
        ("grey.bmp", np.array([[0, 100, 255]], np.uint8)),
    ],
)
def test_deep_images_are_scaled_and_not_clipped(tmp_path, name, values):
    Image.fromarray(values).save(tmp_path / name)
    assert np.asarray(open_rgb(tmp_path / name)).tolist() == [[[0] * 3, [100] * 3, [255] * 3]]


def test_a_large_jpeg_is_decoded_no_larger_than_needed(tmp_path):
    Image.new("RGB", (1600, 1200), "red").save(tmp_path / "a.jpg")
    heights = [open_rgb(tmp_path / "a.jpg", at_least=side).height for side in (None, 601, 300, 100)]
    assert heights == [1200, 1200, 300, 150]


def png_header(width, height):
    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR" + struct.pack(">II5B", width, height, 8, 0, 0, 0, 0)) + chunk(b"IDAT")


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (b"", "not an image"),
        (b"<html>404</html>", "not an image"),
        (png_header(50, 50), "damaged"),
        (png_header(12_000, 12_000), f"{MAX_PIXELS:,} pixels"),
        (png_header(50_000, 50_000), f"{MAX_PIXELS:,} pixels"),
        (None, "No such file"),
    ],
    ids=["empty", "text", "cut short", "large", "huge", "missing"],
)
def test_an_unreadable_file_is_named_with_the_reason(tmp_path, content, reason):
    file = tmp_path / "bad.jpg"
    if content is not None:
        file.write_bytes(content)
    with pytest.raises(samestep.SampleError, match=reason) as caught:
        open_rgb(file)
    assert caught.value.filename == str(file)


def test_whatever_pillow_reads_is_listed_and_the_rest_is_named(tmp_path, caplog):
    formats = {"a.jfif": "JPEG", "b.gif": "GIF", "c.pcx": "PCX", "d.tga": "TGA", "e.jp2": "JPEG2000", "f": "PNG"}
    for name, kind in formats.items():
        Image.new("RGB", (8, 8), (200, 0, 0)).save(tmp_path / name, kind)
    (tmp_path / "g.heic").write_bytes(b"\0\0\0\x18ftypheic")
    touch(tmp_path, "notes.txt", "Thumbs.db")
    assert listed(tmp_path) == list(formats) and "1 file(s) (.heic)" in caplog.text
    assert all(np.abs(np.asarray(open_rgb(tmp_path / name), int) - (200, 0, 0)).max() < 4 for name in formats)
    with building(as_format_1=True):
        assert listed(tmp_path) == [] and "this run began without them" in caplog.text


@pytest.mark.parametrize(
    ("dtype", "grey", "odd", "is_named"),
    [
        (np.float32, 0.6, 1.02, False),
        (np.float32, 0.6, np.nan, False),
        (np.float32, 153, 261, False),
        (np.float32, 0.6, 9000, True),
        (np.float32, 0.6, -1, True),
        (np.uint16, 153, 255, True),
        (np.int32, 153, 255, True),
        (np.int32, 39321, 66000, False),
    ],
)
def test_one_pixel_or_a_wide_type_turns_no_image_black(tmp_path, caplog, monkeypatch, dtype, grey, odd, is_named):
    monkeypatch.setattr(images, "_doubted", set())
    values = np.full((32, 32), grey, dtype)
    values[5, 5] = odd
    Image.fromarray(values).save(tmp_path / "a.tif")
    assert open_rgb(tmp_path / "a.tif").getpixel((0, 0)) == (153, 153, 153) and ("a.tif" in caplog.text) == is_named


def test_an_image_that_comes_out_blank_or_in_part_is_named(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(images, "_doubted", set())
    Image.fromarray(np.arange(1024, dtype=np.uint16).reshape(32, 32)).save(tmp_path / "10-bit.png")
    Image.fromarray(np.array([[[255, 255, 255, 0], [255] * 4]], np.uint8)).save(tmp_path / "white-icon.png")
    for name in ("moving.gif", "pages.tif"):
        Image.new("L", (4, 4), 90).save(tmp_path / name, save_all=True, append_images=[Image.new("L", (4, 4), 200)])
    for file in list_images(tmp_path):
        assert open_rgb(file).getpixel((0, 0))[0] in (0, 90, 255) and file.name in caplog.text
