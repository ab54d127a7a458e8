#!/usr/bin/env bash
# Run on each node, with the same arguments:  NODES=4 HEAD=first-node launch/many_nodes.sh CONFIG [key=value ...]
# `out` must be on a disk that every node shares. ADDRESS is this node's, if the others cannot resolve its name.
# F2C_COMMAND=doctor checks the machines instead of training.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=${TORCH_ELASTIC_SHUTDOWN_TIMEOUT:-270}  # seconds to save in, after SIGTERM
[ "${F2C_COMMAND:-train}" = train ] || RESTARTS=0  # only training resumes
exec torchrun --nnodes "${NODES:?set NODES to the number of nodes}" --nproc-per-node "${RANKS:-gpu}" \
  --rdzv-backend c10d --rdzv-endpoint "${HEAD:?set HEAD to the name of the first node}:${PORT:-29500}" \
  --rdzv-id "${JOB:-f2c}" ${ADDRESS:+--local-addr "$ADDRESS"} --max-restarts "${RESTARTS:-3}" -m f2c "${F2C_COMMAND:-train}" "$@"
