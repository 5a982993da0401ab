"""HTML built from parts. Whatever is not marked as HTML is text, and is escaped."""

from collections.abc import Iterable, Sequence
from html import escape


class Html(str):
    __slots__ = ()


def join(parts: Iterable[object]) -> Html:
    return Html("".join(part if isinstance(part, Html) else escape(str(part)) for part in parts))


def tag(name: str, /, *children: object, **attributes: object) -> Html:
    """`class_` and `data_run` stand for `class` and `data-run`."""
    listed = "".join(f' {key.strip("_").replace("_", "-")}="{escape(str(value))}"' for key, value in attributes.items())
    return Html(f"<{name}{listed}>" + ("" if name in ("img", "input") else f"{join(children)}</{name}>"))


def table(head: Sequence[object], rows: Iterable[Sequence[object]]) -> Html:
    """Nothing, if there is no row."""
    body = [tag("tr", *(tag("td", cell) for cell in row)) for row in rows]
    heading = tag("thead", tag("tr", *(tag("th", cell) for cell in head)))
    return tag("div", tag("table", heading, tag("tbody", *body)), class_="scroll") if body else Html("")


def section(title: str, *content: Html) -> Html:
    """Nothing, if it would be empty."""
    return tag("section", tag("h2", title), *content, id=title.lower().replace(" ", "-")) if any(content) else Html("")


def grid(figures: Iterable[Html]) -> Html:
    listed = list(figures)
    return tag("div", *listed, class_="grid") if listed else Html("")
