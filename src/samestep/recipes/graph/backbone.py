"""Any timm network as a function from images to one vector each."""

import contextlib
from typing import Any

import torch
from pydantic import PositiveInt
from torch import Tensor, nn

import samestep
from samestep.recipes.common import timm_models
from samestep.recipes.graph.parts import Network
from samestep.serving import Traceable


class _Reached(Exception):
    """Ends a forward pass at the tapped layer, so that nothing after it is computed."""


class TimmBackbone(Network):
    """A timm network without its classifier: images in [0, 1] to vectors, pooled at its end or at the named `layer`."""

    mean: Tensor
    std: Tensor

    def __init__(
        self,
        model: str = "resnet50",
        layer: str | None = None,
        pretrained: bool = False,
        size: PositiveInt | None = None,
    ) -> None:
        super().__init__()
        model = model.removeprefix("timm/")
        card = timm_models.card_of(model)
        self.size, self._has_fixed_size, self._layer = size or card.input_size[-1], card.fixed_input_size, layer
        fixed = {"img_size": self.size} if card.fixed_input_size else {}
        self.net = timm_models.create(model, pretrained, num_classes=0, **fixed)
        if layer is not None and layer not in dict(self.net.named_modules()):
            children = ", ".join(name for name, _ in self.net.named_children())
            raise samestep.InputError(f"{model} has no layer '{layer}'. At its top it has {children}.", key="layer")
        self.register_buffer("mean", torch.tensor(card.mean).reshape(-1, 1, 1), persistent=False)
        self.register_buffer("std", torch.tensor(card.std).reshape(-1, 1, 1), persistent=False)
        self.num_features = self._try_out(model)

    def _try_out(self, model: str) -> int:
        """The vectors' length. Layers past the tap are frozen: they stay only so that timm can load the weights."""
        self.eval()
        try:
            with torch.set_grad_enabled(self._layer is not None):
                vectors = self(torch.zeros(1, 3, self.size, self.size))
        except (RuntimeError, AssertionError) as error:
            text = f"{model} cannot take {self.size} px: {timm_models.in_one_line(error)}"
            raise samestep.InputError(text, key="size") from None
        self.train()
        if vectors.requires_grad:
            trainable = [parameter for parameter in self.parameters() if parameter.requires_grad]
            with torch.enable_grad():
                gradients = torch.autograd.grad(vectors.sum(), trainable, allow_unused=True)
            for parameter, gradient in zip(trainable, gradients, strict=True):
                parameter.requires_grad = gradient is not None
        return vectors.shape[1]

    def forward(self, images: Tensor) -> Tensor:
        images = (images - self.mean) / self.std
        features = self.net(images) if self._layer is None else self._tapped(images, self._layer)
        if features.dim() == 4:
            return features.mean((1, 2) if getattr(self.net, "output_fmt", None) == "NHWC" else (2, 3))
        return features.mean(1) if features.dim() == 3 else features

    def _tapped(self, images: Tensor, layer: str) -> Tensor:
        outputs: list[Any] = []

        def take(module: nn.Module, inputs: Any, output: Any) -> None:
            if not torch.compiler.is_exporting():
                outputs.append(output)
                raise _Reached
            # An exporter cannot follow an exception, so the pass goes on, and may change the output in place.
            outputs.append(output.clone())

        with self.net.get_submodule(layer).register_forward_hook(take), contextlib.suppress(_Reached):
            self.net(images)
        if not outputs or not isinstance(outputs[0], Tensor):
            raise samestep.InputError(f"'{layer}' is never called, or returns no tensor. Name another.", key="layer")
        return outputs[0]

    def import_weights(self, weights: dict[str, Any]) -> dict[str, Any]:
        own = self.net.state_dict()
        classifiers = self.net.pretrained_cfg.get("classifier") or ()
        heads = tuple(f"{name}." for name in ([classifiers] if isinstance(classifiers, str) else classifiers))
        return {
            f"net.{key}" if key in own else key: value for key, value in weights.items() if not key.startswith(heads)
        }

    def export_weights(self, weights: dict[str, Any], layout: str | None) -> dict[str, Any]:
        return {key.removeprefix("net."): value for key, value in super().export_weights(weights, layout).items()}

    def traceable(self) -> Traceable:
        axes = {0: "batch"} if self._has_fixed_size else {0: "batch", 2: "height", 3: "width"}
        side = self.size if self._has_fixed_size else max(self.size, 64)  # a map of 1×1 would fix the size
        return Traceable(self, {"images": torch.zeros(2, 3, side, side)}, {"images": axes}, ["embeddings"])
