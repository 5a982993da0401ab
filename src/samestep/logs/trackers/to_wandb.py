"""One Weights & Biases run, resumed by its id. Its charts have our step as their axis."""

import os
from collections.abc import Sequence
from typing import Any

os.environ.setdefault("WANDB_ERROR_REPORTING", "false")

import wandb

from samestep.logs.trackers.entries import Entry, Marks
from samestep.logs.trackers.tracker import Tracker


class Wandb(Tracker):
    def open(self) -> Marks:
        os.environ["WANDB_RUN_ID"] = self.run_id  # on SageMaker, an id that is only passed is replaced by a random one
        self._run = run = wandb.init(
            project=self.settings.get("project") or os.environ.get("WANDB_PROJECT") or "samestep",
            entity=self.settings.get("entity"),
            name=self.run_name,
            id=self.run_id,
            resume="allow",
            dir=str(self.folder),
            config=self.config,
            settings=wandb.Settings(console="off", disable_git=True, disable_code=True),
        )
        run.define_metric("*", step_metric="step")
        if run.resumed:  # online, the server knows best which lines it has
            self.marks |= {f"scalars/{split}": int(run.summary.get(f"{split}/step", -1)) for split in ("train", "val")}
        return self.marks

    def send(self, entries: Sequence[Entry]) -> None:
        for entry in entries:
            self._run.log({"step": entry.step, **_values(entry)})

    def close(self, status: str) -> None:
        self._run.finish(exit_code=int(status == "failed"))


def _values(entry: Entry) -> dict[str, Any]:
    if entry.kind == "scalars":
        return entry.content | {f"{entry.name}/step": entry.step}
    if entry.kind == "text":
        return {f"text/{entry.name}": wandb.Table(columns=["step", "text"], data=[[entry.step, entry.content]])}
    if entry.kind == "image":
        return {f"images/{entry.name}": wandb.Image(str(entry.content))}
    return {f"histograms/{entry.name}": wandb.Histogram(np_histogram=(entry.content["counts"], entry.content["edges"]))}


TRACKER = Wandb
