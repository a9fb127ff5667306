import json
import os
import subprocess
from functools import cache
from pathlib import Path

import numpy as np

from .reference import BF16

ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("PULLBACK_BUILD_DIR", ROOT / "build"))
PROGRAM = BUILD / "bin" / "pullback"


@cache
def operators():
    listing = subprocess.run([PROGRAM, "list", "--json"], capture_output=True, check=True)
    return {it["name"]: it["arguments"] for it in json.loads(listing.stdout)["operators"]}


def entry_points():
    return [name for name in operators() if name.startswith("aclnn")]


class Command:
    """Runs the command in a scratch folder, checks its exit status, and returns all that it printed."""

    def __init__(self, folder):
        self.folder = folder

    def __call__(self, *words, status=0, env=None, **options):
        run = subprocess.run(
            [PROGRAM, *map(str, words)],
            cwd=self.folder,
            env=os.environ | (env or {}),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            timeout=120,
            **options,
        )
        output = run.stdout.decode()
        assert run.returncode == status, output
        return output

    def words(self, arguments):
        """Saves the arrays, and spells each argument as NAME=VALUE."""
        words = []
        for name, value in arguments.items():
            if isinstance(value, np.ndarray):
                words.append(f"{name}={self.save(name, value)}")
            elif value is not None:
                words.append(f"{name}={','.join(map(str, value)) if isinstance(value, list) else value}")
        return words

    def save(self, name, array):
        (self.folder / name).parent.mkdir(exist_ok=True)
        np.save(self.folder / f"{name}.npy", array)
        return f"{name}.npy"

    def load(self, name):
        array = np.load(self.folder / f"{name}.npy")
        return array.view(BF16) if array.dtype == np.dtype("V2") else array

    def names(self, folder="."):
        return sorted(path.name for path in (self.folder / folder).iterdir())

    def results(self, operator, arguments):
        """Every output of a run that is told nothing about them."""
        folder = f"results-{len(self.names())}"
        self("run", operator, *self.words(arguments), "-o", folder)
        return {name[:-4]: self.load(f"{folder}/{name[:-4]}") for name in self.names(folder)}
