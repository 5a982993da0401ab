"""The docs' example trains, and their list of parts is the code's. Run as a script, this rewrites the list."""

import inspect
import json
import re
from pathlib import Path

from samestep.recipes.graph import registry

DOCS = Path(__file__).resolve().parents[3] / "docs"
TITLES = {"datasets": "Data sets"}
FILLED_IN = ("data", "training", "train_data", "hold_out")


def row(kind, name):
    part = registry.find(kind, name, "")
    keys = [p for p in inspect.signature(part).parameters.values() if p.kind != p.VAR_KEYWORD]
    if inspect.isclass(part):
        keys = [p for p in keys if p.kind != p.VAR_POSITIONAL]
        forward = getattr(part, "forward", None)
        has_own = forward is not None and forward.__name__ == "forward"
        reads = list(inspect.signature(forward).parameters.values())[1:] if has_own else []
    else:
        reads = [p for p in keys if "Tensor" in str(p.annotation)]
        keys = [p for p in keys if p not in reads]

    def key(p):
        return f"`{p.name}`" + ("" if p.default is p.empty else f" {json.dumps(p.default).replace(chr(34), '')}")

    def read(p):
        return "any" if p.kind == p.VAR_POSITIONAL else p.name if p.default is p.empty else f"[{p.name}]"

    cells = [f"`{name}`", inspect.getdoc(part).splitlines()[0]]
    cells.append(", ".join(key(p) for p in keys if kind != "datasets" or p.name not in FILLED_IN))
    if kind not in ("datasets", "predictors"):
        cells.append(", ".join(read(p) for p in reads if p.kind != p.VAR_KEYWORD))
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"


def page():
    text = (DOCS / "graph-parts.md").read_text().partition("\n## ")[0]
    for kind, parts in registry.catalog().items():
        columns = ["Type", "What it is", "Keys", *([] if kind in ("datasets", "predictors") else ["Reads"])]
        text += f"\n## {TITLES.get(kind, kind.capitalize())}\n\n| {' | '.join(columns)} |\n|{'---|' * len(columns)}\n"
        for line in (row(kind, name) for name in parts):
            text += f"{line.partition(' | ')[0]} | As above. | | |\n" if line in text else f"{line}\n"
    return text


def test_every_built_in_part_is_listed_with_its_keys():
    assert (DOCS / "graph-parts.md").read_text() == page(), f"Rewrite the list: python {__file__}"


def test_the_example_trains(tmp_path):
    import numpy as np
    from PIL import Image

    import harness

    for name, text in re.findall(r"```\w+\n# (\w+\.\w+)\n(.*?)```", (DOCS / "graph.md").read_text(), re.DOTALL):
        (tmp_path / name).write_text(text)
    (tmp_path / "photos").mkdir()
    for number, pixels in enumerate(np.random.default_rng(0).integers(256, size=(4, 40, 40, 3), dtype=np.uint8)):
        Image.fromarray(pixels).save(tmp_path / "photos" / f"{number}.png")
    sooner = ("options.phases.critic.after=1", "options.phases.generator.losses.gan.after=1", "steps=2", "workers=0")
    run = harness.Run(tmp_path / "run", tmp_path / "gan.yaml").train("options.data=photos", *sooner)
    assert run.metrics("train")[-1].keys() >= {"generator/edges", "generator/gan", "critic/gan"}
    assert "psnr" in run.summary()["val"] and (run.out / "images" / "sr").is_dir()


if __name__ == "__main__":
    (DOCS / "graph-parts.md").write_text(page())
