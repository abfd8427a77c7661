#!/usr/bin/env bash
# usage: in_rdma_guest.sh PYTEST [ARG...]
# Runs pytest in one Soft-RoCE guest, which takes longer to boot than most cases take to run.
set -euo pipefail

if ! reason=$(scripts/softroce-run --prepare 2>&1); then
  exec "$@" "--skip=${reason##*$'\n'}"
fi
# The guest starts with an environment of its own. It is slow, so pytest loads no plugins there.
# With a second processor, ranks that wait would spin on it.
exec scripts/softroce-run --cpus 1 --timeout 900 -- \
  env "DEV_BUILD=$DEV_BUILD" TEST_IN_GUEST=1 PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 "$@"
