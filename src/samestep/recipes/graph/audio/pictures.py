"""Mel spectrograms as pictures."""

import torch
from torch import Tensor, nn

import samestep
from samestep.recipes.graph.audio.padding import unpadded

_MOST_CLIPS, _MOST_FRAMES, _LEAST_HEIGHT = 16, 1000, 160
_QUIET_TO_LOUD = ((0.02, 0.0, 0.1), (0.3, 0.05, 0.5), (0.75, 0.2, 0.45), (1.0, 0.55, 0.2), (1.0, 1.0, 0.75))
_GREY = 0.5


def draw_mel(mel: Tensor, other: Tensor | None = None, lengths: Tensor | None = None) -> Tensor:
    """A mel, and under it another in the same colours, such as its reconstruction. Padding is grey."""
    mels = [mel] if other is None else [mel, other]
    if any(each.dim() != 3 or each.shape != mel.shape for each in mels):
        shapes = " and ".join(str(tuple(each.shape)) for each in mels)
        raise samestep.InputError(f"The picture 'mel' takes mels of one shape, clips × bands × frames, not {shapes}.")
    real = unpadded(mel, lengths)[:_MOST_CLIPS, :_MOST_FRAMES].cpu()
    values = torch.stack(mels)[:, :_MOST_CLIPS, :, :_MOST_FRAMES].detach().float().cpu().flip(2)
    low, high = values[0].mT[real].aminmax()
    levels = ((values - low) / (high - low)).nan_to_num().clamp(0, 1).mul(255).round().long()
    palette = nn.functional.interpolate(torch.tensor(_QUIET_TO_LOUD).T[None], 256, mode="linear", align_corners=True)[0]
    coloured = torch.where(real[:, None], palette[:, levels], _GREY)  # colours × mels × clips × bands × frames
    ruled = nn.functional.pad(coloured, (0, 0, 0, 1), value=_GREY)
    pictures = ruled.permute(2, 0, 1, 3, 4).flatten(2, 3)
    return nn.functional.interpolate(pictures, scale_factor=max(1, _LEAST_HEIGHT // mel.shape[1]))
