"""`samestep predict` for a backbone."""

from collections.abc import Sequence
from pathlib import Path

import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from samestep.recipes.common.images import list_images
from samestep.recipes.graph.byol.data import centre_crop
from samestep.serving import Answer, Predictor


class Embeddings(Predictor):
    """A network's vector for the centre of each image, as `embedding`."""

    batch_size = 32

    def __init__(self, network: nn.Module, size: PositiveInt = 224) -> None:
        self._network, self._size = network, size

    def find(self, folder: Path) -> Sequence[Path]:
        return list_images(folder)

    def read(self, path: Path) -> Tensor:
        return centre_crop(path, self._size)

    def answer(self, samples: Sequence[Tensor]) -> Sequence[Answer]:
        images = torch.stack(list(samples)).to(next(self._network.parameters()).device)
        return [Answer({"embedding": vector}) for vector in self._network(images).flatten(1).tolist()]
