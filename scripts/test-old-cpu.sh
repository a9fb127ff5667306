#!/usr/bin/env bash
# Runs the ordinary build in build/ on emulated x86-64 CPUs without AVX, where a newer instruction is a crash.
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/install-packages.sh emulator
export PULLBACK_CACHE_DIR=

# The first x86-64 CPUs had nothing beyond SSE2.
oldest=(qemu-x86_64 -cpu Opteron_G1)
"${oldest[@]}" build/bin/pullback info
"${oldest[@]}" build/examples/aclnn/modulate_gradient
for tests in src/ops/pullback_ops_test src/acl/tests/aclnn_test src/tape/pullback_tape_test src/dsl/pullback_kernels_test; do
  "${oldest[@]}" "build/$tests" --gtest_brief=1
done

# NumPy needs SSE4.2.
qemu-x86_64 -cpu Nehalem "$PWD/.venv/bin/python" examples/cloth.py --iterations 1
