"""The injectors that belong to no family."""

import contextlib
import inspect
from typing import Any, Literal

import torch
from torch import Tensor, nn

import samestep
from samestep.kit import evaluation_mode, suggest
from samestep.recipes.graph.checking import named, parameters_of, unbound_parameters
from samestep.recipes.graph.parts import Injector


class Call(Injector):
    """Calls a network, or a method of it, on the state, the keywords in `args` and the `literals` by position."""

    def __init__(
        self,
        network: nn.Module,
        method: str = "forward",
        args: dict[str, Any] | None = None,
        mode: Literal["eval"] | None = None,
        ema: bool = False,
        literals: dict[int, Any] | None = None,
    ) -> None:
        super().__init__()
        self.network = network
        self._literals = dict(sorted((literals or {}).items()))
        self._method, self._args, self._mode, self._ema = method, args or {}, mode, ema
        if not callable(getattr(network, method, None)):
            own = [name for name in dir(network) if name not in dir(Injector) and callable(getattr(network, name))]
            raise samestep.InputError(f"the network has no such method. {suggest(method, own)}", key="method")
        parameters = self._parameters_of_method()
        for name in self._args.keys() - named(parameters).keys():
            if not any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters):
                text = f"the network's {method} does not take this. {suggest(name, named(parameters))}"
                raise samestep.InputError(text, key=f"args.{name}")

    def _parameters_of_method(self) -> list[inspect.Parameter]:
        target = getattr(self.network, self._method)
        return parameters_of(target.forward if isinstance(target, nn.Module) else target)

    def state_parameters(self) -> list[inspect.Parameter]:
        parameters = unbound_parameters(self._parameters_of_method(), self._args)
        return [p for n, p in enumerate(parameters) if n not in self._literals or p.kind == p.VAR_POSITIONAL]

    def forward(self, *inputs: Any, **named_inputs: Any) -> Any:
        for position, value in self._literals.items():
            inputs = (*inputs[:position], value, *inputs[position:])
        network = self.averaged(self.network) if self._ema else self.network
        target = network if self._method == "forward" else getattr(network, self._method)
        with evaluation_mode(network) if self._mode == "eval" else contextlib.nullcontext():
            return target(*inputs, **named_inputs, **self._args)


class ForEach(Injector):
    """Applies another injector to each slice along `dim` of its inputs, and stacks the results there."""

    def __init__(self, injector: Injector, dim: int = 1) -> None:
        super().__init__()
        self.injector = injector
        self._dim = dim

    def forward(self, *inputs: Tensor) -> Any:
        slices = zip(*(tensor.unbind(self._dim) for tensor in inputs), strict=True)
        return self._stack([self.injector(*arguments) for arguments in slices])

    def _stack(self, results: list[Any]) -> Any:
        if isinstance(results[0], dict):
            return {name: self._stack([result[name] for result in results]) for name in results[0]}
        if isinstance(results[0], tuple | list):
            return tuple(self._stack(list(members)) for members in zip(*results, strict=True))
        if results[0] is None:
            return None
        return torch.stack(results, self._dim if results[0].dim() else 0)


def noise(like: Tensor, shape: list[int] | None = None, std: float = 1.0, add: bool = False) -> Tensor:
    """Gaussian noise in the input's shape, or in `shape` for each of its samples; with `add`, added to the input."""
    dtype = like.dtype if like.is_floating_point() else torch.get_default_dtype()
    drawn = torch.randn(like.shape if shape is None else (len(like), *shape), dtype=dtype, device=like.device) * std
    return like + drawn if add else drawn


def rescale(x: Tensor, scale: float = 1.0, shift: float = 0.0) -> Tensor:
    """The input times `scale`, plus `shift`."""
    return x * scale + shift


def concatenate(*inputs: Tensor, dim: int = 1) -> Tensor:
    """Its inputs, joined along `dim`."""
    return torch.cat(inputs, dim)


def detach(x: Tensor) -> Tensor:
    """The input, with no gradient flowing back through it."""
    return x.detach()
