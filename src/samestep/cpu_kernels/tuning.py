"""All that this folder does to a task, behind one context manager."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn

from samestep.cpu_kernels.layers import FasterLayers
from samestep.cpu_kernels.memory_format import ChannelsLast


class Tuning:
    def __init__(
        self,
        task: nn.Module,
        layout: ChannelsLast,
        *,
        patches_layers: bool,
        hides_layout: bool,
        uses_onednn: bool = False,
    ) -> None:
        """With `hides_layout`, hooks find the weights as they were built, and dropout draws the masks that it would."""
        self._task, self.layout = task, layout
        self._patches_layers, self._hides_layout, self._uses_onednn = patches_layers, hides_layout, uses_onednn
        self._layers = FasterLayers()

    @contextlib.contextmanager
    def laid_out(self) -> Iterator[None]:
        try:
            self.layout.apply()
            yield
        finally:
            self.layout.undo()

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Afterwards the task is as it was built."""
        with self.laid_out():
            self._layers = self._choose_layers()
            try:
                self._layers.install()
                yield
            finally:
                self._layers.remove()

    def _choose_layers(self) -> FasterLayers:
        task = self._task if self._patches_layers else None
        return FasterLayers(
            task, keeps_dropout_masks=bool(self.layout) and self._hides_layout, uses_onednn=self._uses_onednn
        )

    def pause(self) -> None:
        """While the caller has the task."""
        self._layers.remove()
        if self.layout:
            self.layout.undo_when_used()

    def resume(self) -> None:
        if self.layout:
            self.layout.apply()
        self._layers.install()

    def call_hook(self, hook: Callable[..., Any], /, *arguments: Any) -> None:
        """Unlike a pass, a hook cannot be run again if it fails, so it finds the weights as they were built."""
        if not (self.layout and self._hides_layout):
            hook(*arguments)
            return
        self.layout.undo_when_used()
        try:
            hook(*arguments)
        finally:
            self.layout.apply()

    def give_up_layout(self) -> None:
        self.layout.undo()
        self.layout = ChannelsLast()
        self._layers.remove()
        self._layers = self._choose_layers()
        self._layers.install()
