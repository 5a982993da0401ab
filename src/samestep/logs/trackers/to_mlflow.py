"""One MLflow run, found again by a tag."""

import os
import re
import time
from collections.abc import Sequence
from pathlib import Path

os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")

from mlflow import MlflowClient
from mlflow.entities import Metric, Param

from samestep.fileio.places import folder_name
from samestep.logs.trackers.entries import Entry, Marks
from samestep.logs.trackers.tracker import Tracker
from samestep.settings import flatten

_TAG = "samestep.run_id"
_STATUSES = {"finished": "FINISHED", "interrupted": "KILLED", "failed": "FAILED"}
_MOST_AT_ONCE = 1000


class Mlflow(Tracker):
    def open(self) -> Marks:
        uri = self.settings.get("uri") or os.environ.get("MLFLOW_TRACKING_URI") or f"sqlite:///{self.folder}/mlflow.db"
        self._client = client = MlflowClient(uri)
        name = self.settings.get("experiment") or os.environ.get("MLFLOW_EXPERIMENT_NAME") or "samestep"
        # Or a database's artifacts would go to the working folder.
        beside = (
            (Path(uri.removeprefix("sqlite:///")).absolute().parent / "mlruns").as_uri()
            if uri.startswith("sqlite:")
            else None
        )
        found = client.get_experiment_by_name(name)
        experiment = found.experiment_id if found else client.create_experiment(name, beside)
        runs = client.search_runs([experiment], f"tags.`{_TAG}` = '{self.run_id}'")
        run = runs[0] if runs else client.create_run(experiment, tags={_TAG: self.run_id}, run_name=self.run_name)
        self._id = run.info.run_id
        client.update_run(self._id, status="RUNNING")
        settings = {_key(key): str(value)[:500] for key, value in flatten(self.config).items()}
        client.log_batch(self._id, params=[Param(k, v) for k, v in settings.items() if k not in run.data.params])
        # The store knows best which lines it has: each line's step is logged in one transaction with its values.
        held = {f"scalars/{split}": int(run.data.metrics.get(f"{split}/step", -1)) for split in ("train", "val")}
        self.marks = (self.marks if runs else {}) | held
        return self.marks

    def send(self, entries: Sequence[Entry]) -> None:
        metrics: list[Metric] = []
        for entry in entries:
            if entry.kind == "image":
                self._client.log_artifact(self._id, str(entry.content), f"images/{entry.name}")
            elif entry.kind == "text":
                place = f"text/{folder_name(entry.name)}/step-{entry.step:08d}.txt"
                self._client.log_text(self._id, entry.content, place)
            elif entry.kind == "histogram":  # MLflow has no histograms of its own
                place = f"histograms/{folder_name(entry.name)}/step-{entry.step:08d}.json"
                self._client.log_dict(self._id, entry.content, place)
            else:
                if metrics and len(metrics) + len(entry.content) >= _MOST_AT_ONCE:
                    self._client.log_batch(self._id, metrics)
                    metrics = []
                values = entry.content | {f"{entry.name}/step": entry.step}
                metrics += [
                    Metric(_key(key), value, int(time.time() * 1000), entry.step) for key, value in values.items()
                ]
        if metrics:
            self._client.log_batch(self._id, metrics)

    def close(self, status: str) -> None:
        self._client.set_terminated(self._id, _STATUSES[status])


def _key(name: str) -> str:
    """MLflow takes only some characters, and nothing that would be another name as a path."""
    return "/".join(part if part.strip(".") else "_" for part in re.sub(r"[^\w./ -]", "_", name)[:250].split("/"))


TRACKER = Mlflow
