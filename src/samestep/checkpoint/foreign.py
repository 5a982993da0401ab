"""Other programs' checkpoints. Nothing is unpickled but tensors, plain values and NumPy's floats."""

import pickle
import re
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import torch

from samestep.errors import InputError


def allow_numpy_floats() -> None:
    """A rate that NumPy has computed is stored as one. Version 2 renamed the module."""
    scalar = np.float64(0).__reduce__()[0]
    names = [(scalar, f"numpy.{core}.multiarray.scalar") for core in ("core", "_core")]
    torch.serialization.add_safe_globals([*names, np.dtype, np.dtypes.Float64DType])  # type: ignore[list-item]


def read_torch_file(file: Path) -> dict[str, Any]:
    allow_numpy_floats()
    try:
        content = torch.load(file, map_location="cpu", weights_only=True)
    except OSError as error:
        raise InputError(f"Cannot read the checkpoint {file}: {error.strerror or error}.") from None
    except (pickle.UnpicklingError, RuntimeError, EOFError, ValueError, LookupError, zipfile.BadZipFile) as error:
        if needed := re.search(r"GLOBAL (\S+)", str(error)):
            raise InputError(f"{file} holds a pickled {needed[1]}, and loading that could run any code.") from None
        raise InputError(f"{file} is no whole PyTorch file. Copy it again.") from None
    if not isinstance(content, dict):
        raise InputError(f"{file} holds a {type(content).__name__}, and no checkpoint.")
    return content
