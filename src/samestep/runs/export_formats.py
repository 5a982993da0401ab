"""A model as the files that other tools read, and the blend of two."""

import contextlib
import importlib.util
import io
import logging
import sys
import warnings
from collections import OrderedDict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from samestep.checkpoint.encoding import encode
from samestep.checkpoint.tensor_file import file_chunks
from samestep.errors import InputError, RunError, abridge
from samestep.fileio.files import Chunks
from samestep.serving import Traceable

LARGEST_ONNX_BYTES = 1536 << 20  # protobuf's limit is 2 GiB, and the graph needs room too


def as_safetensors(weights: Mapping[str, Any], metadata: Mapping[str, Any]) -> Chunks:
    return file_chunks(encode(weights), metadata)


def as_pth(weights: Mapping[str, Any]) -> bytes:
    plain: Any = OrderedDict(
        (k, v.detach().cpu().contiguous() if isinstance(v, Tensor) else v) for k, v in weights.items()
    )
    if hasattr(weights, "_metadata"):  # the modules' versions, without which some refuse to load
        plain._metadata = weights._metadata
    file = io.BytesIO()
    torch.save(plain, file)
    return file.getvalue()


def save_onnx(network: Traceable, file: Path) -> None:
    """Weights that protobuf could not hold go into a second file, whose name has `.data` added."""
    if not all(map(importlib.util.find_spec, ("onnx", "onnxscript"))):
        raise InputError("ONNX needs onnx and onnxscript. Install them: pip install 'samestep[onnx]'")
    free = [dict(network.free_axes.get(name, {})) for name in network.inputs]
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(sys.stderr):
            program = torch.onnx.export(
                network.module.eval(),
                tuple(network.inputs.values()),
                input_names=list(network.inputs),
                output_names=list(network.outputs),
                dynamic_shapes=free,
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().splitlines()[0]
        raise RunError(f"PyTorch cannot turn this network into ONNX: {cause}") from None
    assert program is not None
    values = (value.const_value for value in program.model.graph.initializers.values())
    program.save(file, external_data=sum(value.nbytes for value in values if value is not None) > LARGEST_ONNX_BYTES)


def blend(first: Mapping[str, Any], second: Mapping[str, Any], alpha: float) -> dict[str, Any]:
    """(1 - alpha) × first + alpha × second. What cannot be mixed, such as a counter, is the nearer one's."""
    blended = dict(first)
    for key in first.keys() & second.keys():
        a, b = first[key], second[key]
        if isinstance(a, Tensor) and isinstance(b, Tensor) and a.shape == b.shape:
            mixes = a.is_floating_point() and 0 < alpha < 1
            blended[key] = torch.where(a == b, a, a.lerp(b.to(a.dtype), alpha)) if mixes else b if alpha > 0.5 else a
    return blended


def check_blendable(
    first: Mapping[str, Any], second: Mapping[str, Any], blended: Mapping[str, Any], alpha: float
) -> None:
    """Of the exported weights. The runs may differ in the rest, as when only one has a discriminator."""
    shapes = [{key: getattr(value, "shape", None) for key, value in side.items()} for side in (first, second)]
    odd = [key for key in shapes[0] | shapes[1] if shapes[0].get(key, ()) != shapes[1].get(key, ...)]
    if not odd:  # a network that has another name in the second run was not reached
        wanted = blend(first, second, alpha)
        odd = [
            k
            for k, v in wanted.items()
            if isinstance(v, Tensor) and not torch.allclose(v.cpu(), blended[k].cpu(), atol=1e-6)
        ]
    if odd:
        raise InputError(
            f"--blend: the runs do not hold the same network under the same name. They differ in {abridge(odd)}."
        )
