"""Traces and dumps, from the aclnn libraries to the command that replays them; and `pullback bench`."""

import json
import os
import re
import subprocess
import sys
from random import Random

import numpy as np
import pytest

from . import calls, reference
from .support import BUILD, ROOT, entry_points, operators

EXAMPLE = BUILD / "examples" / "aclnn" / "modulate_gradient"


def run_example(pullback, **variables):
    run = subprocess.run([EXAMPLE], cwd=pullback.folder, env=os.environ | variables, capture_output=True, check=True)
    return run.stderr.decode()


def bench(pullback, *words, **options):
    return json.loads(pullback("bench", *words, "--json", "--threads", 1, **options))["results"]


@pytest.mark.parametrize("name", entry_points())
def test_a_dump_holds_the_whole_call(pullback, name):
    arguments = calls.draw(name, Random(4))
    variables = {"PULLBACK_TRACE": "1", "PULLBACK_DUMP": "dump"}
    line = pullback("run", name, *pullback.words(arguments), "-o", "first", env=variables).splitlines()[0]
    folder = f"dump/000001-{name}"
    assert (pullback.folder / folder / "call.txt").read_text() == line + "\n"
    assert re.fullmatch(rf"pullback-trace/1 {name} .* # target=\w+ threads=\d+ microseconds=[\d.]+", line)
    assert sorted(re.findall(r" (\w+)=", line.split("#")[0])) == sorted(it["name"] for it in operators()[name])
    for key, (values, _) in calls.outputs_of(name, arguments).items():
        reference.assert_matches(pullback.load(f"{folder}/{key}"), values, key)
    pullback("run", folder, "-o", "again")
    assert pullback.names("again") == pullback.names("first")
    pullback("compare", "again", folder, "--rtol", 0, "--atol", 0)


def test_a_programs_trace_is_replayed_from_among_other_output(pullback):
    assert run_example(pullback) == run_example(pullback, PULLBACK_TRACE="0") == ""
    lines = run_example(pullback, PULLBACK_TRACE="1").splitlines()
    line = next(line for line in lines if "aclnnModulateBackward" in line)
    log = f"starting\r\n[12:00:01] {line}\r\n{line}\nsee pullback-trace/notes\n"
    for encoding in ("utf-8-sig", "utf-16"):
        [result] = bench(pullback, "--trace", "-", input=log.encode(encoding))
        assert result["traced_calls"] == 2
        assert sorted(result["call"].split()) == sorted(line.split("#")[0].split()[1:])
    assert "% of the limit" in pullback("bench", *line.split(), "--threads", 1)
    assert pullback.names() == []


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("nothing\n", "has no line with pullback-trace/1"),
        ("\npullback-trace/2 modulate #\n", "-:2: the trace has the format pullback-trace/2"),
        ("pullback-trace/1 aclnnModulate self=float32:1x1x1", "-:1: the line is cut short"),
        ("pullback-trace/1 aclnnModulate self=float32:1xx #", "-:1: self=float32:1xx"),
    ],
)
def test_a_bad_trace_is_named(pullback, text, message):
    assert message in pullback("bench", "--trace", "-", input=text.encode(), status=2)


def test_dumps_of_two_runs_compare_and_never_replace_one_another(pullback):
    for folder in ("a", "b"):
        assert run_example(pullback, PULLBACK_DUMP=folder) == ""
    assert "\n0 of" in pullback("compare", "a", "b")
    first = pullback.names("a")
    run_example(pullback, PULLBACK_DUMP="a")
    assert [int(name[:6]) for name in pullback.names("a")] == list(range(1, 2 * len(first) + 1))


def test_a_dump_that_fails_does_not_stop_the_program(pullback):
    (pullback.folder / "file").touch()
    assert run_example(pullback, PULLBACK_DUMP="file/dump").count("PULLBACK_DUMP stops here") == 1


def test_strides_are_traced_and_their_elements_dumped(pullback):
    call = ["aclnnSlice", "self=int32:3x4@-1,6", "dim=1", "start=1", "end=3", "out=int32:3x2@1,3"]
    output = pullback("run", *call, "-o", "case", env={"PULLBACK_TRACE": "1", "PULLBACK_DUMP": "dump"})
    assert " self=int32:3x4@-1,6 out=int32:3x2@1,3 dim=1 start=1 end=3 step=1 #" in output
    x = pullback.load("dump/000001-aclnnSlice/self")
    assert len(np.unique(x)) > 6
    np.testing.assert_array_equal(pullback.load("dump/000001-aclnnSlice/out"), x[:, 1:3])


@pytest.mark.parametrize(
    ("call", "lines"),
    [
        ("modulate_backward grad_y=fp32:2x8x16", 3 * 16 + 3 * 2),  # The shift is not read.
        ("modulate x=fp32:1x8x16@0,32,2 scale=none shift=none", 16 + 8),
        ("strided_slice x=fp16:8x64 slice=::4,::2", 4 + 2),
        ("aclnnSlice self=bf16:8x64 dim=1 start=32 end=33", 8 + 1),
        ("aclnnConstantPadNd self=int8:4x64 pad=0,0,-3,1 value=9", 1 + 2),
    ],
)
def test_bench_counts_the_cache_lines_that_a_call_needs(pullback, call, lines):
    [result] = bench(pullback, *call.split())
    assert result["bytes"] == 64 * lines
    limit = max(result["memcpy_seconds"], result["arithmetic_seconds"])
    assert result["share_of_limit"] == pytest.approx(limit / result["run_seconds"], rel=0.01)


def test_an_output_that_is_ignored_is_never_saved_as_a_result(pullback):
    call = ["aclnnMhcPre", "x=fp16:1x4x2", "hMixOptional=none", "hPreOptional=fp32:1x4"]
    pullback("run", *call, "-o", "case", env={"PULLBACK_DUMP": "dump"})
    assert "invRmsOptional.npy" not in pullback.names("case")
    assert "hPreOptional.npy" not in pullback.names("dump/000001-aclnnMhcPre")


def test_a_call_on_4_bit_floats_is_shown_but_not_offered_for_replay(tmp_path):
    script = """if True:
        from tests.command.hostile_calls import Call, Device, Tensor
        call = Call("aclnnConstantPadNd", 0)
        call.arguments = {"self": Tensor(40, [3, 4]), "pad": [2, 0], "value": 0, "out": Tensor(40, [3, 6])}
        assert Device().attempt(call) == "ran"
    """
    env = os.environ | {"PULLBACK_TRACE": "1", "PULLBACK_DUMP": str(tmp_path)}
    run = subprocess.run([sys.executable, "-c", script], cwd=ROOT, env=env, capture_output=True, text=True, check=True)
    assert run.stderr.startswith("pullback: aclnnConstantPadNd self=ACL_FLOAT4_E2M1:3x4 ")
    assert list(tmp_path.iterdir()) == []
