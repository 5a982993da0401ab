"""Where parts leave their sums, values and pictures while the graph calls them."""

import contextlib
from collections.abc import Collection, Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

import samestep
from samestep.recipes.graph.parts import Part, current_context

if TYPE_CHECKING:
    from samestep.recipes.graph.task import Graph


class RunContext:
    """One pass over a batch, or one round of hooks. `updated` are the parts whose `after_update` will follow."""

    def __init__(
        self, graph: "Graph", *, pictures_due: bool, picture_prefix: str = "", updated: Collection[nn.Module] = ()
    ) -> None:
        self._graph = graph
        self._updated = updated
        self._picture_prefix = picture_prefix
        self._values: dict[str, list[Any]] = {}
        self.pictures_due = pictures_due
        self.running = ""
        """The name of the node in progress. A part that is no submodule of the task logs under it."""
        self.sums: dict[str, Tensor] = {}
        self.gather: dict[str, Tensor] = {}

    @contextlib.contextmanager
    def activate(self) -> Iterator["RunContext"]:
        token = current_context.set(self)
        try:
            yield self
        finally:
            current_context.reset(token)

    def will_update(self, part: nn.Module) -> bool:
        return part.training and part in self._updated

    def record(self, kind: str, part: Part, name: str, value: Any) -> None:
        path, owner = self._graph._part_names.get(part, ("", self.running))
        value = value.detach() if isinstance(value, Tensor) else value
        if kind == "value":
            self._values.setdefault(f"{owner}/{name}", []).append(value)
        elif kind in ("image", "histogram"):
            self.draw(kind, f"{owner}/{name}" if name else owner, value)
        elif self.will_update(part):
            key, kept = f"{path}:{name}", self.sums if kind == "sums" else self.gather
            if key in kept:  # the part has run before in this pass
                value = kept[key] + value if kind == "sums" else torch.cat([kept[key], value])
            kept[key] = value

    def draw(self, kind: str, name: str, value: Tensor) -> None:
        if self.pictures_due:
            log = self._graph.log_image if kind == "image" else self._graph.log_histogram
            log(self._picture_prefix + name, value)

    def take_values(self) -> dict[str, Any]:
        """One that was logged several times is their mean."""
        recorded, self._values = self._values, {}
        return {name: values[0] if len(values) == 1 else sum(values) / len(values) for name, values in recorded.items()}

    def averaged(self, network: nn.Module) -> nn.Module:
        graph = self._graph
        if graph.ema is None:
            text = f"'{self.running}' asks for averaged weights, and the run keeps none. Add 'ema: {{decay: 0.999}}'."
            raise samestep.InputError(text)
        twin = graph.ema.get_submodule(next(name for name, module in graph.named_modules() if module is network))
        if any(mine.device != live.device for mine, live in zip(twin.parameters(), network.parameters(), strict=True)):
            raise samestep.InputError(
                f"'{self.running}' calls the averaged weights, which ema.device keeps elsewhere. Remove that key, "
                "or evaluate the average with eval.weights=ema."
            )
        set_step([module for module in twin.modules() if isinstance(module, Part)], graph)
        return twin


def set_step(parts: Collection[Part], task: samestep.Task) -> None:
    for part in parts:
        part.step, part.total_steps = task.step, task.total_steps
