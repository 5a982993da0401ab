"""GPT-2, without transformers."""

from torch import nn
from torch.nn import functional as F


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.inward, self.outward = (
            nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width)),
            nn.Linear(width, width),
        )
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x):
        heads = self.inward(x).unflatten(2, (3, -1, 64)).permute(2, 0, 3, 1, 4)
        x = x + self.outward(F.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Positions(nn.Embedding):
    def forward(self, x):
        return x + self.weight[: x.shape[1]]


def gpt2(width=768, depth=12, words=50304):
    """By default, with 124 million parameters."""
    tokens, head = nn.Embedding(words, width), nn.Linear(width, words, bias=False)
    tokens.weight = head.weight
    return nn.Sequential(
        tokens, Positions(1024, width), *(Block(width) for _ in range(depth)), nn.LayerNorm(width), head
    )
