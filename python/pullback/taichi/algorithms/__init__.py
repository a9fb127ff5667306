"""Sorting and running sums, in place. They are made of kernels, so they run on any device and have gradients."""

from pullback.taichi import _inner_modules
from pullback.taichi.algorithms._prefix_sum import PrefixSumExecutor
from pullback.taichi.algorithms._sort import parallel_sort

__all__ = ["PrefixSumExecutor", "parallel_sort"]
_inner_modules.attach(__name__)
