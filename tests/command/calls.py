"""Draws small, valid calls of every aclnn operator: the inputs and attributes by name."""

import math
import re

import numpy as np

from . import reference
from .reference import BF16, F16, F32, F64

FLOATS = [F32, F16, BF16]
MASKS = ["beginMask", "endMask", "ellipsisMask", "newAxisMask", "shrinkAxisMask"]


def values(random, name, dtype, shape):
    """Suited to the argument, and few enough in their bits that a mean is exact."""
    source = np.random.default_rng(random.getrandbits(32))
    if name == "sumOut":
        drawn = source.integers(30, 35, shape) / 32  # Up to 39 of them divide one gradient, and its rounding errors.
    elif name in ("rstd", "invRms"):
        drawn = source.integers(6, 11, shape) / 8
    elif name in ("normOut", "hPre", "hPost", "phi"):
        drawn = source.integers(1 if name != "phi" else -8, 9, shape) / 32
    else:
        drawn = source.integers(-16, 17, shape) / 8 if dtype.kind not in "iub" else source.integers(0, 100, shape)
    if dtype.kind == "c":
        drawn = drawn + 1j * source.integers(-16, 17, shape) / 8
    return np.asarray(drawn).astype(dtype)


class Drawing:
    def __init__(self, random):
        self.random = random
        self.arguments = {}

    def lengths(self, lowest_rank, highest_rank, longest=5):
        rank = self.random.randint(lowest_rank, highest_rank)
        return [self.random.randint(1, longest if rank < 5 else 3) for _ in range(rank)]

    def width(self):
        return self.random.choice([1, 3, 16, 17, 33, 64, 130])

    def tensors(self, dtype, **shapes):
        for name, shape in shapes.items():
            self.arguments[name] = values(self.random, name, np.dtype(dtype), shape)

    def maybe(self, dtype, **shapes):
        self.tensors(dtype, **shapes)
        self.arguments |= {name: None for name in shapes if self.random.random() < 0.3}

    def padding(self, mode, axes, is_backward):
        random = self.random
        shape = self.lengths(axes + 1, axes + 2) if axes else self.lengths(0, 5)
        pads = []
        for n in shape[::-1][: axes or random.randint(0, len(shape))]:
            while True:
                pair = [random.randint(-2, 4), random.randint(-2, 4)]
                try:
                    assert reference.pad_origins([n], pair, mode).size > 0
                except AssertionError:
                    continue
                break
            pads += pair
        extra = [] if mode == "circular" else [F64, "c8", "c16"]
        dtype = random.choice(FLOATS + extra + ([] if is_backward else ["i1", "i4"]))
        if is_backward:
            self.tensors(dtype, gradOutput=reference.pad_origins(shape, pads, mode).shape)
        self.tensors(dtype, self_=shape)
        self.arguments |= {"padding": pads} if axes else {"pad": pads, "value": random.choice([0, 7, 2.5, -3])}

    def slicing(self, name):
        random = self.random
        shape = self.lengths(1, 6, 7)
        dtype = random.choice([*FLOATS, "i1", "u1", "i4", "i8"])
        axes = random.sample(range(len(shape)), random.randint(1, len(shape)) if name == "aclnnSliceV2" else 1)
        axes = [axis - random.choice([0, len(shape)]) for axis in axes]
        starts, ends = ([random.randint(*bounds) for _ in axes] for bounds in [(-8, 2), (-2, 8)])
        steps = [random.randint(1, 3) for _ in axes]
        self.tensors(dtype, self_=shape)
        if name == "aclnnSliceV2":
            self.arguments |= {"starts": starts, "ends": ends, "axes": axes, "steps": steps}
        else:
            self.arguments |= {"dim": axes[0], "start": starts[0], "end": ends[0], "step": steps[0]}

    def subscripting(self, is_backward):
        random = self.random
        shape = self.lengths(0, 5, 6)
        entries = [(random.choice(["range", "range", "range", "shrinkAxisMask"]), n) for n in shape]
        if random.random() < 0.4:
            start = random.randint(0, len(shape))
            entries[start : random.randint(start, len(shape))] = [("ellipsisMask", 1)]
        for _ in range(random.choice([0, 0, 1, 2])):
            entries.insert(random.randint(0, len(entries)), ("newAxisMask", 1))
        arguments = {"begin": [], "end": [], "strides": [], **dict.fromkeys(MASKS, 0)}
        for i, (kind, n) in enumerate(entries):
            arguments["begin"].append(random.randint(-n, n - 1))
            arguments["end"].append(random.randint(-n - 2, n + 2))
            arguments["strides"].append(random.choice([1, 1, 2, -1, -3]) if kind == "range" else 1)
            for mask in MASKS:
                arguments[mask] |= (mask == kind or (mask in MASKS[:2] and random.random() < 0.7)) << i
        dtype = random.choice([*FLOATS, "i2", "u1", "u8", "c8"])
        if is_backward:
            forward = reference.expected("aclnnStridedSlice", {"self": np.zeros(shape), **arguments})
            self.tensors(dtype, dy=forward["out"][0].shape)
            self.arguments["shape"] = shape
        else:
            self.tensors(dtype, self_=shape)
        self.arguments |= arguments

    def modulation(self, name):
        random, dtype, width = self.random, self.random.choice(FLOATS), self.width()
        batch = self.lengths(1, 1) if "Modulate" in name else self.lengths(0, 3, 3)
        x, flat = [*batch, random.randint(1, 9), width], [*batch, width]
        scale, shift = (random.choice([flat, [*batch, 1, width]]) for _ in range(2))
        if name == "aclnnModulate":
            self.tensors(dtype, self_=x)
            self.maybe(dtype, scaleOptional=scale, shiftOptional=shift)
            return
        if name == "aclnnModulateBackward":
            self.tensors(dtype, grad_output=x, input=x)
            self.maybe(dtype, scale=flat, shift=flat)
            return
        if name.endswith("Backward"):
            self.tensors(dtype, gradOut=x, input=x, rstd=[*x[:-1], 1], mean=[*x[:-1], 1])
            self.arguments["normalizedShape"] = [width]
        else:
            self.tensors(dtype, x=x)
            self.arguments["epsilon"] = random.choice([1e-5, 0.25])
        self.tensors(dtype, scale=scale, shift=shift)
        affine = dtype if name == "aclnnAdaLayerNorm" else random.choice([dtype, F32])
        self.maybe(affine, weightOptional=[width], biasOptional=[width])

    def mhc(self, name):
        random, half, t = self.random, self.random.choice([F16, BF16]), self.lengths(1, 2, 4)
        n, d = (4, 128) if "PreSinkhorn" in name else (random.choice([4, 6, 8]), self.width())
        q, iters, eps = n * n + 2 * n, random.choice([1, 3, 20]), random.choice([2**-20, 2**-6])
        x, row, square, vector = [*t, n, d], [*t, d], [*t, n, n], [*t, n]
        if name == "Sinkhorn":
            self.tensors(F32, x=square)
            self.arguments |= {"eps": eps, "numIters": iters}
        elif name == "SinkhornBackward":
            count = 16 * iters * math.prod(t)
            self.tensors(F32, gradOutput=square, normOut=[count * n], sumOut=[count])
        elif name.startswith("Post"):
            self.tensors(half, x=x, hOut=row, **({"gradOutput": x} if name == "PostBackward" else {}))
            self.tensors(F32, hRes=square, hPost=vector)
        else:
            self.tensors(half, x=x)
            self.tensors(F32, phi=[q, n * d], alpha=[3], **({} if name == "PreBackward" else {"bias": [q]}))
            self.arguments |= {"hcEps": eps} if name.endswith("Backward") else {"hcEps": eps, "normEps": 0.125}
        if name == "Pre" and random.random() < 0.3:
            # Without a residual part, or with one of 4! entries.
            q = random.choice([2 * n, 32 if n == 4 else 2 * n])
            self.tensors(F32, phi=[q, n * d], alpha=[2 if q == 2 * n else 3], bias=[q])
        if name in ("Pre", "PreBackward"):
            self.maybe(F32, gammaOptional=[n, d])
        if name == "PreBackward":
            self.tensors(half, gradHIn=row)
            self.maybe(half, gradXPostOptional=x)
            self.tensors(F32, gradHPost=vector, gradHRes=square, invRms=t, hMix=[*t, q], hPre=vector, hPost=vector)
        elif name == "PreSinkhorn":
            self.arguments |= {"hcMult": 4, "numIters": 20, "needBackward": random.random() < 0.7}
        elif name == "PreSinkhornBackward":
            self.tensors(half, gradHin=row)
            self.tensors(F32, gradHPost=vector, gradHRes=random.choice([square, [*t, n * n]]), hPre=vector)
            self.tensors(F32, hcBeforeNorm=[*t, q], invRms=[*t, 1], sumOut=[40, *vector], normOut=[40, *square])


def draw(name, random):
    drawing = Drawing(random)
    if match := re.fullmatch(r"aclnn(\w+)Pad([123N])d(Backward)?", name):
        drawing.padding(reference.MODES[match[1]], int(match[2].replace("N", "0")), bool(match[3]))
    elif "StridedSlice" in name:
        drawing.subscripting(name.endswith("Grad"))
    elif "Slice" in name:
        drawing.slicing(name)
    elif "Mhc" in name:
        drawing.mhc(name.removeprefix("aclnnMhc"))
    else:
        drawing.modulation(name)
    return {key.rstrip("_"): value for key, value in drawing.arguments.items()}


def outputs_of(name, arguments):
    """The expected outputs, less the gradients of inputs that the call does not have."""
    inputs = {"gradGamma": "gammaOptional", "gradWeightOut": "weightOptional", "gradBiasOut": "biasOptional"}
    inputs["grad_scale"] = "scale"
    results = reference.expected(name, arguments)
    return {key: it for key, it in results.items() if key not in inputs or arguments[inputs[key]] is not None}
