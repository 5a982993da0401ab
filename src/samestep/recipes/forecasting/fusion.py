"""SIMPL's symmetric fusion: every token attends to every other in its scene, through their relative pose.

The work lies in the pairs, so whatever can be done for a token is not done for a pair. A plain reading multiplies
each pair by six square matrices in a layer; this needs two.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from samestep.recipes.forecasting.batch import Batch, Pairs
from samestep.recipes.forecasting.encoders import Dense

HEADS = 8
_DISTANCE_SCALE_METRES = 50.0


def relative_poses(poses: Tensor, pairs: Pairs) -> Tensor:
    """(pairs, 5): the sender's direction and bearing as the receiver sees them, and their distance."""
    x, y, ux, uy = (column.index_select(0, pairs.receivers) for column in poses.T.contiguous())
    other_x, other_y, vx, vy = (column.index_select(0, pairs.senders) for column in poses.T.contiguous())
    dx, dy = x - other_x, y - other_y
    distance = (dx * dx + dy * dy).sqrt()
    # Between anchors that coincide but for rounding, the bearing would be noise.
    inverse = torch.where(distance > 1e-6, 1 / distance, 0.0)
    bearing = [(ux * dx + uy * dy) * inverse, (ux * dy - uy * dx) * inverse]
    return torch.stack([ux * vx + uy * vy, ux * vy - uy * vx, *bearing, distance / _DISTANCE_SCALE_METRES], 1)


class FusionLayer(nn.Module):
    def __init__(self, width: int, dropout: float, updates_edges: bool) -> None:
        super().__init__()
        self.message = Dense(3 * width, width)
        self.edge = Dense(width, width) if updates_edges else None
        self.edge_norm = nn.LayerNorm(width) if updates_edges else None
        self.attention = nn.MultiheadAttention(width, HEADS)  # for its weights and their initialisation
        self.attention_norm = nn.LayerNorm(width)
        self.expand = nn.Linear(width, 2 * width)
        self.contract = nn.Linear(2 * width, width)
        self.output_norm = nn.LayerNorm(width)
        self.dropout = nn.Dropout(dropout)

    def forward(self, tokens: Tensor, edges: Tensor, pairs: Pairs, edges_wanted: int) -> tuple[Tensor, Tensor]:
        """The new tokens of the receivers in `pairs`, and the first `edges_wanted` new edges."""
        x = tokens[: len(pairs.mask)]
        of_edge, of_receiver, of_sender = self.message.linear.weight.chunk(3, 1)
        summed = F.linear(edges, of_edge)
        summed += F.linear(x, of_receiver, self.message.linear.bias).index_select(0, pairs.receivers)
        summed += F.linear(tokens, of_sender).index_select(0, pairs.senders)
        messages = self.message.norm(summed).relu_()
        if self.edge is not None and self.edge_norm is not None:
            edges = self.edge_norm(_first(edges, edges_wanted) + self.edge(_first(messages, edges_wanted)))
        x = self.attention_norm(x + self.dropout(self._attend(x, messages, pairs)))
        hidden = self.dropout(self.expand(x).relu_())
        return self.output_norm(x + self.dropout(self.contract(hidden))), edges

    def _attend(self, x: Tensor, messages: Tensor, pairs: Pairs) -> Tensor:
        width = x.shape[1]
        query_weight, key_weight, value_weight = self.attention.in_proj_weight.chunk(3)
        query_bias, _, value_bias = self.attention.in_proj_bias.chunk(3)  # a key's bias cancels in the softmax
        grid = messages.new_zeros(pairs.mask.numel(), width).index_copy_(0, pairs.slots, messages)
        grid = grid.view(*pairs.mask.shape, width)

        queries = F.linear(x, query_weight, query_bias).view(len(x), HEADS, -1) * (width // HEADS) ** -0.5
        probes = torch.einsum("rhd,hdw->rhw", queries, key_weight.view(HEADS, -1, width))
        scores = torch.bmm(grid, probes.transpose(1, 2)).transpose(1, 2)
        weights = self.dropout(scores.masked_fill(~pairs.mask[:, None], -torch.inf).softmax(-1))
        values = torch.einsum("rhw,hdw->rhd", torch.bmm(weights, grid), value_weight.view(HEADS, -1, width))
        # After dropout the weights no longer add up to one.
        values = values + weights.sum(-1, keepdim=True) * value_bias.view(HEADS, -1)
        return self.attention.out_proj(values.flatten(1))


def _first(rows: Tensor, count: int) -> Tensor:
    return rows if count == len(rows) else rows[:count]  # even a whole slice costs a copy in backward


class Fusion(nn.Module):
    def __init__(self, width: int, layers: int, dropout: float) -> None:
        super().__init__()
        self.actor_input = Dense(width, width)
        self.lane_input = Dense(width, width)
        self.pose_input = Dense(5, width)
        self.layers = nn.ModuleList(FusionLayer(width, dropout, number < layers - 1) for number in range(layers))

    def forward(self, actors: Tensor, lanes: Tensor | None, batch: Batch) -> Tensor:
        """The actors' tokens."""
        tokens = self.actor_input(actors)
        if lanes is not None:
            tokens = torch.cat([tokens, self.lane_input(lanes)])
        # Only actors are decoded, so the last layer sends nothing to a lane piece.
        receivers, senders, mask, slots = batch.pairs
        count = batch.actor_pairs
        to_actors = Pairs(receivers[:count], senders[:count], mask[: len(actors)], slots[:count])
        plan = [batch.pairs] * (len(self.layers) - 1) + [to_actors]

        poses = relative_poses(torch.cat([batch.actor_poses, batch.lane_poses]), plan[0])
        edges = self.pose_input(poses.to(self.pose_input.linear.weight.dtype))
        for layer, pairs, following in zip(self.layers, plan, [*plan[1:], to_actors], strict=True):
            tokens, edges = layer(tokens, edges, pairs, len(following.slots))
        return tokens
