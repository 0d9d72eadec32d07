#!/usr/bin/env bash
# Trains within a time limit: saves and stops five minutes before it, and goes on when submitted again.
# Jobs of one name run one after another, so a long run is several submissions, of any sizes:
#
#   sbatch --nodes=4 --ntasks-per-node=8 --gpus-per-node=8 examples/slurm.sbatch run.toml
#   sbatch --nodes=2 --ntasks-per-node=8 --gpus-per-node=8 examples/slurm.sbatch run.toml
#
# checkpoint.dir must be on a file system that all nodes share.
#SBATCH --job-name=shardkeep
#SBATCH --dependency=singleton
#SBATCH --time=4:00:00
#SBATCH --signal=USR1@300
#SBATCH --open-mode=append
set -euo pipefail

srun --kill-on-bad-exit=1 shardkeep train "$@"
