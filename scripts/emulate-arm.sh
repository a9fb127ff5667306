#!/usr/bin/env bash
# Runs an Arm program under qemu. A test that starts itself again does so by argv[0], which is therefore this script.
set -euo pipefail
if [[ ! -v EMULATED_PROGRAM ]]; then
  export EMULATED_PROGRAM=$1 GTEST_DEATH_TEST_USE_FORK=1
  shift
fi
# The Cortex-A72 has nothing beyond the first Armv8, so a newer instruction is a crash.
exec qemu-aarch64 -cpu cortex-a72 -L /usr/aarch64-linux-gnu -0 "$0" "$EMULATED_PROGRAM" "$@"
