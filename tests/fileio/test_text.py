import codecs
import random

import pytest

from samestep.fileio.text import decode


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
def test_text_of_any_length_comes_back_as_it_was_written(encoding):
    draw = random.Random(0)
    letters = "ab,;1 \n\t é’€ß\xa0" + ("" if encoding == "cp1252" else "Ã©日本😀Ж")
    for length in [0, 1, 2, 3, 9, 40, 3000] * 20:
        text = "".join(draw.choices(letters, k=length))
        content = text.encode(encoding)
        if encoding != "cp1252" or "\ufffd" in content.decode(errors="replace"):  # else it is UTF-8 as well
            assert decode(content, "cp1252") == text


def test_only_the_named_encodings_are_tried():
    assert decode(codecs.BOM_UTF16_BE + "é".encode("utf-16-be")) == "é"
    assert decode("café".encode("cp1252")) is None
