"""The logic of the run for a machine with a GPU: its time limits, and what it reports."""

import importlib
import json
import os
import subprocess
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

import pytest

ROOT = Path(__file__).resolve().parent.parent
SCRIPTS = ROOT / "scripts/gpu_run"


@pytest.fixture
def stages(monkeypatch: pytest.MonkeyPatch) -> ModuleType:
    monkeypatch.syspath_prepend(SCRIPTS)
    return importlib.import_module("stages")


def shell(script: str) -> list[str]:
    """Its JSON file is $1."""
    return ["sh", "-c", script]


def read(path: Path) -> Any:
    return json.loads(path.read_text())


def outcomes(folder: Path) -> list[tuple[str, str]]:
    return [(row["status"], row["summary"]) for row in read(folder / "summary.json").values()]


def test_each_ending_is_reported_and_the_run_goes_on(stages: ModuleType, tmp_path: Path) -> None:
    (tmp_path / "absent.json").write_text('{"stale": 1}')
    plan = [
        stages.Stage("wrong", shell("""echo '{"error": 2}' >"$1"; echo first; echo last; exit 1"""), 600),
        stages.Stage("killed", shell("kill -9 $$"), 600),
        stages.Stage("absent", shell(f"echo not installed; exit {stages.SKIPPED}"), 600),
        stages.Stage("excused", shell("exit 1"), 600, excuse="not chosen"),
        stages.Stage("reader", shell(f"grep -c failed '{tmp_path}/wrong.json'"), 600),
    ]
    assert not stages.run_all(plan, tmp_path, 600, os.environ)
    assert outcomes(tmp_path) == [
        ("failed", "last"),
        ("failed", "ended by signal 9"),
        ("skipped", "not installed"),
        ("skipped", "not chosen"),
        ("passed", "1"),
    ]
    assert read(tmp_path / "wrong.json")["error"] == 2 and "stale" not in read(tmp_path / "absent.json")
    assert stages.run_all(plan[2:4], tmp_path, 600, os.environ)


@pytest.mark.parametrize("must_finish", [True, False])
def test_a_hung_stage_is_stopped_with_its_children(stages: ModuleType, tmp_path: Path, must_finish: bool) -> None:
    # The pipe ends only when no process has it open for writing.
    os.mkfifo(tmp_path / "pipe")
    pipe = os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK)
    hung = stages.Stage("hung", shell(f"sleep 3000 >'{tmp_path}/pipe' & wait"), 0.3, must_finish)
    after = stages.Stage("after", shell("echo fine"), 600)
    assert stages.run_all([hung, after], tmp_path, 600, os.environ) != must_finish
    assert [status for status, _ in outcomes(tmp_path)] == ["timed out", "passed"]
    os.set_blocking(pipe, True)
    with open(pipe) as reader:
        assert reader.read() == ""


def test_the_whole_run_has_a_limit_too(stages: ModuleType, tmp_path: Path) -> None:
    plan = [stages.Stage(name, shell("sleep 3000"), 3000) for name in "ab"]
    assert not stages.run_all(plan, tmp_path, 0.2, os.environ)
    assert outcomes(tmp_path)[1] == ("timed out", "no time was left to start it")


def test_nothing_runs_after_a_gate_that_failed(stages: ModuleType, tmp_path: Path) -> None:
    plan = [stages.Stage("machine", shell("exit 1"), 600, is_gate=True), stages.Stage("speed", shell("true"), 600)]
    assert not stages.run_all(plan, tmp_path, 600, os.environ)
    assert outcomes(tmp_path)[1] == ("skipped", "machine did not pass")


def run_script(name: str, folder: Path, *arguments: str | Path, **environment: str) -> tuple[int, str]:
    command = [sys.executable, SCRIPTS / name, "--json", folder / "out.json", *arguments]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, timeout=600)
    return done.returncode, done.stdout.splitlines()[-1]


TESTS = """
import os, pytest
def test_wrong():
    os.environ["RUINED"] = "1"
    assert 1 == 2
def test_in_a_new_process(): assert "RUINED" not in os.environ
def test_large_package(): raise ModuleNotFoundError("No module named 'torch'")
def test_crash(): os._exit(3)
def test_skip(): pytest.skip("no second GPU")
@pytest.mark.simulated
def test_simulated(): assert False
"""
OTHER_TESTS = """
import pytest
@pytest.mark.hardware
def test_on_cuda(): pass
def test_on_the_cpu(): assert False
"""


def test_a_test_that_fails_or_crashes_spoils_no_other(tmp_path: Path) -> None:
    folder = tmp_path / "python/tests"
    folder.mkdir(parents=True)
    (tmp_path / "pytest.ini").write_text("[pytest]\naddopts = -m 'not hardware'")
    (folder / "test_gpu_a.py").write_text(TESTS)
    (folder / "test_b.py").write_text(OTHER_TESTS)
    assert run_script("run_tests.py", tmp_path, "--root", tmp_path) == (1, "2 passed, 2 failed, 2 skipped")
    results = read(tmp_path / "out.json")
    wrong, crash = results["failed"].values()
    assert "assert 1 == 2" in wrong and crash.endswith("status 3")
    assert list(results["skipped"].values()) == ["torch is not installed", "no second GPU"]


@pytest.mark.parametrize(
    ("script", "status", "summary"),
    [
        ("true", 0, "memcheck passed, racecheck passed"),
        ("test $2 = memcheck", 1, "memcheck passed, racecheck failed"),
        ("echo Error: Device not supported; exit 1", 77, "racecheck skipped (Device not supported)"),
        ("", 77, "compute-sanitizer is not on the PATH"),
    ],
)
def test_a_finding_is_told_from_a_sanitizer_that_cannot_run(
    tmp_path: Path, script: str, status: int, summary: str
) -> None:
    if script:
        (tmp_path / "compute-sanitizer").write_text(f"#!/bin/sh\n{script}")
        (tmp_path / "compute-sanitizer").chmod(0o755)
    code, line = run_script("sanitize.py", tmp_path, PATH=str(tmp_path), CUDA_HOME=str(tmp_path))
    assert code == status and summary in line


def test_speed_is_judged_on_those_that_were_timed(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.syspath_prepend(ROOT / "bench/kernels")

    def rows(seconds: dict[str, float]) -> dict[str, Any]:
        return {name: {"median_seconds": time} for name, time in seconds.items()} | {"taichi": {"skipped": "absent"}}

    results = {
        "cloth": rows({"pullback-plain": 0.01, "jax": 0.09, "jax-unrolled": 0.015, "warp": 0.01}),
        # The copy moves 20 GiB, and the cloth needs 99 * 216 MiB.
        "huge_cloth": rows({"pullback": 2 * 99 * 216, "copy": 20 * 1024}),
    }
    verdicts = importlib.import_module("gpu_report").judge(results)
    judged = [(round(verdict["ratio"], 9), verdict["met"]) for verdict in verdicts if verdict["met"] is not None]
    assert judged == [(10, True), (1.5, False), (1, True), (0.5, False)]


def test_a_contestant_that_fails_or_is_wrong_is_not_timed(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.syspath_prepend(ROOT / "bench/kernels")
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "python"))
    gpu_race = importlib.import_module("gpu_race")
    contestants = {"broken": gpu_race.Contestant("absent"), "sound": gpu_race.Contestant("pullback.taichi")}
    rows = gpu_race.race("tiny_cloth", contestants, threads=1, rounds=2)
    assert "No module named 'absent'" in rows["broken"]["failed"] and len(rows["sound"]["seconds"]) == 2
    monkeypatch.setitem(gpu_race.cloth.EXPECTED, "tiny_cloth", (4, 1, 1))
    row = gpu_race.race("tiny_cloth", contestants, threads=1, rounds=2)["sound"]
    assert list(row) == ["failed"] and row["failed"].endswith("and not [4, 1, 1]")
