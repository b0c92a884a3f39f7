#!/usr/bin/env bash
# Trains under Slurm across as many time limits as it takes:
#   sbatch --nodes=4 --ntasks-per-node=16 --time=4:00:00 scripts/train.sbatch RECIPE --out RUN_DIR
# RUN_DIR must be where the job's first node finds it after a requeue.

# The warning goes to every rank, and must leave time for a step and a save.
#SBATCH --signal=USR1@180
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --job-name=isotrain

# Every rank exits with 75 once the run is saved, and with the job's status after a failure.
srun "${ISOTRAIN:-isotrain}" train "$@"
status=$?
if [ "$status" = 75 ]; then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
