"""Strided slices, with all five masks, against NumPy's own indexing."""

import random

import numpy as np
import pytest

import pullback

BEGIN, END, ELLIPSIS, NEW_AXIS, SHRINK = range(5)


def random_item(rng):
    def bound():
        return rng.choice([None, rng.randint(-7, 7), rng.randint(-3, 3), rng.choice([-(2**63), 2**63 - 1])])

    step = rng.choice([1, 1, 1, -1, -1, 2, -2, 3, -3, 2**63 - 1, -(2**63)])
    return rng.choices([slice(bound(), bound(), step), rng.randint(-3, 3), None, ...], weights=[6, 2, 2, 1])[0]


def encode(rng, subscript):
    """Whatever an item does not use is filled with noise, which must be ignored."""
    begin, end, strides, masks = [], [], [], [0] * 5
    for entry, item in enumerate(subscript):
        first, last, step = rng.randint(-9, 9), rng.randint(-9, 9), rng.choice([-2, 1, 3])
        bits = [rng.random() < 0.5 for _ in masks]
        if item is ...:
            bits[ELLIPSIS] = True
        elif item is None:
            bits[ELLIPSIS], bits[NEW_AXIS] = False, True
        elif isinstance(item, int):
            bits[ELLIPSIS:] = False, False, True
            first, step = item, abs(step)
        else:
            bits = [item.start is None, item.stop is None, False, False, False]
            first, last, step = first if bits[BEGIN] else item.start, last if bits[END] else item.stop, item.step
        begin.append(first)
        end.append(last)
        strides.append(step)
        masks = [mask | bit << entry for mask, bit in zip(masks, bits, strict=True)]
    return pullback.Slice(begin, end, strides, *masks)


@pytest.mark.parametrize("rank", range(9))
def test_slices_and_their_gradients_agree_with_numpy(rank):
    rng = random.Random(rank)
    lengths = [0, *[1, 2, 3, 4, 6] * 4] if rank < 5 else [1, 2, 3]
    refused = 0
    for _ in range(600):
        shape = rng.choices(lengths, k=rank)
        subscript = tuple(random_item(rng) for _ in range(rng.randint(0, rank + 2)))
        x = np.arange(1, np.prod(shape, dtype=int) + 1).reshape(shape)
        if rng.random() < 0.3:
            x = np.array(x, order="F")
        try:
            y = np.asarray(x[subscript])
        except IndexError:
            refused += 1
            for form in (subscript, encode(rng, subscript)):
                with pytest.raises(pullback.InvalidArgument):
                    pullback.strided_slice(x, form)
            continue
        grad_x = np.zeros_like(x)
        grad_x[subscript] = y
        for form in (subscript, encode(rng, subscript)):
            assert np.array_equal(pullback.strided_slice(x, form), y), (shape, form)
            assert np.array_equal(pullback.strided_slice_backward(y, shape, form), grad_x), (shape, form)
    assert 0 < refused < 420


@pytest.mark.parametrize(
    "subscript", [np.s_[: 10**30], np.s_[:: -(10**30)], np.int8(-1), np.s_[np.int64(1) :], ..., None]
)
def test_a_subscript_is_read_as_python_reads_it(subscript):
    x = np.arange(12).reshape(3, 4)
    np.testing.assert_array_equal(pullback.strided_slice(x, subscript), x[subscript], strict=True)


def test_a_plain_slice_takes_ranges_on_any_axes():
    x = np.arange(24).reshape(2, 3, 4)
    ranges = ([3, 1], [0, 99], [-1, 1], [-2, 1])
    y = pullback.slice(x, *ranges)
    np.testing.assert_array_equal(y, x[:, 1:, 3:0:-2], strict=True)
    np.testing.assert_array_equal(pullback.slice_backward(y, x.shape, *ranges), np.where(np.isin(x, y), x, 0))
    np.testing.assert_array_equal(pullback.slice(x, [1], [2]), x[1:2], strict=True)
