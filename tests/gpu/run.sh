#!/usr/bin/env bash
# The GPU tests and a table of times (runs/gpu-table.md), on the checkout's source. Nothing is installed or downloaded.
# Arguments go to pytest. PYTHON is the interpreter that has PyTorch.
set -euo pipefail
cd "$(dirname "$0")/../.."
python=${PYTHON:-python3}
export PYTHONPATH=$PWD/src${PYTHONPATH:+:$PYTHONPATH} PYTHONUNBUFFERED=1

machine=$("$python" tests/gpu/check_machine.py)
echo "$machine"

# A GPU may be at hand for only a few minutes, so one failure does not hold back the other results.
failed=()
"$python" -m pytest tests/gpu -m gpu "$@" || failed+=("the tests")
# The table has what is left of eight minutes.
PYTHONPATH=$PYTHONPATH:$PWD/tests "$python" tests/gpu/table.py --seconds $((440 - SECONDS)) || failed+=("the table")

echo "$machine"
for part in "${failed[@]}"; do echo "Failed: $part."; done
[ ${#failed[@]} -eq 0 ]
