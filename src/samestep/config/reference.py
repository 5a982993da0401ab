"""The settings described from their models: as a JSON Schema, and as the tables in docs/settings.md.

python -m samestep.config.reference docs/settings.md
"""

import ast
import functools
import inspect
import json
import re
import sys
import textwrap
import types
import typing
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ByteSize, TypeAdapter
from pydantic.fields import FieldInfo

from samestep.config.check import models_in
from samestep.config.schema import Config
from samestep.units import Quantity

# What a group may be given as, besides a mapping.
_SHORT_FORMS = {
    **dict.fromkeys(("optimizer", "schedule", "init_from"), ("string",)),
    **dict.fromkeys(
        ("ema", "profile", "shuffle", "adaptive_accumulation", "tensorboard", "wandb", "mlflow"), ("boolean",)
    ),
    "shared_batch_norm": ("boolean", "integer", "string"),
    "every": ("integer", "string"),
}
_TABLE = re.compile(r"(<!-- keys: (.*?) -->\n)(?:\n(?:\|.*\n)+)?")


@functools.cache
def descriptions(model: type[BaseModel]) -> dict[str, str]:
    """The text under each field. It is read here and not by pydantic, which would do so at every start."""
    body = typing.cast(ast.ClassDef, ast.parse(textwrap.dedent(inspect.getsource(model))).body[0]).body
    return {
        ast.unparse(field.target): " ".join(str(text.value.value).split())
        for field, text in pairwise(body)
        if isinstance(field, ast.AnnAssign) and isinstance(text, ast.Expr) and isinstance(text.value, ast.Constant)
    }


def _fields(model: type[BaseModel], prefix: str = "") -> Iterator[tuple[str, FieldInfo, str]]:
    for name, info in model.model_fields.items():
        yield prefix + name, info, descriptions(model)[name]
        inner = next(models_in(info.annotation), None)
        if inner is not None and not prefix.startswith("phases."):
            place = {list: "N.", dict: "NAME."}.get(typing.get_origin(info.annotation), "")  # type: ignore[arg-type]
            yield from _fields(inner, f"{prefix}{name}.{place}")


def dotted_keys() -> list[str]:
    return [key for key, _, _ in _fields(Config) if key.islower()]


def json_schema() -> str:
    head = {"$schema": "https://json-schema.org/draft/2020-12/schema", "title": "A samestep config"}
    return json.dumps(head | _group_schema(Config), indent=2, ensure_ascii=False) + "\n"


def _group_schema(model: type[BaseModel]) -> dict[str, Any]:
    properties = {}
    for name, info in model.model_fields.items():
        forms = [_schema(info.rebuild_annotation()), *({"type": kind} for kind in _SHORT_FORMS.get(name, ()))]
        forms += [{"type": "null"}] if model is Config or name == "every" else []
        default = {} if info.is_required() or info.default in (None, {}) else {"default": info.default}
        properties[name] = {"description": descriptions(model)[name], **default}
        properties[name] |= {"anyOf": forms} if forms[1:] else forms[0]
    required = [name for name, info in model.model_fields.items() if info.is_required()]
    return {"type": "object", "properties": properties, "required": required, "additionalProperties": False}


def _schema(kind: Any) -> dict[str, Any]:
    """Of a value as people write it, which is wider than the type that it becomes."""
    bare = typing.get_args(kind)[0] if typing.get_origin(kind) is typing.Annotated else kind
    origin, inner = typing.get_origin(bare), typing.get_args(bare)
    if origin in (typing.Union, types.UnionType):
        return {"anyOf": [_schema(member) for member in inner]}
    if origin is list:  # one value stands for a list of it
        return {"anyOf": [{"type": "array", "items": _schema(inner[0])}, _schema(inner[0])]}
    if origin is dict:
        return {"type": "object", "additionalProperties": _schema(inner[1])}
    if origin is tuple:
        return {"type": "array"} | (
            {"items": _schema(inner[0])} if ... in inner else {"prefixItems": list(map(_schema, inner))}
        )
    if bare in (Quantity, ByteSize):
        return {"type": ["number", "string"] + ["boolean"] * (bare is ByteSize)}
    if origin is None and isinstance(bare, type) and issubclass(bare, BaseModel):
        return _group_schema(bare)
    return TypeAdapter(kind).json_schema()


def _table(wanted: list[str]) -> str:
    rows = ["| Key | Default | Meaning |", "|---|---|---|"]
    for key, info, text in _fields(Config):
        if key.partition(".")[0] in wanted:
            is_plain = not info.is_required() and info.default not in (None, {}, [])
            default = info.default if isinstance(info.default, str) else json.dumps(info.default if is_plain else "")
            rows.append(f"| `{key}` | {f'`{default}`' if is_plain and default else ''} | {text.removesuffix('.')} |")
    return "\n" + "\n".join(rows) + "\n"


def with_tables(page: str) -> str:
    """The page with a fresh table after each `<!-- keys: seed epochs -->`."""
    return _TABLE.sub(lambda found: found[1] + _table(found[2].split()), page)


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(with_tables(Path(sys.argv[1]).read_text()))
