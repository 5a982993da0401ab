"""DeepCAM's loss and score."""

import torch
from torch import Tensor, nn

import samestep
from samestep.recipes.climate.data import Batch
from samestep.recipes.climate.layout import CLASSES

CLASS_SHARES = (0.986267818390377, 0.0004578708870701058, 0.01327431072255291)
CLASS_WEIGHTS = tuple(share**-0.125 for share in CLASS_SHARES)


def sample_losses(logits: Tensor, labels: Tensor, class_weights: Tensor) -> Tensor:
    """Divided by the number of cells. PyTorch's weighted mean would divide by the sum of their weights."""
    return nn.functional.cross_entropy(logits, labels.long(), class_weights, reduction="none").mean((1, 2))


def class_ious(predictions: Tensor, labels: Tensor) -> Tensor:
    """Samples × classes. A class that is in neither the labels nor the prediction scores 1."""
    classes = torch.arange(len(CLASSES), dtype=torch.uint8, device=labels.device)[:, None]
    predicted, present = (cells.flatten(1).byte()[:, None] == classes for cells in (predictions, labels))
    shared, either = (predicted & present).sum(2), (predicted | present).sum(2)
    return torch.where(either > 0, shared.double() / either, 1.0)


class ClimateSegmentation(samestep.Task):
    class_weights: Tensor

    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.net = net
        self.register_buffer("class_weights", torch.tensor(CLASS_WEIGHTS), persistent=False)

    def _score(self, batch: Batch) -> tuple[Tensor, Tensor]:
        fields, labels = batch
        logits = self.net(fields)
        return sample_losses(logits, labels, self.class_weights), class_ious(logits.detach().argmax(1), labels)

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        losses, ious = self._score(batch)
        return {"loss": losses.mean(), "iou": ious.mean()}

    def evaluate(self, batch: Batch) -> dict[str, Tensor]:
        losses, ious = self._score(batch)
        by_class = {f"iou/{name}": ious[:, number] for number, name in enumerate(CLASSES)}
        return {"loss": losses, "iou": ious.mean(1), **by_class}

    def predict(self, batch: Batch) -> Tensor:
        """Each cell's class."""
        return self.net(batch[0]).argmax(1)
