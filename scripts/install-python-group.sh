#!/usr/bin/env bash
# usage: install-python-group.sh PYTHON GROUP
# Installs one of pyproject.toml's dependency groups in .venv, which PYTHON creates if need be.
set -euo pipefail
cd "$(dirname "$0")/.."

echo "Installing the Python packages of the group \"$2\" in .venv"
[[ -x .venv/bin/pip ]] || "$1" -m venv .venv
install=(.venv/bin/python -m pip install --quiet --disable-pip-version-check)
"${install[@]}" 'pip>=25.1' # The first version that knows --group.
"${install[@]}" --group "$2"

# Lets .venv/bin/python import the package from the checkout, where the development build puts its extension module.
site_packages=$(.venv/bin/python -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
realpath -m --relative-to="$site_packages" python >"$site_packages/pullback-checkout.pth"
