"""docs/python.md, from the signatures and docstrings of the public names. The source is read, and not imported.

python -m samestep.cli.python_reference docs/python.md
"""

import ast
import sys
import textwrap
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

import samestep

_HEAD = "# Python reference\n\n`make docs` generates this from the docstrings. `samestep.__version__` is the release."
_SECTIONS = {
    "Tasks": ("Task", "Phase", "Job", "Mean", "Sum", "Collect"),
    "Training": ("Trainer", "load_weights"),
    "Data": ("Shards", "Packed", "Mixture", "cached", "current_step"),
    "Errors": ("InputError", "RunError", "SampleError", "Stopped"),
}
# A data set's other methods are for the engine.
_ONLY_METHODS = {"Shards": ("select",), "Packed": (), "Mixture": ()}


def page() -> str:
    blocks = [_HEAD]
    for title, names in _SECTIONS.items():
        blocks.append(f"## {title}")
        for name in names:
            node = _definition(name)
            blocks.append(_entry(f"**`samestep.{name}{_signature(node)}`**", ast.get_docstring(node) or ""))
            if isinstance(node, ast.ClassDef) and (members := list(_members(node))):
                blocks.append("\n".join(_entry(f"- `{title}`", text, indent="  ") for title, text in members))
    return "\n\n".join(blocks) + "\n"


def _definition(name: str) -> ast.ClassDef | ast.FunctionDef:
    file = Path(samestep.__file__).parent / f"{samestep._HOMES[name].replace('.', '/')}.py"
    body = ast.parse(file.read_text()).body
    return next(node for node in body if isinstance(node, ast.ClassDef | ast.FunctionDef) and node.name == name)


def _entry(title: str, text: str, indent: str = "") -> str:
    line = " ".join(f"{title}: {text}".split())
    return textwrap.fill(line, 120, subsequent_indent=indent, break_on_hyphens=False, break_long_words=False)


def _signature(node: ast.ClassDef | ast.FunctionDef) -> str:
    if isinstance(node, ast.FunctionDef):
        for argument in (*node.args.args, *node.args.kwonlyargs):
            argument.annotation = None
        return f"({ast.unparse(node.args).removeprefix('self').removeprefix(', ')})"
    for method in node.body:
        if isinstance(method, ast.FunctionDef) and method.name == "__init__":
            return _signature(method)
    if not node.decorator_list:
        return ""
    # A dataclass. Its documented keywords are listed below it.
    documented, fields = dict(_attributes(node)), []
    for field in node.body:
        if isinstance(field, ast.AnnAssign) and (name := ast.unparse(field.target)) not in documented:
            fields.append("*" if name == "_" else name + (f"={ast.unparse(field.value)}" if field.value else ""))
    return f"({', '.join(fields + ['...'] * bool(documented))})"


def _attributes(node: ast.ClassDef) -> Iterator[tuple[str, str]]:
    for field, text in pairwise(node.body):
        if isinstance(field, ast.AnnAssign | ast.Assign) and isinstance(text, ast.Expr):
            target = field.target if isinstance(field, ast.AnnAssign) else field.targets[0]
            yield ast.unparse(target), ast.literal_eval(text.value)


def _members(node: ast.ClassDef) -> Iterator[tuple[str, str]]:
    yield from ((name, text) for name, text in _attributes(node) if not text.startswith("Internal"))
    for method in node.body:
        if not isinstance(method, ast.FunctionDef) or method.name.startswith("_"):
            continue
        if method.name in _ONLY_METHODS.get(node.name, (method.name,)):
            yield method.name + _signature(method), ast.get_docstring(method) or ""


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(page())
