"""The built-in recipes and their presets, found without importing them."""

from pathlib import Path

_RECIPES = Path(__file__).resolve().parent.parent / "recipes"


def _presets() -> dict[str, Path]:
    return {
        file.relative_to(folder).with_suffix("").as_posix(): file
        for folder in sorted(_RECIPES.glob("*/presets"))
        for file in sorted(folder.rglob("*.yaml"))
    }


def preset_names() -> list[str]:
    return sorted(_presets())


def find_preset(name: str) -> Path | None:
    return _presets().get(name)


def recipes_with_commands() -> list[str]:
    return sorted(file.parent.name for file in _RECIPES.glob("*/commands.py"))


def recipe_names() -> list[str]:
    return sorted(folder.parent.name for folder in _RECIPES.glob("*/presets"))
