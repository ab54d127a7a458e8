#!/usr/bin/env bash
# From the checkout:  sbatch --nodes 4 launch/slurm.sh CONFIG [key=value ...]
# Five minutes before its time limit, or when it is preempted, the job saves and requeues itself.
#SBATCH --job-name=f2c
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --requeue
#SBATCH --signal=B:USR1@300
#SBATCH --open-mode=append

trap 'warned_at=$SECONDS' USR1
[ "${F2C_COMMAND:-train}" = train ] || trap '' USR1  # only training can save and go on

HEAD=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
export HEAD NODES=$SLURM_JOB_NUM_NODES JOB=$SLURM_JOB_ID

srun "${F2C_LAUNCH:-$SLURM_SUBMIT_DIR/launch}/many_nodes.sh" "$@" &
step=$!
[ "$warned_at" ] || wait "$step"  # until the step ends, or the warning comes
[ "$warned_at" ] && scancel --signal=TERM "$SLURM_JOB_ID"  # reaches the job's steps, and not this script
wait "$step" && exit 0
status=$?

# Slurm requeues a preempted job only if it has to kill it, and not if the job ends within its GraceTime.
if ! scontrol show job "$SLURM_JOB_ID" | grep -q 'PreemptTime=[0-9]'; then
  [ "$warned_at" ] || exit "$status"
  if ((warned_at < ${LEAST_SECONDS:-120})); then
    echo "Error: the time limit left $warned_at s to train in, so the job is not requeued. Give --time=10 or more." >&2
    exit 1
  fi
fi
scontrol requeue "$SLURM_JOB_ID"
