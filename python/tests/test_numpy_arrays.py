"""What all the operators share in Python: the arrays that they take and give, `out`, `wrt`, errors and threads."""

import gc
import re
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
import torch
from support import ROOT

import pullback

X = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
COLUMNS = np.arange(8, dtype=np.float32).reshape(2, 4)
LINE = np.array([10.0, 20, 30, 40])
MAX = 2**63 - 1


class Exporter:
    """Offers DLPack and nothing else."""

    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)


class OldExporter(Exporter):
    def __dlpack__(self, stream=None):
        return self.array.__dlpack__()


@pytest.mark.parametrize("wrap", [Exporter, OldExporter, torch.from_numpy])
def test_anything_with_dlpack_is_an_input(wrap):
    x = X.transpose(1, 0, 2)[1:, :, 1::2]
    np.testing.assert_array_equal(pullback.modulate(wrap(x)), x, strict=True)


def test_a_tensor_in_bfloat16_gives_an_array_of_ml_dtypes():
    x, scale, shift = (torch.full((1, 1), value, dtype=torch.bfloat16) for value in (256, 2**-9, -256))
    np.testing.assert_array_equal(
        pullback.modulate(x, scale, shift), np.full((1, 1), 0.5, ml_dtypes.bfloat16), strict=True
    )


@pytest.mark.parametrize(
    "dtype", [*"?bBhHiIlLqQefdFD", ml_dtypes.bfloat16, ml_dtypes.float8_e5m2, ml_dtypes.float8_e4m3fn]
)
def test_padding_moves_any_dtype_and_fills_with_a_number(dtype):
    y = pullback.pad(np.array([0, 2, 3]).astype(dtype), (1, -1), value=1)
    assert y.dtype == dtype
    assert y.tobytes() == np.array([1, 0, 2]).astype(dtype).tobytes()


def test_a_fill_value_keeps_every_bit():
    assert pullback.pad(np.zeros(0, np.int64), (1, 0), value=MAX)[0] == MAX
    assert np.signbit(pullback.pad(LINE, (1, 0), value=-0.0)[0])
    assert pullback.pad(LINE.astype(complex), (1, 0), value=2j)[0] == 2j


def test_out_is_written_in_place_and_returned():
    whole = np.zeros((2, 3, 8), np.float32)
    out = whole[..., ::-2]
    assert pullback.modulate(X, out=out) is out
    np.testing.assert_array_equal(out, X)
    assert not whole[..., ::2].any()

    tensor = torch.zeros(2, 3, 4)
    assert pullback.modulate(X, out=tensor) is tensor
    np.testing.assert_array_equal(tensor, X)


def test_inputs_are_not_copied():
    huge = np.broadcast_to(np.float32(7), (2**20, 2**20))
    np.testing.assert_array_equal(pullback.strided_slice(huge, np.s_[-1, :2]), [7, 7])


def test_no_reference_outlives_a_call():
    x = X.copy()
    alive = weakref.ref(x)
    for source in (x, Exporter(x), OldExporter(x)):
        result = weakref.ref(pullback.modulate_backward(source, source, COLUMNS)[0])
        with pytest.raises(pullback.InvalidArgument):
            pullback.modulate(source, out=x)
    del x, source
    gc.collect()
    assert alive() is None
    assert result() is None


def test_only_the_gradients_that_are_asked_for_are_given():
    def given(*inputs, **options):
        return [it is not None for it in pullback.modulate_backward(X, *inputs, **options)]

    assert given(X, COLUMNS, COLUMNS) == [True, True, True]
    assert given(X, COLUMNS) == [True, True, False]
    assert given(X, COLUMNS, COLUMNS, wrt="shift") == [False, False, True]
    assert given(None, COLUMNS, wrt={"x"}) == [True, False, False]
    assert given(X, COLUMNS, wrt=()) == [False, False, False]

    out = np.empty_like(COLUMNS)
    grad_x, _, grad_shift = pullback.modulate_backward(X, X, out=(None, None, out))
    assert grad_shift is out
    np.testing.assert_array_equal(out, X.sum(1))
    np.testing.assert_array_equal(grad_x, X)


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 3, 1), (3, 2, 1, 0)])
def test_padding_keeps_the_order_of_the_axes_in_memory(order):
    x = np.arange(120.0).reshape(2, 3, 4, 5).transpose(order).copy().transpose(np.argsort(order))
    y = pullback.pad(x, (1, 1, 2, 0), "replicate")
    np.testing.assert_array_equal(y, np.pad(x, [(0, 0), (0, 0), (2, 0), (1, 1)], "edge"))
    assert y.transpose(order).flags.c_contiguous
    assert pullback.pad_backward(y, x.shape, (1, 1, 2, 0), "replicate").strides == x.strides


READ_ONLY = np.broadcast_to(X, X.shape)
MISALIGNED = np.zeros(100, np.uint8)[1:97].view(np.float32).reshape(X.shape)
FIELD = np.zeros((3, 4), [("a", "f4"), ("b", "u1")])["a"]
REFUSALS = [
    (lambda: pullback.modulate(X, X), "modulate: scale has shape [2, 3, 4] but must be [2, 1, 4]"),
    (lambda: pullback.modulate(X.astype(int)), "modulate: x has dtype int64 but must be"),
    (lambda: pullback.modulate(X.astype(">f4")), "x has dtype >f4 but must hold numbers of a supported type"),
    (lambda: pullback.modulate(X.astype(object)), "x has dtype object but"),
    (lambda: pullback.modulate(X.astype("V2")), "x has dtype |V2 but"),
    (lambda: pullback.modulate(FIELD), "x has a stride of 5 bytes but it must be a multiple of the element size, 4"),
    (lambda: pullback.modulate(MISALIGNED), "but float32 needs a multiple of 4"),
    (lambda: pullback.modulate(torch.ones(2, 2, requires_grad=True)), "x cannot be shared through DLPack: "),
    (lambda: pullback.modulate(X, out=COLUMNS.copy()), "modulate: out has shape [2, 4] but must be [2, 3, 4]"),
    (lambda: pullback.modulate(np.ma.masked_less(X, 3)), "x is a masked array but"),
    (lambda: pullback.pad(torch.tensor([2j]).conj().imag, (0, 1)), "x is negated lazily but"),
    (lambda: pullback.pad(X[0, 0, :1], (), out=torch.tensor([2j]).conj().imag), "out is negated lazily but"),
    (lambda: pullback.modulate(X, out=X), "out overlaps x in memory"),
    (lambda: pullback.modulate(X + 1, out=READ_ONLY), "out is read-only"),
    (lambda: pullback.modulate(X + 1, out=Exporter(READ_ONLY)), "out is read-only"),
    (lambda: pullback.modulate(X + 1, out=OldExporter(X)), "out is read-only"),
    (lambda: pullback.modulate_backward(X, X, out=X), "out is of type numpy.ndarray but must be a tuple of 3"),
    (lambda: pullback.modulate_backward(X, X, out=[None]), "out has length 1 but must be a tuple of 3"),
    (lambda: pullback.modulate_backward(X, X, out=[None, X + 1, None]), "out[1] has shape [2, 3, 4] but"),
    (lambda: pullback.modulate_backward(X, X, wrt=["y"]), "wrt names 'y' but must choose among x, scale, shift"),
    (lambda: pullback.modulate_backward(X, X, wrt="shift"), "wrt names shift, so shift must be given"),
    (lambda: pullback.modulate_backward(X, wrt=(), out=[X + 1, None, None]), "out[0] is given but wrt does not name x"),
    (lambda: pullback.modulate_backward(X, None, COLUMNS), "grad_scale is wanted, so x must be given too"),
    (lambda: pullback.ada_norm(X, normalization="batch"), "normalization is 'batch' but must be one of 'layer', 'rms'"),
    (lambda: pullback.mhc_expand(X.astype(np.int32)), "mhc_expand: x has dtype int32"),
    (lambda: pullback.mhc_expand(X, -1), "mhc_expand: streams is -1 but must not be negative"),
    (lambda: pullback.mhc_expand(COLUMNS, 2, out=X + 1), "out has 3 streams but streams is 2"),
    (lambda: pullback.mhc_pre(np.ones((2**14, 2**12, 0)), X, X, X), "mhc_pre: "),
    (lambda: pullback.pad(LINE, (1, 1), "edge"), "pad: mode is 'edge' but must be one of 'constant', 'replicate'"),
    (lambda: pullback.pad(LINE, (3, -2), "circular"), "pad: pads has (3, -2) for axis 0 of x"),
    (lambda: pullback.pad(LINE, (MAX, MAX), "replicate"), "overflows 64 bits"),
    (lambda: pullback.pad(LINE, (2**60, 0)), "more than the 2^48 bytes"),
    (lambda: pullback.pad(LINE, (2**64, 0)), "pads has a number that does not fit in 64 bits"),
    (lambda: pullback.pad(LINE, (1, 1), value=1j), "value is 1j but must be a number that float64 can hold"),
    (lambda: pullback.pad_backward(LINE, [3], (1, 1)), "grad_y has shape [4] but must be [5], since x has shape [3]"),
    (lambda: pullback.pad_backward(LINE, [-3], (1, 1)), "has shape [-3] but no length may be negative"),
    (lambda: pullback.pad_backward(LINE, [3], (1, 1), out=np.ones(2)), "out has shape [2] but shape is [3]"),
    (lambda: pullback.strided_slice(X, np.s_[:, 3]), "subscript[1] is the index 3 but axis 1 has length 3"),
    (lambda: pullback.strided_slice(X, np.s_[::0]), "subscript[0] has a step of 0"),
    (lambda: pullback.strided_slice(X, np.s_[..., ...]), "subscript has a second ellipsis"),
    (lambda: pullback.strided_slice(X, (None,) * 65), "subscript has 65 items but may have 64 at most"),
]
TYPE_ERRORS = [
    (lambda: pullback.modulate([[1.0]]), "modulate: x is of type list but must be a NumPy array or support DLPack"),
    (lambda: pullback.modulate(None), "x is of type NoneType but"),
    (lambda: pullback.modulate_backward(X, wrt=1), "wrt is of type int but must be a name or a sequence of names"),
    (lambda: pullback.ada_norm(X, eps="1"), "eps is of type str but must be a float"),
    (lambda: pullback.sinkhorn(X, 2.5), "iters is of type float but must be an integer"),
    (lambda: pullback.pad(LINE, 1), "pads is of type int but must be a sequence of integers"),
    (lambda: pullback.pad(LINE, None), "pads is of type NoneType but must be a sequence of integers"),
    (lambda: pullback.pad(LINE, (1, 1.0)), "pads[1] is of type float but must be an integer"),
    (lambda: pullback.pad(LINE, (1, 1), value="1"), "value is of type str but must be a number"),
    (lambda: pullback.strided_slice(X, (0, [1])), "subscript[1] is of type list but must be an integer, a slice"),
    (lambda: pullback.strided_slice(X, True), "subscript[0] is of type bool"),
    (lambda: pullback.strided_slice(X, np.s_[0.5:]), "a part of a slice in subscript is of type float"),
]


@pytest.mark.parametrize(
    ("error", "call", "message"),
    [(pullback.InvalidArgument, *it) for it in REFUSALS] + [(TypeError, *it) for it in TYPE_ERRORS],
)
def test_a_bad_call_is_refused_in_the_names_of_python(error, call, message):
    with pytest.raises(error, match=re.escape(message)):
        call()
    np.testing.assert_array_equal(X.ravel(), np.arange(24))


def test_a_result_that_does_not_fit_in_memory_is_a_memory_error():
    with pytest.raises(pullback.OutOfMemory, match=r"^pad: "):
        pullback.pad(LINE, (2**44, 0))


def test_other_threads_run_during_a_call():
    x, started, seen = np.ones((64, 2**14), np.float32), threading.Event(), []
    out = np.empty_like(x)
    other = threading.Thread(target=lambda: started.wait() and seen.append(True))
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)  # So only a call that lets go of the GIL gives the other thread a turn.
    try:
        other.start()
        started.set()
        assert any(pullback.modulate(x, out=out) is out and seen for _ in range(5000))
    finally:
        sys.setswitchinterval(interval)
        other.join()


def test_threads_may_call_at_the_same_time():
    def call(value):
        return pullback.modulate_backward(np.full((1, 300, 900), value), shift=np.zeros((1, 900)))[2]

    with ThreadPoolExecutor(4) as pool:
        for value, grad_shift in enumerate(pool.map(call, map(float, range(16)))):
            assert (grad_shift == 300 * value).all()


def test_the_package_needs_neither_pytorch_nor_ml_dtypes():
    script = """
import sys
import numpy, pullback
assert pullback.pad(numpy.ones(1), (1, 0)).tolist() == [0, 1]
assert not {"torch", "ml_dtypes"} & set(sys.modules)
sys.modules["torch"] = None
import pullback.torch
"""
    result = subprocess.run([sys.executable, "-c", script], cwd=ROOT / "python", capture_output=True, text=True)
    assert result.stderr.endswith("ModuleNotFoundError: pullback.torch needs PyTorch: pip install torch\n")
