"""A quantiser that describes each frame of music as a sum of a few codes, chosen in turn."""

from typing import Annotated, Any, Literal, NamedTuple

import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor, nn

import samestep
from samestep.recipes.graph.audio.codebook import Codebook, Quantizer
from samestep.recipes.graph.audio.music_names import from_dlas, to_dlas
from samestep.recipes.graph.audio.padding import NO_CODE, clip_mean, real_places, unpadded

_HEAD_WIDTH = 64
_Share = Annotated[float, Field(ge=0, lt=1)]


class _FeedForward(nn.Module):
    """A residual GEGLU block."""

    def __init__(self, norm: nn.Module, width: int, dropout: float) -> None:
        super().__init__()
        self.norm = norm
        self.expand = nn.Linear(width, 4 * width)
        self.dropout = nn.Dropout(dropout)
        self.project = nn.Linear(2 * width, width)
        nn.init.zeros_(self.project.weight)
        nn.init.zeros_(self.project.bias)

    def forward(self, x: Tensor) -> Tensor:
        value, gate = self.expand(self.norm(x)).chunk(2, -1)
        return x + self.project(self.dropout(value * nn.functional.gelu(gate)))


class _CausalLayer(nn.Module):
    """Takes one token at a time, and adds its key and value to `memory`, so that no round is computed twice."""

    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.norm = nn.RMSNorm(width, eps=1e-8)
        self.query_key_value = nn.Linear(width, 3 * heads * _HEAD_WIDTH, bias=False)
        self.dropout = nn.Dropout(dropout)
        self.project = nn.Linear(heads * _HEAD_WIDTH, width)
        self.feed_forward = _FeedForward(nn.RMSNorm(width, eps=1e-8), width, dropout)

    def forward(self, token: Tensor, memory: list[tuple[Tensor, Tensor]]) -> Tensor:
        query, key, value = self.query_key_value(self.norm(token)).unflatten(1, (3, -1, _HEAD_WIDTH)).unbind(1)
        memory.append((key, value))
        keys, values = (torch.stack(part) for part in zip(*memory, strict=True))
        attention = self.dropout(((query * keys).sum(-1, keepdim=True) * _HEAD_WIDTH**-0.5).softmax(0))
        return self.feed_forward(token + self.project((attention * values).sum(0).flatten(1)))


class _Round(NamedTuple):
    """One row for each frame that is no padding."""

    wanted: Tensor
    code: Tensor
    is_kept: Tensor
    total: Tensor
    error: Tensor
    magnitude: Tensor


class MusicQuantizer(Quantizer):
    """Five codes for each frame of a mel in [−1, 1]: returns the reconstruction, codes, round errors and magnitude.

    The errors are the MSE after each round k, times k / rounds. The magnitude is the mean squared code.
    """

    def __init__(
        self,
        bands: PositiveInt = 256,
        width: PositiveInt = 512,
        blocks: NonNegativeInt = 8,
        layers: PositiveInt = 3,
        heads: PositiveInt = 4,
        dropout: _Share = 0.1,
        codes: PositiveInt = 4096,
        rounds: PositiveInt = 5,
        start_temperature: PositiveFloat = 10,
        end_temperature: PositiveFloat = 1,
        cooling: _Share = 0.999,
        decay: _Share = 0.8,
        revive_below: NonNegativeFloat = 2,
        form: Literal["own", "dlas"] = "own",
    ) -> None:
        super().__init__()
        if rounds > codes:
            raise samestep.InputError(f"No code is chosen twice, so {rounds} rounds need as many codes.", key="codes")
        self.bands, self.rounds, self.form = bands, rounds, form
        self.start_temperature, self.end_temperature, self.cooling = start_temperature, end_temperature, cooling
        self.encoder = nn.Sequential(
            nn.Linear(bands, width), *(_FeedForward(nn.BatchNorm1d(width), width, dropout) for _ in range(blocks))
        )
        self.transformer = nn.ModuleList(_CausalLayer(width, heads, dropout) for _ in range(layers))
        self.to_code = nn.Linear(width, bands)
        self.to_token = nn.Linear(bands, width)
        self.codebook = Codebook(codes, bands, decay, revive_below)

    @property
    def temperature(self) -> float:
        return max(self.end_temperature, self.start_temperature * self.cooling**self.step)

    def forward(self, mel: Tensor, lengths: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        real, places = unpadded(mel, lengths), real_places(mel, lengths)
        rounds = self._choose(mel, places)
        self.codebook.learn(rounds.wanted.flatten(0, 1), rounds.code.flatten())
        if self.training:
            self.log_value("temperature", self.temperature)
        weights = torch.arange(1, self.rounds + 1, device=mel.device) / self.rounds
        errors = clip_mean(_spread(rounds.error, real, places, 0), real) * weights
        magnitude = clip_mean(_spread(rounds.magnitude, real, places, 0), real).mean()
        reconstruction = _spread(2 * rounds.total[-1].T - 1, real, places, -1).transpose(0, 1)
        return reconstruction, _kept_codes(rounds, real, places), errors, magnitude

    def encode(self, mel: Tensor, lengths: Tensor | None = None) -> Tensor:
        places = real_places(mel, lengths)
        return _kept_codes(self._choose(mel, places), unpadded(mel, lengths), places)

    def decode(self, codes: Tensor) -> Tensor:
        shares = self.codebook.look_up(codes).sigmoid() * (codes != NO_CODE)[..., None]
        return 2 * shares.sum(1).mT - 1

    def import_weights(self, weights: dict[str, Any]) -> dict[str, Any]:
        return from_dlas(self.state_dict(), weights) if weights.keys() & {"proj.weight", "proj.bias"} else weights

    def export_weights(self, weights: dict[str, Any], layout: str | None) -> dict[str, Any]:
        if layout not in (None, "dlas"):
            raise samestep.InputError(f"layout: there is no '{layout}'. Leave it out, or give dlas.")
        return to_dlas(weights) if (layout or self.form) == "dlas" else weights

    def _choose(self, mel: Tensor, places: Tensor) -> _Round:
        """All the rounds, stacked. Padding is left out, and so never reaches batch norm."""
        self.check_input(mel)
        frames = (mel.mT.flatten(0, 1).index_select(0, places) + 1) / 2
        token = self.encoder(frames)
        memories: list[list[tuple[Tensor, Tensor]]] = [[] for _ in self.transformer]
        rounds: list[_Round] = []
        total = torch.zeros_like(frames)
        for _ in range(self.rounds):
            for layer, memory in zip(self.transformer, memories, strict=True):
                token = layer(token.to(frames.dtype), memory)
            wanted = self.to_code(token)
            code = self._pick(wanted, [earlier.code for earlier in rounds])
            value = self.codebook.replace(wanted, code)
            share = value.sigmoid()
            is_kept = torch.ones_like(code, dtype=torch.bool)
            if rounds:
                is_kept = (total + share - frames).square().mean(1) <= rounds[-1].error
                if self.training:  # half of the harmful rounds stay, so that their gradient can mend them
                    is_kept |= torch.rand_like(rounds[-1].error) < 0.5
            share = share * is_kept[:, None]
            total = total + share
            error = (total - frames).square().mean(1)
            rounds.append(_Round(wanted, code, is_kept, total, error, value.square().mean(1)))
            token = self.to_token(share)
        return _Round(*map(torch.stack, zip(*rounds, strict=True)))

    def _pick(self, wanted: Tensor, taken: list[Tensor]) -> Tensor:
        scores = self.codebook.closeness(wanted)
        if self.training:
            minus_gumbel = torch.rand_like(scores).clamp_(min=1e-20).log_().neg_().log_()
            scores.sub_(minus_gumbel, alpha=self.temperature)
        if taken:
            scores.scatter_(1, torch.stack(taken, 1), -torch.inf)
        return scores.argmax(1)


def _spread(values: Tensor, real: Tensor, places: Tensor, filler: int) -> Tensor:
    """From rows × real frames to rows × clips × time."""
    return values.new_full((len(values), real.numel()), filler).index_copy(1, places, values).unflatten(1, real.shape)


def _kept_codes(rounds: _Round, real: Tensor, places: Tensor) -> Tensor:
    return _spread(torch.where(rounds.is_kept, rounds.code, NO_CODE), real, places, NO_CODE).transpose(0, 1)
