"""`ti.init` and `ti.reset`."""

from __future__ import annotations

import enum
import functools
import operator
import os
import sys
from typing import Any

from pullback import _core
from pullback.taichi import _dtypes, _state

Arch = enum.Enum("Arch", "cpu cuda vulkan metal opengl amdgpu")

# They tune Taichi's own compiler or a GPU, and change no result.
_IGNORED_OPTIONS = frozenset(
    """
    ad_stack_size advanced_optimization cache_loop_invariant_global_vars cfg_optimization cpu_block_dim_adaptive
    default_cpu_block_dim default_gpu_block_dim device_memory_GB device_memory_fraction fast_math flatten_if
    gpu_max_reg kernel_profiler log_level make_block_local make_thread_local max_block_dim num_compile_threads
    offline_cache offline_cache_file_path opt_level print_full_traceback print_ir real_matrix_scalarize
    require_version saturating_grid_dim short_circuit_operators unrolling_limit verbose
    """.split()
)

_MAX_THREADS = 1024


@functools.cache
def _announce_cpu() -> None:
    print("[Pullback] There is no GPU back end; kernels run on the CPU.", file=sys.stderr)


def _check_arch(arch: object, enable_fallback: bool) -> None:
    choices = arch if isinstance(arch, list | tuple) else [Arch.cpu if arch is None else arch]
    if not choices or not all(isinstance(choice, Arch) for choice in choices):
        raise _core.InvalidArgument(f"arch is {arch!r} but must be ti.cpu, ti.gpu or the like, or a list of them")
    if Arch.cpu not in choices:
        if not enable_fallback:
            raise _core.Unsupported(f"arch is {arch!r} and enable_fallback is False, but there is only a CPU back end")
        _announce_cpu()


def _default_type(name: str, given: object, allowed: tuple[_dtypes.DataType, _dtypes.DataType]) -> _core.Type:
    for dtype in allowed:
        if given is None or given is dtype:
            return dtype._core
    raise _core.InvalidArgument(f"{name} is {given!r} but must be ti.{allowed[0]} or ti.{allowed[1]}")


def _retain_grad_from_environment() -> bool:
    text = os.environ.get("PULLBACK_RETAIN_GRAD", "").strip()
    if text not in ("", "0", "1"):
        raise _core.InvalidArgument(f"PULLBACK_RETAIN_GRAD is {text!r} but must be 0 or 1")
    return text != "0"


def _integer(name: str, value: Any) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"{name} is {value!r} but must be an integer") from None


# Tests replace this to choose the back end, the lanes and how eagerly threads are used.
new_options = _core.Options


def init(
    arch: object = None,
    default_fp: object = None,
    default_ip: object = None,
    *,
    enable_fallback: bool = True,
    debug: bool = False,
    random_seed: int = 0,
    cpu_max_num_threads: int | None = None,
    deterministic: bool = False,
    retain_grad: bool | None = None,
    **tuning: Any,
) -> None:
    """Starts afresh: earlier fields are gone, and kernels compile again at their next call.

    debug: an index outside its axis raises `TaichiAssertionError`.
    deterministic: the same bits on every run and at every thread count.
    retain_grad: whether computed state keeps its gradient; see `ti.ad.Tape`. The default is True, unless
        PULLBACK_RETAIN_GRAD is 0.
    """
    for key in sorted(tuning.keys() - _IGNORED_OPTIONS):
        raise KeyError(f"ti.init has no option {key!r}")
    _check_arch(arch, enable_fallback)
    options = new_options()
    options.debug = bool(debug)
    options.deterministic = bool(deterministic)
    options.random_seed = _integer("random_seed", random_seed) % 2**64
    if cpu_max_num_threads is not None:
        if not 1 <= _integer("cpu_max_num_threads", cpu_max_num_threads) <= _MAX_THREADS:
            raise _core.InvalidArgument(
                f"cpu_max_num_threads is {cpu_max_num_threads} but must be from 1 to {_MAX_THREADS}"
            )
        options.threads = cpu_max_num_threads
    _state.replace_context(
        _state.Context(
            _core.Runtime(options),
            _default_type("default_fp", default_fp, (_dtypes.f32, _dtypes.f64)),
            _default_type("default_ip", default_ip, (_dtypes.i32, _dtypes.i64)),
            _retain_grad_from_environment() if retain_grad is None else bool(retain_grad),
            options.debug,
        )
    )


def reset() -> None:
    """Frees all fields and compiled kernels. Call `ti.init` before using Pullback again."""
    _state.replace_context(None)


def sync() -> None:
    """Does nothing, since a kernel has finished when its call returns."""
