"""What gives a module that was built on the meta device its first values."""

from collections.abc import Callable
from typing import Any

from torch import nn

_UNKNOWN_TO_TRANSFORMERS = (nn.PReLU, nn.GRU, nn.RNN, nn.Bilinear)


def fill_module(task: nn.Module, path: str, own: Callable[[nn.Module], object] | None) -> None:
    """As the module's library would have, and then by the job's `own` function."""
    names = path.split(".") if path else []
    outer: list[Any] = [task.get_submodule(".".join(names[:depth])) for depth in range(len(names) + 1)]
    module = outer[-1]
    model = next((each for each in reversed(outer) if _is_of_transformers(each)), None)
    if hasattr(module, "reset_lora_parameters"):
        _reset_lora(module, outer)
    elif any(name in getattr(each, "adapter_layer_names", ()) for each, name in zip(outer, names, strict=False)):
        pass  # a part of one of PEFT's adapters, which must not get an ordinary layer's values
    elif model is not None and not isinstance(module, _UNKNOWN_TO_TRANSFORMERS):
        model._init_weights(module)
    elif reset := _reset_of(module):
        reset()
    if own is not None:
        own(module)


def _is_of_transformers(module: nn.Module) -> bool:
    return any(kind.__name__ == "PreTrainedModel" for kind in type(module).__mro__)


def _reset_of(module: nn.Module) -> Callable[[], object] | None:
    return getattr(module, "reset_parameters", None) or getattr(module, "_reset_parameters", None)


def _reset_lora(layer: Any, outer: list[Any]) -> None:
    """Other starts than the usual two are computed from the base's weights, and are left to the job."""
    configs: Any = next((each.peft_config for each in reversed(outer) if hasattr(each, "peft_config")), {})
    for name in [*layer.lora_A, *layer.lora_embedding_A]:
        if (how := getattr(configs.get(name), "init_lora_weights", None)) in (True, "gaussian"):
            layer.reset_lora_parameters(name, how)
