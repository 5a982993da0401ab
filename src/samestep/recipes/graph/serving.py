"""`samestep predict` and `samestep export` for a graph. Only the networks that they need are built."""

import functools
from collections.abc import Mapping
from typing import Annotated, Any

import torch
from pydantic import Field
from torch import nn

import samestep
from samestep.kit import load_into, suggest
from samestep.recipes.graph import entries, registry
from samestep.recipes.graph.networks import Networks, under
from samestep.recipes.graph.part_spec import read_part
from samestep.recipes.graph.parts import Network
from samestep.recipes.graph.spec import NetworkSpec, read_networks
from samestep.serving import Exports, Predictor, SavedModel, Traceable

Shape = Annotated[list[Annotated[int, Field(ge=1)]], Field(min_length=1)]


def predictor(model: SavedModel, **keys: Any) -> Predictor:
    """The part that `options.predict` names. `keys` replace its own."""
    options = entries.with_variables(model.options)
    given = entries.as_mapping(options.get("predict") or {}, "options.predict")
    given = given | keys if keys.get("type", given.get("type")) == given.get("type") else keys
    if "type" not in given:
        raise samestep.InputError(
            "This graph does not say how to predict: its config has no options.predict. Give that entry's keys here, "
            f"such as type=NAME network=NAME. The types are {', '.join(registry.catalog()['predictors'])} "
            "and your own file.py:name."
        )
    specs = read_networks(options["networks"])
    made = read_part("predictors", given, "options.predict", specs).make(_Saved(specs, model))
    if not isinstance(made, Predictor):
        text = f"it must subclass samestep.serving.Predictor; {type(made).__name__} does not."
        raise samestep.InputError(text, key="options.predict.type")
    return made


def exports(
    model: SavedModel, network: str | None = None, layout: str | None = None, example: Shape | None = None
) -> Exports:
    """One network: the one that predicts, or else the first that was trained. `example` is an input's shape."""
    options = entries.with_variables(model.options)
    specs = read_networks(options["networks"])
    name = network or _main_network(specs, options.get("predict"), model.weights)
    if name not in specs:
        raise samestep.InputError(f"network: the graph has no '{name}'. {suggest(name, specs)}")
    module = _Saved(specs, model)(name)
    weights = module.state_dict()  # it carries the modules' versions, without which some refuse to load
    weights.clear()
    weights.update(under(name, model.weights))
    if isinstance(module, Network):
        weights = module.export_weights(weights, layout)
    elif layout is not None:
        raise samestep.InputError(f"layout: '{name}' has only one layout of keys. Leave it out.")
    return Exports(weights, functools.partial(_traceable, name, module, example))


def _main_network(specs: Mapping[str, NetworkSpec], predict: Any, weights: Mapping[str, Any]) -> str:
    trained = [name for name, spec in specs.items() if not spec.entry.frozen and under(name, weights)]
    named = [value for value in predict.values() if value in trained] if isinstance(predict, Mapping) else []
    return (named or trained or list(specs))[0]


def _traceable(name: str, module: nn.Module, example: list[int] | None) -> Traceable:
    if example is None:
        if not isinstance(module, Network) or (traceable := module.traceable()) is None:
            raise samestep.InputError(f"For ONNX, give the shape of an input of '{name}', such as example=[1,3,64,64].")
        return traceable
    inputs = torch.zeros(max(example[0], 2), *example[1:])  # exporters take a size of 1 for a constant
    try:
        with torch.no_grad():
            module(inputs)
    except (samestep.InputError, RuntimeError, TypeError, ValueError) as error:
        raise samestep.InputError(f"example: '{name}' cannot take the shape {example}. {error!s:.300}") from None
    return Traceable(module, {"input": inputs}, {"input": {0: "batch"}}, ["output"])


class _Saved(Networks):
    """With the run's weights, on the device, in evaluation mode."""

    def __init__(self, specs: Mapping[str, NetworkSpec], model: SavedModel) -> None:
        super().__init__(specs, filled_later=True)
        self._model = model

    def __call__(self, name: str) -> nn.Module:
        if name not in self.built:
            network = super().__call__(name)
            try:
                load_into(network, under(name, self._model.weights))
            except RuntimeError as error:
                text = f"The run's weights do not fit '{name}'. Has its code changed? {error!s:.600}"
                raise samestep.InputError(text) from None
            network.to(self._model.device).eval()
        return self.built[name]
