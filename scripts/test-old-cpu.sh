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
# Emulation is slow, so the programs run side by side, and without the simulated GPU.
printf '%s\0' build/src/ops/{,*/}pullback_*_test \
  build/src/{acl/tests/aclnn,runtime/pullback_runtime,dsl/pullback_kernels}_test |
  GTEST_BRIEF=1 GTEST_FILTER='-*Gpu*' xargs -0 -n 1 -P "$(nproc)" "${oldest[@]}"

# NumPy needs SSE4.2.
qemu-x86_64 -cpu Nehalem "$PWD/.venv/bin/python" examples/cloth.py --iterations 1 --output build/cloth-old-cpu.png
