"""Bytes into text."""

import math

import charset_normalizer


def decode(content: bytes, *legacy: str) -> str | None:
    """As its byte order mark says, or else by the first that fits of UTF-8 and the `legacy` encodings."""
    # The order decides, and not how plausible the text looks: on a short file that guess is often wrong.
    order = ["utf_32", "utf_16", "utf_8", *legacy]
    fitting = charset_normalizer.from_bytes(
        content, steps=1, chunk_size=8, threshold=math.inf, cp_isolation=order, preemptive_behaviour=False
    )
    return next((str(match) for name in order for match in fitting if name in match.could_be_from_charset), None)
