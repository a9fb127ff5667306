"""Runs commands one after another, each within a time limit, and keeps what they report.

A command may write its JSON file as it goes. The last line that it prints sums it up.
"""

import contextlib
import dataclasses
import json
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

# The exit status of a command that has nothing to run on.
SKIPPED = 77
SHOWN_CHARACTERS = 5000


@dataclasses.dataclass(frozen=True)
class Stage:
    name: str
    # It gets `--json FILE` as well.
    command: Sequence[str | Path]
    seconds: float
    # Whether results are in doubt when it does not finish.
    must_finish: bool = True
    # Whether the later stages are pointless unless it passes.
    is_gate: bool = False
    # A reason not to run it.
    excuse: str = ""


def _execute(command: list[str | Path], seconds: float, environment: Mapping[str, str]) -> tuple[int | None, str]:
    """The exit status, or None if time ran out, and the output."""
    # A pipe would stay open for as long as any descendant lives.
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=environment, start_new_session=True
        )
        try:
            status = process.wait(seconds)
        except subprocess.TimeoutExpired:
            status = None
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            # A process that is stuck in the driver may never end.
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(2)
        log.seek(0)
        return status, log.read().decode(errors="replace").strip()


def _run(stage: Stage, seconds: float, out: Path, environment: Mapping[str, str]) -> dict[str, Any]:
    print(f"\n== {stage.name}, for at most {seconds:.0f} s", flush=True)
    began = time.monotonic()
    code, output = _execute([*stage.command, "--json", out / f"{stage.name}.json"], seconds, environment)
    print(output[-SHOWN_CHARACTERS:], flush=True)
    with open(out / "log.txt", "a", encoding="utf-8") as log:
        print(f"== {stage.name}\n{output[-(2**21) :]}\n", file=log)
    summary = output.rpartition("\n")[2]
    if code is None:
        summary = f"stopped after {seconds:.0f} s"
    elif code < 0:
        summary = f"ended by signal {-code}"
    status = {0: "passed", SKIPPED: "skipped", None: "timed out"}.get(code, "failed")
    return {"status": status, "summary": summary, "seconds": round(time.monotonic() - began, 1)}


def _record(path: Path, outcome: dict[str, Any]) -> None:
    try:
        details = json.loads(path.read_text())
    except (FileNotFoundError, ValueError):
        details = {}
    path.write_text(json.dumps(outcome | details, indent=2) + "\n")


def run_all(stages: Sequence[Stage], out: Path, seconds: float, environment: Mapping[str, str]) -> bool:
    """Whether nothing failed, and all that had to finish did so within `seconds`."""
    deadline = time.monotonic() + seconds
    # An earlier run's results must not pass for these.
    for name in ("log.txt", "summary.json", *(f"{stage.name}.json" for stage in stages)):
        (out / name).unlink(missing_ok=True)
    outcomes: dict[str, dict[str, Any]] = {}
    obstacle, is_sound = "", True
    for stage in stages:
        left = deadline - time.monotonic()
        if reason := stage.excuse or obstacle:
            outcome = {"status": "skipped", "summary": reason, "seconds": 0}
        elif left <= 0:
            outcome = {"status": "timed out", "summary": "no time was left to start it", "seconds": 0}
        else:
            outcome = _run(stage, min(stage.seconds, left), out, environment)
        if outcome["status"] == "failed" or (outcome["status"] == "timed out" and stage.must_finish):
            is_sound = False
        if stage.is_gate and outcome["status"] != "passed":
            obstacle = f"{stage.name} did not pass"
        outcomes[stage.name] = outcome
        _record(out / f"{stage.name}.json", outcome)
        (out / "summary.json").write_text(json.dumps(outcomes, indent=2) + "\n")
    print()
    for name, outcome in outcomes.items():
        print(f"{name:11}{outcome['status']:10}{outcome['seconds']:5.0f} s  {outcome['summary'][:200]}")
    print(f"{'Passed' if is_sound else 'FAILED'}. The results are in {out}")
    return is_sound
