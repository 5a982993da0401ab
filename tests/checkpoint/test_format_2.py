"""Whatever is written is read back, with its values and its types."""

import collections
import json
from pathlib import Path

import pytest
import safetensors
import torch
from hypothesis import given
from hypothesis import strategies as st

import samestep
from samestep.checkpoint import store, tensor_file
from samestep.checkpoint.encoding import encode
from samestep.checkpoint.metadata import read_metadata

Point = collections.namedtuple("Point", "x y")


def written(state, folder, metadata=None):
    tensor_file.check_storable(encode(state))
    (file := folder / "state.safetensors").write_bytes(b"".join(tensor_file.file_chunks(encode(state), metadata)))
    return file


@pytest.mark.parametrize(
    "value",
    [
        collections.Counter("banana"),
        collections.OrderedDict(b=1, a=2),
        collections.defaultdict(list, {3: [1]}),
        torch.Size([2, 3]),
        torch.device("cpu"),
        Path("some/file"),
        1 - 2j,
        b"short",
        bytes(range(256)) * 50,
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_value_keeps_its_type(value, tmp_path):
    back = samestep.load_weights(written({"value": value}, tmp_path))["value"]
    assert (type(back), repr(back)) == (type(value), repr(value))


@pytest.mark.parametrize("name", ["e4m3fn", "e5m2", "e4m3fnuz", "e5m2fnuz", "e8m0fnu"])
def test_a_float8_tensor_is_read_back_or_refused_before_it_is_written(name, tmp_path):
    tensor = torch.arange(8, dtype=torch.uint8).view(getattr(torch, f"float8_{name}"))
    try:
        tensor_file.check_storable(encode({"scales": tensor}))
    except samestep.InputError as error:
        assert "Upgrade it" in str(error) and tuple(map(int, safetensors.__version__.split(".")[:2])) < (0, 8)
    else:
        back = samestep.load_weights(written({"scales": tensor}, tmp_path))["scales"]
        assert back.dtype == tensor.dtype and back.view(torch.uint8).tolist() == list(range(8))


def test_a_named_tuple_keeps_its_fields(tmp_path):
    assert samestep.load_weights(written({"value": Point(1, 2)}, tmp_path))["value"]._asdict() == {"x": 1, "y": 2}


def test_large_plain_state_stays_out_of_the_header(tmp_path):
    state = {"scores": {f"photograph-{n:07d}.jpeg": n / 7 for n in range(50_000)}, "raw": bytes(3_000_000)}
    file = written(state, tmp_path)
    assert int.from_bytes(file.read_bytes()[:8], "little") < 1000
    assert samestep.load_weights(file) == state


def test_a_header_that_could_not_be_read_is_not_written(tmp_path, monkeypatch):
    monkeypatch.setattr(tensor_file, "_LARGEST_HEADER", 2000)
    with pytest.raises(samestep.InputError, match="The state's 100 tensors"):
        written({str(n): torch.zeros(1) for n in range(100)}, tmp_path)


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("layout", ["coo", "uncoalesced", "csr", "csc", "bsr", "bsc"])
def test_a_sparse_tensor_stays_sparse(layout, tmp_path):
    dense = torch.eye(400).roll(1, 0)
    if layout == "uncoalesced":
        sparse = torch.sparse_coo_tensor([[1, 1], [2, 2]], [1.0, 2.0], (400, 400))
    else:
        sparse = getattr(dense, f"to_sparse_{layout}")(*[(2, 2)] * layout.startswith("b"))
    file = written({"graph": sparse}, tmp_path)
    back = samestep.load_weights(file)["graph"]
    assert back.layout == sparse.layout and torch.equal(back.to_dense(), sparse.to_dense())
    assert not back.is_sparse or back.is_coalesced() == sparse.is_coalesced()
    assert file.stat().st_size < dense.nbytes / 20


@pytest.mark.parametrize("dtype", tensor_file._DTYPES, ids=str)
def test_every_data_type_is_read_back_or_refused(dtype, tmp_path):
    tensor = torch.ones(4 * dtype.itemsize, dtype=torch.uint8).view(dtype)
    if not tensor_file._library_reads(dtype):  # an old release of it
        with pytest.raises(samestep.InputError, match="upgrade safetensors"):
            written({"x": tensor}, tmp_path)
        return
    back = samestep.load_weights(written({"x": tensor}, tmp_path))["x"]
    assert back.dtype == dtype and torch.equal(back.view(torch.uint8), tensor.view(torch.uint8))


TEXTS = st.sampled_from(["1.10", "true", "null", "[1]", '"quoted"', "NaN", "007", "plain", ""]) | st.text()
VALUES = st.recursive(TEXTS | st.integers() | st.booleans() | st.none(), st.lists, max_leaves=4)


@given(st.dictionaries(st.sampled_from(["format", "version", "samestep.structure", "my.samestep.key"]), VALUES))
def test_metadata_comes_back_as_it_was_given(tmp_path_factory, metadata):
    file = written({"x": torch.ones(1)}, tmp_path_factory.getbasetemp(), metadata)
    assert json.dumps(read_metadata(file)) == json.dumps(metadata)
    assert safetensors.safe_open(file, "pt").metadata()["format"] == "pt"
    assert list(samestep.load_weights(file)) == ["x"]


def test_a_checkpoint_that_needs_an_unknown_feature_is_refused(tmp_path):
    checkpoints = store.CheckpointStore(tmp_path)
    parts = {name: [b"x"] for name in (store.STATE, store.MODEL, store.OPTIMIZERS)}
    checkpoints.save(1, parts, keep_forever=False, features=["time travel"])
    with pytest.raises(samestep.InputError, match=r"lacks 'time travel'\. Upgrade"):
        checkpoints.newest()
