"""`log_text`, a job's `unit`, and what the report makes of them and of a spike."""

import html
import re

import pytest

import samestep
from harness import Run, lines
from samestep.runs.report_page import write_report
from samestep.runs.saved_run import SavedRun
from small_tasks import DATA, Fit, train

STORY = "<script>alert(1)</script> & *more*"


class Telling(Fit):
    def loss(self, batch):
        self.log_text("story", [STORY, f"step {self.step} \ud800"])
        return {"loss": super().loss(batch) * {7: float("nan"), 9: 50}.get(self.step, 1), "weight": 5 * len(batch)}


def trainer(out, **config):
    job = samestep.Job(Telling(), DATA, DATA[:8], unit="tokens")
    config = {"steps": 12, "batch_size": 32, "micro_batch_size": 8, "workers": 0, "log": {"every": 1}} | config
    return samestep.Trainer(job, config, out)


def test_text_is_logged_once_for_each_step_also_when_steps_are_taken_again(tmp_path):
    trainer(tmp_path, checkpoint={"every": 4}).fit(stop_at=6)
    (tmp_path / "checkpoints" / "step-00000006").rename(tmp_path / "lost")
    trainer(tmp_path).fit()
    logged = [line for line in lines(tmp_path / "logged-text.jsonl") if line["split"] == "train"]
    assert [(line["step"], line["text"]) for line in logged] == [(n, f"{STORY}\n\nstep {n} \\ud800") for n in range(12)]
    speed = Run(tmp_path).events("speed")[-1]
    assert speed["tokens_per_second"] == pytest.approx(5 * speed["samples_per_second"], rel=1e-2)


@pytest.mark.parametrize("axis", ["steps", "samples"])
def test_the_report_has_the_text_the_commands_and_whole_steps(axis, tmp_path):
    trainer(out := tmp_path / "my run", log={"every": 1, "axis": axis}).fit()
    page = write_report([SavedRun(str(out))], None).read_text()
    assert html.escape(STORY) in page and STORY not in page and "tokens/s" in page
    commands = [html.unescape(text) for text in re.findall("<code>(.*?)</code>", page)]
    assert commands == [f"samestep replay '{out}' --step {step}" for step in (10, 8)]
    ticks = re.findall(r'text-anchor="middle">([-\d.]+)<', page)
    assert ticks and all(tick.isdecimal() for tick in ticks)


def test_what_is_no_text_or_no_word_is_refused(tmp_path):
    class Tokens(Fit):
        def before_step(self):
            self.log_text("story", DATA)

    with pytest.raises(samestep.InputError, match="got a Tensor"):
        train(tmp_path, Tokens())
    with pytest.raises(samestep.InputError, match="one word"):
        samestep.Job(Fit(), DATA, unit="tokens per second")
