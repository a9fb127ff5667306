#!/usr/bin/env bash
# usage: build-gpu-bundle.sh [taichi]
# Builds a wheel for Python 3.12, whatever the Python of .venv is, and packs it in dist/ for a machine with a GPU.
# With an argument, it packs that peer in its place.
set -euo pipefail
cd "$(dirname "$0")/.."

peer=${1:-}
if [[ -n $peer && $peer != taichi ]]; then
  echo "error: PEER is \"$peer\" but must be taichi. The other peers run where they are installed." >&2
  exit 1
fi

tools=build-gpu-tools
suits() {
  "$1" -c 'import ensurepip, os, sys, sysconfig
sys.exit(sys.version_info[:2] != (3, 12) or not os.path.exists(sysconfig.get_path("include") + "/Python.h"))' 2>/dev/null
}

if [[ ! -x $tools/venv/bin/pip ]]; then
  python=${PYTHON312:-python3.12}
  if ! suits "$python" && [[ -z ${PYTHON312:-} ]] && command -v micromamba >/dev/null; then
    echo "Installing Python 3.12 from conda-forge in $tools/"
    micromamba create --yes --quiet --prefix "$PWD/$tools/python" --channel conda-forge python=3.12
    python=$tools/python/bin/python3.12
  fi
  if ! suits "$python"; then
    echo "error: the bundle needs Python 3.12 with its headers and its venv module, and \"$python\" is not that." >&2
    echo "On Ubuntu 24.04, run: sudo apt-get install python3.12-dev python3.12-venv" >&2
    echo "Elsewhere, put micromamba on the PATH, or set PYTHON312 to such an interpreter." >&2
    exit 1
  fi
  "$python" -m venv $tools/venv
fi
install=("$tools/venv/bin/python" -m pip install --quiet --disable-pip-version-check)
"${install[@]}" 'pip>=25.1' # The first version that knows --group.
[[ -z $peer ]] || exec $tools/venv/bin/python scripts/pack_gpu_bundle.py "$peer"

"${install[@]}" --group wheel
rm -rf $tools/wheel
scripts/build-wheel.sh $tools/venv build-gpu-wheel $tools/wheel
$tools/venv/bin/python scripts/pack_gpu_bundle.py $tools/wheel/*.whl
