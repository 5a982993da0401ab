"""Many files as one map-style data set."""

import bisect
import contextlib
import logging
import operator
import os
import random
import zlib
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from pydantic import ByteSize, TypeAdapter, ValidationError

from samestep.data.blocks import Blocks
from samestep.data.indexed import IndexedData
from samestep.data.selection import Selection
from samestep.data.shards import store
from samestep.data.shards.disk_cache import DiskCache
from samestep.data.shards.index import make_together
from samestep.data.shards.json_lines import JsonLinesShard
from samestep.data.shards.parquet import ParquetShard
from samestep.data.shards.shard import UNPACKERS, Options, Part, Shard
from samestep.data.shards.tar import TarShard
from samestep.data.shards.tokens import TokenShard
from samestep.errors import InputError, SampleError, abridge
from samestep.fileio.cache_files import cache_folder
from samestep.fileio.places import absolute_place, is_url

if TYPE_CHECKING:
    from samestep.parallel.world import World

logger = logging.getLogger(__name__)

Place = str | os.PathLike[str]

_FORMATS: dict[str, type[Shard]] = {
    ".tar": TarShard,
    ".parquet": ParquetShard,
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), JsonLinesShard),
    **dict.fromkeys((".bin", ".npy"), TokenShard),
}
# A plain .json in a folder is mostly a description of the data, and a .bin or .npy may be anything.
_RECORDS = (".tar", ".parquet", ".jsonl", ".ndjson")
_PACKED = tuple(inner + outer for inner in (".tar", ".jsonl", ".ndjson", ".json") for outer in UNPACKERS)
ENDINGS = (*_RECORDS, *_PACKED, ".tgz")
# The default order of stored runs follows from these.
_WINDOW_BYTES, _FEWEST_BLOCKS, _MOST_BLOCKS = 256 << 20, 2, 64
_MOST_DESCRIBED = 256
_REQUESTS_AT_ONCE = 16


class Shards(IndexedData):
    """The samples of WebDataset tar files, parquet, JSONL or token files, numbered through the files in sorted order.

    `files` is a file, a folder, a pattern or a URL of one, or a list of those. `transform` is given each sample's dict.
    `columns` chooses a table's columns, or a tar's members. Token files need `length` or `eos`, and raw ones a `dtype`.
    """

    def __init__(
        self,
        files: Place | Iterable[Place],
        transform: Callable[[Any], Any] | None = None,
        *,
        columns: Sequence[str] | None = None,
        dtype: Any = None,
        length: int | None = None,
        eos: int | None = None,
        cache_dir: Place | None = None,
        cache_size: int | str = "20GB",
    ) -> None:
        self._patterns = list(map(absolute_place, [files] if isinstance(files, str | os.PathLike) else files))
        if not self._patterns:
            raise InputError("Shards was given an empty list of files.")
        if not (transform is None or callable(transform)):
            raise InputError(f"The transform of Shards is a function of one sample, not {transform!r}.")
        self.transform = transform
        self._options = _checked_options(columns, dtype, length, eos, has_transform=transform is not None)
        try:
            limit = TypeAdapter(ByteSize).validate_python(cache_size)
        except ValidationError:
            raise InputError(f"The cache_size of Shards is a size such as '50GB', not {cache_size!r}.") from None
        folder = Path(cache_dir).expanduser().absolute() / "samestep-shards" if cache_dir else cache_folder() / "shards"
        self._cache = DiskCache(folder, int(limit))
        self._shards: list[Shard] = []
        self._edges: list[int] = []

    def prepare(self, world: "World | None") -> None:
        together = world.together if world else contextlib.nullcontext
        # A store is listed once for the whole job.
        is_shared = world is not None and world.broadcast(all(map(is_url, self._patterns)) and self._patterns)
        endings = (".bin", ".npy") if self._options.length or self._options.eos is not None else ENDINGS
        files: list[store.ShardFile] = []
        with together():
            if world is None or world.is_first or is_shared != self._patterns:
                files = store.find(self._patterns, endings)
        if world is not None and is_shared:
            of_first = world.broadcast(files)
            files = files or of_first
        with together():
            shards = list(map(self._open, files))
        if world is not None:
            make_together([shard.index for shard in shards], world, "Indexing")
        with together():
            # Without a world, the processes of a host still share the work, as each takes the files in another order.
            for shard in random.Random(os.getpid()).sample(shards, len(shards)):
                shard.load_index()
        if empty := [shard.file.url for shard in shards if not shard.samples]:
            logger.warning("Passing over %d shard(s) without samples: %s.", len(empty), abridge(empty, 3))
        self._shards = [shard for shard in shards if shard.samples]
        self._edges = [0, *accumulate(shard.samples for shard in self._shards)]

    def _open(self, file: store.ShardFile) -> Shard:
        name = (file.url.partition("?")[0] if file.is_remote else file.url).lower()
        unpack = next((ending for ending in UNPACKERS if name.endswith(ending)), None)
        ending = ".tar" if unpack == ".tgz" else Path(name.removesuffix(unpack or "")).suffix
        kind, options = _FORMATS.get(ending, JsonLinesShard if unpack and not ending else None), self._options
        is_for_tokens = options.dtype or options.length or options.eos is not None
        if kind is None and is_for_tokens:
            kind = TokenShard
        if kind is None or (kind is ParquetShard and unpack):
            raise InputError(
                f"Shards cannot tell how to read {file.url}. It reads {', '.join(_FORMATS)}, and but for parquet "
                f"also with {', '.join(UNPACKERS)}. Narrow the pattern, or rename the file."
            )
        if is_for_tokens and kind is not TokenShard:
            raise InputError(f"dtype, length and eos are for files of tokens, and {file.url} is none.")
        if options.columns and kind is TokenShard:
            raise InputError(f"{file.url} holds only tokens, so Shards has no columns to choose from.")
        return kind(file, unpack, options, self._cache)

    def __len__(self) -> int:
        if not self._edges:
            self.prepare(None)
        return self._edges[-1]

    def shards(self) -> list[Shard]:
        """Those that have samples."""
        len(self)
        return self._shards

    def select(self, indices: Any) -> Selection:
        """These samples, each once and in the files' order. Unlike a `Subset`, they are still read by blocks."""
        return Selection(self, indices)

    def _find(self, index: int) -> tuple[Shard, int]:
        if not (self._edges and 0 <= index < self._edges[-1]):
            index = range(len(self))[index]
        number = bisect.bisect_right(self._edges, index) - 1
        return self._shards[number], int(index) - self._edges[number]

    def __getitem__(self, index: int) -> Any:
        shard, number = self._find(index)
        sample = shard[number]
        if self.transform is None:
            return sample
        names = list(sample) if isinstance(sample, dict) else None
        try:
            return self.transform(sample)
        except KeyError as error:
            if names is None or len(error.args) != 1 or not isinstance(name := error.args[0], str) or name in names:
                raise
            raise shard.lacks(number, name, dict.fromkeys(names)) from None

    def fetch(self, indices: list[int]) -> None:
        if not (self.shards() and self._shards[0].file.is_remote):
            return
        found = [(shard, number) for shard, number in map(self._find, indices) if number not in shard.faults]
        parts = {part.name: part for shard, number in found if (part := shard.part(number))}
        missing = [part for name, part in parts.items() if not self._cache.touch(name)]
        if len(missing) > 1 and store.takes_parallel_requests(self._shards[0].file.url):
            with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
                list(pool.map(self._fetch_part, missing))

    def _fetch_part(self, part: Part) -> None:
        with contextlib.suppress(SampleError):  # reading the sample will tell
            os.close(self._cache.open(*part))

    def blocks(self, block: int | None) -> Blocks:
        starts = [first + shard.block_edges(block) for shard, first in zip(self.shards(), self._edges, strict=False)]
        edges = np.concatenate([*starts, [len(self)]]).astype(np.int64)
        window = _WINDOW_BYTES * (len(edges) - 1) // max(sum(shard.size for shard in self._shards), 1)
        return Blocks(edges, min(max(window, _FEWEST_BLOCKS), _MOST_BLOCKS))

    def describe(self) -> dict[str, Any]:
        """Each file's checksum, under a name that stays when the files move. Very many are taken in groups."""
        shards = self.shards()
        folder = os.path.commonprefix([shard.file.url for shard in shards]).rpartition("/")[0]  # noqa: RUF071 (URLs)
        names = [shard.file.url.removeprefix(f"{folder}/").partition("?")[0] for shard in shards]
        files, step = {}, -(-len(shards) // _MOST_DESCRIBED) or 1
        for start in range(0, len(shards), step):
            group, own = shards[start : start + step], names[start : start + step]
            checksum = zlib.crc32("".join(shard.checksum for shard in group).encode())
            samples = sum(shard.samples for shard in group)
            files[own[0] if len(own) == 1 else f"{own[0]} to {own[-1]}"] = f"{samples} samples, checksum {checksum:08x}"
        return files

    def locate(self, index: int) -> str:
        shard, number = self._find(index)
        return shard.locate(number)

    def first_fault(self) -> int | None:
        starts = zip(self.shards(), self._edges, strict=False)
        return next((first + min(shard.faults) for shard, first in starts if shard.faults), None)


def _checked_options(columns: Any, dtype: Any, length: Any, eos: Any, *, has_transform: bool) -> Options:
    if columns is not None and (isinstance(columns, str) or not columns):
        raise InputError(f"The columns of Shards are a list of names, such as ['text'], not {columns!r}.")
    if length is not None and eos is not None:
        raise InputError("Give Shards either length or eos. For rows of whole documents: Packed(Shards(eos=), length).")
    try:
        length, eos = (None if number is None else operator.index(number) for number in (length, eos))
        kind = (
            None if dtype is None else np.dtype(str(dtype).removeprefix("torch.") if "torch" in str(dtype) else dtype)
        )
    except TypeError as error:
        raise InputError(
            f"Shards needs whole numbers as length and eos, and a dtype such as 'uint16': {error}."
        ) from None
    if (length is not None and length < 1) or (kind is not None and kind.kind not in "iu"):
        raise InputError("Tokens are whole numbers, such as dtype='uint16', and a sample's length is at least 1.")
    return Options(columns and tuple(columns), None if kind is None else kind.str, length, eos, has_transform)
