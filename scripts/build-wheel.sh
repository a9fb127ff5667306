#!/usr/bin/env bash
# usage: build-wheel.sh [VENV [BUILD [OUTPUT]]]
# Builds a wheel that carries every library it needs, for the Python of a virtual environment. The folders are relative
# to the checkout.
set -euo pipefail
cd "$(dirname "$0")/.."
venv=${1:-.venv} build=${2:-build-wheel} output=${3:-dist}
export PATH="$PWD/$venv/bin:$PATH" # auditwheel looks for patchelf there.
export CXX="${CXX:-c++}"           # As CMake alone would choose, so that ccache has the objects of build/.

plain=$(mktemp -d)
trap 'rm -rf "$plain"' EXIT
echo "Building the wheel in $build/"
python -m pip wheel --quiet --disable-pip-version-check --no-deps --no-build-isolation --wheel-dir "$plain" . \
  --config-settings build-dir="$build" \
  --config-settings cmake.define.PULLBACK_PORTABLE_WHEEL=ON \
  --config-settings cmake.define.PULLBACK_WERROR="${WERROR:-OFF}"
python -m auditwheel repair --exclude libgomp.so.1 --wheel-dir "$output" "$plain"/*.whl
