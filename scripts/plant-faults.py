"""Plant faults in the GPU back end, one at a time in a scratch copy, and check that a named test finds each."""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
HOST, EMITTERS = "src/runtime/launch/gpu", "src/compiler/backends/llvm/gpu"
TEST_SECONDS = 120


@dataclass(frozen=True)
class Fault:
    name: str
    file: str
    right: str
    wrong: str
    test: str
    # A second edit, where other code would make up for the first.
    also: tuple[str, str] | None = None

    def plant_in(self, text: str) -> str:
        for right, wrong in filter(None, [(self.right, self.wrong), self.also]):
            if text.count(right) != 1:
                sys.exit(f"error: {self.file} must have the text for the fault {self.name!r} exactly once")
            text = text.replace(right, wrong)
        return text


FAULTS = [
    Fault(
        "missing wait",
        f"{HOST}/queue.cc",
        "  wait();\n  stream_.download(",
        "  stream_.download(",
        "reports.py::test_reading_a_field_raises_what_is_pending",
    ),
    Fault(
        "missing wait at a tape's end",
        f"{HOST}/queue.cc",
        "if (!kept_.empty() || may_fail_) settle();\n  check",
        "check",
        "strays.py::test_later_launches_overwrite_a_strays_cells",
    ),
    Fault(
        "wrong size of a fill",
        f"{HOST}/gpu_space.cc",
        "align_up(bytes, sizeof(Scalar))",
        "bytes / sizeof(Scalar) * sizeof(Scalar)",
        "memory.py::test_new_fields_hold_zeros_to_their_last_byte",
    ),
    Fault(
        "missing zero fill",
        f"{HOST}/gpu_space.cc",
        "store == Store::UndoLog || store == Store::WatchLog || store == Store::Cursors",
        "store == Store::WatchLog || store == Store::Cursors",
        "pauses.py::test_a_reverse_by_hand",
    ),
    Fault(
        "missing undo before a retry",
        f"{HOST}/task_run.cc",
        "  space_.swap_logged(rooms[static_cast<size_t>(Store::UndoLog)], 0, touches_borrowed);\n",
        "",
        "pauses.py::test_numpy_arguments_are_written_once",
    ),
    Fault(
        "all the rest sent after each pause",
        f"{HOST}/queue.cc",
        "if (unsent.size() != before) batch = 1;",
        "if (unsent.size() != before) batch = unsent.size();",
        "pauses.py::test_many_pauses_in_a_row_cost_in_proportion",
    ),
    Fault(
        "lines of an undone launch shown",
        f"{HOST}/queue.cc",
        "if (record.launch != undone) lines",
        "lines",
        "reports.py::test_retries_and_replays_do_not_print_again",
    ),
    Fault(
        "missing context push",
        "src/device/context.cc",
        'check(context.driver_.cuCtxPushCurrent_v2(context.handle_), "be selected");',
        "",
        "queue.py::test_threads_take_turns",
    ),
    Fault(
        "held launches not sent before a copy",
        "src/device/stream.cc",
        "  send_held(cuda);\n  if (bytes != 0) cuda.check(cuda->cuMemcpyHtoD_v2",
        "  if (bytes != 0) cuda.check(cuda->cuMemcpyHtoD_v2",
        "queue.py::test_copies_come_after_the_launches_before_them",
        also=("  send_held(cuda);\n  const Clock::time_point start", "  const Clock::time_point start"),
    ),
    Fault(
        "held launches overtaken by another",
        "src/device/stream.cc",
        "  send_held(cuda);\n  if (!holds)",
        "  if (holds) send_held(cuda);\n  if (!holds)",
        "queue.py::test_a_new_kernel_comes_after_those_that_are_held",
    ),
    Fault(
        "held launches not sent before a wait",
        "src/device/stream.cc",
        "  send_held(cuda);\n  const Clock::time_point start",
        "  const Clock::time_point start",
        "queue.py::test_sync_leaves_nothing_to_run",
    ),
    Fault(
        "graph node without its dependency",
        "src/device/graphs.cc",
        "before, i == 0 ? 0 : 1, &node",
        "before, 0, &node",
        "graphs.py::test_a_graph_follows_a_range_that_changes",
    ),
    Fault(
        "graph arguments not patched",
        "src/device/graphs.cc",
        "if (calls_[i] == batch[i]) continue;",
        "if (calls_[i].blocks == batch[i].blocks) continue;",
        "graphs.py::test_arguments_and_lengths_may_change_between_rounds",
    ),
    Fault(
        "lost atomic",
        f"{EMITTERS}/elements.cc",
        "builder_.CreateStore(builder_.CreateICmpNE(builder_.read(seen), expected), pending);",
        "builder_.CreateStore(builder_.getFalse(), pending);",
        "sums.py::test_contended_atomics_agree_with_the_cpu",
    ),
    Fault(
        "every writer logs its cell",
        f"{EMITTERS}/records.cc",
        "(entry & 1).is(1), [&] { builder.store(entry - 1 + offsetof(gpu::LoggedCell, old)",
        "entry.is_not(0), [&] { builder.store((entry & ~uint64_t{1}) + offsetof(gpu::LoggedCell, old)",
        "pauses.py::test_numpy_arguments_are_written_once",
    ),
    Fault(
        "a double's remainder dropped",
        f"{EMITTERS}/sums.cc",
        "builder.when(is_wide_key(builder.load(entry)), [&] {",
        "builder.when(builder.getFalse(), [&] {",
        "sums.py::test_repeatable_sums_agree_with_exact_arithmetic",
    ),
]


def copy_checkout(target: Path) -> None:
    listed = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    for name in subprocess.check_output(listed, cwd=ROOT, text=True).split("\0"):
        if (ROOT / name).is_file():
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(ROOT / name, target / name)
    # With the same relative paths, ccache already has the objects.
    (target / ".venv").symlink_to(sys.prefix)


def build(copy: Path, *command: str) -> None:
    command = command or ("--build", "build", "--target", "pullback_python", "pullback_cuda_simulator")
    environment = os.environ | {"CCACHE_BASEDIR": str(copy)}
    done = subprocess.run(["cmake", *command], cwd=copy, env=environment, capture_output=True, text=True, check=False)
    if done.returncode != 0:
        sys.exit(f"{done.stdout}{done.stderr}error: the scratch copy does not build")


def run_tests(copy: Path, faults: list[Fault]) -> str:
    tests = sorted({f"python/tests/test_gpu_{fault.test}" for fault in faults})
    # Cached PTX would hide a fault in an emitter's last steps, and a faulty build must leave none.
    environment = os.environ | {"PULLBACK_CACHE_DIR": "", "PULLBACK_BUILD_DIR": str(copy / "build")}
    environment.pop("PULLBACK_CUDA_DRIVER", None)
    command = [sys.executable, "-m", "pytest", "-x", "-q", *tests]
    try:
        done = subprocess.run(
            command, cwd=copy, env=environment, capture_output=True, timeout=TEST_SECONDS * len(tests), check=False
        )
    except subprocess.TimeoutExpired:
        return "hangs"
    return "crashes" if done.returncode < 0 else {0: "passes", 1: "fails"}.get(done.returncode, "does not run")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="plant only the faults whose names contain one of these")
    words = parser.parse_args().words
    faults = [fault for fault in FAULTS if not words or any(word in fault.name for word in words)]
    if not faults:
        parser.error("no fault has such a name")
    for fault in faults:
        fault.plant_in((ROOT / fault.file).read_text())

    with tempfile.TemporaryDirectory() as scratch:
        copy = Path(scratch)
        copy_checkout(copy)
        options = [f"-DPULLBACK_{name}=ON" for name in ("BUILD_TESTS", "BUILD_PYTHON")]
        options += [
            f"-DPULLBACK_WERROR={os.environ.get('WERROR', 'OFF')}",
            f"-DPython_EXECUTABLE={copy}/.venv/bin/python",
        ]
        build(copy, "-S", ".", "-B", "build", "-G", "Ninja", *options)
        build(copy)
        if (outcome := run_tests(copy, faults)) != "passes":
            sys.exit(f"error: without any fault, a test {outcome}")
        print("Without a fault, all these tests pass.", flush=True)
        missed = 0
        for fault in faults:
            source = copy / fault.file
            text = source.read_text()
            source.write_text(fault.plant_in(text))
            build(copy)
            outcome = run_tests(copy, [fault])
            source.write_text(text)
            missed += outcome in ("passes", "does not run")
            print(f"{fault.name:38} {outcome:8} test_gpu_{fault.test}", flush=True)
    print(f"{len(faults) - missed} of {len(faults)} faults were found")
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
