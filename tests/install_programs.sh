#!/usr/bin/env bash
# Usage: install_programs.sh VENV [nfs].
# Installs the browser, compiler, launchers and servers that the tests use. Needs root on Debian or Ubuntu.
set -euo pipefail
venv=$1

if ! command -v mpirun.openmpi mpiexec.mpich slurmctld slurmd srun munged ip chromium gcc | wc -l | grep -qx 9; then
    apt-get update -qq
    DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends \
        openmpi-bin mpich slurmctld slurmd slurm-client munge iproute2 chromium gcc libc6-dev >/dev/null
fi

if [ "${2:-}" = nfs ] && [ ! -x /usr/bin/linux.uml ]; then
    apt-get update -qq
    DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends \
        user-mode-linux nfs-kernel-server kmod >/dev/null
fi

# In an environment of its own, because it pins its dependencies.
if [ ! -x "$venv/sagemaker/bin/train" ]; then
    "$venv/bin/python" -m venv "$venv/sagemaker"
    "$venv/sagemaker/bin/pip" install --quiet sagemaker-training
fi

# Only its drivers are used, which need no other package.
if [ ! -d "$venv/sagemaker-sdk" ]; then
    "$venv/bin/pip" install --quiet --no-deps --no-compile --target "$venv/sagemaker-sdk" sagemaker-train
fi

if [ ! -x "$venv/seaweedfs/bin/weed" ]; then
    if command -v micromamba >/dev/null; then
        micromamba create --quiet --yes --prefix "$venv/seaweedfs" --channel conda-forge seaweedfs
    else
        echo "micromamba is not installed, so neither is SeaweedFS: the S3 tests will skip." >&2
    fi
fi
