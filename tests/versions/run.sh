#!/usr/bin/env bash
# Usage: run.sh lowest|newest FOLDER [PYTEST ARGUMENTS]. Runs a core of the tests on other versions than ours.
set -euo pipefail
which=$1 folder=$2
shift 2
bash tests/versions/install.sh "$which" "$folder"

core=(
    tests/config/test_config.py tests/checkpoint/test_{checkpointer,format_2,ownership,uploads}.py
    tests/engine/test_{trainer,same_steps,evaluation,metrics}.py tests/optim/test_{optimizers,ema}.py
    tests/launch/test_{causes,hosts}.py tests/cpu_kernels/test_faster_layers.py
)
if [ "$which" = lowest ]; then
    core+=(tests/logs/test_trackers.py tests/runs/test_using_a_run.py)
else
    export PYTHONWARNINGS=error
    core+=(-W error)
fi
PYTHONPATH=$PWD/src PATH=$folder/bin:$PATH python -m pytest -m "not cluster and not gpu and not slow" "${core[@]}" "$@"
