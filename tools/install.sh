#!/usr/bin/env bash
# Install the checkout, with the extras in the argument, into .venv. uv finds or fetches the Python that
# .python-version names. A machine without uv gets one in .uv.
set -euo pipefail
cd "$(dirname "$0")/.."
version=$(cat .python-version)
fail() { echo "$1" >&2; exit 1; }

PATH=$PATH:$PWD/.uv/bin
if ! command -v uv > /dev/null; then
  "${PYTHON:-python3}" -m venv .uv && .uv/bin/python -m pip install --quiet uv ||
    fail "uv could not be installed. Install it (https://docs.astral.sh/uv), or Python's venv module, and try again."
fi
if [[ $(.venv/bin/python --version 2> /dev/null) != "Python $version."* ]]; then
  uv venv --quiet --clear --seed --python "$version" .venv ||
    fail "f2c needs Python $version, which uv could neither find nor fetch. Install it, so that python$version is on the PATH, and try again."
fi
uv pip install --quiet --compile-bytecode --python .venv --editable "$1"
