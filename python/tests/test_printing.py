"""`print`, `assert` and `ti.static_print` in kernels."""

import pytest

import pullback.taichi as ti


def test_values_print_as_in_taichi(interpreter, capsys):
    @ti.kernel
    def show(a: float, i: int):
        print(a, i, ti.f64(0.1), i > 1, 0.25, 7, "{文}%")
        print(ti.Vector([a, 2]), ti.Matrix([[i, 2], [3, 4]]), [a, i], ti.Struct(p=i, q=[a]), sep="|", end="!\n")
        print()

    show(1.5, 3)
    assert capsys.readouterr().out.splitlines() == [
        "1.500000 3 0.100000000000 1 0.250000 7 {文}%",
        "[1.500000, 2.000000]|[[3, 2], [3, 4]]|[1.500000, 3]|{'p': 3, 'q': [1.500000]}!",
        "",
    ]


def test_formats_give_what_python_gives(interpreter, capsys):
    width = 7

    @ti.pyfunc
    def lines(a, i):
        print(f"{a:.2f} {i:4d} {a:e} {i:x} {i:05} {{}} {a:>{width}.1f} {i:.1f} {'s'!r:>4} {i=}")
        print("{1} {0:.3f} {k:+d} {{".format(a, i, k=i), "{} and {}".format(i, "text"))  # noqa: UP032
        print("%d%% %5.1f %-4i| %03x %s %5s %d" % (i, a, i, i, i, "ab", a))  # noqa: UP031
        print("a" + f"{i}" + "b" + str(i), {"k7": i}[f"k{width}"])

    @ti.kernel
    def show(a: float, i: int):
        lines(a, i)

    lines(1.75, 26)
    expected = capsys.readouterr().out
    show(1.75, 26)
    assert capsys.readouterr().out == expected


def test_a_loop_prints_in_order_and_only_in_the_forward_pass(engine, capsys):
    x, loss = ti.field(float, 40, needs_grad=True), ti.field(float, (), needs_grad=True)

    @ti.kernel
    def show():
        ti.static_print("compiling", x.shape)
        for i in x:
            loss[None] += 2 * x[i]
            if i % 3:
                print(i, end=" ")

    with ti.ad.Tape(loss):
        show()
    assert capsys.readouterr().out == "compiling (40,)\n" + "".join(f"{i} " for i in range(40) if i % 3)
    assert x.grad[5] == 2


@pytest.mark.parametrize(
    ("case", "text"), [(1, "n != 1"), (2, "bad 2 2.5"), (3, "bad 3 [2.5, 1]"), (4, "4 is {not} allowed")]
)
def test_assertions_are_checked_only_when_debugging(interpreter, case, text):
    @ti.kernel
    def check(n: int, a: float) -> int:
        assert n != 1
        assert n != 2, "bad %d %s" % (n, a)  # noqa: UP031
        for _ in range(3):
            assert n != 3, f"bad {n} {ti.Vector([a, 1])}"
        assert n != 4, "4 is {not} allowed"
        return n

    assert check(case, 2.5) == case
    ti.init(debug=True)
    with pytest.raises(ti.TaichiAssertionError) as caught:
        check(case, 2.5)
    assert text in str(caught.value) and "test_printing.py" in str(caught.value)
    assert check(0, 2.5) == 0


@pytest.mark.parametrize("debug", [False, True])
def test_the_condition_of_an_assertion_runs_whether_or_not_it_is_checked(debug):
    ti.init(debug=debug)
    count = ti.field(int, ())

    @ti.func
    def counted(amount):
        count[None] += amount
        return amount

    @ti.kernel
    def check():
        for _ in range(3):
            assert counted(1) > 0, f"the message of {counted(100)} is not needed"

    check()
    assert count[None] == 3
