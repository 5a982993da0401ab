"""The optimisers of DL-Art-School's script that samestep's settings cannot state."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

import samestep
from samestep.recipes.graph.dlas.schedules import rate_at, share_of_rate
from samestep.recipes.graph.dlas.settings import OptimizerEntry, ScheduleEntry

_NORMS = (nn.modules.batchnorm._NormBase, nn.GroupNorm, nn.LayerNorm)


def biases_and_norms(network: nn.Module, *, embeddings: bool) -> set[nn.Parameter]:
    kinds = (*_NORMS, nn.Embedding, nn.EmbeddingBag) if embeddings else _NORMS
    spared = {p for module in network.modules() if isinstance(module, kinds) for p in module.parameters()}
    return spared | {parameter for name, parameter in network.named_parameters() if name.endswith(".bias")}


# Classes that samestep does not know are never sharded, so the clipping and the hooks see whole gradients.
class Adam(torch.optim.Adam):
    pass


class AdamW(torch.optim.AdamW):
    pass


class SGD(torch.optim.SGD):
    pass


class Larc(torch.optim.Optimizer):
    """LARC with clipping (Ginsburg et al., 2018). A group that is `plain` takes bare gradient steps."""

    def __init__(self, params: Any, lr: float, momentum: float, weight_decay: float, trust: float) -> None:
        defaults = {"lr": lr, "momentum": momentum, "weight_decay": weight_decay, "trust": trust, "plain": False}
        super().__init__(params, defaults)

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for parameter in (parameter for parameter in group["params"] if parameter.grad is not None):
                move = parameter.grad if group["plain"] else self._velocity(parameter, parameter.grad, group)
                parameter.add_(move, alpha=-group["lr"])

    def _velocity(self, parameter: Tensor, gradient: Tensor, group: dict[str, Any]) -> Tensor:
        size, slope, decay = parameter.norm(), gradient.norm(), group["weight_decay"]
        share = (group["trust"] * size / (group["lr"] * (slope + decay * size + 1e-8))).clamp(max=1)
        move = torch.where((size > 0) & (slope > 0), share * gradient.add(parameter, alpha=decay), gradient)
        if "momentum_buffer" not in self.state[parameter]:
            self.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
        return self.state[parameter]["momentum_buffer"].mul_(group["momentum"]).add_(move)


def width_multiple(name: str, parameter: Any) -> float | None:
    """μP's, for a tensor with two dimensions that grow with the width. Otherwise None."""
    if not hasattr(parameter, "infshape"):
        raise samestep.InputError(f"mu_adamw: '{name}' has no infshape. Call mup.set_base_shapes in the network.")
    if parameter.infshape.ninf() > 2:
        raise samestep.InputError(f"mu_adamw: '{name}' has more than two dimensions that grow with the width.")
    return parameter.infshape.width_mult() if parameter.infshape.ninf() == 2 else None


def make_optimizer(entry: OptimizerEntry, network: nn.Module) -> torch.optim.Optimizer:
    """Each group's `place` is that of the script's group which it stems from."""
    is_adam = "adam" in entry.name
    spared = set() if entry.name == "sgd" else biases_and_norms(network, embeddings=is_adam)
    groups: dict[tuple[Any, ...], dict[str, Any]] = {}
    for name, parameter in network.named_parameters():
        tag, is_spared = getattr(parameter, "PARAM_GROUP", ""), parameter in spared
        tag = tag if tag in entry.groups else ""
        width = (width_multiple(name, parameter) if entry.name == "mu_adamw" else None) or 1
        group: dict[str, Any] = {"params": [], "lr": entry.groups.get(tag, entry.lr) / width}
        group["weight_decay"] = 0 if is_spared else entry.weight_decay * width
        group["place"] = int(is_spared) if is_adam else ["", *entry.groups].index(tag)
        group |= {"plain": is_spared} if entry.name == "lars" else {}
        key = (tag, is_spared, width)
        groups.setdefault(key, group)["params"].append(parameter)
    if unused := entry.groups.keys() - {key[0] for key in groups}:
        raise samestep.InputError(f"param_groups: no parameter of the network has the PARAM_GROUP '{min(unused)}'.")
    ordered = [groups[key] for key in sorted(groups)]
    if entry.name == "lars":
        return Larc(ordered, entry.lr, entry.momentum, entry.weight_decay, entry.trust)
    if entry.name == "sgd":
        return SGD(ordered, entry.lr, entry.momentum)
    return (Adam if entry.name == "adam" else AdamW)(ordered, entry.lr, entry.betas)


def correct_group_rates(optimizer: torch.optim.Optimizer, entry: ScheduleEntry, step: Callable[[], int]) -> None:
    """A phase's schedule scales all groups alike. A floor, a forced rate and a group's own start do not."""
    count = 1 + max(group["place"] for group in optimizer.param_groups)
    if 0 < len(entry.group_starts) < count:
        raise samestep.InputError(f"progressive_starts: give one for each of the optimiser's {count} groups.")
    own = [entry.model_copy(update={"lr": group["lr"]}) for group in optimizer.param_groups]
    rates: list[float] = []

    def before(*_: object) -> None:
        rates[:] = [group["lr"] for group in optimizer.param_groups]
        for group, schedule in zip(optimizer.param_groups, own, strict=True):
            if scaled := schedule.lr * share_of_rate(entry, step(), 0):
                group["lr"] *= rate_at(schedule, step(), group["place"]) / scaled

    def after(*_: object) -> None:
        for group, rate in zip(optimizer.param_groups, rates, strict=True):
            group["lr"] = rate

    optimizer.register_step_pre_hook(before)
    optimizer.register_step_post_hook(after)


def keep_state_on_cpu(optimizer: torch.optim.Optimizer) -> None:
    """Between updates, so that the passes have its memory."""

    def move(to_cpu: bool) -> None:
        for parameter, state in optimizer.state.items():
            device = "cpu" if to_cpu else parameter.device
            state.update({key: value.to(device) for key, value in state.items() if key != "step"})

    optimizer.register_step_pre_hook(lambda *_: move(False))
    optimizer.register_step_post_hook(lambda *_: move(True))
