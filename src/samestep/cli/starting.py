"""What helps to write a config: `samestep presets`, `init` and `graph show`."""

from pathlib import Path

from samestep.config.presets import find_preset, preset_names
from samestep.errors import InputError, abridge, suggest

_STARTER = Path(__file__).with_name("starter")


def read_preset(name: str) -> str:
    if (file := find_preset(name)) is None:
        raise InputError(f"There is no preset '{name}'. {suggest(name, preset_names())}")
    return file.read_text(encoding="utf-8")


def list_presets() -> str:
    """Each with the first sentence of its opening comment."""
    lines, width = [], max(map(len, preset_names()))
    for name in preset_names():
        comment = " ".join(line.lstrip("# ") for line in read_preset(name).partition("\nrecipe:")[0].splitlines())
        lines.append(f"{name:<{width}}  {comment.partition('. ')[0].removesuffix('.')}\n")
    return "".join(lines)


def write_starter(folder: Path) -> list[Path]:
    from samestep.config.reference import json_schema
    from samestep.runs.outputs import write_file

    contents = {folder / name: (_STARTER / name).read_bytes() for name in ("task.py", "config.yaml")}
    contents[folder / "samestep.schema.json"] = json_schema().encode()
    if taken := [path for path in contents if path.exists()]:
        raise InputError(f"Nothing was written, as {abridge(taken)} would be replaced. Name another folder.")
    for path, content in contents.items():
        write_file(path, content)
    return list(contents)


def show_graph(source: str, overrides: list[str]) -> str:
    from samestep.config.check import check_config
    from samestep.config.draft import read_source
    from samestep.config.recipe import check_options

    draft = read_source(source, overrides)
    if (config := check_config(draft)).recipe != "graph":
        raise InputError(f"{draft.place(('recipe',))}: recipe: this command is for a config with 'recipe: graph'.")
    from samestep.recipes.graph.describe import describe
    from samestep.recipes.graph.recipe import build

    try:
        return describe(config.phases, **check_options(build, draft)[0])
    except InputError as error:
        raise draft.locate(error) from None
