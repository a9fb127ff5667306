"""Throws random and extreme arguments at the first phase of each aclnn operator, through the C interface.

A call starts valid and takes up to three blows. It must then be refused, with a message and without a write, or else
run and match the reference, writing nothing but its outputs. For a longer run than the test's:

    python -m tests.command.hostile_calls FIRST_SEED COUNT [OPERATOR...]
"""

import ctypes
import faulthandler
import math
import sys
from collections import Counter
from contextlib import ExitStack
from ctypes import byref, c_bool, c_double, c_float, c_int64, c_uint64, c_void_p
from dataclasses import dataclass, field
from random import Random

import numpy as np

from . import calls, reference
from .reference import BF16, MOST_ELEMENTS
from .support import BUILD, entry_points, operators

ORDINARY = {0: "f4", 1: "f2", 2: "i1", 3: "i4", 4: "u1", 6: "i2", 7: "u2", 8: "u4", 9: "i8", 10: "u8", 11: "f8"}
ORDINARY = {code: np.dtype(it) for code, it in (ORDINARY | {12: "?", 16: "c8", 17: "c16", 27: BF16}).items()}
CODES = {dtype: code for code, dtype in ORDINARY.items()}
# The rest are only moved, if they are taken at all, so their bits stand for them.
ALL_CODES = [*ORDINARY, -1, 5, 13, 29, 30, 33, 34, 35, 36, 37, 38, 40, 41, 99, 2**31 - 1]
EXTREMES = [-(2**63), 1 - 2**63, -(2**32), -(2**31), -2, -1, 0, 1, 2, 2**31 - 1, 2**31, 2**32, 2**48, 2**62, 2**63 - 1]
REALS = [0.0, -0.0, -1.0, 2.0**-149, 1e-300, 0.5, 3e38, 1e300, math.inf, -math.inf, math.nan]
SINGLE_PRECISION = {("aclnnMhcPreBackward", "hcEps"), ("aclnnMhcSinkhorn", "eps")}
REFUSALS = {161001, 161002, 561103}
ND = 2


def wrapped(value):
    return (value + 2**63) % 2**64 - 2**63


def array_of(values):
    return None if values is None else (c_int64 * len(values))(*map(wrapped, values))


def dtype_of(code):
    return ORDINARY.get(code, np.dtype("u4" if code == 33 else "u1"))


@dataclass
class Tensor:
    code: int
    shape: list
    strides: list | None = None
    offset: int = 0
    format: int = ND
    storage_shape: list | None = None
    shares_with: str | None = None
    is_short: bool = False
    block: np.ndarray = field(default=None, repr=False)
    address: int = field(default=0, repr=False)

    def steps(self):
        return self.strides or [math.prod(self.shape[axis + 1 :]) for axis in range(len(self.shape))]

    def reach(self):
        ends = [(length - 1) * step for length, step in zip(self.shape, self.steps(), strict=True)]
        return self.offset + sum(min(end, 0) for end in ends), self.offset + sum(max(end, 0) for end in ends) + 1

    def unpacked(self, block):
        """With one byte for each element of a 4-bit float."""
        return np.stack([block & 15, block >> 4], 1).ravel() if self.code in (40, 41) else block

    def view(self, block):
        """NumPy refuses a view that leaves the block."""
        dtype = dtype_of(self.code)
        if 0 in self.shape:
            return np.zeros(self.shape, dtype)
        steps = [step * dtype.itemsize * (length > 1) for length, step in zip(self.shape, self.steps(), strict=True)]
        return np.ndarray(self.shape, dtype, block, self.offset * dtype.itemsize, steps)


class Call:
    def __init__(self, name, seed):
        self.name = name
        self.random = random = Random(f"{name} {seed}")
        self.kinds = {it["name"]: it["kind"] for it in operators()[name]}
        drawn = calls.draw(name, random)
        self.arguments = dict.fromkeys(self.kinds) | {
            key: Tensor(CODES[it.dtype], list(it.shape)) if isinstance(it, np.ndarray) else it
            for key, it in drawn.items()
        }
        self.fit_outputs(drawn)
        blows = [self.drop, self.retype, self.reshape, self.resize_all, self.restride, self.restride, self.corrupt]
        self.blows = random.choices(blows + [self.change_attribute] * 3, k=random.choice([0, 1, 1, 1, 1, 2, 2, 3]))
        for blow in self.blows:
            blow()

    def tensors(self, kind=None):
        pairs = self.arguments.items()
        return {key: it for key, it in pairs if isinstance(it, Tensor) and kind in (None, self.kinds[key])}

    def any_tensor(self):
        return self.random.choice([*self.tensors().values()] or [Tensor(0, [])])

    def fit_outputs(self, inputs):
        for key, (values, dtype) in calls.outputs_of(self.name, inputs).items():
            self.arguments[key] = Tensor(CODES[dtype], list(values.shape))

    def integer(self, near):
        return wrapped(self.random.choice([near + self.random.randint(-3, 3), -near, self.random.choice(EXTREMES)]))

    def drop(self):
        handles = [key for key, kind in self.kinds.items() if kind in ("input", "output", "ints", "scalar")]
        self.arguments[self.random.choice(handles)] = None

    def retype(self):
        chosen, code = self.any_tensor(), self.random.choice(ALL_CODES)
        alike = [it for it in self.tensors().values() if it.code == chosen.code]
        for it in self.random.choice([[chosen], alike, alike]):
            it.code = code

    def reshape(self):
        random, it = self.random, self.any_tensor()
        axis = random.randint(0, len(it.shape))
        lengths = [[], [1], [1] * 9, [self.integer(3)], [0, 2**62], it.shape[axis : axis + 2][::-1]]
        it.shape[axis : axis + random.choice([0, 1, 1, 2])] = random.choice(lengths)
        it.strides = None

    def resize_all(self):
        """Changes a length wherever it occurs, which keeps many calls valid."""
        old = self.random.choice(self.any_tensor().shape or [1])
        new = self.random.choice([0, 0, 1, self.integer(old)])
        for it in self.tensors().values():
            it.shape = [new if length == old else length for length in it.shape]

    def restride(self):
        """A valid view: any order of axes, with gaps, reversals, and repeats in an input."""
        random = self.random
        for key, it in self.tensors().items():
            if random.random() < 0.5:
                continue
            it.strides, it.offset, step = [0] * len(it.shape), 0, 1
            for axis in random.sample(range(len(it.shape)), len(it.shape)):
                factor = random.choice([1, 1, 1, 2, -1, 0 if self.kinds[key] == "input" else 1])
                it.strides[axis] = wrapped(step * factor)
                step *= max(it.shape[axis] * abs(factor), 1)
            it.offset = wrapped(random.randint(0, 3) - it.reach()[0])

    def corrupt(self):
        random, it = self.random, self.any_tensor()
        choices = {
            "strides": [self.integer(step) if random.random() < 0.4 else wrapped(step) for step in it.steps()],
            "offset": self.integer(0),
            "format": random.choice([-1, 0, 1, 3, 29, 30, 47, 999]),
            "storage_shape": [self.integer(length) for length in it.shape],
            "shares_with": random.choice([*self.tensors(), None]),
            "is_short": True,
        }
        setattr(it, *random.choice([*choices.items()]))

    def change_attribute(self):
        random = self.random
        keys = [key for key, kind in self.kinds.items() if kind not in ("input", "output")]
        if not keys:
            return self.restride()
        key = random.choice(keys)
        kind, old = self.kinds[key], self.arguments[key]
        if kind == "ints":
            old = old or []
            at = random.randint(0, max(len(old) - 1, 0))
            number = self.integer(old[at] if old else 0)
            new = random.choice([[number]] * 4 + [[], [number, wrapped(-number)], [1] * 70])
            self.arguments[key] = old[:at] + new + old[at + random.choice([max(len(new), 1)] * 4 + [0]) :]
        elif kind == "int":
            self.arguments[key] = self.integer(old)
        else:
            self.arguments[key] = not old if kind == "bool" else random.choice(REALS + EXTREMES * (kind == "scalar"))
        try:
            # With outputs to match, an extreme value gets past the checks of shapes.
            assert random.random() < 0.8 and all(
                0 < math.prod(it.shape) < MOST_ELEMENTS for it in self.tensors().values()
            )
            self.fit_outputs(self.inputs(lambda it: np.ones(it.shape, dtype_of(it.code))))
        except (AssertionError, AttributeError, IndexError, TypeError, ValueError, OverflowError, ZeroDivisionError):
            pass
        return None

    def inputs(self, values_of):
        pairs = [(key, it) for key, it in self.arguments.items() if self.kinds[key] != "output"]
        return {key: values_of(it) if isinstance(it, Tensor) else it for key, it in pairs}

    def overflows(self):
        """With an enormous epsilon, float32 overflows on the way to results that float64 can still give."""
        return any(kind == "float" and abs(self.arguments[key]) > 1e30 for key, kind in self.kinds.items())

    def outputs_left_alone(self):
        """The documents of two operators say that they ignore some outputs."""
        given = self.tensors("output").keys()
        if self.name == "aclnnMhcPre":
            saved = {"invRmsOptional", "hMixOptional", "hPreOptional"}
            return set() if saved <= given else saved
        if self.name == "aclnnMhcPreSinkhorn" and not self.arguments["needBackward"]:
            return given - {"hin", "hPost", "hRes"}
        return {"gradGamma"} if self.arguments.get("gammaOptional") is None else set()


class Device:
    def __init__(self):
        for name in ("ascendcl", "nnopbase", "opapi"):
            ctypes.CDLL(str(BUILD / "src" / "acl" / f"lib{name}.so"), ctypes.RTLD_GLOBAL)
        self.acl = acl = ctypes.CDLL(None)
        acl.aclCreateTensor.restype = acl.aclCreateIntArray.restype = acl.aclCreateScalar.restype = c_void_p
        acl.aclGetRecentErrMsg.restype = ctypes.c_char_p
        self.stream = c_void_p()
        assert (acl.aclInit(None), acl.aclrtSetDevice(0), acl.aclrtCreateStream(byref(self.stream))) == (0, 0, 0)

    def allocate(self, size, cleanup):
        address = c_void_p()
        assert self.acl.aclrtMalloc(byref(address), c_uint64(size), 0) == 0, f"cannot allocate {size} bytes"
        cleanup.callback(self.acl.aclrtFree, address)
        return address

    def copy(self, to, source, size):
        assert self.acl.aclrtMemcpy(to, c_uint64(size), source, c_uint64(size), 4) == 0

    def fill(self, call, cleanup):
        for key, it in call.tensors().items():
            end = it.reach()[1] // (2 if it.is_short else 1)
            dtype = dtype_of(it.code)
            # The block has 32 bytes of slack, which views may use.
            size = -(-(end if 0 < end <= MOST_ELEMENTS else 8) * dtype.itemsize // 32) * 32
            it.block = calls.values(call.random, key, dtype, (size + 32) // dtype.itemsize).view("u1")
            it.address = self.allocate(size, cleanup)
            self.copy(it.address, c_void_p(it.block.ctypes.data), it.block.size)
        for key, it in call.tensors().items():
            other = call.arguments.get(it.shares_with)
            # Dividing again and again by another argument's values would overflow.
            if other is not None and other.code == it.code and key != "sumOut":
                it.block, it.address = other.block, other.address

    def convert(self, call, key, cleanup):
        acl, kind, it = self.acl, call.kinds[key], call.arguments[key]
        if it is None:
            return None
        if kind == "float":
            call.arguments[key] = c_float(it).value  # The operators compute in float32.
            return (c_float if (call.name, key) in SINGLE_PRECISION else c_double)(it)
        if kind in ("int", "bool"):
            return (c_int64 if kind == "int" else c_bool)(it)
        if kind == "ints":
            handle, destroy = acl.aclCreateIntArray(array_of(it), c_uint64(len(it))), acl.aclDestroyIntArray
        elif kind == "scalar":
            number, code = (c_int64(it), 9) if isinstance(it, int) else (c_double(it), 11)
            handle, destroy = acl.aclCreateScalar(byref(number), code), acl.aclDestroyScalar
        else:
            view = array_of(it.shape), c_uint64(len(it.shape)), it.code, array_of(it.strides), c_int64(it.offset)
            storage = array_of(it.storage_shape), c_uint64(len(it.storage_shape or [])), it.address
            handle, destroy = acl.aclCreateTensor(*view, it.format, *storage), acl.aclDestroyTensor
        assert handle is not None
        cleanup.callback(destroy, c_void_p(handle))
        return c_void_p(handle)

    def attempt(self, call):
        """Returns what became of the call."""
        with ExitStack() as cleanup:
            self.fill(call, cleanup)
            arguments = [self.convert(call, key, cleanup) for key in call.kinds]
            size, executor = c_uint64(), c_void_p()
            status = getattr(self.acl, f"{call.name}GetWorkspaceSize")(*arguments, byref(size), byref(executor))
            if status != 0:
                message = self.acl.aclGetRecentErrMsg()
                assert call.blows and status in REFUSALS, f"refused with {status}: {message}"
                assert message.startswith(call.name.encode())
                self.verify(call, {})
                return "refused"
            # A repeated element lets a small block pass for more than there is time to read.
            if any(math.prod(it.shape) > MOST_ELEMENTS for it in call.tensors().values()):
                assert self.acl.aclDestroyAclOpExecutor(executor) == 0
                return "too long to run"
            workspace = self.allocate(size.value, cleanup) if size.value else None
            status = getattr(self.acl, call.name)(workspace, size, executor, self.stream)
            assert status == 0, f"accepted, and then refused: {self.acl.aclGetRecentErrMsg()}"
            assert self.acl.aclrtSynchronizeStream(self.stream) == 0
            outputs = call.tensors("output").items()
            written = {key: it for key, it in outputs if 0 not in it.shape and key not in call.outputs_left_alone()}
            self.verify(call, written)
            return "ran"

    def verify(self, call, written):
        after = {}
        for it in call.tensors().values():
            block = np.empty_like(it.block)
            self.copy(c_void_p(block.ctypes.data), it.address, block.size)
            it.block, after[it.address.value] = it.unpacked(it.block), it.unpacked(block)
        if written:
            # A pad's backward takes only a shape from self, which may therefore lie anywhere.
            unread = call.arguments["self"] if "padding" in call.kinds and "gradOutput" in call.kinds else None
            inputs = call.inputs(lambda it: np.zeros(it.shape) if it is unread else it.view(it.block))
            if "value" in inputs and call.arguments["self"].code not in ORDINARY:
                inputs["value"] = math.nan  # Leaves the bits of the fill open.
            expected = reference.expected(call.name, inputs)
            for key, it in written.items():
                actual, values = it.view(after[it.address.value]), expected[key][0]
                assert actual.shape == values.shape, f"{key} should have shape {values.shape}"
                if not call.overflows():
                    reference.assert_matches(actual, values, key)
                actual[...] = it.view(it.block)
        for key, it in call.tensors().items():
            assert after[it.address.value].tobytes() == it.block.tobytes(), f"a stray write changed the block of {key}"


def main(first_seed, count, names):
    faulthandler.enable()
    device, failures = Device(), 0
    for name in names or entry_points():
        print(f"{name}:", end=" ", flush=True)
        outcomes = Counter()
        for seed in range(first_seed, first_seed + count):
            call = Call(name, seed)
            try:
                outcomes[device.attempt(call)] += 1
            except Exception as error:
                failures += 1
                print(f"\nFAILED at seed {seed}: {error!r}\n  {call.arguments}", flush=True)
        print(", ".join(f"{number} {outcome}" for outcome, number in sorted(outcomes.items())), flush=True)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3:]))
