#!/usr/bin/env bash
# The CUDA tests and benchmarks, in under ten minutes and without a network. Each result is saved as it comes, in $OUT
# or runs/gpu-check. The uncompiled step is timed first, so that there is a figure even if compiling runs out of time.
# With rows of tools.benchmark as arguments, it runs only those.
set -uo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}
if [ -x .venv/bin/python ]; then python=.venv/bin/python; fi
out=${OUT:-runs/gpu-check}
work=runs/gpu-check-data
mkdir -p "$out" "$work"

if [ -d wheels ]; then  # from `make gpu-wheels`
  "$python" -m pip install --quiet --no-index --no-deps --upgrade --target "$work/packages" wheels/*.whl
  export PYTHONPATH=$PWD/$work/packages:$PWD
fi
export PYTHONUNBUFFERED=1
"$python" -c 'import sys, torch; sys.exit(0 if torch.cuda.is_available() else "torch sees no GPU on this machine.")' || exit

status=0
within() {  # run a stage, but not past this second of the whole check
  local left=$(($1 - SECONDS))
  shift
  if [ "$left" -lt 20 ]; then echo "No time was left for: $*"; status=1; return; fi
  timeout --kill-after 5 "$left" "$@" || { echo "Failed or out of time: $*"; status=1; }
}
benchmark() { within "$1" "$python" -m tools.benchmark "$2" --work "$work" --results "$out/results.jsonl"; }
# An older torch warns of its own code, which must not fail the check.
tests() { within "$1" "$python" -m pytest -W default --verbose -m cuda --numprocesses 4 "${@:2}"; }
{
  for row in "$@"; do benchmark 580 "$row"; done
  [ $# -gt 0 ] && exit $status
  tests 130 tests/{training/test_{whole_run,step,muon},ops/test_ops,heads/test_{f2c_head,baselines},data/test_loader,models/test_inference,evaluation/test_{metrics,identification}}.py
  benchmark 190 gpu_uncompiled
  benchmark 430 gpu_step_2m
  tests 580 tests/training/test_{training,compiled_step,step_modes}.py
} > >(tee "$out/log.txt") 2>&1
exit $status
