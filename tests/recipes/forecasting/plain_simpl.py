"""SIMPL read plainly from its description, one scene at a time: the reference for the tests and the benchmark.

It shares no code with the recipe. Its weights have the names that SIMPL's own checkpoints use.
"""

import math

import torch
from torch import nn
from torch.nn import functional as F


def dense(*widths, last=None):
    layers = []
    for a, b in zip(widths, widths[1:], strict=False):  # noqa: RUF007
        layers += [nn.Linear(a, b), nn.LayerNorm(b), nn.ReLU(inplace=True)]
    return nn.Sequential(*layers, *([nn.Linear(widths[-1], last)] if last else []))


def holder(**members):
    return nn.ModuleDict(members)


class Block(nn.Module):
    def __init__(self, a, b, stride=1):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv1d(a, b, 3, stride, 1, bias=False), nn.GroupNorm(1, b)
        self.conv2, self.bn2 = nn.Conv1d(b, b, 3, 1, 1, bias=False), nn.GroupNorm(1, b)
        changes = a != b or stride != 1
        self.downsample = nn.Sequential(nn.Conv1d(a, b, 1, stride, bias=False), nn.GroupNorm(1, b)) if changes else None

    def forward(self, x):
        y = self.bn2(self.conv2(F.relu(self.bn1(self.conv1(x)))))
        return F.relu(y + (self.downsample(x) if self.downsample else x))


def relative_pose(poses):
    """[i, j] is for receiver i and sender j."""
    p, u = poses[:, :2], poses[:, 2:]
    d, ui, uj = p[:, None] - p[None], u[:, None], u[None]

    def cos_and_sin(a, b):
        size = a.norm(dim=-1) * b.norm(dim=-1) + 1e-10
        return [(a * b).sum(-1) / size, (a[..., 0] * b[..., 1] - a[..., 1] * b[..., 0]) / size]

    return torch.stack([*cos_and_sin(ui, uj), *cos_and_sin(ui, d), d.norm(dim=-1) / 50], -1)


class PlainSimpl(nn.Module):
    def __init__(self, version, output, dropout=0.1):
        super().__init__()
        channels, widths, lane_channels, self.steps, self.degree = {
            "av1": (3, [32, 64, 128], 10, 30, 5),
            "av2": (14, [32, 64, 128, 256], 16, 60, 7),
        }[version]
        self.form, self.drop = output, nn.Dropout(dropout)
        self.actor_net = holder(
            groups=nn.ModuleList(
                nn.Sequential(Block(a, b, 1 if b == 32 else 2), Block(b, b))
                for a, b in zip([channels, *widths], widths, strict=False)
            ),
            lateral=nn.ModuleList(
                holder(conv=nn.Conv1d(a, 128, 3, 1, 1, bias=False), norm=nn.GroupNorm(1, 128)) for a in widths
            ),
            output=Block(128, 128),
        )
        blocks = {
            name: holder(fc1=dense(128, 128, 128), fc2=dense(256, 128, 128), norm=nn.LayerNorm(128))
            for name in ("aggre1", "aggre2")
        }
        self.lane_net = holder(proj=dense(lane_channels, 128), **blocks)
        layers = nn.ModuleList(
            holder(
                proj_memory=dense(384, 128),
                **({"proj_edge": dense(128, 128), "norm_edge": nn.LayerNorm(128)} if number < 3 else {}),
                multihead_attn=nn.MultiheadAttention(128, 8, dropout),
                linear1=nn.Linear(128, 256),
                linear2=nn.Linear(256, 128),
                norm2=nn.LayerNorm(128),
                norm3=nn.LayerNorm(128),
            )
            for number in range(4)
        )
        self.fusion_net = holder(
            proj_actor=dense(128, 128),
            proj_lane=dense(128, 128),
            proj_rpe_scene=dense(5, 128),
            fuse_scene=holder(fusion=layers),
        )
        self.pred_net = holder(
            multihead_proj=dense(128, 384, 768),
            cls=dense(128, 128, 128, last=1),
            reg=dense(128, 128, 128, last=2 * (self.steps if output == "raw" else self.degree + 1)),
        )

    def encode_actors(self, history):
        x, laterals = history.transpose(1, 2), []
        for group, lateral in zip(self.actor_net.groups, self.actor_net.lateral, strict=True):
            x = group(x)
            laterals.append(lateral.norm(lateral.conv(x)))
        x = laterals[-1]
        for finer in laterals[-2::-1]:
            x = F.interpolate(x, scale_factor=2, mode="linear", align_corners=False) + finer
        return self.actor_net.output(x)[:, :, -1]

    def encode_lanes(self, lanes):
        x = self.lane_net.proj(lanes)
        for block in (self.lane_net.aggre1, self.lane_net.aggre2):
            h = block.fc1(x)
            x = block.norm(x + block.fc2(torch.cat([h, h.max(1, keepdim=True).values.expand_as(h)], -1)))
        return x.max(1).values

    def fuse(self, x, poses):
        # Laid out as [sender, receiver], which is how the attention takes keys for a batch of single queries.
        e, n = self.fusion_net.proj_rpe_scene(relative_pose(poses).transpose(0, 1).to(x.dtype)), len(x)
        for layer in self.fusion_net.fuse_scene.fusion:
            m = layer.proj_memory(torch.cat([e, x[None].expand(n, n, -1), x[:, None].expand(n, n, -1)], -1))
            if "proj_edge" in layer:
                e = layer.norm_edge(e + layer.proj_edge(m))
            x = layer.norm2(x + self.drop(layer.multihead_attn(x[None], m, m, need_weights=False)[0][0]))
            x = layer.norm3(x + self.drop(layer.linear2(self.drop(F.relu(layer.linear1(x))))))
        return x

    def curve(self, points):
        if self.form == "raw":
            return points, torch.gradient(points, spacing=0.1, dim=2)[0]
        tau, n = torch.linspace(0, 1, self.steps, dtype=points.dtype)[:, None], self.degree
        P = [points[:, :, i, None] for i in range(n + 1)]
        if self.form == "monomial":
            positions = sum(tau**i * P[i] for i in range(n + 1))
            slopes = sum(i * tau ** (i - 1) * P[i] for i in range(1, n + 1))
        else:
            positions = sum(math.comb(n, i) * (1 - tau) ** (n - i) * tau**i * P[i] for i in range(n + 1))
            slopes = n * sum(
                math.comb(n - 1, i) * (1 - tau) ** (n - 1 - i) * tau**i * (P[i + 1] - P[i]) for i in range(n)
            )
        return positions, slopes / (0.1 * (self.steps - 1))

    def forward(self, scene):
        """Positions, velocities and probabilities of the scene's actors."""
        dtype = self.pred_net.cls[0].weight.dtype
        history, lanes = (torch.from_numpy(array).to(dtype) for array in (scene.history, scene.lanes))
        poses = torch.cat([torch.from_numpy(scene.actor_poses), torch.from_numpy(scene.lane_poses)])
        actors = self.fusion_net.proj_actor(self.encode_actors(history))
        x = self.fuse(torch.cat([actors, self.fusion_net.proj_lane(self.encode_lanes(lanes))]), poses)
        modes = self.pred_net.multihead_proj(x[: len(actors)]).view(-1, 6, 128)
        positions, velocities = self.curve(self.pred_net.reg(modes).view(len(actors), 6, -1, 2))
        return positions, velocities, self.pred_net.cls(modes)[..., 0].softmax(1)
