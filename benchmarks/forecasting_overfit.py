"""Whether the Argoverse 2 network can learn a few scenarios by heart: it is scored on those it trains on.

python benchmarks/forecasting_overfit.py DATA [--steps N] [--max-tokens N]
"""

import argparse
import dataclasses
import tempfile
import time
from pathlib import Path

import torch

import samestep
from samestep.recipes.forecasting.recipe import build


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--max-tokens", type=int, default=16)
    arguments = parser.parse_args()
    torch.manual_seed(0)
    job = build(arguments.data, max_tokens=arguments.max_tokens, mirror=0, dropout=0, pictures=0)
    config = {
        "steps": arguments.steps,
        "batch_size": len(job.train),
        "threads": 1,
        "workers": 0,
        "optimizer": {"name": "adam", "lr": 3e-3, "betas": [0.9, 0.98]},
        "schedule": {"name": "piecewise", "points": [[0, 0.1], ["5%", 1], ["60%", 1], ["100%", 0]]},
        "eval": {"every": 100, "monitor": "minfde_k", "mode": "min"},
        "log": {"every": 100},
    }
    start = time.process_time()
    with tempfile.TemporaryDirectory() as out:
        last = samestep.Trainer(dataclasses.replace(job, val=job.train), config, out).fit()["val"]
    print("\n| Scenes | Steps | minfde_k | minade_k | CPU time |\n|---|---|---|---|---|")
    metres = " | ".join(f"{last[name]:.3f} m" for name in ("minfde_k", "minade_k"))
    print(f"| {len(job.train)} | {arguments.steps} | {metres} | {time.process_time() - start:.0f} s |")


if __name__ == "__main__":
    main()
