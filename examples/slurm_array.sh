#!/usr/bin/env bash
# Run any wsitool command as a SLURM job array. Tested with a mock of SLURM, not on a real cluster.
#
#   job=$(sbatch --parsable slurm_array.sh predict slides/ --model model/ --no-summary)
#   sbatch --dependency=afterany:$job --wrap "wsitool predict slides/ --model model/"
#
# The last job processes the remaining slides, and writes predictions.parquet. To repeat some shards,
# give them as --array=3,7. Submit from storage that all nodes share, with wsitool on the PATH.
#
#SBATCH --job-name=wsitool
#SBATCH --array=1-20
#SBATCH --gpus=1
#SBATCH --cpus-per-task=16
#SBATCH --mem=32G
#SBATCH --time=08:00:00
#SBATCH --requeue
set -euo pipefail

wsitool "$@" --shard "$SLURM_ARRAY_TASK_ID/${SHARDS:-20}"  # SHARDS is the size of the full --array
