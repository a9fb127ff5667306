"""Runs the Python tests that use a GPU, in batches on all cores.

A fault ruins a process's CUDA context, so the tests after one that fails, crashes or hangs get a new process.
"""

import argparse
import collections
import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

HERE = Path(__file__).resolve().parent
# Its `-m` also replaces the default one, which leaves out the tests that need hardware.
SELECTION = "-k", "cuda or test_gpu_", "-m", "not simulated"
BATCH = 20
# The machine's own plugins could warn, which is an error here. The cores are shared out among the batches.
ENVIRONMENT = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PULLBACK_THREADS": "2", "OMP_NUM_THREADS": "2"}

# An outcome and its explanation, by test.
Outcomes = dict[str, tuple[str, str]]


def run_pytest(root: Path, options: list[str], chosen: list[str], patience: float) -> tuple[Outcomes, str]:
    """Also gives why pytest stopped early, if it did. It is stopped after `patience` seconds without progress."""
    with tempfile.TemporaryDirectory() as scratch, open(Path(scratch, "log"), "w") as log:
        journal = Path(scratch, "journal")
        journal.touch()
        environment = os.environ | ENVIRONMENT | {"JOURNAL": str(journal), "HYPOTHESIS_STORAGE_DIRECTORY": scratch}
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(HERE)]))
        if chosen:
            environment["CHOSEN_TESTS"] = str(Path(scratch, "chosen"))
            Path(scratch, "chosen").write_text(json.dumps(chosen))
        command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "pytest_journal", "-p", "no:cacheprovider"]
        command += [f"--basetemp={scratch}/tests", *SELECTION, *options]
        process = subprocess.Popen(command, cwd=root, env=environment, stdout=log, stderr=log)
        ending = None
        while ending is None:
            try:
                status = process.wait(0.5)
                ending = f"pytest ended with status {status}" if status else ""
            except subprocess.TimeoutExpired:
                if time.time() - journal.stat().st_mtime > patience:
                    process.kill()
                    ending = f"no progress in {patience:g} s"
        outcomes = {test: (outcome, text) for test, outcome, text in map(json.loads, journal.read_text().splitlines())}
        return outcomes, ending and f"{Path(log.name).read_text(errors='replace')[-4000:]}\n{ending}"


class Run:
    def __init__(self, root: Path, path: Path, patience: float, found: Outcomes) -> None:
        self._root, self._path, self._patience = root, path, patience
        self._outcomes: Outcomes = {}
        self._lock = threading.Lock()
        self._record(found)

    def counts(self) -> collections.Counter[str]:
        return collections.Counter(outcome for outcome, _ in self._outcomes.values())

    def with_outcome(self, wanted: str) -> dict[str, str]:
        return {test: text for test, (outcome, text) in self._outcomes.items() if outcome == wanted}

    def _record(self, outcomes: Outcomes) -> None:
        with self._lock:
            self._outcomes |= outcomes
            details = {outcome: self.with_outcome(outcome) for outcome in ("failed", "skipped")}
            details |= {"not run": list(self.with_outcome("not run"))}
            # The stage may be stopped at any moment.
            draft = self._path.with_suffix(".draft")
            draft.write_text(json.dumps({"counts": self.counts()} | details))
            draft.replace(self._path)
            for test, (outcome, text) in outcomes.items():
                if outcome == "failed":
                    lines = text.strip().splitlines()
                    print(f"FAILED {test}: {next((line for line in lines if line[:2] == 'E '), lines[-1])[:160]}")

    def run_batch(self, tests: list[str]) -> None:
        while tests:
            options = ["--exitfirst", tests[0].partition("::")[0]]
            outcomes, ending = run_pytest(self._root, options, tests, self._patience)
            states = {test: outcomes.get(test, ("not run", ""))[0] for test in tests}
            done = {test: outcomes[test] for test in tests if states[test] not in ("not run", "running")}
            # A bad end that no test owns up to is laid on the one that was running, or was next, or was last.
            is_explained = "failed" in states.values() or any("not installed" in text for _, text in done.values())
            if not done or (ending and not is_explained):
                culprit = next((test for test in tests if test not in done), tests[-1])
                done[culprit] = "failed", ending or "pytest did not run it"
            self._record(done)
            tests = [test for test in tests if test not in done]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path, required=True, metavar="FILE")
    parser.add_argument("--root", type=Path, default=HERE.parent, metavar="FOLDER", help="which holds python/tests")
    parser.add_argument("--filter", default="", metavar="TEXT", help="only the tests whose names contain this")
    parser.add_argument("--patience", type=float, default=90, metavar="SECONDS", help="for one test")
    parser.add_argument("--rehearse", action="store_true", help="skip what the simulated driver cannot run")
    arguments = parser.parse_args()

    options = ["--collect-only", "python/tests"]
    found, ending = run_pytest(arguments.root, options, [], arguments.patience)
    found = {test: outcome for test, outcome in found.items() if arguments.filter in test}
    if arguments.rehearse:
        hardware, _ = run_pytest(arguments.root, [*options, "-m", "hardware"], [], arguments.patience)
        found |= {test: ("skipped", "needs a real GPU") for test in hardware if "::" in test and test in found}
    run = Run(arguments.root, arguments.json, arguments.patience, found)
    files = collections.defaultdict(list)
    for test in run.with_outcome("not run"):
        files[test.partition("::")[0]].append(test)
    if not files:
        sys.exit(f"{ending}\nno test was found")
    # Those that are written for a GPU come first, in case time runs out.
    order = sorted(files, key=lambda file: "gpu" not in file and "cuda" not in file)
    batches = [files[file][k : k + BATCH] for file in order for k in range(0, len(files[file]), BATCH)]
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        list(pool.map(run.run_batch, batches))

    for reason, count in collections.Counter(run.with_outcome("skipped").values()).items():
        print(f"{count} skipped: {reason}")
    counts = run.counts()
    print(", ".join(f"{counts[outcome]} {outcome}" for outcome in ("passed", "failed", "skipped")))
    sys.exit(1 if counts["failed"] or not counts["passed"] else 0)


if __name__ == "__main__":
    main()
