"""Reading audio files, and the data sets made of them."""

import os
import sys

import numpy as np
import pytest
import soundfile
import soxr
import torch

import samestep
from samestep.recipes.graph.audio import files, listing
from samestep.recipes.graph.audio.datasets import AudioFolder, AudioList


def tone(frequency, rate, seconds):
    return 0.4 * np.sin(2 * np.pi * frequency * np.arange(round(rate * seconds)) / rate)


def write(path, samples, rate=8000, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, samples, rate, **options)
    return path


def write_counting(path, count):
    """Each sample holds its own position, at a rate at which nothing is resampled."""
    return write(path, np.arange(count, dtype=np.float32), 1000, subtype="FLOAT")


def clips(dataset):
    return [(sample := dataset[index])["audio"][: sample["audio_lengths"]] for index in range(len(dataset))]


def names(dataset):
    return sorted({dataset[index]["counters"]["files"] for index in range(len(dataset))})


@pytest.mark.parametrize(
    ("name", "rate", "count", "options", "tolerance"),
    [
        ("a.wav", 8000, 1, {}, 1e-3),
        ("a.wav", 22050, 2, {"subtype": "PCM_U8"}, 2e-2),
        ("a.WAV", 96000, 6, {"subtype": "FLOAT"}, 1e-3),
        ("a.flac", 44101, 3, {"subtype": "PCM_24"}, 1e-3),
        ("é.mp3", 48000, 2, {}, 3e-2),
        ("a.mp3", 16000, 1, {}, 3e-2),
        ("a.ogg", 32000, 2, {}, 3e-2),
    ],
)
def test_any_format_rate_and_channel_count_gives_the_same_sound(tmp_path, name, rate, count, options, tolerance):
    pitches = [440 + 300 * channel for channel in range(count)]
    path = write(tmp_path / name, np.stack([tone(pitch, rate, 0.5) for pitch in pitches], 1), rate, **options)
    for channels, heard in (("first", pitches[:1]), ("mean", pitches)):
        audio = files.read_audio(path, 22050, channels)
        expected = np.mean([tone(pitch, 22050, 0.5) for pitch in heard], 0)
        assert audio.dtype == np.float32 and len(audio) == len(expected)
        np.testing.assert_allclose(audio[2000:-2000], expected[2000:-2000], atol=tolerance)


def test_what_lies_above_the_new_rate_does_not_fold_down(tmp_path):
    path = write(tmp_path / "high.wav", tone(15000, 48000, 0.3), 48000, subtype="FLOAT")
    assert abs(files.read_audio(path, 22050, "first")[1000:-1000]).max() < 1e-4


@pytest.mark.parametrize(("name", "rate"), [("a.flac", 48000), ("a.mp3", 44100), ("a.wav", 8001)])
def test_a_span_is_a_slice_of_the_whole(tmp_path, monkeypatch, name, rate):
    path = write(tmp_path / name, np.random.default_rng(0).uniform(-0.3, 0.3, 3 * rate), rate)
    whole = soxr.resample(soundfile.read(path, dtype="float32")[0], rate, 22050)
    for start in (0, 17, 30001, 65000, 90000):
        span = files.read_span(path, 22050, "first", start, 5000)
        np.testing.assert_allclose(span, whole[start : start + 5000], atol=1e-4)
    monkeypatch.setattr(files, "_BLOCK_SECONDS", 1)
    np.testing.assert_allclose(files.read_audio(path, 22050, "first"), whole, atol=1e-4)


def test_a_file_that_cannot_be_read_is_listed_and_named_when_it_is_read(tmp_path):
    (tmp_path / "a.wav").write_text("not audio")
    write(tmp_path / "b.wav", np.zeros(0))
    write(tmp_path / "c.wav", np.array([0, np.nan]), subtype="FLOAT")
    (tmp_path / "d.wav").symlink_to("nowhere")
    flac = write(tmp_path / "e.flac", np.random.default_rng(0).uniform(-1, 1, 20000))
    flac.write_bytes(flac.read_bytes()[:9000])
    reasons = ["a.wav: .*no known audio format", "b.wav: .*no samples", "c.wav: .*NaN", "d.wav: No such", "e.flac"]
    for training in (True, False):
        dataset = AudioFolder(tmp_path, training, crop=100_000)
        assert len(dataset) == len(reasons)
        for index, reason in enumerate(reasons):
            with pytest.raises(samestep.SampleError, match=reason):
                dataset[index]


def test_a_short_clip_is_padded_and_says_how_long_it_is(tmp_path):
    write_counting(tmp_path / "deep" / "short.wav", 30)
    (tmp_path / "._short.wav").write_text("left by macOS")
    dataset = AudioFolder(tmp_path, sample_rate=1000, crop=50)
    assert len(dataset) == 1 and dataset.length(0) == dataset[0]["audio_lengths"] == 30
    assert dataset[0]["audio"].tolist() == [*range(30), *[0] * 20]
    assert dataset[0]["counters"] == {"seconds": 0.03, "files": "deep/short.wav"}
    assert AudioFolder(tmp_path, sample_rate=1000)[0]["audio"].tolist() == list(range(30))


@pytest.mark.parametrize("count", [1037, 12037])  # from the cache, and by seeking
def test_validation_covers_a_long_file_once_and_training_crops_it_anywhere(tmp_path, count):
    write_counting(tmp_path / "long.wav", count)
    crop = count // 4
    val = AudioFolder(tmp_path, training=False, sample_rate=1000, crop=crop)
    assert torch.cat(clips(val)).tolist() == list(range(count))
    assert [val.length(index) for index in range(len(val))] == [len(clip) for clip in clips(val)]
    torch.manual_seed(0)
    train = AudioFolder(tmp_path, sample_rate=1000, crop=crop)
    drawn = [clip for _ in range(40) for clip in clips(train)]
    assert len(train) == 4 and all(torch.equal(clip, clip[0] + torch.arange(crop)) for clip in drawn)
    assert (torch.stack(drawn)[:, 0].histc(8, 0, count - crop) >= 10).all()


def test_whole_files_are_held_out_by_their_names(tmp_path):
    for number in range(20):
        write_counting(tmp_path / "here" / f"{number}.wav", 30)
    options = {"hold_out": True, "sample_rate": 1000, "crop": 10, "val_share": 0.2}
    train, val = (names(AudioFolder(tmp_path / "here", training, **options)) for training in (True, False))
    assert len(val) == 4 and sorted(train + val) == names(AudioFolder(tmp_path / "here"))
    assert names(AudioFolder((tmp_path / "here").rename(tmp_path / "moved"), False, **options)) == val


def test_the_end_of_an_only_file_is_held_out(tmp_path):
    write_counting(tmp_path / "only.wav", 1000)
    train, val = (AudioFolder(tmp_path, training, True, 1000, crop=60) for training in (True, False))
    assert torch.cat(clips(val)).tolist() == list(range(900, 1000))
    assert max(clip.max() for _ in range(20) for clip in clips(train)) < 900


def test_files_are_left_out_by_a_list_or_by_their_length(tmp_path):
    for name, count in {"a.wav": 10, "b.wav": 10, "in/c.wav": 10, "d.wav": 2000}.items():
        write_counting(tmp_path / name, count)
    exclude = tmp_path / "exclude.txt"
    exclude.write_text(f"{tmp_path / 'a.wav'}\r\n\r\nin\\c.wav\r\n")
    assert names(AudioFolder(tmp_path, exclude_file=exclude)) == ["b.wav", "d.wav"]
    assert names(AudioFolder(tmp_path, exclude_file=exclude, max_seconds=1)) == ["b.wav"]


def test_a_list_has_ljspeechs_lines_or_paths(tmp_path):
    for name, count in {"wavs/LJ001-0001.wav": 10, "wavs/LJ001-0002.wav": 20, "other/c.wav": 30}.items():
        write_counting(tmp_path / name, count)
    lines = '\ufeffLJ001-0001|In 1455|In fourteen fifty-five\nLJ001-0002|"Quoted\nother/c.wav|café\n'
    (tmp_path / "metadata.csv").write_text(lines)
    for data in (tmp_path, tmp_path / "metadata.csv"):
        dataset = AudioList(data, sample_rate=1000)
        found = [(dataset[index]["audio_lengths"], dataset[index]["text"]) for index in range(len(dataset))]
        assert found == [(10, "In fourteen fifty-five"), (20, '"Quoted'), (30, "café")]
    (tmp_path / "metadata.csv").write_text(lines + "no bar here\n")
    with pytest.raises(samestep.InputError, match=r"metadata.csv, line 4: expected FILE\|text"):
        AudioList(tmp_path)


def test_the_lengths_of_a_large_folder_are_read_once(tmp_path, monkeypatch):
    paths = [write_counting(tmp_path / "data" / f"{count}.wav", count) for count in (100, 200, 300)]
    opened = []
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(listing, "_WORTH_CACHING", 3)
    monkeypatch.setattr(listing, "duration", lambda path: opened.append(path) or files.duration(path))
    assert listing.durations(paths, tmp_path / "data") == [0.1, 0.2, 0.3]
    opened.clear()
    write_counting(paths[1], 250)
    assert listing.durations(paths, tmp_path / "data") == [0.1, 0.25, 0.3] and opened == [paths[1]]
    (cache,) = (tmp_path / "cache").rglob("*.json")
    os.truncate(cache, 10)
    assert listing.durations(paths, tmp_path / "data") == [0.1, 0.25, 0.3]


def test_a_missing_folder_an_empty_one_or_a_missing_library_is_explained(tmp_path, monkeypatch):
    with pytest.raises(samestep.InputError, match="There is no folder"):
        AudioFolder(tmp_path / "absent")
    with pytest.raises(samestep.InputError, match="has no audio files"):
        AudioFolder(tmp_path)
    monkeypatch.setitem(sys.modules, "soundfile", None)
    with pytest.raises(samestep.InputError, match=r"pip install 'samestep\[audio\]'"):
        AudioFolder(tmp_path)


@pytest.mark.parametrize("parts", [(0.0, 0.2), (0.2, 0.0)], ids=["guessed too long", "guessed too short"])
def test_an_mp3_without_its_length_is_read_to_its_real_end(tmp_path, parts):
    sound = np.concatenate([np.random.default_rng(0).normal(0, level, 22050) for level in parts]) + tone(300, 22050, 2)
    file = write(tmp_path / "a.mp3", sound / 2, 22050, bitrate_mode="VARIABLE", compression_level=0.3)
    content = file.read_bytes()
    file.write_bytes(content[content.index(content[:2], content.index(b"Xing") + 156) :])
    assert abs(soundfile.info(file).duration - 2) > 0.3
    whole = files.read_audio(file, 22050, "first")
    assert files.duration(file) == len(whole) / 22050 == pytest.approx(2, abs=0.12)
    np.testing.assert_allclose(files.read_span(file, 22050, "first", 40000, 999), whole[40000:40999], atol=1e-4)


def test_whatever_soundfile_reads_is_listed_and_the_rest_is_named(tmp_path, caplog):
    formats = {"a.au": "AU", "b.caf": "CAF", "c.voc": "VOC", "d": "WAV"}
    for name, kind in formats.items():
        write(tmp_path / name, tone(300, 8000, 0.5), format=kind)
    (tmp_path / "e.m4a").write_bytes(b"\0\0\0\x18ftypM4A ")
    assert [file.name for file in files.list_audio(tmp_path)] == list(formats) and "(.m4a)" in caplog.text
    assert [files.duration(tmp_path / name) for name in formats] == [0.5] * 4


@pytest.mark.parametrize(("share", "seconds"), [(0.5, 1.5), (1, 3), (2, 6)], ids=["cut short", "whole", "joined"])
def test_an_mp3_with_a_false_length_is_measured(tmp_path, share, seconds):
    file = write(tmp_path / "a.mp3", np.random.default_rng(0).normal(0, 0.1, 3 * 22050), 22050)
    content = file.read_bytes()
    file.write_bytes(b"ID3\3\0\0\0\0\0\x20" + bytes(32) + (2 * content)[: int(share * len(content))])
    measured = len(files.read_audio(file, 22050, "first")) / 22050
    assert files.duration(file) == measured == pytest.approx(seconds, abs=0 if share == 1 else 0.25)
