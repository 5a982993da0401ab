"""Gives the null GPU's tensors their values. Each operator runs twice: first PyTorch's real CUDA host code, with all
its checks and with kernels that do nothing; then the CPU's kernel, on the same memory."""

import inspect
import traceback
from pathlib import Path

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from gpu.null_gpu import batch_norm, library

# These launch no kernel, so the host code alone gives the right result.
NEED_NO_KERNEL = {
    *("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "set_", "resize_", "_unsafe_view"),
    *("is_pinned", "_pin_memory", "record_stream", "_local_scalar_dense"),
    *("is_same_size", "_has_compatible_shallow_copy_type", "_fused_sdp_choice"),
}
# The host code of these reads a kernel's result, such as the size of the output, so it cannot run.
READ_A_RESULT = {
    *("nonzero", "masked_select", "masked_scatter_backward", "bincount", "equal"),
    *("_unique2", "unique_dim", "unique_consecutive"),
}
# Nor can that of the operators which begin so: they call cuDNN, cuFFT or cuSOLVER, or compile a kernel.
NEED_A_DEVICE = ("convolution", "_fft_", "linalg_", "_linalg_", "special_", "_assert")
HALF_TYPES = (torch.float16, torch.bfloat16)

_found_to_compile = set()


def map_leaves(function, value):
    """For an operator's arguments or results. PyTorch's `tree_map` would take longer than the operator."""
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map_leaves(function, item) for item in value)
    if isinstance(value, dict):
        return {key: map_leaves(function, item) for key, item in value.items()}
    return function(value)


def tensors_in(value):
    leaves = []
    map_leaves(leaves.append, value)
    return [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]


def as_on_cpu(value):
    """An argument for the CPU's kernel. A tensor keeps its memory."""
    if isinstance(value, torch.device):
        return torch.device("cpu")
    if isinstance(value, torch.Generator):
        return None  # see `draw_on_cpu`
    if not (isinstance(value, torch.Tensor) and value.is_cuda):
        return value
    storage = value.untyped_storage()
    if not storage.data_ptr():
        return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype)
    storage = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), torch.device("cpu"), storage.nbytes())
    return torch.empty(0, dtype=value.dtype).set_(storage, value.storage_offset(), value.shape, value.stride())


def as_float32(value):
    if isinstance(value, torch.Tensor) and value.dtype in HALF_TYPES:
        return value.float()
    return torch.float32 if isinstance(value, torch.dtype) and value in HALF_TYPES else value


def run_on_cpu(operator, args, kwargs):
    args, kwargs = map_leaves(as_on_cpu, (args, kwargs))
    if operator._opname in batch_norm.KERNELS:
        return batch_norm.KERNELS[operator._opname](*args)
    if operator._opname == "_fused_rms_norm_backward":  # the CPU has no such kernel
        return torch._decomp.decomposition_table[operator](*args, **kwargs)
    try:
        return operator(*args, **kwargs)
    except RuntimeError:  # perhaps a mix of precisions that only CUDA takes
        if operator._schema.is_mutable:
            raise
        if operator._opname in ("_softmax", "_log_softmax"):
            args = (*args[:2], False)  # half_to_float
        return operator(*map_leaves(as_float32, args), **kwargs)


def next_seed(generator):
    """It follows from the state of the device's generator, which the host code then moves on."""
    return hash((generator.initial_seed(), generator.get_offset())) % 2**63


def draw_on_cpu(operator, args, kwargs, seed):
    """Leaves the CPU's generator as it was, as a draw on a GPU does."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        return run_on_cpu(operator, args, kwargs)


def run_twice(operator, args, kwargs, device):
    seed = None
    if torch.Tag.nondeterministic_seeded in operator.tags:
        index = torch.cuda.current_device() if device.index is None else device.index
        seed = next_seed(kwargs.get("generator") or torch.cuda.default_generators[index])
    with library.dry_run():
        results = operator(*args, **kwargs)
    values = run_on_cpu(operator, args, kwargs) if seed is None else draw_on_cpu(operator, args, kwargs, seed)
    if not any(returned.alias_info for returned in operator._schema.returns):  # or else they are already in place
        for result, value in zip(tensors_in(results), tensors_in(values), strict=False):
            if result.shape == value.shape:  # what is only saved for backward may differ, and the CPU does without
                as_on_cpu(result).copy_(value)
    return results


def reads_a_result(operator, args, kwargs):
    if operator._opname == "index":
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    if operator._opname == "repeat_interleave":
        return kwargs.get("output_size") is None
    return operator._opname in READ_A_RESULT


def needs_a_device(name):
    return name in _found_to_compile or (name.startswith(NEED_A_DEVICE) and name != "linalg_vector_norm")


def run_without_host_code(operator, args, kwargs, device, *, waits):
    """It counts as one launch, and of PyTorch's checks it gets only that of the devices."""
    checked = args[:1] if operator._opname == "index" else (args, kwargs)  # indices may be on the CPU
    if any(tensor.is_cpu and tensor.dim() for tensor in tensors_in(checked)):
        raise RuntimeError(f"Expected all tensors to be on the same device in {operator}")
    library.counts[library.LAUNCHES] += 1
    library.counts[library.HOST_WAITS] += waits

    def to_device(value):
        if not isinstance(value, torch.Tensor):
            return value
        moved = torch.empty_like(value, device=device)
        as_on_cpu(moved).copy_(value)
        return moved

    return map_leaves(to_device, run_on_cpu(operator, args, kwargs))


def run(operator, args, kwargs):
    name = operator._opname
    is_view = operator.is_view or torch.Tag.inplace_view in operator.tags
    if is_view or name in NEED_NO_KERNEL or operator.namespace not in ("aten", "fsdp"):
        return operator(*args, **kwargs)
    devices = [kwargs.get("device"), *(tensor.device for tensor in tensors_in((args, kwargs)))]
    device = next((device for device in devices if device and device.type == "cuda"), None)
    if device is None:
        return operator(*args, **kwargs)
    waits = reads_a_result(operator, args, kwargs)
    if not (waits or needs_a_device(name)):
        try:
            return run_twice(operator, args, kwargs, device)
        except RuntimeError as error:
            if "cuModuleLoadData" not in str(error):
                raise
            _found_to_compile.add(name)
    return run_without_host_code(operator, args, kwargs, device, waits=waits)


def calling_line():
    for frame, line in traceback.walk_stack(inspect.currentframe()):
        if not Path(file := frame.f_code.co_filename).is_relative_to(Path(torch.__file__).parent) and file != __file__:
            return f"{file}:{line}"
    return "the backward pass"  # it has a thread of its own


class ComputeOnCpu(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls):
        return False  # or the first operator would import the compiler, which takes seconds

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if any(kind.__name__ in ("DTensor", "AsyncCollectiveTensor") for kind in types):
            return NotImplemented  # they come back here with the tensors that they wrap
        waits_before = library.counts[library.HOST_WAITS]
        results = run(operator, args, kwargs or {})
        if library.counts[library.HOST_WAITS] > waits_before:
            library.waits_at.append(f"{operator._opname} at {calling_line()}")
        return results


def start():
    """For this thread and its backward passes. On other threads, only plain copies have values."""
    # The CPU has no kernels for the operators that these would choose.
    torch.backends.cudnn.enabled = False
    torch.backends.cuda.enable_cudnn_sdp(False)
    torch.backends.cuda.enable_flash_sdp(False)
    torch.backends.cuda.enable_mem_efficient_sdp(False)
    torch._C._push_on_torch_dispatch_stack(ComputeOnCpu())
