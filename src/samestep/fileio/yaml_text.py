"""YAML 1.2 read into plain values, with each key's line, and with limits on what a file may cost."""

import datetime
import io
import re
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, events, nodes
from ruamel.yaml.error import MarkedYAMLError, YAMLError

from samestep.errors import InputError
from samestep.fileio.text import decode

KeyPath = tuple[str | int, ...]

MAX_BYTES = 1_000_000
MAX_DEPTH = 50
MAX_VALUES = 50_000


def read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"Cannot read the config {path}: {error.strerror}.") from None
    if len(raw) > MAX_BYTES:
        raise InputError(f"{path} is over 1 MB, too large for a config. Keep data in files that `options` names.")
    if (text := decode(raw)) is None:
        line = raw.decode(errors="replace").partition("\ufffd")[0].count("\n") + 1
        raise InputError(f"{path}, line {line}: this is not UTF-8 text. Save the file as UTF-8.")
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    # Text pasted from a web page has no-break spaces in its indents and after its keys.
    return re.sub(r"(?m)^[ \xa0]*(?:[\w.-]+:\xa0|-\xa0)?", lambda found: found[0].replace("\xa0", " "), text)


def parse(text: str, source: str) -> tuple[Any, dict[KeyPath, int]]:
    """The value, and the line on which each key stands."""
    try:
        _check_cost(text, source)
        lines: dict[KeyPath, int] = {}
        _note_lines(_yaml().compose(text), (), lines)
        return _plain(_yaml().load(text), source), lines
    except MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        place = f"{source}, line {mark.line + 1}" if mark else source
        hint = " Indent with spaces, not tabs." if "\\t" in str(error.problem) else ""
        raise InputError(f"{place}: not valid YAML: {error.problem or error.context}.{hint}") from None
    except (YAMLError, ValueError, TypeError, KeyError, AssertionError) as error:  # a bad date, tag or version
        raise InputError(f"{source}: not valid YAML: {str(error).splitlines()[0]}.") from None


def dump(values: dict[str, Any]) -> str:
    yaml = _yaml()
    yaml.default_flow_style = False
    yaml.representer.sort_base_mapping_type_on_output = False
    yaml.width = 4096
    text = io.StringIO()
    yaml.dump(values, text)
    return text.getvalue()


def _yaml() -> YAML:
    return YAML(typ="safe", pure=True)


def _check_cost(text: str, source: str) -> None:
    """Walk the parser's events, which neither recurses nor expands an alias, and count what expanding would give."""
    anchored: dict[str, tuple[int, int]] = {}  # values and depth under each anchor
    open_nodes: list[list[Any]] = []  # anchor, values before it, deepest level reached inside it
    count = 0
    for event in _yaml().parse(text):
        place = f"{source}, line {event.start_mark.line + 1}"
        depth = len(open_nodes)
        if isinstance(event, events.AliasEvent):
            if any(anchor == event.anchor for anchor, _, _ in open_nodes):
                raise InputError(f"{place}: the alias *{event.anchor} stands inside its own value.")
            values, levels = anchored.get(event.anchor, (1, 0))
            count, depth = count + values, depth + levels
        elif isinstance(event, events.CollectionStartEvent):
            depth += 1
            open_nodes.append([event.anchor, count, depth])
            count += 1
        elif isinstance(event, events.CollectionEndEvent):
            anchor, before, depth = open_nodes.pop()
            anchored[anchor] = (count - before, depth - len(open_nodes))
        elif isinstance(event, events.ScalarEvent):
            values = 1 + len(event.value) // 100  # a long text repeated by aliases costs as much as many short ones
            anchored[event.anchor] = (values, 0)
            count += values
        if open_nodes:
            open_nodes[-1][2] = max(open_nodes[-1][2], depth)
        if depth > MAX_DEPTH:
            raise InputError(f"{place}: nested more than {MAX_DEPTH} deep. Flatten the config.")
        if count > MAX_VALUES:
            raise InputError(f"{place}: over {MAX_VALUES:,} values once its aliases are expanded. Shorten the config.")


def _note_lines(node: Any, path: KeyPath, lines: dict[KeyPath, int]) -> None:
    children: list[tuple[str | int, Any, Any]]
    if isinstance(node, nodes.MappingNode):
        children = [(str(key.value), key, value) for key, value in node.value]
    elif isinstance(node, nodes.SequenceNode):
        children = [(position, item, item) for position, item in enumerate(node.value)]
    else:
        return
    for name, marked, child in children:
        lines[(*path, name)] = marked.start_mark.line + 1
        _note_lines(child, (*path, name), lines)


def _plain(value: Any, source: str) -> Any:
    """Copies what aliases share, so that overriding one place leaves the others."""
    if isinstance(value, dict):
        return {key if isinstance(key, int) else str(key): _plain(item, source) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item, source) for item in value]
    if isinstance(value, datetime.date):
        return value.isoformat()  # YAML 1.2 has no dates; it is a folder's name or the like
    if value is not None and not isinstance(value, str | int | float):
        raise InputError(f"{source}: a config holds text, numbers, lists and mappings, not {type(value).__name__}.")
    return value
