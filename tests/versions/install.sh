#!/usr/bin/env bash
# Usage: install.sh lowest|newest FOLDER. Makes an environment with Python from conda-forge and the rest from PyPI.
set -euo pipefail
which=$1 folder=$2
pip=("$folder/bin/python" -m pip install --quiet --no-compile)
tools=(hypothesis pyftpdlib pytest pytest-timeout torchmetrics)

create() { micromamba create --quiet --yes --prefix "$folder" --channel conda-forge "$1" pip; }

if [ "$which" = lowest ]; then
    [ -d "$folder" ] || create python=3.11
    "$folder/bin/python" tests/versions/lowest.py >"$folder/lowest.txt"
    "${pip[@]}" --prefer-binary --requirement "$folder/lowest.txt" "${tools[@]}" onnxruntime
else
    [ -d "$folder" ] || create python
    # A new Python may be out before PyTorch has wheels for it.
    until "${pip[@]}" --upgrade --dry-run --no-deps --only-binary :all: torch torchvision; do
        minor=$("$folder/bin/python" -c 'import sys; print(sys.version_info.minor)')
        [ "$minor" -gt 11 ]
        rm -r "$folder"
        create "python=3.$((minor - 1))"
    done
    "${pip[@]}" --upgrade --upgrade-strategy eager --prefer-binary ".[s3,tensorboard]" "${tools[@]}"
fi
"$folder/bin/python" --version
"$folder/bin/python" -m pip list 2>/dev/null | grep -iE '^(torch|torchvision|numpy|pydantic|safetensors|typer) '
