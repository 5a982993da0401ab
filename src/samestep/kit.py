"""What the built-in recipes share with the core. They import nothing else of it that users cannot. Internal."""

from samestep.checkpoint.foreign import allow_numpy_floats, read_torch_file
from samestep.checkpoint.weights import load_into, match_weights
from samestep.config.check import expectation
from samestep.config.recipe import declared_type, import_file, import_module
from samestep.data.selection import Selection
from samestep.data.shards.columns import as_text, class_names, read_column
from samestep.errors import abridge, suggest
from samestep.fileio.cache_files import cache_path, save_cache, write_atomically
from samestep.fileio.folders import is_folder, list_files, normal_name, visible_entries
from samestep.fileio.listing import FileKind, Listing, began_in_format_1
from samestep.fileio.places import is_url
from samestep.fileio.text import decode
from samestep.job import ImportedState
from samestep.modes import evaluation_mode
from samestep.results import is_scalar

__all__ = [
    "FileKind", "ImportedState", "Listing", "Selection", "abridge", "allow_numpy_floats", "as_text",
    "began_in_format_1", "cache_path", "class_names", "declared_type", "decode", "evaluation_mode", "expectation",
    "import_file", "import_module", "is_folder", "is_scalar", "is_url", "list_files", "load_into", "match_weights",
    "normal_name", "read_column", "read_torch_file", "save_cache", "suggest", "visible_entries", "write_atomically",
]  # fmt: skip
