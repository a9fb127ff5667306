import numpy as np
import pytest

from .reference import BF16, F16, F32, F64


def compare(pullback, actual, expected, *options, status):
    files = pullback.save("actual", actual), pullback.save("expected", expected)
    return pullback("compare", *files, *options, status=status)


@pytest.mark.parametrize("dtype", [F16, BF16], ids=str)
def test_a_16_bit_float_may_be_one_step_off(pullback, dtype):
    bits = np.arange(0x7BFF if dtype == F16 else 0x7F7F, dtype="u2")
    compare(pullback, (bits + 1).view(dtype), bits.view(dtype), status=0)
    compare(pullback, bits.view(dtype), (bits + 1).view(dtype), status=0)
    one = np.ones(1, dtype)
    compare(pullback, (one.view("u2") + 2).view(dtype), one, status=1)


@pytest.mark.parametrize("scale", [1e-12, 1, 1e12])
def test_another_order_of_summing_passes_and_a_lost_term_does_not(pullback, scale):
    terms = (np.random.default_rng(0).normal(size=(4096, 500)) * scale).astype(F32)
    exact = terms.sum(0, dtype=F64).astype(F32)
    running = np.cumsum(terms, 0)
    compare(pullback, running[-1], exact, status=0)
    compare(pullback, running[-2], exact, status=1)


def test_sums_rounded_at_every_step_fail(pullback):
    terms = np.random.default_rng(0).normal(size=(16, 500)).astype(F16)
    compare(pullback, np.cumsum(terms, 0)[-1], terms.sum(0, dtype=F64).astype(F16), status=1)


def test_one_huge_element_excuses_no_other(pullback):
    compare(pullback, np.float32([1e30, 1, 1, 1.01]), np.float32([1e30, 1, 1, 1]), status=1)


@pytest.mark.parametrize("dtype", [F16, BF16, F32, F64, np.dtype("c8")], ids=str)
def test_nan_and_infinity_match_only_themselves(pullback, dtype):
    specials = np.array([np.nan, np.inf, -np.inf, 0, 60000])
    actual, expected = (it.astype(dtype) for it in np.meshgrid(specials, specials))
    assert "20 of 25 elements" in compare(pullback, actual, expected, status=1)
    assert "18 of 25 elements" in compare(pullback, actual, expected, "--atol", 1e300, "--rtol", 1e300, status=1)
    compare(pullback, np.array([-np.nan, -0.0]).astype(dtype), np.array([np.nan, 0.0]).astype(dtype), status=0)


def test_integers_and_imaginary_parts_count_in_full(pullback):
    assert "18446744073709551614" in compare(pullback, np.uint64([2**64 - 2]), np.uint64([2**64 - 1]), status=1)
    compare(pullback, np.int8([5]), np.int8([6]), "--atol", 1, status=0)
    assert "1-2j" in compare(pullback, np.complex64([1 - 2j]), np.complex64([1 + 2j]), status=1)


def test_the_report_shows_where_and_the_worst_first(pullback):
    expected = np.ones((2, 3, 8), F32)
    actual = expected.copy()
    actual[:, 1, 6:] = [[1.5, 3], [np.nan, 1.25]]
    assert compare(pullback, actual, expected, "--worst", 3, "--rtol", 0, "--atol", 0.125, status=1) == (
        "actual.npy DIFFERS: float32 [2, 3, 8], 4 of 48 elements, all in [:, 1:2, 6:8] (rtol 0, atol 0.125)\n"
        "  index      actual  expected  error  allowed\n"
        "  [1, 1, 6]     nan         1      -        -\n"
        "  [0, 1, 7]       3         1      2    0.125\n"
        "  [0, 1, 6]     1.5         1    0.5    0.125\n"
    )


def test_layouts_must_agree_unless_the_user_says_how(pullback):
    expected = np.float32([[1.0001, 2]])
    assert "it is float32 [2] but must be float32 [1, 2]" in compare(pullback, expected[0], expected, status=1)
    pullback("compare", "actual.npy:fp32:1x2", "expected.npy")
    assert "it is float16 [1, 2] but must be" in compare(pullback, expected.astype(F16), expected, status=1)
    pullback("compare", "actual.npy", "expected.npy:float16")


def test_a_raw_file_takes_the_layout_of_the_other(pullback):
    array = np.arange(6, dtype=F16).reshape(2, 3)
    array.tofile(pullback.folder / "raw.bin")
    array[0].tofile(pullback.folder / "short.bin")
    for pair in [("raw.bin", pullback.save("x", array)), ("x.npy", "raw.bin"), ("raw.bin:fp16:2x3", "raw.bin")]:
        assert "float16 [2, 3], identical" in pullback("compare", *pair)
    assert "truncated" in pullback("compare", "short.bin", "x.npy", status=2)


def test_against_an_operator(pullback):
    grad = np.float32([10, 20]).reshape(2, 1, 1)
    call = ["aclnnModulateBackward", *pullback.words({"grad_output": grad, "input": grad, "scale": grad[:, 0] + 10})]
    np.float32([200, 600]).tofile(pullback.folder / "published.bin")
    np.float32([210, 620]).tofile(pullback.folder / "true.bin")
    assert "not compared: grad_scale, grad_shift" in pullback("compare", *call, "grad_input=published.bin")
    output = pullback("compare", *call, "grad_input=true.bin", f"grad_shift={pullback.save('s', grad[:, 0])}", status=1)
    assert "grad_input DIFFERS" in output and "grad_shift ok" in output


def test_copies_must_be_exact(pullback):
    x = np.float32([1, 2])
    call = ["pad", *pullback.words({"x": x, "pads": [0, 0], "y": np.nextafter(x, np.float32(9))})]
    pullback("compare", *call, status=1)
    pullback("compare", *call, "--rtol", 1e-6)


def test_folders(pullback):
    pullback("run", "modulate_backward", "grad_y=fp16:2x3x4", "-o", "case")
    (pullback.folder / "yours").mkdir()
    for name in ("grad_x", "grad_scale"):
        pullback.load(f"case/{name}").tofile(pullback.folder / f"yours/{name}.bin")
    assert "grad_shift DIFFERS: yours has no such" in pullback("compare", "yours", "case", status=1)
    pullback.save("yours/grad_shift", pullback.load("case/grad_shift"))
    assert "0 of 3 tensors differ" in pullback("compare", "yours", "case")
    assert "identical" in pullback("compare", "case", "grad_x=yours/grad_x.bin")
    (pullback.folder / "empty").mkdir()
    assert "nothing to compare" in pullback("compare", "yours", "empty", status=2)
    pullback.save("yours/grad_x", pullback.load("case/grad_x"))
    assert "there are both" in pullback("compare", "yours", "case", status=2)


def test_a_saved_call_keeps_its_own_outputs(pullback):
    pullback("run", "ada_norm", "x=fp16:2x3x4", "-o", "case")
    pullback("run", "ada_norm", "x=fp16:2x3x4", "rstd=fp16:2x3x1", "mean=none", "-o", "case")
    assert "float16 [2, 3, 1], identical" in pullback("compare", "case", "rstd=case/rstd.npy")
    assert "mean" not in pullback("compare", "case", "case")


def test_folders_of_a_copy_must_agree_exactly(pullback):
    pullback("run", "pad", "x=fp32:2x8", "pads=1,1", "-o", "case")
    (pullback.folder / "yours").mkdir()
    pullback.save("yours/y", np.nextafter(pullback.load("case/y"), np.float32(9)))
    assert "1 of 1 tensors differ" in pullback("compare", "yours", "case", status=1)


def test_a_saved_call_can_be_changed_and_saved_again(pullback):
    pullback("run", "pad", "x=fp32:2x8", "pads=1,1", "-o", "case")
    pullback("run", "./case", "pads=2,3", "-o", "case")
    np.testing.assert_array_equal(pullback.load("case/y"), np.pad(pullback.load("case/x"), [(0, 0), (2, 3)]))
    assert "identical" in pullback("compare", "case", "y=case/y.npy")


def test_saving_a_call_leaves_its_input_files_alone(pullback):
    pullback("run", "modulate", "x=fp32:1x2x4", "-o", "case")
    before = (pullback.folder / "case/x.npy").read_bytes()
    pullback("run", "modulate", "x=case/x.npy:bfloat16", "scale=random", "-o", "case")
    assert (pullback.folder / "case/x.npy").read_bytes() == before


def test_a_crop_that_takes_no_value_can_be_timed(pullback):
    assert "limit" in pullback("bench", "pad", "x=float32:2x8", "pads=-2,-1", "mode=reflect")
