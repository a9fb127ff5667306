"""`ti.algorithms`, against NumPy's stable sort and its running sums."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from support import assert_values, field_of, integers_of, uniform

import pullback
import pullback.jax
import pullback.taichi as ti
import pullback.torch

sort, Scan = ti.algorithms.parallel_sort, ti.algorithms.PrefixSumExecutor


def keys_of(dtype, length, seed=0):
    """With many ties, and with the extremes of the type."""
    rng = np.random.default_rng(seed)
    if np.issubdtype(dtype, np.floating):
        pool = [*rng.normal(size=40) * 10.0 ** rng.integers(-3, 4, 40), 0.0, -0.0, np.inf, -np.inf, np.nan, -np.nan]
        return rng.choice(np.array(pool, dtype), length)
    limits = np.iinfo(dtype)
    pool = [*rng.integers(limits.min, limits.max, 40, dtype), limits.min, limits.max, 0]
    return rng.choice(np.array(pool, dtype), length)


@pytest.mark.parametrize("name", ["i8", "u16", "i32", "u32", "i64", "u64", "f32", "f64"])
def test_keys_of_each_type_are_sorted_and_ties_keep_their_order(interpreter, name):
    dtype = getattr(ti, name)
    given = keys_of(dtype._numpy, 600)
    keys, values = field_of(given, dtype, needs_grad=False), integers_of(np.arange(600))
    sort(keys, values)
    order = np.argsort(given, kind="stable")
    np.testing.assert_array_equal(values.to_numpy(), order)
    assert keys.to_numpy().tobytes() == given[order].tobytes()


def test_any_length_is_sorted(device):
    for length in (1, 2, 513, 5000):
        given = np.random.default_rng(length).normal(size=length).astype(np.float32)
        keys = ti.ndarray(ti.f32, length)
        keys.from_numpy(given)
        sort(keys)
        np.testing.assert_array_equal(keys.to_numpy(), np.sort(given))


def test_values_may_be_vectors_or_structs_with_offsets_and_spare_elements(interpreter):
    given, rows = keys_of(np.int32, 9), uniform((12, 3))
    order = [*np.argsort(given, kind="stable"), 9, 10, 11]
    keys = ti.field(ti.i32, 9, offset=-4)
    vectors = ti.Vector.field(3, ti.f64, 12, offset=7)
    structs = ti.Struct.field({"at": ti.types.vector(3, ti.f64), "tag": ti.i32}, shape=12)
    structs.from_numpy({"at": rows, "tag": np.arange(12)})
    vectors.from_numpy(rows)
    for values in (vectors, structs):
        keys.from_numpy(given)
        sort(keys, values)
    np.testing.assert_array_equal(vectors.to_numpy(), rows[order])
    np.testing.assert_array_equal(structs.at.to_numpy(), rows[order])
    np.testing.assert_array_equal(structs.tag.to_numpy(), order)

    sort(vectors.get_scalar_field(1), vectors)
    np.testing.assert_array_equal(vectors.to_numpy(), rows[np.argsort(rows[:, 1])])


class Ranking:
    """A loss that weighs each sorted key and value by its place."""

    def __init__(self, length=40):
        self.given, self.carried, self.weights = (uniform(length, seed, -1, 1) for seed in range(3))
        self.keys, self.values, self.loss = field_of(self.given), field_of(self.carried), field_of(0.0)
        self.by_place = field_of(self.weights, needs_grad=False)
        places = np.argsort(np.argsort(self.given))
        self.by_key = self.weights[places] * self.carried**2
        self.by_value = self.weights[places] * 2 * self.carried * self.given

    def run(self):
        sort(self.keys, self.values)
        weigh(self.keys, self.values, self.by_place, self.loss)


@ti.kernel
def weigh(keys: ti.template(), values: ti.template(), weights: ti.template(), loss: ti.template()):
    for i in keys:
        loss[None] += weights[i] * keys[i] * values[i] ** 2


def test_sorted_keys_and_values_keep_their_gradients(device):
    ranking = Ranking()
    with ti.ad.Tape(ranking.loss):
        ranking.run()
    assert_values(ranking.keys.grad, ranking.by_key)
    assert_values(ranking.values.grad, ranking.by_value)

    ranking, seed = Ranking(), uniform(40, 5)
    with ti.ad.FwdMode(ranking.loss, ranking.keys, list(seed)):
        ranking.run()
    assert ranking.loss.dual[None] == pytest.approx(ranking.by_key @ seed)


def test_sorting_and_summing_are_differentiable_in_pytorch_and_jax(machine_code):
    given, weights = uniform(30, 1, -1, 1), uniform(30, 2)
    expected = np.cumsum(weights[::-1])[::-1][np.argsort(np.argsort(given))]
    line = ti.field(ti.f64, 30)

    def run(x, load, unload):
        load(x)
        sort(line)
        Scan(30).run(line)
        return unload()

    x = torch.tensor(given, requires_grad=True)
    pullback.torch.differentiable(lambda x: run(x, line.from_torch, line.to_torch))(x).backward(torch.tensor(weights))
    np.testing.assert_allclose(x.grad, expected)
    with jax.enable_x64():
        sums = pullback.jax.differentiable(lambda x: run(x, line.from_jax, line.to_jax))
        np.testing.assert_allclose(jax.grad(lambda x: sums(x) @ weights)(jnp.asarray(given)), expected)


def test_running_sums_of_any_length_leave_the_rest_alone(device):
    given = np.random.default_rng(0).integers(-(2**30), 2**30, 5000).astype(np.int32)
    counts = ti.field(ti.i32, 5000, offset=-3)
    for length in (0, 1, 200, 2049, 4096, 5000):
        counts.from_numpy(given)
        Scan(length).run(counts)
        np.testing.assert_array_equal(counts.to_numpy(), [*np.cumsum(given[:length], dtype=np.int32), *given[length:]])


@pytest.mark.parametrize("length", [2000, 5000])
def test_running_sums_of_halves_are_rounded_once(interpreter, length):
    given = np.full(length, 1.5, np.float16)
    halves = ti.ndarray(ti.f16, length)
    halves.from_numpy(given)
    Scan(length).run(halves)
    np.testing.assert_array_equal(halves.to_numpy(), np.cumsum(given, dtype=float).astype(np.float16))


def test_running_sums_of_sums_of_chunks(machine_code):
    given = np.random.default_rng(0).integers(0, 9, (600_000, 2))
    counts = ti.Vector.ndarray(2, ti.f64, len(given))
    counts.from_numpy(given)
    Scan(len(given)).run(counts)
    np.testing.assert_array_equal(counts.to_numpy(), np.cumsum(given, 0))


@pytest.mark.parametrize("length", [50, 2500])
def test_running_sums_have_gradients(machine_code, length):
    given, weights = uniform(length, 1), uniform(length, 2, -1, 1)
    x, ones, loss = field_of(given), field_of(np.ones(length), needs_grad=False), field_of(0.0)
    by_place = field_of(weights, needs_grad=False)
    with ti.ad.Tape(loss):
        Scan(length).run(x)
        weigh(x, ones, by_place, loss)
    assert_values(x, np.cumsum(given))
    assert_values(x.grad, np.cumsum(weights[::-1])[::-1])


def test_bad_arguments_are_named_and_change_nothing(interpreter):
    keys = integers_of([3, 1, 2])
    for call, kind, text in [
        (lambda: sort([2, 1]), TypeError, "keys is of type list but must be a field"),
        (lambda: sort(ti.field(ti.i32, (2, 2))), ValueError, r"keys has shape \(2, 2\) but must have one axis"),
        (lambda: sort(ti.Vector.field(2, ti.i32, 3)), TypeError, "keys has elements of shape"),
        (lambda: sort(keys, ti.field(ti.i32, 2)), ValueError, "values has 2 elements but must have at least 3"),
        (lambda: Scan(4).run(keys), ValueError, "input_arr has 3 elements but must have at least 4"),
        (lambda: Scan(1).run(ti.field(ti.u1, 1)), TypeError, "input_arr holds u1"),
        (lambda: Scan(-1), ValueError, "length is -1"),
        (lambda: Scan(2.5), TypeError, "length is 2.5"),
    ]:
        with pytest.raises(kind, match=text):
            call()
    np.testing.assert_array_equal(keys.to_numpy(), [3, 1, 2])
