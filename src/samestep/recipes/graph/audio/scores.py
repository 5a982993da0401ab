"""How well a quantiser does: its loss, and its scores on held-out clips. Padding counts nowhere."""

from typing import Any

import torch
from torch import Tensor, nn

import samestep
from samestep.recipes.graph.audio.codebook import Codebook, use_of_codes
from samestep.recipes.graph.audio.padding import NO_CODE, clip_mean, unpadded
from samestep.recipes.graph.parts import Evaluator


def mel_mse(reconstruction: Tensor, mel: Tensor, lengths: Tensor | None = None) -> Tensor:
    """The mean squared difference of two mels over each clip's own frames, averaged over the clips."""
    return clip_mean((reconstruction - mel).square().mean(1), unpadded(mel, lengths))


class MelError(Evaluator):
    """`mse` over all frames; `mean_mel_mse`, that of predicting each band's mean; and their ratio, `relative_mse`."""

    def forward(self, reconstruction: Tensor, mel: Tensor, lengths: Tensor | None = None) -> dict[str, samestep.Sum]:
        real = unpadded(mel, lengths)
        frames = mel.mT[real].double()
        return {
            "frames": samestep.Sum(len(frames)),
            "sums": samestep.Sum(frames.sum(0)),
            "squares": samestep.Sum(frames.square().sum(0)),
            "errors": samestep.Sum((reconstruction.mT[real] - frames).square().sum(0)),
        }

    def summarize(self, totals: dict[str, Any]) -> dict[str, Tensor]:
        mean, mean_square, error = (totals[name] / totals["frames"] for name in ("sums", "squares", "errors"))
        # The best constant answer. A band that is always empty adds nothing to it, so it cannot lower the ratio.
        baseline = (mean_square - mean.square()).clamp(min=0).mean()
        return {"mse": error.mean(), "mean_mel_mse": baseline, "relative_mse": error.mean() / baseline}


class CodeUse(Evaluator):
    """`codes_used`, the share of a quantiser's codes that the validation set chose, and their `perplexity`."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        sizes = [module.size for module in network.modules() if isinstance(module, Codebook)]
        if len(sizes) != 1:
            raise samestep.InputError(f"It must have one codebook, and has {len(sizes)}.", key="network")
        self.size = sizes[0]

    def forward(self, codes: Tensor) -> dict[str, samestep.Sum]:
        return {"counts": samestep.Sum(codes[codes != NO_CODE].cpu().bincount(minlength=self.size))}

    def summarize(self, totals: dict[str, Any]) -> dict[str, Tensor]:
        self.log_histogram("codes", torch.repeat_interleave(totals["counts"]))
        return use_of_codes(totals["counts"])
