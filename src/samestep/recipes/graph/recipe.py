"""The recipe's options, put together into a job."""

import functools
import logging
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import Field

import samestep
from samestep.recipes.graph import checks, entries
from samestep.recipes.graph.data import Samples, collate, read_datasets
from samestep.recipes.graph.networks import Networks, load_pretrained
from samestep.recipes.graph.spec import GraphSpec, read_spec
from samestep.recipes.graph.task import make_graph

if TYPE_CHECKING:
    from samestep.recipes.graph.dlas.resume import Start

logger = logging.getLogger(__name__)

_HARMLESS = (
    *("pictures", "pictures_every", "predict"),
    *("dlas.start", "dlas.state_on_cpu", "dlas.log_every", "dlas.run_folder"),
)


def build(
    data: Path | None = None,
    val_data: Path | dict[str, Path] | None = None,
    vars: dict[str, Any] | None = None,
    dataset: Any = None,
    val_dataset: Any = None,
    sort_by_length: bool = False,
    trim: bool = False,
    networks: dict[str, Any] | None = None,
    phases: dict[str, Any] | None = None,
    evaluators: dict[str, Any] | None = None,
    val_losses: bool | None = None,
    pictures: dict[str, Any] | None = None,
    pictures_every: Annotated[int, Field(ge=1)] | None = None,
    predict: Any = None,
    dlas: dict[str, Any] | None = None,
) -> samestep.Job:
    """The job that a graph describes. docs/graph.md explains each option."""
    options = entries.with_variables(locals())
    # The cheapest checks first: keys, then the data's names, then the networks.
    spec = read_spec(options)
    checks.check_networks(spec)
    train_spec, val_specs = read_datasets(options)
    train = train_spec.make()
    val = {name: val_spec.make() for name, val_spec in val_specs.items()}
    checks.check_names(spec, train.names, [samples.names for samples in val.values()])
    if trim and not any(f"{name}_lengths" in train.names for name in train.names):
        raise samestep.InputError("the data set gives no pair of 'x' and 'x_lengths' to trim by.", key="options.trim")
    if spec.evaluators and not val:
        logger.warning("There is no validation set, so the evaluators never run. Give options.val_data.")
    if spec.pictures and not val and spec.pictures_every is None:
        logger.warning("There is no validation set, so no picture is drawn. Give options.pictures_every.")
    sort_key = _length_in(train) if sort_by_length else None

    made = Networks(spec.networks)
    if dlas is None:
        graph, start = make_graph(spec, made, counters=train.has_counters), None
    else:
        from samestep.recipes.graph.dlas.resume import script_graph

        graph, start = script_graph(options["dlas"], spec, made, counters=train.has_counters)
    checks.check_trainable(spec, made.built)
    return samestep.Job(
        graph,
        train=train,
        val=val.get("", val or None),
        collate=functools.partial(collate, trim=trim),
        # A resume compares options without their order, but the order of phases and nodes decides the result.
        metadata={"order": [f"{phase.name}.{node.name}" for phase in spec.phases for node in phase.nodes]},
        harmless_options=[*_HARMLESS, *(f"networks.{n}.weights" for n in spec.networks)],
        sort_key=sort_key,
        initialize=functools.partial(_load_weights, spec, made, start),
        import_state=start.state if start else None,
    )


def _length_in(samples: Samples) -> Callable[[int], Any]:
    if not callable(length := getattr(samples.dataset, "length", None)):
        raise samestep.InputError("the data set needs a method length(index) for this.", key="options.sort_by_length")
    return length


def _load_weights(spec: GraphSpec, networks: Networks, start: "Start | None") -> None:
    # A wrapper first, so that the file of a network inside it overwrites the wrapper's.
    for name in reversed(networks.built):
        weights = spec.networks[name].entry.weights
        if weights is not None and not (start and start.replaces(name)):
            load_pretrained(name, networks(name), weights)
    if start is not None:
        start.load_weights()
