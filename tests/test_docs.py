"""The manual's commands run, its links lead somewhere, and it names all that is public."""

import re
import shlex

import pytest
import typer.main

import samestep
from harness import ROOT, Command
from samestep.cli import python_reference
from samestep.cli.main import app
from samestep.config.reference import dotted_keys, with_tables

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").rglob("*.md"))]
MANUAL = "\n".join(page.read_text() for page in PAGES)


def _without_figures(text):
    return re.sub(r"\d+\.\d+(e[-+]\d+)?|\b\d{4,}\b| +", "", text)


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("name", ["first-task", "moving", "debugging"])
def test_a_tutorial_runs_as_written(name, tmp_path):
    commands, output = 0, ""
    for language, text in re.findall(r"```(\w+)\n(.*?)```", (ROOT / "docs" / f"{name}.md").read_text(), re.DOTALL):
        if language in ("python", "yaml") and text.startswith("# "):
            (tmp_path / text.split()[1]).write_text(text)
        if language == "text":  # what the commands have printed; figures vary with the processor
            assert [line for line in text.splitlines() if _without_figures(line) not in _without_figures(output)] == []
        for line in text.splitlines() if language == "sh" else ():
            program, *words = shlex.split(line, comments=True)
            script = tmp_path / words.pop(0) if program == "python" else None
            if words[:1] != ["verify"]:  # it has tests of its own, and takes long
                output += Command(words, tmp_path, script=script).expect(int(line.partition("# exits ")[2] or 0)).output
                commands += 1
    assert commands


def test_links_lead_somewhere():
    def anchors(page):
        titles = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}

    broken = []
    for page in PAGES:
        for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", page.read_text()):
            file, _, anchor = link.partition("#")
            target = page.parent / file if file else page
            broken += [(page.name, link)] if not target.exists() or (anchor and anchor not in anchors(target)) else []
    assert broken == []


def test_the_settings_reference_is_current_and_whole():
    page = (ROOT / "docs" / "settings.md").read_text()
    assert page == with_tables(page), "run `make docs`"
    assert [key for key in dotted_keys() if f"| `{key}` |" not in page] == []


def test_the_python_reference_is_current_and_whole():
    page = (ROOT / "docs" / "python.md").read_text()
    assert page == python_reference.page(), "run `make docs`"
    members = [name for name in vars(samestep.Task) if not name.startswith("_")]
    fields = samestep.Job.__dataclass_fields__.keys() - {"import_state", "monitor_in_place_of"}  # the recipes' own
    names = [*(f"samestep.{name}" for name in samestep.__all__), *members, *fields]
    assert [name for name in names if name not in page] == []


def test_every_command_and_flag_is_in_the_manual():
    for name, command in typer.main.get_command(app).commands.items():
        flags = [flag for parameter in command.params for flag in parameter.opts if flag.startswith("--")]
        assert [word for word in (f"samestep {name}", *flags) if word not in MANUAL] == []


def test_the_shell_completes_presets_and_settings(tmp_path):
    for words, offer in (
        ("samestep train esr", "esrgan/small"),
        ("samestep train x optimizer.cl", "optimizer.clip_norm="),
    ):
        environment = {"_SAMESTEP_COMPLETE": "complete_bash", "COMP_WORDS": words, "COMP_CWORD": len(words.split()) - 1}
        Command([], tmp_path, environment).expect(0, offer)
