"""Amazon SageMaker's training contract, read from its files, which are there with or without its toolkit."""

import contextlib
import json
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from samestep.errors import InputError, abridge
from samestep.processes import RankInfo

_PORT = 7777  # as in AWS's PyTorch images


def _parsed(value: Any) -> Any:
    """The SDK sends each hyperparameter as JSON; other clients send bare text."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except ValueError:
        return value


@dataclass(frozen=True)
class SageMaker:
    root: Path
    environment: Mapping[str, str]

    @classmethod
    def detect(cls, environment: Mapping[str, str] = os.environ) -> "SageMaker | None":
        root = Path(environment.get("SAGEMAKER_BASE_DIR") or "/opt/ml")
        if "SM_INPUT_DIR" in environment:
            root = Path(environment["SM_INPUT_DIR"]).parent
        found = "SM_HOSTS" in environment or (root / "input/config/resourceconfig.json").is_file()
        return cls(root, dict(environment)) if found else None

    def _config(self, name: str, variable: str) -> dict[str, Any]:
        """From the JSON, never from the arguments, in which the toolkit mangles lists and spaces."""
        file = self.root / "input/config" / f"{name}.json"
        try:
            content = json.loads(file.read_bytes() if file.is_file() else self.environment.get(variable, "{}"))
        except (OSError, ValueError) as error:
            raise InputError(f"Cannot read {file if file.is_file() else variable}: {error}.") from None
        if not isinstance(content, dict):
            raise InputError(f"{file} must hold a JSON object.")
        return content

    def hyperparameters(self) -> dict[str, Any]:
        given = self._config("hyperparameters", "SM_HPS")
        return {key: _parsed(value) for key, value in given.items() if not key.startswith(("sagemaker_", "_tuning_"))}

    def without_toolkit_arguments(self, arguments: list[str]) -> list[str]:
        """The toolkit appends the hyperparameters to the command line, and says so. The SDK's drivers do not say."""
        appended = _parsed(self.environment.get("SM_USER_ARGS", "[]"))
        if appended and appended[0] in arguments:
            return arguments[: len(arguments) - 1 - arguments[::-1].index(appended[0])]
        given = _parsed(self.environment.get("SM_HPS", "{}"))
        flags = [f"--{key}" for key in given] if isinstance(given, dict) else []
        return arguments[: -2 * len(flags)] if flags and arguments[-2 * len(flags) :: 2] == flags else arguments

    def channels(self) -> dict[str, Path]:
        listed = self._config("inputdataconfig", "SM_INPUT_DATA_CONFIG")
        if "sm_drivers" in listed:  # the SDK ships its own scripts, and the user's, as channels
            listed = {name: channel for name, channel in listed.items() if name not in ("sm_drivers", "code")}
        for name, channel in listed.items():
            if channel.get("TrainingInputMode") == "Pipe":
                raise InputError(
                    f"The channel '{name}' is in Pipe mode, but samestep reads samples in an order of its own. "
                    "Set its input mode to File or FastFile."
                )
        folder = self.root / "input/data"
        return {name: Path(self.environment.get(f"SM_CHANNEL_{name.upper()}", folder / name)) for name in listed}

    def is_split(self, channel: str) -> bool:
        """Whether each host has only its share of this channel."""
        settings = self._config("inputdataconfig", "SM_INPUT_DATA_CONFIG").get(channel, {})
        return settings.get("S3DistributionType") == "ShardedByS3Key" and len(self.hosts()[0]) > 1

    def hosts(self) -> tuple[list[str], str]:
        """Those that train together, and this one, which in a mixed cluster need not be among them."""
        resources = self._config("resourceconfig", "SM_RESOURCE_CONFIG")
        hosts = resources.get("hosts") or _parsed(self.environment.get("SM_HOSTS")) or ["algo-1"]
        current = resources.get("current_host") or self.environment.get("SM_CURRENT_HOST", hosts[0])
        if current not in hosts:
            raise InputError(f"resourceconfig.json: the current host '{current}' is not among the hosts {hosts}.")
        if len(groups := resources.get("instance_groups", ())) > 1:
            chosen = {host for group in self._training_groups(groups) for host in group.get("hosts", ())}
            hosts = [host for host in hosts if host in chosen]
        return hosts, current

    def _training_groups(self, groups: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """Those that the job names; else the only one with GPUs."""
        given = self._config("hyperparameters", "SM_HPS")
        wanted = _parsed(given.get("instance_group") or given.get("sagemaker_distribution_instance_groups"))
        if wanted:
            names = wanted if isinstance(wanted, list) else [str(wanted)]
            chosen = [group for group in groups if group.get("instance_group_name") in names]
        else:
            chosen = [group for group in groups if re.match(r"ml\.[gp]r?\d", group.get("instance_type", ""))]
        if not chosen or (len(chosen) > 1 and not wanted):
            raise InputError(
                f"This job has the instance groups {abridge(group.get('instance_group_name') for group in groups)}. "
                "Name the one that trains in the hyperparameter 'instance_group'."
            )
        return chosen

    def first_rank_info(self, processes: int) -> RankInfo:
        """The first of this host's processes."""
        hosts, current = self.hosts()
        resources = self._config("resourceconfig", "SM_RESOURCE_CONFIG")
        return RankInfo(
            rank=hosts.index(current) * processes,
            size=len(hosts) * processes,
            local_size=processes,
            address=self.environment.get("MASTER_ADDR") or hosts[0],
            port=int(self.environment.get("MASTER_PORT") or _PORT),
            interface=resources.get("network_interface_name", "eth0") if len(hosts) > 1 else "",
            launcher="sagemaker",
        )

    @property
    def checkpoint_folder(self) -> Path:
        return self.root / "checkpoints"

    @property
    def model_folder(self) -> Path:
        return Path(self.environment.get("SM_MODEL_DIR", self.root / "model"))

    @property
    def output_folder(self) -> Path:
        return Path(self.environment.get("SM_OUTPUT_DATA_DIR", self.root / "output/data"))

    @property
    def failure_file(self) -> Path:
        return self.root / "output/failure"

    def report_failure(self, text: str) -> None:
        """The first report stands. Its start becomes the job's FailureReason."""
        with contextlib.suppress(OSError):
            self.failure_file.parent.mkdir(parents=True, exist_ok=True)
            with self.failure_file.open("x", encoding="utf-8", errors="backslashreplace") as file:
                file.write(text)
