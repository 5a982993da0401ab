#!/usr/bin/env bash
# Installs the browser, launchers and servers that the tests use. Needs root on Debian or Ubuntu.
set -euo pipefail
venv=$1

if ! command -v mpirun slurmctld slurmd srun munged ip chromium | wc -l | grep -qx 7; then
    apt-get update -qq
    DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends \
        openmpi-bin slurmctld slurmd slurm-client munge iproute2 chromium >/dev/null
fi

# In an environment of its own, because it pins its dependencies.
if [ ! -x "$venv/sagemaker/bin/train" ]; then
    "$venv/bin/python" -m venv "$venv/sagemaker"
    "$venv/sagemaker/bin/pip" install --quiet sagemaker-training
fi

if [ ! -x "$venv/seaweedfs/bin/weed" ]; then
    if command -v micromamba >/dev/null; then
        micromamba create --quiet --yes --prefix "$venv/seaweedfs" --channel conda-forge seaweedfs
    else
        echo "micromamba is not installed, so neither is SeaweedFS: the S3 tests will skip." >&2
    fi
fi
