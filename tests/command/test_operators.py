"""Every operator through `pullback run`, against NumPy, with no word about its outputs."""

import os
import re
import resource
from random import Random
from types import SimpleNamespace

import numpy as np
import pytest

from . import calls, reference
from .support import ROOT, entry_points, operators


def declared(folder, pattern):
    text = "".join(path.read_text() for path in (ROOT / folder).glob("*.h"))
    return re.findall(pattern, text)


def test_every_operator_is_listed(pullback):
    own = declared("include/pullback", r"Plan plan_(\w+)\(")
    aclnn = declared("src/acl/include/aclnnop", r"(aclnn\w+)GetWorkspaceSize\(")
    assert sorted(line.split()[0] for line in pullback("list").splitlines()) == sorted(own + aclnn)
    assert sorted(own) == sorted([*OWN, *(f"{name}_backward" for name in OWN)])


def test_arguments_have_the_names_and_order_of_the_prototypes():
    for name, parameters in declared("src/acl/include/aclnnop", r"(aclnn\w+)GetWorkspaceSize\(([^)]*)\)"):
        assert [it["name"] for it in operators()[name]] == re.findall(r"(\w+),", parameters)[:-1]


@pytest.mark.parametrize("name", entry_points())
def test_an_entry_point_matches_numpy(pullback, name):
    for seed in range(3):
        arguments = calls.draw(name, Random(seed))
        results = pullback.results(name, arguments)
        expected = calls.outputs_of(name, arguments)
        assert results.keys() == expected.keys()
        for key, (values, dtype) in expected.items():
            assert results[key].dtype == dtype, key
            reference.assert_matches(results[key], values, key)


@pytest.mark.parametrize(("rows", "scales", "res"), [(8, 2, (3, 4, 4)), (32, 3, (3, 24))])
def test_the_other_forms_of_mhc_pre_have_shapes_of_their_own(pullback, rows, scales, res):
    shapes = {"phi": (rows, 8), "alpha": scales, "bias": rows}
    arguments = {"x": np.ones((3, 4, 2), "f2")} | {key: np.ones(shape, "f4") for key, shape in shapes.items()}
    results = pullback.results("aclnnMhcPre", arguments)
    assert (results["hRes"].shape, results["hMixOptional"].shape) == (res, (3, rows))


def ada_norm(a):
    y, mean, rstd = reference.ada_norm(a.x, a.scale, a.shift, a.weight, a.bias, a.eps)
    return {"y": y}, {"mean": mean[..., 0], "rstd": rstd[..., 0]}


def mhc_pre(a):
    it = reference.mhc_pre(a.x, a.fn, a.scale, a.base, a.gamma, a.norm_eps, a.eps)
    h_res = reference.sinkhorn(it.res, a.iters, a.eps)[0][-1]
    return {"h_in": it.h_in, "h_post": it.post, "h_res": h_res}, {"h_mix": it.mix, "inv_rms": it.inv_rms}


def mhc_head(a):
    inv_rms = 1 / np.sqrt((a.x**2).mean((1, 2)) + a.norm_eps)
    h_mix = a.x.reshape(len(a.x), -1) @ a.fn.T
    weights = reference.sigmoid(a.scale * h_mix * inv_rms[:, None] + a.base) + a.eps
    return {"y": np.einsum("ti,tid->td", weights, a.x)}, {"h_mix": h_mix, "inv_rms": inv_rms}


def only_y(formula):
    return lambda a: ({"y": formula(a)}, {})


# For each operator: the shapes of its inputs, its attributes, and its results with what it saves for the backward.
X = (2, 3, 5)
OWN = {
    "pad": (
        {"x": X},
        {"pads": [2, 1, 1, 0], "mode": "reflect"},
        only_y(lambda a: np.pad(a.x, [(0, 0), (1, 0), (2, 1)], "reflect")),
    ),
    "slice": (
        {"x": X},
        {"starts": [-1, 1], "ends": [0, 9], "axes": [2, 1], "steps": [-2, 1]},
        only_y(lambda a: a.x[:, 1:9, -1:0:-2]),
    ),
    "strided_slice": ({"x": X}, {"slice": "-1, None, ..., 3::-2"}, only_y(lambda a: a.x[-1, None, ..., 3::-2])),
    "modulate": (
        {"x": X, "scale": (2, 1, 5), "shift": (2, 5)},
        {},
        only_y(lambda a: reference.modulate(a.x, a.scale, a.shift)),
    ),
    "ada_norm": ({"x": X, "scale": (2, 5), "shift": (2, 5), "weight": (5,), "bias": (5,)}, {"eps": 0.1}, ada_norm),
    "gated_residual": ({"x": X, "gate": (2, 1, 5), "branch": X}, {}, only_y(lambda a: a.x + a.gate * a.branch)),
    "mhc_expand": ({"x": (2, 5)}, {"streams": 3}, only_y(lambda a: np.stack([a.x] * 3, 1))),
    "sinkhorn": (
        {"logits": (2, 3, 3)},
        {"iters": 2, "eps": 0.01},
        only_y(lambda a: reference.sinkhorn(a.logits, a.iters, a.eps)[0][-1]),
    ),
    "mhc_pre": (
        {"x": X, "fn": (15, 15), "scale": (3,), "base": (15,), "gamma": (3, 5)},
        {"iters": 2, "eps": 0.01, "norm_eps": 0.2},
        mhc_pre,
    ),
    "mhc_post": (
        {"x": X, "h_res": (2, 3, 3), "h_out": (2, 5), "h_post": (2, 3)},
        {},
        only_y(lambda a: reference.mhc_post(a.x, a.h_res, a.h_out, a.h_post)),
    ),
    "mhc_head": ({"x": X, "fn": (3, 15), "scale": (1,), "base": (3,)}, {"eps": 0.01, "norm_eps": 0.2}, mhc_head),
}


@pytest.mark.parametrize("name", OWN)
def test_an_operator_matches_numpy_and_its_backward_finite_differences(pullback, name):
    shapes, attributes, formula = OWN[name]
    random = np.random.default_rng(0)
    inputs = {key: random.uniform(-1, 1, shape) for key, shape in shapes.items()}
    outputs, saved = formula(SimpleNamespace(**inputs, **attributes))
    results = pullback.results(name, inputs | attributes)
    assert results.keys() == outputs.keys() | saved.keys()
    for key, values in (outputs | saved).items():
        reference.assert_matches(results[key], values, key)

    incoming = {f"grad_{key}": random.uniform(-1, 1, values.shape) for key, values in outputs.items()}
    known = inputs | attributes | saved | incoming | {"shape": list(X)}
    taken = {it["name"] for it in operators()[f"{name}_backward"]}
    gradients = pullback.results(f"{name}_backward", {key: it for key, it in known.items() if key in taken})
    if name == "gated_residual":
        gradients["grad_x"] = incoming["grad_y"]
    assert gradients.keys() == {f"grad_{key}" for key in inputs}

    def loss(changed):
        values, _ = formula(SimpleNamespace(**(inputs | changed), **attributes))
        return sum((it * incoming[f"grad_{key}"]).sum() for key, it in values.items())

    for key, values in inputs.items():
        step = 1e-6 * random.uniform(-1, 1, values.shape)
        assert gradients[f"grad_{key}"].shape == values.shape
        change = (loss({key: values + step}) - loss({key: values - step})) / 2
        assert (gradients[f"grad_{key}"] * step).sum() == pytest.approx(change, rel=1e-6, abs=1e-13), key


def test_rms_norm_has_no_mean_and_coefficients_keep_their_dtype(pullback):
    x, scale = np.float16([[[3, 4]]]), np.float32([[1, 0]])
    results = pullback.results("ada_norm", {"x": x, "scale": scale, "normalization": "rms", "eps": 3.5})
    assert {key: it.tolist() for key, it in results.items()} == {"y": [[[1.5, 1]]], "rstd": [[0.25]]}
    results = pullback.results("modulate_backward", {"grad_y": x, "x": x, "scale": scale})
    assert [results[key].dtype for key in ("grad_x", "grad_scale")] == [np.float16, np.float32]


def test_the_two_names_of_modulate_backward_keep_their_own_formulas(pullback):
    grad, scale = np.float32([10, 20]).reshape(2, 1, 1), np.float32([[20], [30]])
    ours = pullback.results("modulate_backward", {"grad_y": grad, "scale": scale})
    theirs = pullback.results("aclnnModulateBackward", {"grad_output": grad, "input": grad, "scale": scale})
    assert ours["grad_x"].ravel().tolist() == [210, 620]
    assert theirs["grad_input"].ravel().tolist() == [200, 600]


def smallest_call(name):
    """The first tensor's layout and the attributes that have no default."""
    if name.startswith("aclnn"):
        known = calls.draw(name, Random(1))
    else:
        shapes, attributes, formula = OWN[name.removesuffix("_backward")]
        known = {key: np.ones(shape, np.float32) for key, shape in shapes.items()} | attributes
        known |= {f"grad_{key}": it.astype("f4") for key, it in formula(SimpleNamespace(**known))[0].items()}
        known["shape"] = list(X)
    parameters = operators()[name]
    tensors = [it["name"] for it in parameters if it["kind"] == "input"]
    first = "x" if "x" in tensors else tensors[0]
    needed = [it["name"] for it in parameters if it["kind"] not in ("input", "output") and it["default"] is None]
    layout = f"{known[first].dtype}:{'x'.join(map(str, known[first].shape)) or 'scalar'}"
    return {first: layout} | {key: known[key] for key in needed + calls.MASKS if key in known}


@pytest.mark.parametrize("name", operators())
def test_one_layout_makes_a_whole_case(pullback, name):
    pullback("run", name, *pullback.words(smallest_call(name)), "-o", "case", "--format", "bin")
    pullback("run", "case", "-o", "again")
    assert "identical" in pullback("compare", "again", "case")
    for file in pullback.names("again"):
        assert np.isfinite(pullback.load(f"again/{file[:-4]}")).all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ("aclnnMhcPost x=bf16:3x5x8", "N must be 4, 6 or 8 (error 161002)"),
        ("aclnnMhcPost x=float32:3x4x8", "x has dtype ACL_FLOAT but must have one of"),
        ("aclnnModulate self=fp32:8", "self has shape [8] but must have rank 3"),
        ("aclnnModulate self=fp32:2x3x4 out=fp16", "out has dtype float16 but must be float32"),
        ("aclnnModulateBackward input=fp32:2x3x4 scale=fp32:2x1x4", "scale has shape [2, 1, 4] but must have rank 2"),
        ("aclnnReflectionPad1d self=fp32:2x4 padding=4,0", "padding"),
        ("aclnnSlice self=fp32:4 dim=0 start=3 end=0 step=-1", "step"),
        ("aclnnSlice self=fp32:4 dim=1 start=0 end=1", "dim"),
        ("pad x=fp32:4 pads=9223372036854775807,9223372036854775807", "pad: pads"),
        ("strided_slice x=fp32:4 slice=7", "strided_slice: "),
        ("modulate x=int32:2x3x4", "x has dtype int32 but must be"),
        ("modulate x=fp32:99999999x99999999x99999999", "more than the 2^48 bytes"),
        (f"pad x=fp32:{'1x' * 128}1 pads=1,1", "x has 129 axes but may have 128 at most"),
        ("sinkhorn logits=fp32:4x4 iters=1000000000", "iters is 1000000000 but must be from 1 to 10000"),
        ("sinkhorn logits=fp32:65537x65537", "may have 65536 streams at most"),
        ("mhc_pre x=fp32:1000000x1", "fn has shape [1000002000000, 1000000], which is more than the 2^48 bytes"),
    ],
)
def test_a_refusal_is_the_operators_own(pullback, call, message):
    assert message in pullback("run", *call.split(), "-o", "case", status=3)
    assert pullback.names() == []


MEMORY = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGESIZE")


@pytest.mark.parametrize(
    "call",
    [
        f"modulate x=fp32:1x{2**20}x{2**25}",
        # Each tensor alone would fit.
        f"slice x=int8:{MEMORY * 2 // 3} starts=0 ends={MEMORY}",
        f"aclnnSlice self=int8:{MEMORY // 3} dim=0 start=0 end={MEMORY}",
        "sinkhorn_backward logits=fp64:65536x65536@0,0",
    ],
)
def test_a_call_too_large_for_the_machine_is_refused_before_any_memory_is_used(pullback, call):
    def limit_memory():
        resource.setrlimit(resource.RLIMIT_DATA, (2**29, 2**29))

    output = pullback("run", *call.split(), "-o", "case", status=2, preexec_fn=limit_memory)
    assert f"but this machine has {MEMORY} bytes of memory" in output


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "Exit status"),
        ("walk", "not expected: walk"),
        ("list Modulate", "Did you mean modulate or aclnnModulate?"),
        ("run aclnnMhcPostGetWorkspaceSize", "Did you mean aclnnMhcPost?"),
        ("run aclnnModulate self=x.npy scale=x.npy", "Did you mean scaleOptional?"),
        ("run modulate x.npy", "'x.npy' must have the form NAME=VALUE"),
        ("run modulate x=x.npy x=x.npy", "x is given twice"),
        ("run modulate", "modulate needs a file or a layout"),
        ("run modulate x=none", "modulate cannot do without it"),
        ("run modulate x=fp32:1x1x1", "choose a folder for them with -o"),
        ("run modulate x=fp32:1x-1x1", "has a negative length"),
        ("run modulate x=fp32:2x2@1", "one stride for each axis"),
        ("run modulate x=x.npy y=y.npy:flaot16", "'flaot16' is not a dtype"),
        ("run modulate x=x.bin:2x3:fp16", "'2x3' is not a dtype"),
        ("run dump/000001", "cannot read dump/000001/call.txt"),
        ("run mhc_post x=x.npy", "mhc_post needs h_res"),
        ("run pad x=x.npy pads=1,one", "pads=1,one: 'one' is not a whole number"),
        ("run pad x=x.npy pads=1,1 mode=edge", "it must be one of constant, replicate, reflect, circular"),
        ("run pad x=int8:2 pads=1,1 value=300", "'300' is not a value of int8"),
        ("run strided_slice x=x.npy slice=1:2:3:4", "more than two colons"),
        ("run slice_backward grad_y=x.npy starts=0 ends=1", "the shape of shape"),
        ("run modulate x=x.npy --threads 0", "--threads"),
        ("compare x.npy", "compare needs two files"),
        ("compare x.npy x.npy --rtol -1", "must be finite and not negative"),
        ("compare modulate x=x.npy", "give your file for any of y"),
        ("compare modulate x=fp32:1x1x1 y=x.npy", "x must be a file"),
        ("compare modulat x=x.npy", "Did you mean modulate?"),
        ("bench", "either an operator or --trace"),
        ("check", "check needs a program"),
    ],
)
def test_a_mistake_in_the_command_line_is_named(pullback, line, message):
    pullback.save("x", np.ones((1, 2, 2), np.float32))
    assert message in pullback(*line.split(), status=2)
    assert pullback.names() == ["x.npy"]


def test_list_and_info(pullback):
    assert re.search(
        r"input +shift +T\[B,D\] +optional; its values are not read", pullback("list", "aclnnModulateBackward")
    )
    facts = dict(line.split(": ") for line in pullback("info", env={"PULLBACK_THREADS": "3"}).splitlines())
    assert facts["threads"] == "3"
    assert re.fullmatch(r"[A-Z0-9_]+", facts["target"])
    assert "PULLBACK_THREADS" in pullback("info", env={"PULLBACK_THREADS": "many"}, status=2)
