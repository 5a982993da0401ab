"""CUDA without a device: see ../README.md."""

import os

IS_ACTIVE = "NULL_GPU_FOLDER" in os.environ
"""Whether this process runs on the null GPU."""
