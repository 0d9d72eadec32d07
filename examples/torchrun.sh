#!/usr/bin/env bash
# Trains under torchrun. If a rank dies, all are started again and resume from the newest step.
#
#   RANKS=4 examples/torchrun.sh run.toml --set parallel.layout=tp=2
#   NODES=2 RANKS=8 FIRST_NODE=node1 examples/torchrun.sh run.toml      # on each of the nodes
#
# RANKS is the number on each node. checkpoint.dir must be on a file system that all nodes share.
set -euo pipefail

if ((${NODES:-1} > 1)); then
  meeting=(--nnodes="$NODES" --rdzv-backend=c10d --rdzv-id=shardkeep --rdzv-endpoint="$FIRST_NODE:29400")
else
  meeting=(--standalone --local-addr=127.0.0.1)
fi
exec torchrun "${meeting[@]}" --nproc-per-node="${RANKS:-2}" --max-restarts=3 --no-python \
  shardkeep train "$@"
