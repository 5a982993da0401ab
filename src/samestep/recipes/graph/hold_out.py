"""Which files become the validation set when one folder supplies both. Their names decide, and no seed does."""

import hashlib
from typing import Annotated

from pydantic import Field

Share = Annotated[float, Field(gt=0, lt=1)]


def shuffle_key(name: str) -> bytes:
    """A file's place in a shuffled order that neither a move nor new files change."""
    return hashlib.blake2b(name.encode(errors="surrogatepass"), digest_size=8).digest()


def count_held_out(total: int, share: float) -> int:
    """Each set gets at least one."""
    return min(max(round(share * total), 1), total - 1)
