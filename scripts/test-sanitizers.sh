#!/usr/bin/env bash
# Builds all the C++ with Clang, where a warning is an error, and runs its tests under AddressSanitizer and UBSan.
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/install-packages.sh libraries compiler development clang

cmake -S . -B build-sanitizers -G Ninja --log-level=WARNING -DCMAKE_C_COMPILER=clang-19 -DCMAKE_CXX_COMPILER=clang++-19 \
  -DCMAKE_BUILD_TYPE=None -DPULLBACK_WERROR=ON -DPULLBACK_BUILD_TESTS=ON -DPULLBACK_BUILD_BENCHMARKS=ON \
  -DCMAKE_CXX_FLAGS="-O1 -gline-tables-only -gdwarf-4 -fsanitize=address,undefined -fno-sanitize-recover=all"
cmake --build build-sanitizers

# Tests ask for more memory than there is, and expect an error.
export ASAN_OPTIONS=allocator_may_return_null=1 UBSAN_OPTIONS=print_stacktrace=1 PULLBACK_CACHE_DIR=
# libomp 19 leaks its own memory when a team that it keeps between regions grows. This way no leak need be suppressed.
export KMP_HOT_TEAMS_MAX_LEVEL=0
ctest --test-dir build-sanitizers --parallel "$(nproc)" --output-on-failure --no-tests=error --timeout 1200 "$@"
