"""Programs that are valid both as kernels and as plain Python, which gives their values and, by complex step, their
gradients. Each takes an input `x`, a second array `y` that starts non-zero, and integer state `k`."""

import numpy as np
import pytest
from support import assert_values, complex_step, field_of, integers_of, uniform

import pullback.taichi as ti

# More than one vector at every width, and a partial one.
N = 19
X, Y, WEIGHTS = uniform(N, 1), uniform(N, 2), uniform((2, N), 3)
K = np.random.default_rng(4).integers(0, N, N)
T = ti.template()
PROGRAMS = []
HELPERS = {}


def program(function):
    PROGRAMS.append(function)
    return function


def helper(function):
    HELPERS[function.__name__] = function
    return ti.func(function)


@program
def triangular_loops(x: T, y: T, k: T):
    for i in range(N):
        total = y[i]
        for j in range(i):
            for m in range(j, k[i]):
                total = 0.9 * total + 0.1 * x[j] * x[m]
        y[i] = total


@program
def while_with_break_and_continue(x: T, y: T, k: T):
    for i in range(N):
        value, trips = x[i], 0
        while value < 40.0:
            trips += 1
            if trips % 3 == 0:
                continue
            if trips > k[i]:
                break
            value = value * 1.3 + x[(i + trips) % N]
        y[i] *= value


@program
def break_leaves_only_the_inner_loop(x: T, y: T, k: T):
    for i in range(N):
        if k[i] % 4 == 0:
            continue
        for a in range(3):
            for b in range(N):
                if x[b] > 1.0 + 0.2 * a:
                    break
                y[i] = y[i] * x[b] + 0.1
            y[i] *= x[i]


@program
def jumps_in_unrolled_loops(x: T, y: T, k: T):
    for i in range(N):
        for a in ti.static(range(4)):
            if k[i] % 4 == a:
                continue
            for b in ti.static(range(3)):
                if x[i] < 0.7 + 0.3 * b:
                    break
                y[i] = y[i] * x[(i + a) % N] + b
            if ti.static(a == 2):
                break


@program
def static_break_after_a_run_time_continue(x: T, y: T, k: T):
    for i in range(N):
        for a in ti.static(range(5)):
            if k[i] % 5 > a:
                continue
            y[i] *= x[i] + a
            break


@helper
def first_above(x: T, start, limit):
    for j in range(start, N):
        for m in range(2):
            if x[j] > limit + 0.1 * m:
                return x[j] * limit, j
    return limit * limit, -1


@helper
def return_after_a_run_time_jump(value, count):
    for a in ti.static(range(3)):
        if count == a:
            continue
        if count > 10:
            break
        return value * (a + 2)
    for _ in ti.static(range(3)):
        if count % 2 == 0:
            break
        return value / 3
    return value * value


@helper
def newton_root(value):
    guess = value
    while True:
        for _ in range(5):
            guess = 0.5 * (guess + value / guess)
            if guess < 1.0:
                break
        if guess * guess < value + 1e-3:
            return guess


@helper
def scale_unless_small(y: T, i, factor):
    if factor < 1.0:
        return
    y[i] *= factor


@program
def early_returns(x: T, y: T, k: T):
    for i in range(N):
        found, where = first_above(x, k[i], x[i])
        y[i] = y[i] * found + where + return_after_a_run_time_jump(x[i], k[i]) + newton_root(x[i])
        scale_unless_small(y, i, x[i])


@helper
def double_and_test(y: T, i):
    y[i] *= 2.0
    return y[i] > 2.0


@program
def skipped_operands_have_no_effect(x: T, y: T, k: T):
    for i in range(N):
        if (x[i] > 1.0 and double_and_test(y, i)) or (k[i] > 9 and double_and_test(y, i)):
            y[i] *= x[i]
        term = x[i] if 3 < k[i] < 12 < k[i] + double_and_test(y, i) + 3 else x[i - 1] * x[i] if i > 0 else 0.0
        y[i] += term


@program
def tuples_keep_their_types_through_a_conditional(x: T, y: T, k: T):
    for i in range(N):
        value, index = (x[i] * x[i], k[i]) if x[i] > 1.0 else (0.5, i)
        y[i] *= value * x[index]


@program
def statements_between_loops(x: T, y: T, k: T):
    scale = x[0] * x[1]
    total = 0.0
    for i in range(N):
        total += scale * x[i] * y[i]
    scale = total / N
    y[3] = scale * y[4]
    for i in range(k[0] // 2, k[0] + 1):
        y[i] = y[i] * scale
    total = 0.0
    for i in range(N):
        total += y[i] * y[i]
    x[2] = total


@program
def return_from_the_kernel(x: T, y: T, k: T):
    for i in range(N):
        y[i] *= x[i]
    if x[0] > 0.0:
        y[0] *= y[1]
        return
    for i in range(N):
        y[i] = 0.0


@program
def serial_scan_in_place(x: T, y: T, k: T):
    for _ in range(1):
        carry = y[0]
        for i in range(1, N):
            x[i] = 0.5 * x[i] * x[i - 1] + 0.2 * carry
            carry = 0.5 * carry + x[k[i]] * 0.3


@program
def ping_pong(x: T, y: T, k: T):
    for _ in ti.static(range(2)):
        for i in range(N):
            y[i] = 0.5 * x[(i + 1) % N] * x[i - 1 if i > 0 else N - 1] + 0.1 * y[i]
        for i in range(N):
            x[i] = 0.5 * y[k[i]] * y[i] + 0.1 * x[i]


@program
def scratch_cleared_and_scattered_into(x: T, y: T, k: T):
    for step in ti.static(range(2)):
        for i in range(N):
            x[i] += 0.1 * y[i]
            y[i] = 0.0
        for i in range(N):
            y[(k[i] + step) % N] += x[i] * x[i]
            y[k[i] // 4] -= 0.3 * x[i]
        for i in range(N):
            x[i] *= 1.0 + 0.1 * y[k[i]]


@program
def integer_state_is_overwritten(x: T, y: T, k: T):
    for _ in ti.static(range(2)):
        for i in range(N):
            y[i] *= x[k[i]]
            k[i] = (3 * k[i] + 1) % N
            y[i] += x[k[i]] * y[i]


@program
def branch_overwrites_its_condition(x: T, y: T, k: T):
    for i in range(N):
        if x[i] > 1.0:
            x[i] = 0.2 * x[i] * y[i]
        elif y[i] > 1.0:
            x[i], y[i] = y[i] * x[i], x[i]
        else:
            x[i] = x[i] * x[i] + 1.0
        y[i] *= x[i]


@program
def lists_of_locals(x: T, y: T, k: T):
    for i in range(N):
        terms = [y[i]]
        for a in ti.static(range(3)):
            terms.append(terms[-1] * x[(i + a) % N])
        terms.extend([x[i] ** power for power in range(1, 4) if power != 2])
        if k[i] > 8:
            terms[1] = terms[4] * terms[5]
        y[i] = sum(terms) / len(terms)


@program
def static_aliases_a_list(x: T, y: T, k: T):
    for i in range(N):
        rows = [[x[i], 1.0], [y[i], 2.0]]
        first = ti.static(rows[0])
        first[1] *= x[i]
        for row in ti.static(rows):
            row.append(row[0] * row[1])
            rows[1][0] += row[2]
        y[i] = rows[1][2]


@program
def static_value_assigned_to_a_local(x: T, y: T, k: T):
    for i in range(N):
        factor = x[i]
        if k[i] > 8:
            factor = ti.static(2.5)
        y[i] *= factor


def in_python(function, x, y):
    x, y, k = x.copy(), y.copy(), K.copy()
    plain = dict(globals())
    for name, each in (HELPERS | {"program": function}).items():
        plain[name] = type(each)(each.__code__, plain)
    plain["program"](x, y, k)
    return x, y, k, np.sum(WEIGHTS * np.array([x, y]) ** 2)


@ti.kernel
def weigh(x: T, y: T, weights: T, loss: T):
    for i in x:
        loss[None] += weights[0, i] * x[i] ** 2 + weights[1, i] * y[i] ** 2


@pytest.mark.parametrize("function", PROGRAMS, ids=lambda function: function.__name__)
def test_values_and_gradients_are_those_of_plain_python(engine, function):
    final_x, final_y, final_k, final_loss = in_python(function, X, Y)
    grad_x = complex_step(lambda x: in_python(function, x, Y + 0j)[-1], X)
    grad_y = complex_step(lambda y: in_python(function, X + 0j, y)[-1], Y)
    x, y, k, loss = field_of(X), field_of(Y), integers_of(K), field_of(0.0)
    weights, kernel = field_of(WEIGHTS, needs_grad=False), ti.kernel(function)
    # Each element is read before it is overwritten, so both meanings of .grad are the same here.
    for retain_grad in (True, False):
        for field, values in ((x, X), (y, Y), (k, K)):
            field.from_numpy(values)
        with ti.ad.Tape(loss, retain_grad=retain_grad):
            kernel(x, y, k)
            weigh(x, y, weights, loss)
        for field, expected in zip(
            (x, y, k, loss, x.grad, y.grad), (final_x, final_y, final_k, final_loss, grad_x, grad_y), strict=True
        ):
            assert_values(field, expected)
