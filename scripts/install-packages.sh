#!/usr/bin/env bash
# Installs the missing Debian or Ubuntu packages of the groups named, saying so first.
set -euo pipefail

declare -A groups=(
  [libraries]="g++ cmake ninja-build pkg-config libfmt-dev libhwy-dev nlohmann-json3-dev libcli11-dev"
  [compiler]="llvm-19-dev libzstd-dev zlib1g-dev libeigen3-dev"
  [development]="ccache libgtest-dev libgmock-dev python3-dev python3-venv python3-tk xvfb xauth"
  [drawing]="libegl1 libgl1 libgl1-mesa-dri xdotool"
  [clang]="clang-19 libclang-rt-19-dev libomp-19-dev"
  [emulator]="qemu-user"
  [arm]="g++-aarch64-linux-gnu"
  [lint]="clang-format-19 clang-tidy-19"
)

wanted=()
for group in "$@"; do
  read -ra packages <<<"${groups[$group]:?is not a group of packages; the groups are ${!groups[*]}}"
  wanted+=("${packages[@]}")
done

if ! command -v apt-get >/dev/null; then
  echo "This is not Debian or Ubuntu. Carrying on in the hope that you have your system's form of: ${wanted[*]}" >&2
  exit 0
fi

missing=()
for package in "${wanted[@]}"; do
  if [[ $(dpkg-query --show --showformat='${db:Status-Status} ' "$package" 2>/dev/null) != installed* ]]; then
    missing+=("$package")
  fi
done
((${#missing[@]} > 0)) || exit 0

apt=(env DEBIAN_FRONTEND=noninteractive apt-get -q -o DPkg::Lock::Timeout=300)
if ((EUID != 0)); then
  if ! command -v sudo >/dev/null; then
    echo "Packages are missing and there is no sudo. As root, run: apt-get install ${missing[*]}" >&2
    exit 1
  fi
  apt=(sudo "${apt[@]}")
fi
echo "Installing with apt: ${missing[*]}"
# One broken source fails the update, though the others may have all that is needed.
"${apt[@]}" update || true
"${apt[@]}" install --yes --no-install-recommends "${missing[@]}"
