"""A micro-batch's gradients times its weight, in a few kernels however many tensors there are.

A weight of 0 must turn even NaN into -0.0, the only number that changes no bit of a sum. On a GPU the host does not
know the weight, so that is done by arithmetic.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from samestep.engine.scale import Scalar
from samestep.parallel.exchange import Terms

_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


def weigh(gradients: Terms, factor: Scalar | None, *, in_place: bool = True) -> Terms:
    """Not `in_place` where the rest of the backward pass may still read the gradients' memory."""
    if factor is None:
        return gradients
    results, by_type = list(gradients), dict[torch.dtype, dict[int, Tensor]]()
    for position, gradient in enumerate(gradients):
        if gradient is not None:
            by_type.setdefault(gradient.dtype, {})[position] = gradient
    for own in by_type.values():
        for position, product in zip(own, _multiply(list(own.values()), factor, in_place), strict=True):
            results[position] = product
    return results


def _multiply(tensors: list[Tensor], factor: Scalar, in_place: bool) -> Sequence[Tensor]:
    multiply: Any = torch._foreach_mul_ if in_place else torch._foreach_mul
    if not isinstance(factor, Tensor):
        return multiply(tensors, factor) or tensors
    # Taken as integers, the bits times 1 stay as they are, and times 0 become those of 0.0.
    dtype = tensors[0].dtype
    integers = _INTEGERS[dtype.to_real().itemsize]
    counts, signed = _on_device(factor, integers)
    bits = [(torch.view_as_real(tensor) if dtype.is_complex else tensor).view(integers) for tensor in tensors]
    cleared = [tensor.view(dtype.to_real()) for tensor in multiply(bits, counts) or bits]
    torch._foreach_mul_(cleared, signed)
    return [torch.view_as_complex(tensor) for tensor in cleared] if dtype.is_complex else cleared


@functools.lru_cache(maxsize=4)  # each bucket of a micro-batch asks again
def _on_device(factor: Tensor, integers: torch.dtype) -> tuple[Tensor, Tensor]:
    counts = factor != 0
    return counts.to(integers), torch.where(counts, factor, -0.0)


def leave_out_if_zero(terms: Terms, weight: Scalar) -> Terms:
    """For the few terms that are not multiplied by the weight."""
    if isinstance(weight, Tensor):
        is_zero = weight == 0
        for term in (term for term in terms if term is not None):
            term.masked_fill_(is_zero, -0.0)
    return terms
