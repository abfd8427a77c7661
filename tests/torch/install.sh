#!/usr/bin/env bash
# usage: install.sh PYTHON DIRECTORY LEVEL COMPILER...
# Installs ccl_torch into DIRECTORY, as one translation unit: PyTorch's headers take most of the time.
set -euo pipefail
python=$1 target=$(realpath -m "$2") level=$3
rm -rf "$target"
CXX=${*:4} PATH=$(dirname "$python"):$PATH "$python" -m pip install --quiet --root-user-action=ignore \
  --no-build-isolation --no-deps --no-index --target "$target" -C build-dir="$target-build" \
  -C setup-args=-Dunity=on -C setup-args=-Dunity_size=100 \
  -C setup-args=-Dwerror=true -C setup-args=-Doptimization="$level" "$(dirname "$0")/../.."
