"""The operators in NumPy and float64, written from their published formulas.

`expected` takes the inputs and attributes of a call by name, and returns each output's values with its dtype. Values
that the formulas leave open are masked. It raises an exception for arguments to which the formulas give no meaning.
"""

import math
import re
from types import SimpleNamespace

import ml_dtypes
import numpy as np

BF16 = np.dtype(ml_dtypes.bfloat16)
F16, F32, F64 = np.dtype("f2"), np.dtype("f4"), np.dtype("f8")
MODES = {"Constant": "constant", "Replication": "replicate", "Reflection": "reflect", "Circular": "circular"}
MOST_ELEMENTS = 1 << 20


def wide(array):
    return array.astype(np.complex128 if array.dtype.kind == "c" else F64)


def given(value, otherwise):
    return otherwise if value is None else value


def pad_origins(shape, pads, mode):
    """For each element of the padded array, the flat index of the one that it copies, or -1."""
    assert len(pads) % 2 == 0 and len(pads) <= 2 * len(shape)
    origins = np.arange(math.prod(shape)).reshape(shape)
    for pair, (left, right) in enumerate(zip(pads[::2], pads[1::2], strict=True)):
        axis = len(shape) - 1 - pair
        n = shape[axis]
        kept, start = n + min(left, 0) + min(right, 0), max(-left, 0)
        assert 0 <= n + left + right <= 1000
        assert {"replicate": n > 0, "reflect": max(left, right) < n, "circular": max(left, right, 0) <= kept}.get(
            mode, kept >= 0
        )
        source = {
            "constant": lambda j, n=n: j if 0 <= j < n else n,
            "replicate": lambda j, n=n: min(max(j, 0), n - 1),
            "reflect": lambda j, n=n: -j if j < 0 else min(j, 2 * (n - 1) - j),
            "circular": lambda j, kept=kept, start=start: start + (j - start) % kept,
        }[mode]
        widths = [(0, int(other == axis)) for other in range(len(shape))]
        origins = np.pad(origins, widths, constant_values=-1)
        origins = origins.take(np.array([source(j) for j in range(-left, n + right)], int), axis)
    return origins


def pad(x, pads, mode, value=0):
    origins = pad_origins(x.shape, pads, mode)
    with np.errstate(all="ignore"):
        fill = np.asarray(value).astype(x.dtype)
    y = np.concatenate([x.reshape(-1), fill.reshape(1)])[origins]
    return y if fill == value else np.ma.masked_where(origins < 0, y)


def pad_backward(grad_y, shape, pads, mode):
    origins = pad_origins(shape, pads, mode)
    assert origins.shape == grad_y.shape
    sums = np.zeros(math.prod(shape) + 1, wide(grad_y).dtype)
    np.add.at(sums, origins, wide(grad_y))
    return sums[:-1].reshape(shape)


def ranges(rank, starts, ends, axes, steps):
    items = [slice(None)] * rank
    assert len({axis % rank for axis in axes}) == len(axes)
    for start, end, axis, step in zip(starts, ends, axes, steps, strict=True):
        items[axis] = slice(start, end, step)
    return (*items, ...)


def subscript(a):
    items = []
    for i, (begin, end, stride) in enumerate(zip(a.begin, a.end, a.strides, strict=True)):
        assert stride != 0
        if a.ellipsisMask >> i & 1:
            items.append(...)
        elif a.newAxisMask >> i & 1:
            items.append(None)
        elif a.shrinkAxisMask >> i & 1:
            items.append(begin)
        else:
            items.append(slice(None if a.beginMask >> i & 1 else begin, None if a.endMask >> i & 1 else end, stride))
    return tuple(items) if ... in items else (*items, ...)


def slice_backward(grad_y, shape, items):
    assert math.prod(shape) <= MOST_ELEMENTS
    grad_x = np.zeros(shape, np.dtype((np.void, grad_y.itemsize))).view(grad_y.dtype)
    assert grad_x[items].shape == grad_y.shape
    grad_x[items] = grad_y
    return grad_x


def rows(coefficient, x):
    """A coefficient of [..., D] or [..., 1, D], ready to meet x."""
    return 0 if coefficient is None else coefficient.reshape(*x.shape[:-2], 1, x.shape[-1])


def modulate(x, scale, shift):
    return x * (1 + rows(scale, x)) + rows(shift, x)


def ada_norm(x, scale, shift, weight, bias, eps, centred=True):
    mean = x.mean(-1, keepdims=True) * centred
    rstd = 1 / np.sqrt(((x - mean) ** 2).mean(-1, keepdims=True) + eps)
    return modulate((x - mean) * rstd * given(weight, 1) + given(bias, 0), scale, shift), mean, rstd


def sigmoid(z):
    return 1 / (1 + np.exp(-z))


def sinkhorn(logits, iters, eps):
    """Every step's matrices, and the sums that it divided by."""
    powers = np.exp(logits - logits.max(-1, keepdims=True))
    matrices, sums = [powers / powers.sum(-1, keepdims=True) + eps], [powers.sum(-1) + eps]
    for step in range(1, 2 * iters):
        axis = -2 if step % 2 else -1
        sums.append(matrices[-1].sum(axis) + eps)
        matrices.append(matrices[-1] / np.expand_dims(sums[-1], axis))
    return np.stack(matrices), np.stack(sums)


def sinkhorn_backward(grad, matrices, sums):
    for step in range(len(matrices) - 1, 0, -1):
        axis = -2 if step % 2 else -1
        grad = (grad - (grad * matrices[step]).sum(axis, keepdims=True)) / np.expand_dims(sums[step], axis)
    return (grad - (grad * matrices[0]).sum(-1, keepdims=True)) * matrices[0]


def spread(alpha, n, count):
    return np.repeat(alpha, [n, n, count - 2 * n][: len(alpha)])


def mhc_pre(x, phi, alpha, bias, gamma, norm_eps, eps):
    n, width = x.shape[-2], x.shape[-2] * x.shape[-1]
    inv_rms = 1 / np.sqrt((x * x).mean((-2, -1)) + norm_eps)
    mix = (x * given(gamma, 1)).reshape(*x.shape[:-2], width) @ phi.T
    z = spread(alpha, n, len(phi)) * mix * inv_rms[..., None] + bias
    pre = sigmoid(z[..., :n]) + eps
    post = 2 * sigmoid(z[..., n : 2 * n]) + (eps if len(alpha) == 2 else 0)
    res = z[..., 2 * n :].reshape(*x.shape[:-1], n) if len(phi) == n * n + 2 * n else z[..., 2 * n :]
    return SimpleNamespace(h_in=(pre[..., None] * x).sum(-2), post=post, res=res, inv_rms=inv_rms, mix=mix, pre=pre)


def mhc_pre_backward(x, phi, alpha, gamma, grad_in, grad_post, grad_res, inv_rms, mix, pre, post, eps):
    shape, (n, d) = x.shape, x.shape[-2:]
    x, inv_rms, gamma = x.reshape(-1, n, d), inv_rms.reshape(-1, 1), given(gamma, 1)
    grad_in, grad_post, grad_res, mix, pre, post = (
        it.reshape(len(x), -1) for it in (grad_in, grad_post, grad_res, mix, pre, post)
    )
    grad_pre = np.einsum("td,tid->ti", grad_in, x)
    dz = np.hstack([grad_pre * (pre - eps) * (1 - pre + eps), grad_post * post * (1 - post / 2), grad_res])
    scaled = dz * spread(alpha, n, len(phi))
    u = (scaled * inv_rms @ phi).reshape(x.shape)
    through_norm = ((scaled * mix).sum(1, keepdims=True) * inv_rms**3 / (n * d))[..., None] * x
    return {
        "gradX": (u * gamma - through_norm + pre[..., None] * grad_in[:, None]).reshape(shape),
        "gradPhi": (scaled * inv_rms).T @ (x * gamma).reshape(len(x), -1),
        "gradAlpha": np.add.reduceat((dz * mix * inv_rms).sum(0), [0, n, 2 * n]),
        "gradBias": dz.sum(0),
        "gradGamma": (u * x).sum(0),
    }


def mhc_post(x, res, out, post):
    return np.einsum("...ij,...id->...jd", res, x) + post[..., None] * out[..., None, :]


def aclnnModulate(a):
    return {"out": modulate(a.self, a.scaleOptional, a.shiftOptional)}


def aclnnModulateBackward(a):
    grad = a.grad_output
    factor = 1 if a.scale is None else rows(a.scale, grad)
    return {"grad_input": grad * factor, "grad_scale": (grad * a.input).sum(1), "grad_shift": grad.sum(1)}


def aclnnAdaLayerNormV2(a):
    results = ada_norm(a.x, a.scale, a.shift, a.weightOptional, a.biasOptional, a.epsilon)
    return dict(zip(["out", "meanOutOptional", "rstdOutOptional"], results, strict=True))


def aclnnAdaLayerNorm(a):
    return {"out": aclnnAdaLayerNormV2(a)["out"]}


def aclnnAdaLayerNormBackward(a):
    assert a.normalizedShape == [a.input.shape[-1]]
    mean, rstd = (it.reshape(*a.input.shape[:-1], 1) for it in (a.mean, a.rstd))
    z, q = (a.input - mean) * rstd, a.gradOut * (1 + rows(a.scale, a.input))
    e = q * given(a.weightOptional, 1)
    y = z * given(a.weightOptional, 1) + given(a.biasOptional, 0)
    leading = tuple(range(z.ndim - 1))
    return {
        "gradInputOut": rstd * (e - e.mean(-1, keepdims=True) - z * (e * z).mean(-1, keepdims=True)),
        "gradScaleOut": (a.gradOut * y).sum(-2).reshape(a.scale.shape),
        "gradShiftOut": a.gradOut.sum(-2).reshape(a.shift.shape),
        "gradWeightOut": (q * z).sum(leading),
        "gradBiasOut": q.sum(leading),
    }


def aclnnMhcPost(a):
    return {"out": mhc_post(a.x, a.hRes, a.hOut, a.hPost)}


def aclnnMhcPostBackward(a):
    return {
        "gradX": a.hRes @ a.gradOutput,
        "gradHres": np.einsum("...id,...jd->...ij", a.x, a.gradOutput),
        "gradHout": np.einsum("...j,...jd->...d", a.hPost, a.gradOutput),
        "gradHpost": np.einsum("...d,...jd->...j", a.hOut, a.gradOutput),
    }


def aclnnMhcPre(a):
    it = mhc_pre(a.x, a.phi, a.alpha, a.bias, a.gammaOptional, a.normEps, a.hcEps)
    res = np.zeros((*it.pre.shape, a.x.shape[-2])) if len(a.alpha) == 2 else it.res
    saved = {"invRmsOptional": it.inv_rms, "hMixOptional": it.mix, "hPreOptional": it.pre}
    return {"hIn": it.h_in, "hPost": it.post, "hRes": res, **saved}


def aclnnMhcPreBackward(a):
    incoming, saved = (a.gradHIn, a.gradHPost, a.gradHRes), (a.invRms, a.hMix, a.hPre, a.hPost)
    results = mhc_pre_backward(a.x, a.phi, a.alpha, a.gammaOptional, *incoming, *saved, a.hcEps)
    return results | {"gradX": results["gradX"] + given(a.gradXPostOptional, 0)}


def aclnnMhcSinkhorn(a):
    assert 1 <= a.numIters <= 100
    n = a.x.shape[-1]
    matrices, sums = sinkhorn(a.x.reshape(-1, n, n), a.numIters, a.eps)
    # Saved token by token, with rows padded to 8. The first sum is left open.
    saved = [np.ma.masked_all((*it.swapaxes(0, 1).shape[:-1], 8)) for it in (matrices, sums)]
    saved[0][..., :n] = matrices.swapaxes(0, 1)
    saved[1][:, 1:, :n] = sums.swapaxes(0, 1)[:, 1:]
    return {"output": matrices[-1].reshape(a.x.shape), "normOut": saved[0].ravel(), "sumOut": saved[1].ravel()}


def aclnnMhcSinkhornBackward(a):
    n = a.gradOutput.shape[-1]
    grad = a.gradOutput.reshape(-1, n, n)
    matrices = a.normOut.reshape(len(grad), -1, n, 8)[..., :n].swapaxes(0, 1)
    sums = a.sumOut.reshape(len(grad), len(matrices), 8)[..., :n].swapaxes(0, 1)
    return {"out": sinkhorn_backward(grad, matrices, sums).reshape(a.gradOutput.shape)}


def aclnnMhcPreSinkhorn(a):
    assert (a.hcMult, a.numIters) == (4, 20)
    it = mhc_pre(a.x, a.phi, a.alpha, a.bias, None, a.normEps, a.hcEps)
    matrices, sums = sinkhorn(it.res, a.numIters, a.hcEps)
    results = {"hin": it.h_in, "hPost": it.post, "hRes": matrices[-1].reshape(*a.x.shape[:-2], 16)}
    saved = {"hPre": it.pre, "hcBeforeNorm": it.mix, "invRms": it.inv_rms[..., None], "sumOut": sums}
    return results | saved | {"normOut": matrices} if a.needBackward else results


def aclnnMhcPreSinkhornBackward(a):
    n = a.x.shape[-2]
    if a.x.size == 0:
        shapes = {"gradX": a.x.shape, "gradPhi": a.phi.shape, "gradAlpha": 3, "gradBias": a.bias.shape}
        return {name: np.zeros(shape) for name, shape in shapes.items()}
    grad_res = sinkhorn_backward(a.gradHRes.reshape(a.normOut.shape[1:]), a.normOut, a.sumOut)
    post = 2 * sigmoid(a.alpha[1] * a.hcBeforeNorm[..., n : 2 * n] * a.invRms + a.bias[n : 2 * n])
    saved = (a.invRms, a.hcBeforeNorm, a.hPre, post)
    results = mhc_pre_backward(a.x, a.phi, a.alpha, None, a.gradHin, a.gradHPost, grad_res, *saved, a.hcEps)
    del results["gradGamma"]
    return results


def moved(name, a):
    """The outputs of a pad or a slice, or None for another operator."""
    if match := re.fullmatch(r"aclnn(\w+)Pad(?:[123]d(Backward)?|Nd)", name):
        mode = MODES[match[1]]
        if match[2]:
            return {"gradInput": pad_backward(a.gradOutput, a.self.shape, a.padding, mode)}
        return {"out": pad(a.self, a.pad, mode, a.value) if mode == "constant" else pad(a.self, a.padding, mode)}
    if name == "aclnnSlice":
        return {"out": a.self[ranges(a.self.ndim, [a.start], [a.end], [a.dim], [a.step])]}
    if name == "aclnnSliceV2":
        return {"out": a.self[ranges(a.self.ndim, a.starts, a.ends, a.axes, a.steps)]}
    if name == "aclnnStridedSlice":
        return {"out": a.self[subscript(a)]}
    if name == "aclnnStridedSliceGrad":
        return {"out": slice_backward(a.dy, a.shape, subscript(a))}
    return None


def output_dtype(name, output, arguments):
    first = next(value for value in arguments.values() if isinstance(value, np.ndarray)).dtype
    if output in ("gradWeightOut", "gradBiasOut"):
        return getattr(arguments["weightOptional" if "Weight" in output else "biasOptional"], "dtype", first)
    return F32 if "Mhc" in name and output not in ("out", "gradX", "gradHout", "hIn", "hin") else first


def expected(name, arguments):
    with np.errstate(all="ignore"):
        results = moved(name, SimpleNamespace(**arguments))
        if results is None:
            widened = {key: wide(it) if isinstance(it, np.ndarray) else it for key, it in arguments.items()}
            results = globals()[name](SimpleNamespace(**widened))
    return {key: (np.asanyarray(values), output_dtype(name, key, arguments)) for key, values in results.items()}


def assert_matches(actual, values, label=""):
    """Values of `actual`'s dtype are copies, which must have its bits. Others must be rounded once."""
    assert actual.shape == values.shape, f"{label} has shape {actual.shape} but should have {values.shape}"
    is_known = ~np.ma.getmaskarray(values)
    actual, values = actual[is_known], np.ma.getdata(values)[is_known]
    if actual.dtype == values.dtype and actual.dtype not in (F64, np.complex128):
        assert actual.tobytes() == values.tobytes(), f"{label} is {actual} but should be {values}"
        return
    step = float(ml_dtypes.finfo(actual.dtype).eps)
    with np.errstate(all="ignore"):
        rounded = wide(values.astype(actual.dtype))
        size = np.abs(rounded[np.isfinite(rounded)]).max(initial=1)
        atol = size * (1e-12 if step < 1e-10 else 1e-4)
        np.testing.assert_allclose(wide(actual), rounded, rtol=step, atol=atol, err_msg=label)
