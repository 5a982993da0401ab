"""Tables of labels as people save them, and the splits that are made of them."""

import logging
import shutil
import unicodedata
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import samestep
from samestep.recipes.classification.label_table import Columns, LabelTable
from samestep.recipes.classification.splits import find_data

SHARED_FILES = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])


def read(file, **options):
    found = LabelTable(file, Columns(**options), "options.data").read()
    return found.classes, [(Path(name).name, np.asarray(label).tolist()) for name, label in found.samples]


def split(data, val=None, test=None, share=0.25, seed=0, **options):
    return find_data(data, val, test, Columns(**options), share, seed)[0]


@SHARED_FILES
@given(
    separator=st.sampled_from([",", ";", "\t", "|", ", "]),
    ending=st.sampled_from(["\n", "\r\n", "\r"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    title=st.sampled_from([[], ["My photos, 2024"], ["# exported", ""], ["Survey{0}May{0}", "{0}{0}"], ["sep={0}"]]),
    header=st.sampled_from([None, ["file", "label", "note"], ["Image ID", "CLASS", "Note"]]),
    name=st.sampled_from(["images/{}.png", "images\\{}.png", "{}.png", "{}", "./images/{}", "IMAGES/{}.PNG", int]),
    cell=st.sampled_from(["{}", '"{}"', " {} "]),
    gaps=st.sampled_from([[], [""], ["{0}{0}"]]),
    random=st.randoms(use_true_random=False),
)
def test_any_way_of_saving_gives_the_clean_result(
    pictures, table, separator, ending, encoding, title, header, name, cell, gaps, random
):
    clean = read(file := table(pictures))
    rows = []
    for number, (path, label) in enumerate(random.sample(pictures, len(pictures))):
        stem = Path(path).stem
        label = label.upper() if number == 5 else label
        label = unicodedata.normalize("NFD", label) if encoding == "utf-8" and number % 2 else label
        rows.append([name.format(stem) if name is not int else int(stem), label, "seen twice" * (number % 2)])
    lines = [separator.join(map(cell.format, row)) for row in [header] * bool(header) + rows]
    lines[7:7] = gaps
    file.write_bytes(ending.join([*title, *lines, *gaps]).format(separator[0]).encode(encoding))
    assert read(file) == clean and clean[0] == ["blue", "dark red", "grün"] and len(clean[1]) == 24


def test_what_pandas_writes_is_read(tmp_path, pictures, table):
    clean, frame = read(table(pictures)), pd.DataFrame(pictures, columns=["file", "label"])
    frame.to_csv(tmp_path / "indexed.csv")
    frame.sample(frac=1, random_state=0).astype({"label": "category"}).to_parquet(tmp_path / "a.parquet")
    frame.assign(n=range(23, -1, -1))[["n", "label", "file"]].to_csv(tmp_path / "turned.csv", index=False)
    assert read(table([row[::-1] for row in pictures], ["label", "file"])) == clean
    assert read(tmp_path / "indexed.csv") == read(tmp_path / "a.parquet") == clean
    assert read(tmp_path / "turned.csv", image_column="File", label_column="LABEL") == clean
    with pytest.raises(samestep.InputError, match=r"Did you mean options\.image_column='file'"):
        read(tmp_path / "turned.csv")


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("images/gone.png,blue", "line 2: there is no image 'images/gone.png'"),
        ("images/000.png,", "line 2: the label under 'label' is empty"),
        ("images/000.png,#N/A", "line 2: the label under 'label' is empty"),
        (",blue", "line 2: the image's name under 'file' is empty"),
        ("003,grün", "line 6: images/003.png has 'blue' here, but 'grün' on line 2"),
        ('images/000.png,"blue', "line 2: a quotation mark is not closed"),
        ("images/000.png,blue,light", "line 2: this row has more cells"),
        ("images/000.png,blue grün", "line 2: 'blue grün' may be several labels"),
    ],
)
def test_a_bad_row_is_named_with_its_line(tmp_path, pictures, row, message):
    (file := tmp_path / "a.csv").write_text("\n".join(["file,label", row, *map(",".join, pictures)]))
    with pytest.raises(samestep.InputError, match=message):
        read(file)


def test_a_name_that_fits_two_files_is_refused_unless_the_table_tells(tmp_path, pictures, table):
    rows = [[Path(file).stem, label] for file, label in pictures]
    (tmp_path / "images").rename(tmp_path / "train_images")
    shutil.copytree(tmp_path / "train_images", tmp_path / "test_images")
    with pytest.raises(samestep.InputError, match="line 2: '000' may be"):
        read(table(rows))
    for found in (split(table(rows, name="train.csv")), split(table(rows), image_folder=tmp_path / "train_images")):
        assert {Path(file).parent.name for file, _ in found.train} == {"train_images"}


def test_labels_are_read_from_lists_and_from_ticks(tmp_path, pictures, table):
    truth = np.random.default_rng(0).random((24, 3)) < 0.5
    names, files = np.array(["a", "b", "c"]), [file for file, _ in pictures]
    expected = (list(names), [(Path(file).name, row.tolist()) for file, row in zip(files, truth, strict=True)])
    for join in (" ".join, ", ".join, "|".join, ";".join, str, lambda own: str(own.tolist())):
        assert read(table(zip(files, (join(names[row]) for row in truth), strict=True)), target="labels") == expected
    for no, yes in (("0", "1"), ("0.0", "1.0"), ("0.00E+00", "1.00E+00"), ("０", "１"), ("FALSE", "TRUE"), ("", "x")):
        file = table(np.c_[files, np.where(truth, yes, no)], ["file", *names])
        assert read(file, label_column=list(names)) == expected
    pd.DataFrame({"file": files, "tags": [names[row].tolist() for row in truth]}).to_parquet(tmp_path / "a.parquet")
    assert read(tmp_path / "a.parquet", target="labels") == expected


@pytest.mark.parametrize(
    ("cells", "warning"),
    [
        (["sea lion", "gull", "gull sea lion"], "'sea lion' is read as two labels"),
        (["cat, dog", "cat dog", "dog"], "'cat dog' is read as one label"),
        (["sea lion,", "gull", "gull, sea lion"], None),
    ],
)
def test_a_space_that_may_have_been_misread_is_pointed_out(pictures, table, caplog, cells, warning):
    read(table([row[0], cell] for row, cell in zip(pictures, cells, strict=False)), target="labels")
    assert warning in caplog.text if warning else "is read as" not in caplog.text


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1234.5", "-2", "1e-3"], [1234.5, -2, 0.001]),
        (["1.234,5", "−2", "0,25"], [1234.5, -2, 0.25]),
        (["$1,234.50", "(2)", "12.5%"], [1234.5, -2, 0.125]),
        (["1 234,5", "2,500", "３"], [1234.5, 2.5, 3]),
        (["1,234", "2", "3"], "line 2: '1,234' under 'label' may have decimals or thousands"),
        (["1.5", "2,5", "3"], "line 3: '2,5' under 'label' has another decimal sign"),
        (["1.5", "tall", "3"], "line 3: 'tall' under 'label' is no number"),
        (["1.5", "2", "NaN"], "line 4: the label under 'label' is empty"),
    ],
)
def test_numbers_in_any_countrys_form(pictures, table, cells, expected):
    file = table([row[0], cell] for row, cell in zip(pictures, cells, strict=False))
    if isinstance(expected, str):
        with pytest.raises(samestep.InputError, match=expected):
            read(file, target="number")
    else:
        assert [value for _, (value,) in read(file, target="number")[1]] == expected


def test_measurements_become_classes_only_on_request(pictures, table):
    file = table([row[0], number / 2] for number, row in enumerate(pictures))
    with pytest.raises(samestep.InputError, match=r"line 3: '0\.5' may be a measurement.*options\.target=number"):
        read(file)
    assert len(read(file, target="class")[0]) == 24


@SHARED_FILES
@given(st.lists(st.integers(0, 9), min_size=24, max_size=24), st.integers(0, 99))
def test_a_group_stays_on_one_side_and_every_class_in_training(pictures, table, groups, seed):
    groups[:4] = [10, 10, 10, 11]  # so there is a way
    file = table([[*row, group] for row, group in zip(pictures, groups, strict=True)], ["file", "label", "patient"])
    found = split(file, seed=seed, group_column="patient")
    train, val = ({groups[int(Path(name).stem)] for name, _ in side} for side in (found.train, found.val))
    assert val and not train & val and len(found.train) + len(found.val) == 24
    assert {label for _, label in found.train} == {0, 1, 2}


def test_copies_and_groups_on_both_sides_are_warned_of(tmp_path, pictures, table, caplog):
    rows, header = [[*row, number // 5] for number, row in enumerate(pictures)], ["file", "label", "patient"]
    train, val = table(rows[:15], header), table(rows[15:], header, "val.csv")
    with caplog.at_level(logging.WARNING):
        split(train, val, group_column="patient")
        assert not caplog.text
        shutil.copyfile(tmp_path / rows[0][0], tmp_path / rows[18][0])
        split(train, table(rows[14:], header, "val.csv"), group_column="patient")
    assert "2 image(s) are in both training and validation" in caplog.text and "1 group(s) are in both" in caplog.text


def test_a_table_and_its_folders_give_the_same_splits(tmp_path, pictures, table):
    for row in pictures:
        (folder := tmp_path / "sorted" / row[1]).mkdir(parents=True, exist_ok=True)
        row[0] = shutil.move(tmp_path / row[0], folder)
    assert split(table(reversed(pictures))) == split(tmp_path / "sorted")
    with pytest.raises(samestep.InputError, match="for a table of labels"):
        split(tmp_path / "sorted", group_column="patient")
    with pytest.raises(samestep.InputError, match="line 2: training has no image of 'bleu'"):
        split(tmp_path / "sorted", table([[pictures[0][0], "bleu"]]))
