"""Each operator from Python, against its formula in NumPy and against finite differences."""

from dataclasses import dataclass, field

import ml_dtypes
import numpy as np
import pytest

import pullback


def sigmoid(z):
    return 1 / (1 + np.exp(-z))


def ada_norm(x, scale, shift, weight, bias, eps, normalization):
    centred = x - x.mean(-1, keepdims=True) * (normalization == "layer")
    z = centred / np.sqrt((centred**2).mean(-1, keepdims=True) + eps)
    return (z * weight + bias) * (1 + scale[:, None]) + shift


def sinkhorn(logits, iters, eps):
    y = np.exp(logits) / np.exp(logits).sum(-1, keepdims=True) + eps
    for axis in [-2] + [-1, -2] * (iters - 1):
        y = y / (y.sum(axis, keepdims=True) + eps)
    return y


def project(x, fn, norm_eps):
    v = x.reshape(len(x), -1)
    return v @ fn.T / np.sqrt((v**2).mean(-1, keepdims=True) + norm_eps)


def mhc_pre(x, fn, scale, base, gamma, iters, eps, norm_eps):
    z = project(x, fn * gamma.ravel(), norm_eps) * np.repeat(scale, [3, 3, 9]) + base
    h_in = np.einsum("ti,tid->td", sigmoid(z[:, :3]) + eps, x)
    return h_in, 2 * sigmoid(z[:, 3:6]), sinkhorn(z[:, 6:].reshape(-1, 3, 3), iters, eps)


def mhc_post(x, h_res, h_out, h_post):
    return np.einsum("tij,tid->tjd", h_res, x) + np.einsum("tj,td->tjd", h_post, h_out)


def mhc_head(x, fn, scale, base, eps, norm_eps):
    return np.einsum("ti,tid->td", sigmoid(scale * project(x, fn, norm_eps) + base) + eps, x)


@dataclass
class Case:
    name: str
    formula: object
    shapes: dict
    options: dict = field(default_factory=dict)
    # Gives the gradient of each input, from the gradients of the results, what was saved, and the keyword arguments.
    backward: object = None

    def gradients(self, grads, saved, arguments):
        if self.backward:
            return self.backward(*grads, *saved, **arguments)
        arguments = {key: value for key, value in arguments.items() if key != "norm_eps"}
        saved = dict(zip(["h_mix", "inv_rms"], saved, strict=False))
        return as_tuple(getattr(pullback, f"{self.name}_backward")(*grads, **arguments, **saved))


def pad_case(mode, numpy_mode):
    return Case(
        "pad",
        lambda x, pads, mode: np.pad(x, [(0, 0), (2, 0), (1, 3)], numpy_mode),
        {"x": (2, 3, 4)},
        {"pads": (1, 3, 2, 0), "mode": mode},
        lambda grad, x, **options: [pullback.pad_backward(grad, x.shape, **options)],
    )


MODULATION = {"x": (2, 3, 5), "scale": (2, 5), "shift": (2, 1, 5)}
CASES = [
    Case("modulate", lambda x, scale, shift: x * (1 + scale[:, None]) + shift, MODULATION),
    *(
        Case("ada_norm", ada_norm, MODULATION | {"weight": (5,), "bias": (5,)}, {"eps": 0.1, "normalization": kind})
        for kind in ("layer", "rms")
    ),
    Case(
        "gated_residual",
        lambda x, gate, branch: x + gate[:, None] * branch,
        {"x": (2, 3, 5), "gate": (2, 5), "branch": (2, 3, 5)},
        backward=lambda grad, x, **others: [grad, *pullback.gated_residual_backward(grad, **others)],
    ),
    Case(
        "mhc_expand",
        lambda x, streams: np.stack([x] * streams, 1),
        {"x": (2, 5)},
        {"streams": 3},
        lambda grad, **_: [pullback.mhc_expand_backward(grad)],
    ),
    Case("sinkhorn", sinkhorn, {"logits": (2, 3, 3)}, {"iters": 3, "eps": 0.01}),
    Case(
        "mhc_pre",
        mhc_pre,
        {"x": (2, 3, 5), "fn": (15, 15), "scale": (3,), "base": (15,), "gamma": (3, 5)},
        {"iters": 3, "eps": 0.01, "norm_eps": 0.2},
    ),
    Case("mhc_post", mhc_post, {"x": (2, 3, 5), "h_res": (2, 3, 3), "h_out": (2, 5), "h_post": (2, 3)}),
    Case(
        "mhc_head",
        mhc_head,
        {"x": (2, 3, 5), "fn": (3, 15), "scale": (1,), "base": (3,)},
        {"eps": 0.01, "norm_eps": 0.2},
    ),
    *map(pad_case, ["constant", "replicate", "reflect", "circular"], ["constant", "edge", "reflect", "wrap"]),
]
each_case = pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)


def as_tuple(results):
    return results if isinstance(results, tuple) else (results,)


def scattered(rng, shape):
    """Random values with reversed, spaced and permuted axes."""
    order = rng.permutation(len(shape))
    whole = 0.7 * rng.standard_normal([2 * shape[axis] for axis in order])
    return whole[tuple(slice(None, None, rng.choice([2, -2])) for _ in shape)].transpose(np.argsort(order))


@each_case
def test_an_operator_follows_its_formula_and_its_gradients_follow_finite_differences(case):
    rng = np.random.default_rng(0)
    inputs = {name: scattered(rng, shape) for name, shape in case.shapes.items()}
    expected = as_tuple(case.formula(**inputs, **case.options))
    results = as_tuple(getattr(pullback, case.name)(**inputs, **case.options))
    for result, exact in zip(results, expected, strict=False):
        np.testing.assert_allclose(result, exact, rtol=1e-11, atol=1e-13, strict=True)

    grads = [scattered(rng, it.shape) for it in expected]

    def loss(**changed):
        results = as_tuple(case.formula(**inputs | changed, **case.options))
        return sum((y * grad).sum() for y, grad in zip(results, grads, strict=True))

    gradients = case.gradients(grads, results[len(expected) :], inputs | case.options)
    for (name, value), gradient in zip(inputs.items(), gradients, strict=True):
        step = 1e-6 * rng.standard_normal(value.shape)
        difference = (loss(**{name: value + step}) - loss(**{name: value - step})) / 2
        assert gradient.shape == value.shape
        assert (gradient * step).sum() == pytest.approx(difference, rel=1e-6, abs=1e-14), name


@each_case
@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_narrower_floats_keep_their_dtype_and_are_rounded_once(case, dtype):
    rng = np.random.default_rng(1)
    narrow = ("x", "branch", "h_out", "logits")
    inputs = {
        name: scattered(rng, shape).astype(dtype if name in narrow else np.float32)
        for name, shape in case.shapes.items()
    }
    exact = as_tuple(case.formula(**{name: it.astype(float) for name, it in inputs.items()}, **case.options))[0]
    result = as_tuple(getattr(pullback, case.name)(**inputs, **case.options))[0]
    assert result.dtype == dtype
    np.testing.assert_allclose(result.astype(float), exact, rtol=0.51 * float(ml_dtypes.finfo(dtype).eps), atol=3e-6)


@each_case
def test_an_empty_batch_gives_empty_results(case):
    inputs = {name: np.ones((0, *shape[1:]) if shape[0] == 2 else shape) for name, shape in case.shapes.items()}
    assert all(len(it) == 0 for it in as_tuple(getattr(pullback, case.name)(**inputs, **case.options)))


@each_case
def test_an_input_of_the_wrong_rank_is_refused_by_name(case):
    for name, shape in case.shapes.items():
        for wrong in ((), (7,) * (len(shape) + 2)) if len(case.shapes) > 1 else ((),):
            inputs = {key: np.ones(wrong if key == name else it) for key, it in case.shapes.items()}
            with pytest.raises(pullback.InvalidArgument, match=rf"^{case.name}: .*\b{name}\b"):
                getattr(pullback, case.name)(**inputs, **case.options)


def test_a_residual_gradient_is_added_in_the_same_pass():
    rng = np.random.default_rng(2)
    x, grad, residual = rng.standard_normal((3, 2, 3, 5))
    np.testing.assert_allclose(
        pullback.ada_norm_backward(grad, x, grad_residual=residual)[0],
        pullback.ada_norm_backward(grad, x)[0] + residual,
    )

    inputs = x, rng.standard_normal((15, 15)), np.ones(3), np.zeros(15)
    h_in, _, h_res, *saved = pullback.mhc_pre(*inputs)
    alone = pullback.mhc_pre_backward(h_in, None, None, *inputs, *saved, wrt="x")[0]
    both = pullback.mhc_pre_backward(h_in, None, None, *inputs, *saved, wrt="x", grad_residual=residual, h_res=h_res)[0]
    np.testing.assert_allclose(both, alone + h_res @ residual)
