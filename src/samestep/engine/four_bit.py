"""bitsandbytes' 4-bit layers are kept in the form in which they were loaded.

On a CPU with bfloat16 arithmetic, a pass in evaluation mode would repack them for a kernel that has no gradient, and
round their scales for good. The result would then depend on the processor, and on when the run had evaluated.
"""

from typing import Any

from torch import nn

from samestep.errors import InputError, abridge

_MAY_REPACK = "support_avx512bf16_for_cpu"


def keep_unpacked(task: nn.Module) -> None:
    layers: dict[str, Any] = {name: module for name, module in task.named_modules() if _MAY_REPACK in vars(module)}
    if packed := [name for name, layer in layers.items() if _is_packed(layer.weight)]:
        raise InputError(
            f"bitsandbytes has repacked {abridge(packed, 3)} for inference, in an earlier pass in evaluation mode. "
            "Such layers pass no gradient, and cannot be saved exactly.\n"
            "Load the model again, and give it to samestep before you call it."
        )
    for layer in layers.values():
        setattr(layer, _MAY_REPACK, False)


def _is_packed(weight: nn.Parameter) -> bool:
    return getattr(getattr(weight, "quant_state", None), "packing_format_for_cpu", False)
