"""`log.grad_norms`: the groups of parameters whose gradient norms are logged."""

from typing import Literal

from torch import nn

from samestep.patterns import matches

_MOST_GROUPS = 32

Groups = dict[str, list[nn.Parameter]]


def norm_groups(task: nn.Module, trained: list[nn.Parameter], wanted: dict[str, list[str]] | Literal["auto"]) -> Groups:
    """`trained` are one phase's parameters."""
    if isinstance(wanted, dict):
        named = list(task.named_parameters(remove_duplicate=False))
        return {group: [p for name, p in named if matches(name, patterns)] for group, patterns in wanted.items()}
    own = set(trained)
    paths = [(name.split(".")[:-1] or [name], p) for name, p in task.named_parameters() if p in own]
    chosen: Groups = {}
    for depth in range(1, 1 + max((len(path) for path, _ in paths), default=0)):
        groups: Groups = {}
        for path, parameter in paths:
            groups.setdefault(".".join(path[:depth]), []).append(parameter)
        if len(groups) > _MOST_GROUPS and len(chosen) > 1:  # one group would only repeat `grad_norm`
            break
        chosen = groups
    return chosen
