"""For counting alone. No kernel computes anything, and attention takes the fused kernels that a GPU would."""

import torch

from gpu.null_gpu import library

_overrides = []


def convolution(inputs, weight, bias, stride, padding, dilation, transposed, output_padding, groups):
    """In place of cuDNN, which needs a device: one launch for each result."""
    library.counts[library.LAUNCHES] += 1
    on_meta = [None if tensor is None else tensor.to("meta") for tensor in (inputs, weight, bias)]
    shape = torch.convolution(*on_meta, stride, padding, dilation, transposed, output_padding, groups).shape
    is_channels_last = inputs.dim() == 4 and not (inputs.is_contiguous() and weight.is_contiguous())
    memory_format = torch.channels_last if is_channels_last else torch.contiguous_format
    return torch.empty(shape, dtype=inputs.dtype, device=inputs.device, memory_format=memory_format)


def convolution_backward(gradient, inputs, weight, *arguments):
    wanted = arguments[-1]
    library.counts[library.LAUNCHES] += sum(wanted)
    results = torch.empty_like(inputs), torch.empty_like(weight), gradient.new_empty(gradient.shape[1])
    return tuple(result if is_wanted else None for result, is_wanted in zip(results, wanted, strict=True))


def start():
    library.has_values.value = False
    torch.backends.cudnn.enabled = False
    torch.backends.cuda.enable_cudnn_sdp(False)
    _overrides.append(aten := torch.library.Library("aten", "IMPL"))  # they last as long as this object
    aten.impl("convolution", convolution, "CUDA")
    aten.impl("convolution_backward", convolution_backward, "CUDA")
