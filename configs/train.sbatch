#!/bin/bash
# sbatch configs/train.sbatch CONFIG [key=value ...]
#
# Trains on a SLURM cluster with a task for each GPU. Five minutes before the time limit SLURM sends the tasks
# SIGUSR1; they save a checkpoint, and the job goes back into the queue, to resume from it. Options given to
# sbatch override those below. Submit from heed's folder after building, or set HEED_TRAIN to the program.
#SBATCH --job-name=heed
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=6
#SBATCH --time=04:00:00
#SBATCH --signal=USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append

# Some versions of srun do not inherit the number of cores.
srun --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" "${HEED_TRAIN:-build/bin/train}" "$@"
status=$?
((status == 128 + $(kill -l USR1))) || exit "$status"
scontrol requeue "$SLURM_JOB_ID"
