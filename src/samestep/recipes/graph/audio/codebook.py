"""A codebook that follows the vectors it is given, and the base of the networks that have one."""

import torch
from torch import Tensor

import samestep
from samestep.recipes.graph.parts import Network, Part

_SMOOTHING = 1e-5
_SPARES_PER_MICRO_BATCH = 64


def use_of_codes(counts: Tensor) -> dict[str, Tensor]:
    """The share of the codes that were chosen at all, and the number of equally likely codes of the same entropy."""
    shares = counts.double() / counts.sum().clamp(min=1)
    return {"codes_used": (counts > 0).double().mean(), "perplexity": torch.special.entr(shares).sum().exp()}


class Codebook(Part):
    """Each code is the running mean of the vectors that chose it. It moves once a step, by all micro-batches' sums.

    The buffers have the names and shapes of Tortoise's: the codes as columns, their running counts and running sums.
    """

    embed: Tensor
    cluster_size: Tensor
    embed_avg: Tensor

    def __init__(self, codes: int, width: int, decay: float, revive_below: float) -> None:
        super().__init__()
        self.size, self.decay, self.revive_below = codes, decay, revive_below
        self.register_buffer("embed", torch.randn(width, codes))
        # Counts and sums both start at 0, so that their ratio is a true mean from the first step on.
        self.register_buffer("cluster_size", torch.zeros(codes))
        self.register_buffer("embed_avg", torch.zeros(width, codes))

    @torch.no_grad()
    def closeness(self, vectors: Tensor) -> Tensor:
        """Vectors × codes: minus the squared distance, but for a term that is the same for all the codes."""
        with torch.autocast(vectors.device.type, enabled=False):
            return torch.addmm(-self.embed.square().sum(0), vectors.to(self.embed.dtype), self.embed, alpha=2)

    def look_up(self, codes: Tensor) -> Tensor:
        return self.embed.T[codes]

    def replace(self, vectors: Tensor, codes: Tensor) -> Tensor:
        """The codes' values, through which the gradient goes straight to the vectors."""
        return self.look_up(codes) + (vectors - vectors.detach())

    def learn(self, vectors: Tensor, codes: Tensor) -> None:
        if not self.is_learning:
            return
        vectors = vectors.detach().to(self.embed.dtype)
        self.add_sums(
            counts=codes.new_zeros(self.size).index_add_(0, codes, torch.ones_like(codes)),
            vectors=vectors.new_zeros(self.size, len(self.embed)).index_add_(0, codes, vectors),
        )
        if self.revive_below:
            lots = torch.randperm(len(vectors), device=vectors.device)
            self.add_gather(spares=vectors[lots[:_SPARES_PER_MICRO_BATCH]])

    def after_update(self, sums: dict[str, Tensor], gather: dict[str, Tensor]) -> None:
        if not sums:
            return
        counts = sums["counts"]
        self.cluster_size.lerp_(counts.to(self.cluster_size.dtype), 1 - self.decay)
        self.embed_avg.lerp_(sums["vectors"].T, 1 - self.decay)
        total = self.cluster_size.sum()
        smoothed = (self.cluster_size + _SMOOTHING) * total / (total + self.size * _SMOOTHING)
        self.embed.copy_(torch.where(self.cluster_size > 0, self.embed_avg / smoothed, self.embed))
        if self.revive_below:
            self._revive(gather["spares"])
        for name, value in use_of_codes(counts).items():
            self.log_value(name, value)
        if self.pictures_due:
            self.log_histogram("codes", torch.repeat_interleave(counts))

    def _after_update_if(self, applied: Tensor, sums: dict[str, Tensor], gather: dict[str, Tensor]) -> None:
        before = [buffer.clone() for buffer in self.buffers()]
        self.after_update(sums, gather)
        for buffer, earlier in zip(self.buffers(), before, strict=True):
            buffer.copy_(buffer.where(applied, earlier))

    def _revive(self, spares: Tensor) -> None:
        """The rarest codes move to vectors of this step, and start again from the mean count."""
        mean = self.cluster_size.mean()
        # With a batch that is small for the codebook, every code would be under a fixed limit.
        limit = (mean / 4).clamp(max=self.revive_below)
        rarest = self.cluster_size.argsort(stable=True)[: len(spares)]
        is_dead = self.cluster_size[rarest] < limit  # those come first
        # Evenly from all the micro-batches, which may be sorted by length.
        places = torch.arange(len(rarest), device=rarest.device) * len(spares) // is_dead.sum().clamp(min=1)
        chosen = spares[places.where(is_dead, 0)].T
        for buffer, revived in ((self.embed, chosen), (self.embed_avg, chosen * mean), (self.cluster_size, mean)):
            buffer[..., rarest] = revived.where(is_dead, buffer[..., rarest])


class Quantizer(Network):
    """`forward(mel, lengths)` returns the reconstruction, the codes, and then terms for the loss."""

    codebook: Codebook
    bands: int
    frames_per_code = 1
    context_frames = 0
    """How far a code looks beyond its own frames, to either side."""

    def encode(self, mel: Tensor, lengths: Tensor | None = None) -> Tensor:
        """The codes alone, with time as the last axis. The codebook learns nothing from them."""
        raise NotImplementedError

    def decode(self, codes: Tensor) -> Tensor:
        raise NotImplementedError

    def count_codes(self, frames: Tensor) -> Tensor:
        return (frames + self.frames_per_code - 1) // self.frames_per_code

    def check_input(self, mel: Tensor) -> None:
        if mel.dim() != 3 or mel.shape[1] != self.bands:
            raise samestep.InputError(
                f"The quantiser takes clips × {self.bands} bands × frames, but got {tuple(mel.shape)}. "
                "Give it a mel, and the same 'bands' as log_mel has."
            )
