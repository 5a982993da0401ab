"""Shifted crops of one image, and the loss that asks a network to treat them alike."""

import torch
from pydantic import PositiveInt
from torch import Tensor, nn
from torch.nn import functional as F

import samestep
from samestep.recipes.graph.parts import Injector, Loss


class ImagePatch(Injector):
    """The corner patches of `size` pixels: top left, top right, bottom left, bottom right. In evaluation, the image."""

    def __init__(self, size: PositiveInt) -> None:
        super().__init__()
        self.size = size

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        if not self.training:
            return (images,) * 4
        if min(images.shape[-2:]) < self.size:
            height, width = images.shape[-2:]
            raise samestep.InputError(f"image_patch cannot cut a `size` of {self.size} from {width}×{height} pixels.")
        ends = (slice(None, self.size), slice(-self.size, None))
        return tuple(images[..., rows, columns] for rows in ends for columns in ends)


class Translational(Loss):
    """L1, where they overlap, between the `output` for the top left `patch` of `whole` and that for another corner."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, output: Tensor, patch: Tensor, whole: Tensor) -> Tensor:
        height, width = patch.shape[-2:]
        down, right = whole.shape[-2] - height, whole.shape[-1] - width
        if not (0 <= down < height and 0 <= right < width):
            raise samestep.InputError(
                f"translational: patches of {width}×{height} in the corners of {whole.shape[-1]}×{whole.shape[-2]} "
                "pixels do not overlap. A patch must have over half the side of the whole."
            )
        top, left = ((0, right), (down, 0), (down, right))[int(torch.randint(3, ()))]
        other = self.network(whole[..., top : top + height, left : left + width])
        shared = output[..., top * output.shape[-2] // height :, left * output.shape[-1] // width :]
        return F.l1_loss(shared, other[..., : shared.shape[-2], : shared.shape[-1]])
