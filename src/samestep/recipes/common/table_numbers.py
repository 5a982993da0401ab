"""A table's column of numbers, as spreadsheets write them in any country."""

import math
import re
from decimal import Decimal

import samestep
from samestep.recipes.common.tables import Row, Table

_DECORATION = re.compile(r"[$€£¥]|(?<=\d)[\s'’](?=\d{3})")
_FULL_WIDTH = str.maketrans("０１２３４５６７８９．，－", "0123456789.,-")
_MAY_BE_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
_FORM = r"[-+]?((\d+|[1-9]\d{0,2}(OTHER\d{2,3})*OTHER\d{3})(POINT\d*)?|POINT\d+)(e[-+]?\d{1,3})?"
# With each decimal sign, and perhaps the other between thousands.
_FORMS = {
    point: re.compile(_FORM.replace("POINT", f"[{point}]").replace("OTHER", f"[{other}]"))
    for point, other in (".,", ",.")
}


def read_numbers(table: Table, column: int) -> list[float]:
    """One decimal sign holds for the whole column."""
    texts = [_bare(row.cell(column)) for row in table.rows]
    witnesses: dict[str, Row] = {}
    for row, text in zip(table.rows, texts, strict=True):
        fitting = [point for point, form in _FORMS.items() if form.fullmatch(text)]
        if not fitting:
            raise _refusal(table, row, column, "is no number. Correct it, or remove the row.")
        if len(fitting) == 1:
            witnesses.setdefault(fitting[0], row)
        if len(witnesses) > 1:
            first = next(iter(witnesses.values()))
            raise _refusal(table, row, column, f"has another decimal sign than '{first.cell(column)}' has. Use one.")
    point = next(iter(witnesses), None) or _usual_point(table, column, texts)
    numbers = []
    for row, text in zip(table.rows, texts, strict=True):
        exact = Decimal(text.replace("." if point == "," else ",", "").replace(",", "."))
        numbers.append(float(exact.scaleb(-2) if row.cell(column).endswith("%") else exact))
        if not math.isfinite(numbers[-1]) or abs(numbers[-1]) > 1e30:
            raise _refusal(table, row, column, "is too large. Correct it, or remove the row.")
    return numbers


def _bare(cell: str) -> str:
    text = (
        _DECORATION.sub("", cell.translate(_FULL_WIDTH))
        .lower()
        .replace("−", "-")
        .replace("–", "-")
        .removesuffix("%")
        .strip()
    )
    return f"-{text[1:-1]}" if text[:1] + text[-1:] == "()" else f"-{text[:-1]}" if text.endswith("-") else text


def _usual_point(table: Table, column: int, texts: list[str]) -> str:
    """No cell tells. A full stop is a decimal sign, unless a spreadsheet that writes 1,5 may have meant thousands."""
    doubtful = [(row, text) for row, text in zip(table.rows, texts, strict=True) if _MAY_BE_THOUSANDS.fullmatch(text)]
    for row, text in doubtful:
        if "," in text or (table.separator == ";" and len(doubtful) < len(texts)):
            choices = f"{text.replace(',', '.')}0 or {re.sub('[.,]', '', text)}"
            raise _refusal(table, row, column, f"may have decimals or thousands. Write it as {choices}.")
    return "."


def _refusal(table: Table, row: Row, column: int, text: str) -> samestep.InputError:
    return samestep.InputError(f"{table.place(row)}: '{row.cell(column)}' under '{table.name(column)}' {text}")
