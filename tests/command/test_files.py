"""The files that the command reads and writes, against NumPy's own reader and writer."""

import io
import itertools
import resource

import ml_dtypes
import numpy as np
import pytest

from .reference import BF16

DTYPES = [np.dtype(code) for code in "? i1 i2 i4 i8 u1 u2 u4 u8 f2 f4 f8 c8 c16".split()]
X = np.arange(6, dtype=np.float32).reshape(1, 2, 3)


def copy(pullback, source, target="y.npy", **options):
    return pullback("run", "strided_slice", f"x={source}", "slice=...", f"y={target}", **options)


def saved(array, version=None):
    buffer = io.BytesIO()
    np.lib.format.write_array(buffer, array, version)
    return buffer.getvalue()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_whatever_numpy_writes_is_read(pullback, dtype):
    values = np.arange(24).reshape(2, 3, 4) % 7
    array = (values + 1j * values[::-1] if dtype.kind == "c" else values).astype(dtype)
    for byte_order, order, version in itertools.product("<>", "CF", [(1, 0), (2, 0), (3, 0)]):
        (pullback.folder / "x.npy").write_bytes(saved(array.astype(dtype.newbyteorder(byte_order), order), version))
        copy(pullback, "x.npy")
        assert pullback.load("y").dtype == dtype
        np.testing.assert_array_equal(pullback.load("y"), array)


@pytest.mark.parametrize("shape", [(), (0,), (3,), (2, 0, 3), (1,) * 32])
def test_any_shape_survives(pullback, shape):
    copy(pullback, pullback.save("x", np.full(shape, 7, np.int16)))
    np.testing.assert_array_equal(pullback.load("y"), np.full(shape, 7, np.int16), strict=True)


def test_the_ways_in_which_bfloat16_travels(pullback):
    exact = np.float32([1.5, -3.14159, np.inf, 1.00390625, 1.01171875])
    array = exact.astype(BF16)
    array.tofile(pullback.folder / "x.bin")
    for source in [
        pullback.save("void", array),
        pullback.save("unsigned", array.view("u2")) + ":bfloat16",
        pullback.save("signed", array.view("i2").astype(">i2")) + ":bf16",
        pullback.save("wide", exact) + ":BF16",
        "x.bin:bfloat16:5",
    ]:
        assert "bfloat16 [5]" in copy(pullback, source)
        assert pullback.load("y").tobytes() == array.tobytes()
    assert "its bits or its values" in copy(pullback, pullback.save("half", array.view("f2")) + ":bf16", status=2)


def test_8_bit_floats_need_their_name(pullback):
    array = np.float32([1, -2]).astype(ml_dtypes.float8_e4m3fn)
    assert "name their 8-bit float type" in copy(pullback, pullback.save("x", array), status=2)
    pullback("run", "pad", "x=x.npy:float8_e4m3fn", "pads=0,1", "value=0x3c")
    assert pullback.load("y").view(array.dtype).tolist() == [1, -2, 1.5]
    assert "float8_e5m2 [2]" in copy(pullback, pullback.save("x", array.astype(ml_dtypes.float8_e5m2)))


def test_raw_files_pipes_and_odd_names(pullback):
    name = "a b:c=d@é{}.bin"
    X.tofile(pullback.folder / name)
    copy(pullback, f"{name}:float32:[3, 2]", "y.bin")
    assert (pullback.folder / "y.bin").read_bytes() == X.tobytes()
    copy(pullback, "/dev/stdin:float32:6x1", input=saved(X))
    np.testing.assert_array_equal(pullback.load("y"), X.reshape(6, 1))


@pytest.mark.parametrize(
    ("source", "contents", "message"),
    [
        ("x.npy", saved(X)[:-1], "x.npy: it has 23 bytes of data but float32 [1, 2, 3] takes 24, so it is truncated"),
        ("x.npy", saved(X) * 2, "takes 24"),
        ("x.npy", saved(X).replace(b"\n", b"\r\n"), "it has 25 bytes of data"),
        ("x.npy", saved(X).replace(b"(1, 2, 3), }      ", b"(99999999999, 3), }"[:18]), "header is damaged"),
        ("x.npy", saved(np.array([None])), "pickled Python objects"),
        ("x.npy", saved(np.zeros(2, [("a", "f4")])), "records with named fields"),
        ("x.npy", saved(np.zeros(2, "M8[s]")), "it has dtype '<M8[s]'"),
        ("x.npy:float32:6", X.tobytes(), "it is not a .npy file; rename it"),
        ("x.npy:int32", saved(X), "it holds float32, which cannot be read as int32"),
        ("x.npy:float32:7", saved(X), "it has shape [1, 2, 3], which cannot be read as [7]"),
        ("x.bin", X.tobytes(), "give raw data its dtype and shape"),
        ("x.bin:float16:6", X.tobytes(), "it has 24 bytes of data but float16 [6] takes 12"),
        ("x.npy", None, "No such file"),
        (".", None, "it is a folder"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_named_and_nothing_is_written(pullback, source, contents, message):
    if contents is not None:
        (pullback.folder / source.split(":")[0]).write_bytes(contents)
    assert message in copy(pullback, source, status=2)
    assert "y.npy" not in pullback.names()


def test_outputs_are_written_whole_or_not_at_all(pullback):
    call = ["run", "modulate_backward", f"grad_y={pullback.save('g', np.ones((1, 1, 4096), 'f4'))}", "grad_x=old.npy"]
    pullback.save("old", X)

    def limit_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000))

    assert "cannot write old.npy: File too large" in pullback(*call, status=2, preexec_fn=limit_files)
    assert "cannot write missing/s.npy" in pullback(*call, "grad_shift=missing/s.npy", status=2)
    assert "Is a directory" in pullback(*call, "grad_shift=.", status=2)
    assert "another output goes to the same file" in pullback(*call, "grad_shift=./old.npy", status=2)
    assert pullback.names() == ["g.npy", "old.npy"]
    np.testing.assert_array_equal(pullback.load("old"), X)

    (pullback.folder / "link.npy").symlink_to("old.npy")
    (pullback.folder / "old.npy").chmod(0o600)
    copy(pullback, "g.npy", "link.npy")
    assert (pullback.folder / "old.npy").stat().st_mode & 0o777 == 0o600
    assert pullback.load("old").shape == (1, 1, 4096)


def test_only_a_name_that_the_user_gave_replaces_an_input(pullback):
    call = ["run", "pad", f"x={pullback.save('y', X)}", "pads=1,0"]
    assert "y would replace y.npy, which holds x" in pullback(*call, status=2)
    pullback(*call, "y=y.npy")
    assert pullback.load("y").shape == (1, 2, 4)


def test_random_inputs_follow_the_seed_and_nothing_else(pullback):
    for folder, options in {"a": [], "b": ["--threads", 1], "c": ["--seed", 1]}.items():
        pullback("run", "modulate", "x=fp32:2x300x200", "shift=none", "-o", folder, *options)
    assert pullback.names("a") == ["call.txt", "scale.npy", "x.npy", "y.npy"]
    x = pullback.load("a/x")
    assert np.array_equal(x, pullback.load("b/x")) and not np.array_equal(x, pullback.load("c/x"))
    assert abs(x.mean()) < 0.01 and x.std() == pytest.approx(3**-0.5, rel=0.02)
    np.testing.assert_allclose(pullback.load("a/y"), x * (1 + pullback.load("a/scale")[:, None]), atol=1e-6)
