"""Runs a small cloth under compute-sanitizer's memcheck and racecheck, if that is installed."""

import argparse
import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import Any

from stages import SKIPPED

TOOLS = "memcheck", "racecheck"
# What it says where it cannot attach, as in some virtual machines.
REFUSAL = "Device not supported"


def check(sanitizer: str, tool: str) -> dict[str, Any]:
    program = [sys.executable, Path(__file__).with_name("compare_cloth.py"), "--small"]
    command = [sanitizer, "--tool", tool, "--error-exitcode", "1", "--print-limit", "20", *program]
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace")
    status = f"skipped ({REFUSAL})" if REFUSAL in done.stdout else "failed" if done.returncode else "passed"
    return {"status": status, "output": done.stdout[:20_000]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path, required=True, metavar="FILE")
    path = parser.parse_args().json
    toolkit = Path(os.environ.get("CUDA_HOME") or "/usr/local/cuda", "bin")
    sanitizer = shutil.which("compute-sanitizer") or shutil.which("compute-sanitizer", path=toolkit)
    if not sanitizer:
        print(f"compute-sanitizer is not on the PATH or in {toolkit}")
        sys.exit(SKIPPED)
    results = {}
    with ThreadPoolExecutor() as pool:
        tools = {pool.submit(check, sanitizer, tool): tool for tool in TOOLS}
        for future in as_completed(tools):
            results[tools[future]] = future.result()
            print(future.result()["output"][-2000:])
            path.write_text(json.dumps({"tools": results}))
    print(", ".join(f"{tool} {results[tool]['status']}" for tool in TOOLS))
    statuses = {result["status"] for result in results.values()}
    sys.exit(1 if "failed" in statuses else 0 if "passed" in statuses else SKIPPED)


if __name__ == "__main__":
    main()
