#!/bin/bash
# Trains until the run is finished, however many time limits and pre-emptions that takes.
#
#   sbatch --nodes=2 --ntasks-per-node=8 --gpus-per-node=8 --time=4:00:00 train.sbatch run.yaml --out runs/one
#
#SBATCH --job-name=samestep
#SBATCH --requeue
#SBATCH --open-mode=append
# Leave time for one step and one save. Slurm may send this up to a minute earlier.
#SBATCH --signal=USR1@120

srun samestep train "$@"
status=$?

# One task of a job array has the number of the whole array as its SLURM_JOB_ID.
job=${SLURM_ARRAY_JOB_ID:+${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID}
job=${job:-$SLURM_JOB_ID}

# 75: stopped early and saved. The same command resumes. After scancel there is nothing to requeue.
if [ "$status" -eq 75 ] && [ "$(squeue --noheader --job "$job" --format %T)" = RUNNING ]; then
    scontrol requeue "$job"
fi
exit "$status"
