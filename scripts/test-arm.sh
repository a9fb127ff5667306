#!/usr/bin/env bash
# Cross-builds the operators, the aclnn layer and the command for 64-bit Arm, and runs their tests under qemu. Needs
# Debian. Arguments go to ctest.
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/install-packages.sh libraries development emulator arm

# Unpacked in the build folder, so that the system need not take on a second architecture.
root="$PWD/build-arm/root"
if [[ ! -e $root/complete ]]; then
  mkdir -p "$root/apt/lists/partial"
  apt=(apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o APT::Sandbox::User="$(id -un)"
    -o Dir::State="$root/apt" -o Dir::State::status=/dev/null -o Dir::Cache="$root/apt")
  "${apt[@]}" update
  (cd "$root/apt" && "${apt[@]}" download '^libfmt[0-9]' libfmt-dev '^libhwy[0-9]' libhwy-dev libgtest-dev \
    libgmock-dev nlohmann-json3-dev libcli11-dev)
  for package in "$root"/apt/*.deb; do dpkg --extract "$package" "$root"; done
  touch "$root/complete"
fi

cmake -S . -B build-arm -G Ninja --log-level=WARNING --toolchain cmake/aarch64-linux-gnu.cmake \
  -DCMAKE_FIND_ROOT_PATH="$root" -DPULLBACK_BUILD_COMPILER=OFF -DPULLBACK_BUILD_TESTS=ON -DPULLBACK_WERROR=ON
cmake --build build-arm
ctest --test-dir build-arm --parallel "$(nproc)" --output-on-failure --no-tests=error --timeout 1200 "$@"
