"""A micro-batch's gradients times its weight, in a few kernels however many tensors there are.

A weight of 0 must turn even NaN into -0.0, the only number that changes no bit of a sum. On a GPU the host does not
know the weight, so that is done by arithmetic.
"""

import torch
from torch import Tensor

from samestep.engine.scale import Scalar
from samestep.parallel.exchange import Terms

_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


def weigh(gradients: Terms, factor: Scalar | None) -> Terms:
    """In place."""
    if factor is None or not (present := [gradient for gradient in gradients if gradient is not None]):
        return gradients
    if not isinstance(factor, Tensor):
        torch._foreach_mul_(present, factor)
        return gradients
    counts = factor != 0
    factor = torch.where(counts, factor, -0.0)
    by_type: dict[torch.dtype, list[Tensor]] = {}
    for gradient in present:
        gradient = torch.view_as_real(gradient) if gradient.is_complex() else gradient
        by_type.setdefault(gradient.dtype, []).append(gradient)
    for dtype, tensors in by_type.items():
        # Taken as integers, the bits times 1 stay as they are, and times 0 become those of 0.0.
        integers = _INTEGERS[dtype.itemsize]
        torch._foreach_mul_([tensor.view(integers) for tensor in tensors], counts.to(integers))
        torch._foreach_mul_(tensors, factor)
    return gradients


def weighed_copies(gradients: Terms, factor: Scalar | None) -> Terms:
    """For gradients whose memory the rest of the backward pass may still read."""
    if factor is None or not (present := [gradient for gradient in gradients if gradient is not None]):
        return gradients
    copies = iter(torch._foreach_mul(present, 1))
    return weigh([None if gradient is None else next(copies) for gradient in gradients], factor)


def leave_out_if_zero(terms: Terms, weight: Scalar) -> Terms:
    """For the few terms that are not multiplied by the weight."""
    if isinstance(weight, Tensor):
        is_zero = weight == 0
        for term in (term for term in terms if term is not None):
            term.masked_fill_(is_zero, -0.0)
    return terms
