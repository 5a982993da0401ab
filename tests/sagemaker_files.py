"""What the SageMaker service lays out for one host."""

import json

from harness import Run


def flattened(config):
    """As hyperparameters: dotted keys, and every value a string of JSON."""
    pairs = {}
    for key, value in config.items():
        pairs |= {f"{key}.{k}": v for k, v in value.items()} if isinstance(value, dict) else {key: value}
    return {key: json.dumps(value) for key, value in pairs.items()}


def lay_out(root, hyperparameters, hosts=("algo-1",), host="algo-1", channels=None, interface="lo"):
    channels = {
        name: {"TrainingInputMode": "File", "S3DistributionType": "FullyReplicated", **more}
        for name, more in (channels or {}).items()
    }
    resources = {"current_host": host, "hosts": list(hosts), "network_interface_name": interface}
    resources["current_instance_type"] = "ml.m5.large"
    for folder in ("input/config", "model", "output/data", "checkpoints", *(f"input/data/{name}" for name in channels)):
        (root / folder).mkdir(parents=True, exist_ok=True)
    for name, content in (
        ("hyperparameters", hyperparameters),
        ("resourceconfig", resources),
        ("inputdataconfig", channels),
    ):
        (root / "input/config" / f"{name}.json").write_text(json.dumps(content))
    return Run(root / "checkpoints")
