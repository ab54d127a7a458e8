#!/usr/bin/env bash
# Train on every GPU of this machine:  launch/one_node.sh CONFIG [key=value ...]
# RANKS sets the number of processes, which a machine without GPUs needs.
# F2C_COMMAND=doctor checks the machines instead of training.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=${TORCH_ELASTIC_SHUTDOWN_TIMEOUT:-270}  # seconds to save in, after SIGTERM
[ "${F2C_COMMAND:-train}" = train ] || RESTARTS=0  # only training resumes
exec torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node "${RANKS:-gpu}" --max-restarts "${RESTARTS:-3}" \
  -m f2c "${F2C_COMMAND:-train}" "$@"
