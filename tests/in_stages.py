"""Many jobs in one set of processes, each up to some step.

Usage: in_stages.py MODULE FOLDER OUT PORT PROCESSES SETTINGS STOP_AT NAME...
MODULE's `build(name, folder)` returns a job and its settings.
"""

import importlib
import json
import os
import sys
import traceback
from pathlib import Path

import samestep
from harness import Command, Run, free_port


def run_all(module, names, folder, out, processes, stop_at=None, **settings):
    arguments = [module.__name__, folder, out, free_port(), processes, json.dumps(settings), json.dumps(stop_at)]
    Command([*arguments, *names], folder, script=__file__).expect(0)


def result(out, name):
    assert not (error := Path(out, f"{name}.error")).exists(), error.read_text()
    return Run(Path(out, name))


def alone(module, name, folder, out, stop_at=None, **more):
    job, settings = module.build(name, Path(folder))
    samestep.Trainer(job, settings | more, Path(out, name)).fit(stop_at=stop_at)
    return Run(Path(out, name))


def through_three_resumes(module, names, folder, out):
    """On three processes, then two with workers, then one with workers, then three again."""
    for processes, workers, stop_at in ((3, 0, 3), (2, 1, 8), (1, 2, 11), (3, 0, None)):
        run_all(module, names, folder, out, processes, stop_at, workers=workers)
    return out


def main(module, folder, out, port, size, settings, stop_at, *names):
    module, rank, children = importlib.import_module(module), 0, []
    for other in range(1, int(size)):
        if not (child := os.fork()):
            rank, children = other, []
            break
        children.append(child)
    os.environ |= {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
    os.environ |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    for name in names:
        try:
            alone(module, name, folder, out, json.loads(stop_at), **json.loads(settings))
        except Exception:
            Path(out).mkdir(exist_ok=True)
            Path(out, f"{name}.error").write_text(traceback.format_exc())
    sys.exit(any(os.waitpid(child, 0)[1] for child in children))


if __name__ == "__main__":
    main(*sys.argv[1:])
