"""BYOL (Grill et al., 2020): a network learns to predict what a slow average of itself makes of another view."""

import copy
from typing import Annotated, Any

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn
from torch.nn import functional

import samestep
from samestep.recipes.graph.byol.names import from_dlas, to_dlas
from samestep.recipes.graph.parts import Network


def _head(inputs: int, hidden: int, outputs: int) -> nn.Sequential:
    first = nn.Linear(inputs, hidden, bias=False)  # batch norm would remove a bias
    return nn.Sequential(first, nn.BatchNorm1d(hidden), nn.ReLU(), nn.Linear(hidden, outputs))


class Byol(Network):
    """A backbone with BYOL's projector, predictor and target copy: two views to predictions and their targets."""

    def __init__(
        self,
        backbone: nn.Module,
        features: PositiveInt | None = None,
        hidden: PositiveInt = 4096,
        output: PositiveInt = 256,
        decay: Annotated[float, Field(ge=0, le=1)] = 0.99,
    ) -> None:
        super().__init__()
        features = features or getattr(backbone, "num_features", None)
        if features is None:
            raise samestep.InputError("give the length of the vectors that this backbone returns.", key="features")
        self.decay = decay
        self.backbone = backbone
        self.projector = _head(features, hidden, output)
        self.predictor = _head(output, hidden, output)
        # In training mode, so that it normalises by the batch as the online network does, and keeps its own statistics.
        self.target = copy.deepcopy(self._online()).requires_grad_(False).train()

    def _online(self) -> nn.Sequential:
        return nn.Sequential(self.backbone, self.projector)

    def forward(self, view_a: Tensor, view_b: Tensor) -> tuple[Tensor, Tensor]:
        """Both N×2×D: each view's prediction, and the target's projection of the other view."""
        predictions = [self.predictor(self.projector(self.backbone(view))) for view in (view_a, view_b)]
        with torch.no_grad():
            targets = [self.target(view) for view in (view_b, view_a)]
        return torch.stack(predictions, 1), torch.stack(targets, 1)

    def before_step(self) -> None:
        if self.step == self._first_step:  # the backbone may have been given weights since it was copied
            self.target.load_state_dict(self._online().state_dict())

    def after_update(self, sums: dict[str, Tensor], gather: dict[str, Any]) -> None:
        torch._foreach_lerp_(list(self.target.parameters()), list(self._online().parameters()), 1 - self.decay)

    def _after_update_if(self, applied: Tensor, sums: dict[str, Tensor], gather: dict[str, Any]) -> None:
        targets: list[Tensor] = list(self.target.parameters())
        moves = torch._foreach_sub(list(self._online().parameters()), targets)
        torch._foreach_mul_(moves, applied.to(moves[0].dtype) * (1 - self.decay))
        torch._foreach_add_(targets, moves)

    def import_weights(self, weights: dict[str, Any]) -> dict[str, Any]:
        return from_dlas(self.backbone, weights)

    def export_weights(self, weights: dict[str, Any], layout: str | None) -> dict[str, Any]:
        if layout not in (None, "dlas"):
            raise samestep.InputError(f"layout: there is no '{layout}'. Leave it out, or give dlas.")
        return to_dlas(self.backbone, weights) if layout else weights


def byol_loss(predictions: Tensor, targets: Tensor) -> dict[str, Tensor]:
    """2 − 2·cosine, summed over both directions. `spread` falls from about 1 to 0 if all targets become alike."""
    predictions, targets = (
        functional.normalize(x.to(torch.promote_types(x.dtype, torch.float32)), dim=-1) for x in (predictions, targets)
    )
    loss = (2 - 2 * (predictions * targets).sum(-1)).sum(1).mean()
    return {"loss": loss, "spread": targets.var(0, correction=0).sum(-1).mean().sqrt()}
