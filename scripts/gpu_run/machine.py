"""Records the machine, its driver and its packages, and fails if there is no GPU."""

import argparse
import importlib.metadata
import json
import os
import platform
import re
import shutil
import subprocess
import sys
from pathlib import Path

BUNDLE = Path(__file__).resolve().parents[1]
sys.path.append(str(BUNDLE / "bench/kernels"))

from driver import Driver  # noqa: E402

PACKAGES = "pullback", "numpy", "pytest", "torch", "jax", "taichi", "warp-lang"
QUERY = "name,driver_version,memory.used,clocks.max.sm,clocks.max.memory,power.limit,mig.mode.current"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path, required=True, metavar="FILE")
    path = parser.parse_args().json
    facts = {
        "commit": (BUNDLE / "COMMIT").read_text().strip(),
        "system": platform.platform(),
        "python": platform.python_version(),
        "cpu": re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[:1],
        "cores": len(os.sched_getaffinity(0)),
        "packages": {
            name: next((found.version for found in importlib.metadata.distributions(name=name)), None)
            for name in PACKAGES
        },
    }
    if shutil.which("nvidia-smi"):
        done = subprocess.run(["nvidia-smi", f"--query-gpu={QUERY}", "--format=csv"], capture_output=True, text=True)
        facts["nvidia_smi"] = (done.stdout + done.stderr).splitlines()
    try:
        gpu = facts["gpu"] = Driver().describe()
    except OSError as error:
        sys.exit(f"there is no GPU to use: {error}")
    finally:
        path.write_text(json.dumps(facts))
    version = f"{gpu['cuda_version'] // 1000}.{gpu['cuda_version'] % 1000 // 10}"
    print(f"{gpu['name']}, CUDA {version}, {facts['cores']} cores, commit {facts['commit']}")


if __name__ == "__main__":
    main()
