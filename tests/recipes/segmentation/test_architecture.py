import numpy as np
import pytest

from samestep import InputError
from samestep.recipes.segmentation.architecture import choose_architecture

PATH = [1, 2, 2, 3, 2, 1, 0, 0, 1, 1, 2, 3]
MOVES = [0, 0, 1, 0, 2, 2, 2, 1, 0, 1, 0, 0]
GENOTYPE = [[1, 0], [0, 1], [4, 2], [2, 3], [5, 4], [8, 5], [13, 6], [9, 7], [19, 7], [18, 5]]


def one_hot(path=PATH, moves=MOVES):
    space = np.zeros((12, 4, 3))
    space[range(12), path, moves] = 1
    return space


def changed(values, index, value):
    array = np.array(values)
    array[index] = value
    return array


@pytest.mark.parametrize("path", [np.array(PATH, np.uint8), one_hot()])
def test_either_path_file_is_read_and_each_operation_keeps_its_edge(tmp_path, path):
    np.save(tmp_path / "path.npy", path)
    np.save(tmp_path / "genotype.npy", np.array(GENOTYPE))
    found = choose_architecture("upstream", tmp_path / "path.npy", tmp_path / "genotype.npy")
    assert found == choose_architecture("official", PATH, GENOTYPE)
    assert list(found.path) == PATH
    assert found.inputs[:4] == [(1, "zero"), (0, "max_pool"), (2, "avg_pool"), (0, "identity")]
    assert found.inputs[8:] == [(5, "dil5"), (4, "sep5")]


@pytest.mark.parametrize(
    ("half", "array", "cause"),
    [
        ("path", np.array(PATH[:11]), r"shape \(12,\).*not \(11,\)"),
        ("path", np.array(GENOTYPE), r"not \(10, 2\)"),
        ("path", changed(PATH, 3, 4), "cell 3 is at level 4"),
        ("path", changed(PATH, 0, 2), "first cell is at level 2"),
        ("path", changed(PATH, 6, 3), "cell 6 jumps from level 1 to 3"),
        ("path", np.array(PATH) + 0.5, "whole numbers"),
        ("path", np.full(12, np.nan), "whole numbers"),
        ("path", np.array(["a"] * 12), "whole numbers"),
        ("path", changed(one_hot(), 5, 0), "cell 5 is not one-hot"),
        ("path", one_hot(moves=changed(MOVES, 4, 1)), "cell 4 is marked with move 1"),
        ("genotype", np.array(GENOTYPE[:8]), r"not \(8, 2\)"),
        ("genotype", changed(GENOTYPE, (2, 0), 5), "row 2 has edge 5, but block 1 has edges 2 to 4"),
        ("genotype", changed(GENOTYPE, (9, 1), 8), "row 9 has operation 8"),
        ("genotype", changed(GENOTYPE, (9, 1), -1), "row 9 has operation -1"),
        ("genotype", changed(GENOTYPE, (1, 0), 1), "block 0 uses edge 1 twice"),
        ("genotype", np.array([{"pickled": 1}]), "no .npy file of plain numbers"),
    ],
)
def test_a_malformed_file_is_named_with_the_cause(tmp_path, half, array, cause):
    np.save(tmp_path / "found.npy", array)
    with pytest.raises(InputError, match=f"found.npy: .*{cause}"):
        choose_architecture("upstream", **{half: tmp_path / "found.npy"})


def test_a_missing_empty_or_cut_file_is_named(tmp_path):
    file = tmp_path / "path.npy"
    with pytest.raises(InputError, match=r"path.npy: cannot read .* No such file"):
        choose_architecture("upstream", file)
    np.save(file, np.array(PATH))
    for content in (file.read_bytes()[:-9], b"", b"1, 0, 0"):
        file.write_bytes(content)
        with pytest.raises(InputError, match=r"path.npy: this is no .npy file"):
            choose_architecture("upstream", file)


def test_a_written_path_has_any_length_that_reaches_the_decoders_cell():
    assert choose_architecture("upstream", [0, 1, 2]).path == (0, 1, 2)
    with pytest.raises(InputError, match=r"options.network_path: .* at least three"):
        choose_architecture("upstream", [0, 1])
