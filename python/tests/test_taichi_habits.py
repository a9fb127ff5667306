"""Small things that Taichi programs rely on. The values are Taichi 1.7.4's, except where it has no check."""

import warnings

import numpy as np
import pytest
import torch
from support import assert_values, assert_zero, field_of, one_warning, refused

import pullback
import pullback.taichi as ti
from pullback.taichi.math import ivec2, ivec3, uvec2, vec2, vec3
from pullback.torch import differentiable


def test_a_vector_keeps_its_type_in_python(interpreter):
    ramp, cell = vec3(1, 2, 3), ivec2(1, 2)
    made = ramp, -ramp * 2 + ramp, ramp.normalized(), ramp.cross(ramp), ramp.zy, ti.Vector(np.ones(2, np.float32))
    assert {np.asarray(each).dtype for each in made} == {np.dtype(np.float32)}
    others = cell * 3, cell / 2, ramp + ti.Vector([0.5] * 3), ti.types.struct(at=uvec2)().at, cell < 2
    assert [each.to_numpy().dtype for each in others] == [np.int32, np.float64, np.float64, np.uint32, bool]
    cell[0] = cell.y = 7.9
    assert (cell.to_list(), (cell * 2**40).to_numpy()[0]) == ([7, 7], 7 * 2**40)
    assert (np.array([4, 6, 3]) - ramp).norm() == 5


def test_unsigned_vectors_follow_the_default_integer(interpreter):
    assert uvec2.dtype is ti.u32
    ti.init(default_ip=ti.i64)
    assert uvec2.field(1).dtype is ti.u64


def test_members_of_structs(interpreter):
    inner = ti.types.struct(first=int, rest=vec2)
    outer = ti.types.struct(part=inner, last=int)
    assert outer(4).to_dict() == {"part": {"first": 4, "rest": [0, 0]}, "last": 0}
    assert outer.filled_with_scalar(4).to_dict() == {"part": {"first": 4, "rest": [4, 4]}, "last": 4}
    assert inner(torch.tensor(3), torch.tensor([1.0, 2.0])).to_dict() == {"first": 3, "rest": [1, 2]}
    with pytest.raises(pullback.GradientError), ti.ad.Tape(field_of(0.0)):
        inner(rest=torch.ones(2, requires_grad=True))
    rows = inner.field(2)
    rows.from_numpy(np.array([(1, (2, 3), 0), (4, (5, 6), 0)], [("first", "i8"), ("rest", "f4", 2), ("more", "u1")]))
    assert rows[1].to_dict() == {"first": 4, "rest": [5, 6]}


def test_a_dataclass_needs_no_members(interpreter):
    @ti.dataclass
    class Halver:
        @ti.func
        def of(self, value):
            return value / 2

    @ti.kernel
    def quarter(x: float, given: ti.template()) -> float:
        local = Halver()
        return local.of(given.of(x))

    assert quarter(10, Halver()) == 2.5
    with pytest.raises(TypeError, match="at least one member"):
        Halver.field(1)


def test_keep_dims_gives_and_takes_columns(device):
    values = np.arange(6.0).reshape(3, 2, 1)
    vectors, columns = ti.Vector.field(2, float, 3), ti.Matrix.field(2, 1, float, 3)
    for field in vectors, columns:
        field.from_numpy(values)
        assert (field.to_numpy().shape, field.to_numpy(True).tolist()) == ((3, 2), values.tolist())

        @differentiable
        def through(tensor, field=field):
            field.from_torch(tensor)
            return field.to_torch(keep_dims=True)

        tensor = torch.tensor(values, requires_grad=True)
        through(tensor).backward(torch.tensor(values))
        assert tensor.grad.tolist() == field.to_torch(keep_dims=True).tolist() == values.tolist()
    assert ti.Matrix.ndarray(2, 1, float, 3).to_numpy().shape == (3, 2, 1)


@pytest.mark.parametrize(
    ("dtype", "fitting", "other"),
    [
        (ti.i32, [-(2**31), 2**31 - 1], [0, 2**31]),
        (ti.u8, [0, 255], [-1, 3]),
        (ti.u8, [-0.5, 255.5], [1.0, 256.0]),
        (ti.i16, [1.0, 2.0], [1.0, np.nan]),
        (ti.i64, np.array([1, 2**63 - 1], np.uint64), np.array([1, 2**63], np.uint64)),
    ],
)
def test_a_copy_refuses_integers_that_do_not_fit(interpreter, dtype, fitting, other):
    pairs = ti.types.struct(first=float, second=dtype).field(2)
    field = pairs.second
    field.from_numpy(np.array(fitting))
    for attempt in (
        lambda: field.from_numpy(np.array(other)),
        lambda: field.from_torch(torch.from_numpy(np.array(other))),
        lambda: pairs.from_numpy({"first": np.ones(2), "second": np.array(other)}),
    ):
        with pytest.raises(pullback.InvalidArgument, match=f"which does not fit in the {dtype} of"):
            attempt()
    assert field.to_numpy().tolist() == [int(number) for number in fitting]
    assert_zero(pairs.first)


def test_what_cannot_have_a_gradient_has_none(interpreter):
    counts = ti.field(int, 1)
    assert counts.grad is counts.dual is ti.ndarray(float, 1).grad is None

    @ti.kernel
    def clear():
        counts.grad[0] = 0  # here

    with refused(ti.TaichiTypeError, "counts.grad is None"):
        clear()


def test_indices_are_clamped_at_every_shape(device):
    @ti.kernel
    def blur(source: ti.types.ndarray(boundary="clamp"), loss: ti.template()):
        for i, j in source:
            loss[None] += source[i - 1, j] * source[i, j + 2]

    loss = field_of(0.0)
    for shape in (2, 3), (4, 5), (3, 1):
        tensor = torch.arange(1.0, 1 + np.prod(shape), dtype=torch.float64).reshape(shape).requires_grad_()
        with ti.ad.Tape(loss):
            blur(tensor, loss)
        rows, columns = (torch.arange(shape[0]) - 1).clamp(min=0), (torch.arange(shape[1]) + 2).clamp(max=shape[1] - 1)
        expected = (tensor[rows] * tensor[:, columns]).sum()
        assert loss[None] == expected.item()
        assert tensor.grad.tolist() == torch.autograd.grad(expected, tensor)[0].tolist()
    with pytest.raises(ValueError, match="boundary is 'wrap'"):
        ti.types.ndarray(boundary="wrap")


def test_an_argument_pack_holds_values_arrays_and_packs(device):
    inner = ti.types.argpack(shift=vec2)
    pack = ti.types.argpack(gain=float, points=ti.types.ndarray(vec2), more=inner)

    @ti.func
    def moved(given: pack, i):
        return given.gain * given.points[i] + given.more.shift

    @ti.kernel
    def measure(given: pack, loss: ti.template()):
        for i in given.points:
            loss[None] += moved(given, i).norm_sqr()

    points, loss = vec2.ndarray(2, needs_grad=True), field_of(0.0)
    points.fill([1, 2])
    given = pack(1, points, more=inner(vec2(1, 0)))
    measure(given, loss)
    assert loss[None] == 16
    given.gain = 3
    with ti.ad.Tape(loss):
        measure(given, loss)
    assert_values(points.grad, [[24, 36]] * 2)
    with pytest.raises(TypeError, match="argument given of kernel measure: expected a struct of gain, points, more"):
        measure(3, loss)
    with pytest.raises(TypeError, match="one value for each of gain, points, more but got gain"):
        pack(1)


def test_the_annotations_of_a_func_lose_nothing(interpreter):
    @ti.func
    def same(v: vec2) -> ivec2:
        return v

    @ti.func
    def misdescribed(v) -> vec3:
        return v.sum()

    @ti.func
    def described(v) -> tuple:
        return v, v

    @ti.func
    def idle():
        pass

    table = field_of([[0, 0], [0, 5]])

    @ti.kernel
    def run(fine: ti.types.vector(2, ti.f64), cell: ivec2) -> [ti.f64, ti.f64, ti.f64, ti.f64]:
        unused = idle()  # noqa: F841
        total = same(ti.Vector([0, 0]))
        total += 0.5
        return same(fine).x, table[same(cell)], misdescribed(described(cell)[0]), total.x

    assert run([0.1, 0], [1, 1]) == (0.1, 5, 2, 0.5)


def test_a_kernel_returns_what_it_says(interpreter):
    @ti.kernel
    def run() -> tuple[int, float]:
        return 1, vec2(1)  # here

    with refused(ti.TaichiTypeError, "expected a scalar but got a vector of 2"):
        run()


def test_a_real_func_may_return_only_from_a_loop(device):
    @ti.real_func  # noqa: RET503
    def root(square: int) -> int:  # here
        for k in range(9):
            if k * k == square:
                return k

    @ti.kernel
    def run(square: int) -> int:
        return root(square)

    assert run(49) == 7
    with refused(ti.TaichiAssertionError, "root has ended without `return`"):
        run(50)


def test_logic_on_vectors_gives_truths(interpreter):
    @ti.kernel
    def run(a: ivec3, b: ivec3) -> ti.types.matrix(4, 3, int):
        return [a and b, a or b, a.x and b, 0 or a]

    assert run([4, 0, 0], [6, -2, 0]).to_list() == [[1, 0, 0], [1, 1, 0], [1, 1, 0], [1, 0, 0]]


def test_an_array_without_axes_is_a_constant(interpreter):
    settings = {"trips": np.array(3), "step": np.array(0.5)}

    @ti.kernel
    def run() -> float:
        total = ti.sqrt(settings["step"] * 8)
        for _ in ti.ndrange(settings["trips"]):
            total += settings["step"]
        return total

    assert run() == 3.5
    settings["trips"][()] = 4
    with pytest.warns(pullback.PullbackWarning, match="has changed"):
        assert run() == 4


def test_a_precision_pads_an_integer_as_in_c(device, capsys):
    @ti.kernel
    def show(n: int):
        print(f"{n:.3d}|{-n:.3d}|{n:6.3d}|{-n:<6.3d}|{n:+.3d}|{n * 999:.2d}|{5:.2d}|{ivec2(n, 1):.2d}", "%.3x" % n)  # noqa: UP031

    show(27)
    ti.sync()
    expected = "%.3d|%.3d|%6.3d|%-6.3d|%+.3d|%.2d|05|[27, 01] %.3x\n" % (27, -27, 27, -27, 27, 27 * 999, 27)  # noqa: UP031
    assert capsys.readouterr().out == expected


def test_the_environment_can_ask_for_checks_of_each_axis(interpreter, monkeypatch):
    monkeypatch.setenv("TI_CHECK_OUT_OF_BOUND", "1")
    ti.init()
    with pytest.raises(pullback.OutOfRange):
        ti.field(int, (2, 2))[0, 2] = 1


@pytest.mark.parametrize("dtype", [ti.i8, ti.u16, ti.i32, ti.u32, ti.i64, ti.u64])
def test_debug_mode_warns_of_just_the_arithmetic_that_wraps(interpreter, dtype):
    limits = np.iinfo(dtype._numpy)
    numbers = {limits.min, limits.max, limits.max // 2 + 1, 0, 1, 2, max(limits.min, -1)}
    for a in numbers:
        for b in numbers:
            ti.init(debug=True)

            @ti.kernel
            def run(a: dtype, b: dtype) -> tuple[dtype, dtype, dtype, dtype]:
                total = a + b
                difference = a - b
                product = a * b
                return total, difference, product, a << 1

            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                results = run(a, b)
            wrapped = sum(got != exact for got, exact in zip(results, (a + b, a - b, a * b, a << 1), strict=True))
            assert len(caught) == wrapped, (a, b)


def test_an_overflow_warns_once_and_only_if_it_is_used(device):
    ti.init(debug=True)
    x, y = field_of([2**30] * 9, ti.i32, needs_grad=False), ti.field(int, 9)

    @ti.kernel
    def run():
        for i in x:
            unused = x[i - 1] * 4
            y[i] = ti.select(i > 99, unused, x[i] * 2 >> 1)  # here

    with one_warning("integer arithmetic overflows i32"):
        run()
        run()
        assert y[3] == -(2**30)
