"""Reading a launcher's environment variables."""

from collections.abc import Mapping

from samestep.errors import InputError

Environment = Mapping[str, str]

# Below the range from which Linux hands out ports, and clear of PyTorch's usual 29400 and 29500.
_FIRST_PORT, _PORTS = 17000, 12000


def number(environment: Environment, name: str, default: int | None = None) -> int:
    text = environment.get(name, "")
    if text.isdecimal():
        return int(text)
    if text or default is None:
        raise InputError(f"The launcher's variable {name} should be a number, but it is '{text}'.")
    return default


def port_for(environment: Environment, job_number: int) -> int:
    """Every rank works out the same one, and jobs with nearby numbers get different ones."""
    return number(environment, "MASTER_PORT", _FIRST_PORT + job_number % _PORTS)
