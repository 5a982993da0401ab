"""PSNR and SSIM as super-resolution papers report them."""

from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

import samestep

_WINDOW, _SIGMA = 11, 1.5
_C1, _C2 = (0.01 * 255) ** 2, (0.03 * 255) ** 2
_BEST_PSNR = 100.0  # a perfect image, such as a blank one, would make the mean infinite


def psnr_ssim(output: Tensor, target: Tensor, border: Annotated[int, Field(ge=0)] = 4) -> dict[str, Tensor]:
    """`psnr` and `ssim` on the Y channel of images rounded to 8 bits, without `border` pixels at each edge."""
    if output.shape != target.shape or output.dim() != 4 or output.shape[1] not in (1, 3):
        raise samestep.InputError(
            f"psnr_ssim needs Y or RGB images of one shape, not {tuple(output.shape)} and {tuple(target.shape)}. "
            "The network and the data set must have the same `scale`."
        )
    height, width = target.shape[-2:]
    border = min(border, (min(height, width) - 1) // 2)  # a tiny image keeps its middle
    ours, theirs = (_luma(image[..., border : height - border, border : width - border]) for image in (output, target))
    psnr = 10 * torch.log10(255**2 / (ours - theirs).square().mean((1, 2)))
    return {"psnr": psnr.clamp(max=_BEST_PSNR), "ssim": _ssim(ours, theirs)}


def _luma(images: Tensor) -> Tensor:
    levels = (images.double().clamp(0, 1) * 255).round()
    if levels.shape[1] == 1:  # it is the Y channel already
        return levels[:, 0]
    red, green, blue = (levels / 255).unbind(1)
    return 16 + 65.481 * red + 128.553 * green + 24.966 * blue


def _ssim(x: Tensor, y: Tensor) -> Tensor:
    mean_x, mean_y = _local_mean(x), _local_mean(y)
    product, squares = mean_x * mean_y, mean_x.square() + mean_y.square()
    covariance, variances = _local_mean(x * y) - product, _local_mean(x * x + y * y) - squares
    return ((2 * product + _C1) * (2 * covariance + _C2) / ((squares + _C1) * (variances + _C2))).mean((1, 2))


def _local_mean(planes: Tensor) -> Tensor:
    """Under a Gaussian window, wherever it fits. It is cut down for an image smaller than itself."""
    for dim in (1, 2):
        size = min(_WINDOW, planes.shape[dim])
        offsets = torch.arange(size, dtype=torch.float64) - (size - 1) / 2
        weights = torch.softmax(-offsets.square() / (2 * _SIGMA**2), 0).tolist()
        shifted = planes.unfold(dim, size, 1).unbind(-1)
        planes = torch.zeros_like(shifted[0])
        for weight, plane in zip(weights, shifted, strict=True):
            planes.add_(plane, alpha=weight)
    return planes
