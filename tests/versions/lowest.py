"""Prints each of our requirements at its lower bound, for pip."""

import re
import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
extras = [wanted for name, wanted in project["optional-dependencies"].items() if name not in ("bench", "dev")]
for requirement in sorted({*project["dependencies"], *(each for wanted in extras for each in wanted)}):
    if (bound := re.match(r"([\w.-]+)>=([\d.]+)", requirement)) is None:
        raise SystemExit(f"{requirement} has no lower bound")
    print(f"{bound[1]}=={bound[2]}")
