"""Times large aclnn calls with PULLBACK_CHECK and without. Checking should cost at most twice the time.

Checking is fixed for the life of a process, so each measurement is one run of `pullback bench`, and the two kinds take
turns.
"""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path

BUILD = Path(os.environ.get("PULLBACK_BUILD_DIR", Path(__file__).resolve().parents[1] / "build"))
TARGET = 2.0
FLOATS = ("float32", "bfloat16")
HALVES = ("float16", "bfloat16")
SLICED = "shape=8,64,256,256 end=8,64,256,256"

CALLS = {
    "aclnnModulate self={}:2x4096x3072": FLOATS,
    "aclnnModulateBackward grad_output={}:2x4096x3072": FLOATS,
    "aclnnAdaLayerNorm x={}:2x4096x3072 epsilon=1e-5": FLOATS,
    "aclnnMhcPost x={}:1024x4x5120": HALVES,
    "aclnnMhcPostBackward x={}:1024x4x5120": HALVES,
    "aclnnReplicationPad3dBackward self={}:1x64x16x128x128 padding=1,1,1,1,2,0": FLOATS,
    f"aclnnStridedSliceGrad dy={{}}:8x64x128x128 {SLICED} begin=0,0,0,1 strides=1,1,2,2": FLOATS,
}


def seconds(call: str, checks: bool) -> float:
    command = [str(BUILD / "bin" / "pullback"), "bench", *call.split(), "--json"]
    run = subprocess.run(command, env=os.environ | {"PULLBACK_CHECK": str(int(checks))}, capture_output=True, text=True)
    if run.returncode != 0:
        sys.exit(f"error: {call} failed\n{run.stderr}")
    return float(json.loads(run.stdout)["results"][0]["run_seconds"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    parser.add_argument("--filter", default="", metavar="TEXT", help="only the calls that contain this")
    parser.add_argument("--rounds", type=int, default=6)
    arguments = parser.parse_args()
    calls = [call.format(dtype) for call, dtypes in CALLS.items() for dtype in dtypes]
    calls = [call for call in calls if arguments.filter in call]
    if arguments.rounds < 1 or not calls:
        parser.error("--rounds must be at least 1, and --filter must match a call")

    print(f"{'':64}{'plain ms':>10}{'checked ms':>12}{'ratio':>8}")
    rows = []
    for call in calls:
        rounds = [(seconds(call, False), seconds(call, True)) for _ in range(arguments.rounds)]
        plain, checked = (min(times) for times in zip(*rounds, strict=True))
        ratio = checked / plain
        verdict = "" if ratio <= TARGET else f"  above {TARGET:g}"
        print(
            f"{' '.join(call.split()[:2]):64}{1e3 * plain:10.2f}{1e3 * checked:12.2f}{ratio:8.2f}{verdict}", flush=True
        )
        rows.append({"call": call, "plain_seconds": plain, "checked_seconds": checked, "ratio": ratio})
    if arguments.json:
        arguments.json.write_text(json.dumps({"version": 1, "results": rows}, indent=2) + "\n")


if __name__ == "__main__":
    main()
