"""Several data sets as one, each with a fixed share of every stretch of the run."""

import bisect
import math
import numbers
from collections.abc import Mapping
from fractions import Fraction
from itertools import accumulate
from typing import TYPE_CHECKING, Any

import numpy as np

from samestep.data import indexed
from samestep.data.indexed import IndexedData
from samestep.data.permutation import Ints, occurrences
from samestep.data.reading import file_of
from samestep.data.sequences import Arrangement, Sequence
from samestep.errors import InputError, abridge
from samestep.job import is_stream
from samestep.randomness import derive

if TYPE_CHECKING:
    from samestep.parallel.world import World

_LONGEST_PERIOD = 1 << 19


class Mixture(IndexedData):
    """`weights` are shares of the samples, by default in proportion to the lengths.

    By index, and as a validation set, it is its sources one after another. An epoch is as long as that.
    """

    def __init__(self, sources: Mapping[str, Any], weights: Mapping[str, float] | None = None) -> None:
        if not isinstance(sources, Mapping) or not sources or not isinstance(weights, Mapping | None):
            raise InputError('A Mixture takes two dicts: Mixture({"a": a, "b": b}, weights={"a": 0.8, "b": 0.2}).')
        self.sources = {str(name): source for name, source in sources.items()}
        for name, source in self.sources.items():
            if is_stream(source) or not (hasattr(source, "__getitem__") and hasattr(source, "__len__")):
                raise InputError(
                    f"The Mixture's source '{name}' is a {type(source).__name__}, and it needs map-style data sets. "
                    "Read the files with samestep.Shards, or mix the streams in a stream of your own."
                )
        self.weights = None if weights is None else _checked(weights, self.sources)
        self._edges: list[int] = []

    def prepare(self, world: "World | None") -> None:
        for source in self.sources.values():
            indexed.prepare(source, world)
        self._edges = [0, *accumulate(map(len, self.sources.values()))]

    def __len__(self) -> int:
        if not self._edges:
            self.prepare(None)
        return self._edges[-1]

    def _find(self, index: int) -> tuple[Any, int]:
        index = range(len(self))[index]
        number = bisect.bisect_right(self._edges, index) - 1
        return self.parts()[number], index - self._edges[number]

    def __getitem__(self, index: int) -> Any:
        source, inside = self._find(index)
        return source[inside]

    def fetch(self, indices: list[int]) -> None:
        found = list(map(self._find, indices))
        for source in self.parts():
            indexed.fetch(source, [inside for owner, inside in found if owner is source])

    def parts(self) -> list[Any]:
        return list(self.sources.values())

    def shares(self) -> dict[str, float]:
        """Of the samples, not yet normalised."""
        return self.weights or {name: len(source) for name, source in self.sources.items()}

    def describe(self) -> dict[str, Any]:
        total = sum((shares := self.shares()).values())
        described = {
            name: {"share": float(f"{shares[name] / total:.12g}"), **indexed.describe(source)}
            for name, source in self.sources.items()
        }
        return {"sources": described}

    def locate(self, index: int) -> str | None:
        source, inside = self._find(index)
        name = next(name for name, own in self.sources.items() if own is source)
        return file_of(source, inside) or f"sample {inside} of '{name}'"

    def first_fault(self) -> int | None:
        faults = (
            (start, indexed.first_fault(source)) for start, source in zip(self._edges, self.parts(), strict=False)
        )
        return next((start + fault for start, fault in faults if fault is not None), None)

    def sequence(self, arrangement: Arrangement) -> Sequence:
        shares = self.shares()
        if empty := [name for name, source in self.sources.items() if shares[name] and not len(source)]:
            raise InputError(f"The Mixture's source '{empty[0]}' is empty. Remove it, or give it the weight 0.")
        return _Mixed(self.sources, {name: share for name, share in shares.items() if share}, arrangement)


def _checked(weights: Mapping[str, Any], sources: dict[str, Any]) -> dict[str, float]:
    weights = {str(name): weight for name, weight in weights.items()}
    if weights.keys() != sources.keys():
        raise InputError(f"The Mixture has the sources {abridge(sources, 20)}, but weights for {abridge(weights, 20)}.")
    for name, weight in weights.items():
        if not isinstance(weight, numbers.Real) or not 0 <= float(weight) < math.inf:
            raise InputError(f"The weight of '{name}' is {weight!r}. Each must be a finite number, and not negative.")
    if not any(weights.values()):
        raise InputError("All weights of the Mixture are 0.")
    return {name: float(weights[name]) for name in sources}


class _Turns:
    """Whose turn each place is: a period in which each source has a fixed count, spread evenly.

    Sources go by their names' order, so that the order of a dict has no effect.
    """

    def __init__(self, shares: dict[str, float], lanes: Ints) -> None:
        self.names = sorted(shares)
        self._counts = _counts([shares[name] for name in self.names], len(lanes))
        times = np.concatenate([(np.arange(count) + 0.5) / count for count in self._counts])
        self._owners = np.repeat(np.arange(len(self.names)), self._counts)[np.argsort(times, kind="stable")]
        self._earlier, self._lanes = occurrences(self._owners), lanes

    def at(self, places: Ints) -> tuple[Ints, Ints]:
        """Each place's source, and how many turns that has had before."""
        periods, phases = np.divmod(places, len(self._owners))
        owners = self._owners[phases]
        return owners, periods * self._counts[owners] + self._earlier[phases]

    def taken(self, places: int) -> dict[str, int]:
        periods, rest = divmod(places, len(self._owners))
        counts = periods * self._counts + np.bincount(self._owners[:rest], minlength=len(self.names))
        return dict(zip(self.names, counts.tolist(), strict=True))

    def lanes_of(self, name: str) -> Ints:
        """The lane in which each of a source's turns falls."""
        places = np.arange(math.lcm(len(self._owners), len(self._lanes)))
        own = places[self._owners[places % len(self._owners)] == self.names.index(name)]
        return self._lanes[own % len(self._lanes)]


def _counts(shares: list[float], lane_period: int) -> Ints:
    """Exact, unless the period and the lanes would take too long to repeat together."""
    exact = [Fraction(share) / sum(map(Fraction, shares)) for share in shares]
    simple = [share.limit_denominator(_LONGEST_PERIOD) for share in exact]
    period = math.lcm(*(share.denominator for share in simple))
    if sum(simple) == 1 and all(simple) and math.lcm(period, lane_period) <= max(_LONGEST_PERIOD, lane_period):
        return np.array([int(share * period) for share in simple])
    period = lane_period * max(_LONGEST_PERIOD // lane_period, 1)
    counts = np.array([max(round(share * period), 1) for share in exact])
    counts[counts.argmax()] += period - counts.sum()
    return counts


class _Mixed(Sequence):
    """Each source has a sequence of its own, and goes on in it whatever becomes of the weights on a resume."""

    has_epochs = False

    def __init__(self, sources: dict[str, Any], shares: dict[str, float], arrangement: Arrangement) -> None:
        self._edges = [0, *accumulate(map(len, sources.values()))]
        self._names = list(sources)
        super().__init__(self._edges[-1])
        stored, lanes = arrangement.decisions, arrangement.lanes
        self._turns = _Turns(shares, lanes)
        self._since, self._taken_before = stored.get("since", 0), stored.get("taken", {})
        if stored.get("shares", shares) != shares:
            self._taken_before = self._taken(_Turns(stored["shares"], lanes), arrangement.taken)
            self._since = arrangement.taken
        stored |= {"shares": shares, "since": self._since, "taken": self._taken_before}
        taken = self._taken(self._turns, arrangement.taken)
        self._sequences: dict[str, Sequence] = {}
        for name in self._turns.names:
            own = stored.setdefault("sources", {}).setdefault(name, {"first_shares": shares, "sequence": {}})
            first_turns = self._turns if own["first_shares"] == shares else _Turns(own["first_shares"], lanes)
            seed = derive(arrangement.seed, "source", name)[0]
            inner = Arrangement(seed, arrangement.shuffle, first_turns.lanes_of(name), taken[name], own["sequence"])
            self._sequences[name] = indexed.sequence_of(sources[name], inner)
        self.follows_lanes = any(sequence.follows_lanes for sequence in self._sequences.values())

    def _taken(self, turns: _Turns, places: int) -> dict[str, int]:
        since = turns.taken(max(places - self._since, 0))
        return {name: self._taken_before.get(name, 0) + since.get(name, 0) for name in {**self._taken_before, **since}}

    def at(self, places: Ints) -> Ints:
        owners, turns = self._turns.at(np.maximum(places - self._since, 0))
        indices = np.empty_like(places)
        for owner in set(owners.tolist()):
            name, own = self._turns.names[owner], owners == owner
            inside = self._sequences[name].at(turns[own] + self._taken_before.get(name, 0))
            indices[own] = self._edges[self._names.index(name)] + inside
        return indices

    def replacement(self, index: int, draw: int) -> int:
        number = bisect.bisect_right(self._edges, index) - 1
        start = self._edges[number]
        return start + self._sequences[self._names[number]].replacement(index - start, draw)

    def logged_values(self, taken: int) -> dict[str, float]:
        values: dict[str, float] = {}
        counts = self._taken(self._turns, taken)
        for name, sequence in self._sequences.items():
            values |= {f"{name}/samples": counts[name], f"{name}/passes": counts[name] / sequence.length}
            values |= {f"{name}/{key}": value for key, value in sequence.logged_values(counts[name]).items()}
        return values
