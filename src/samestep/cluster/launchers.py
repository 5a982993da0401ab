"""Finding out, from the environment, which launcher started this process and where the others are."""

import os
from collections.abc import Mapping

from samestep.errors import InputError
from samestep.processes import Member


def _number(environment: Mapping[str, str], name: str, default: int | None = None) -> int:
    text = environment.get(name, "")
    if text.isdecimal():
        return int(text)
    if text or default is None:
        raise InputError(f"The launcher's variable {name} should be a number, but it is '{text}'.")
    return default


class Torchrun:
    """torchrun, and any launcher that sets the same variables."""

    @staticmethod
    def started(environment: Mapping[str, str]) -> bool:
        return "RANK" in environment and "WORLD_SIZE" in environment

    @staticmethod
    def member(environment: Mapping[str, str]) -> Member:
        rank, size = _number(environment, "RANK"), _number(environment, "WORLD_SIZE")
        local_rank = _number(environment, "LOCAL_RANK", rank)
        return Member(
            rank=rank,
            size=size,
            local_rank=local_rank,
            local_size=_number(environment, "LOCAL_WORLD_SIZE", size if local_rank == rank else local_rank + 1),
            address=environment.get("MASTER_ADDR", "127.0.0.1"),
            port=_number(environment, "MASTER_PORT", None if size > 1 else 0),
            hosts_store=environment.get("TORCHELASTIC_USE_AGENT_STORE") != "True",
            attempt=environment.get("TORCHELASTIC_RESTART_COUNT", "0"),
            launcher="torchrun",
        )


def find_member(environment: Mapping[str, str] = os.environ) -> Member:
    return Torchrun.member(environment) if Torchrun.started(environment) else Member()
