"""`ti.init` and `ti.reset`."""

from __future__ import annotations

import operator
import os
from typing import Any

from pullback import _core
from pullback.taichi import _devices, _logging
from pullback.taichi._base import _state, _timings
from pullback.taichi._values import _dtypes

# They tune Taichi's own compiler or a GPU, and change no result.
IGNORED_OPTIONS = frozenset(
    """
    _test_mode ad_stack_size advanced_optimization allow_nv_shader_extension auto_mesh_local_default_occupacy
    cache_loop_invariant_global_vars cfg_optimization cpu_block_dim_adaptive cuda_stack_limit default_cpu_block_dim
    default_gpu_block_dim demote_dense_struct_fors demote_no_access_mesh_fors detect_read_only device_memory_GB
    device_memory_fraction experimental_auto_mesh_local fast_math flatten_if force_scalarize_matrix gdb_trigger
    gpu_max_reg half2_vectorization log_level lower_access make_block_local make_cpu_multithreading_loop
    make_mesh_block_local make_thread_local max_block_dim mesh_localize_all_attr_mappings
    mesh_localize_from_end_mapping mesh_localize_to_end_mapping move_loop_invariant_outside_if num_compile_threads
    offline_cache_cleaning_factor offline_cache_cleaning_policy opt_level optimize_mesh_reordered_mapping
    print_accessor_ir print_full_traceback print_ir print_ir_dbg_info print_kernel_amdgcn print_kernel_asm
    print_kernel_llvm_ir print_kernel_llvm_ir_optimized print_preprocessed_ir print_struct_llvm_ir
    quant_opt_atomic_demotion quant_opt_store_fusion real_matrix_scalarize require_version saturating_grid_dim
    short_circuit_operators simplify_after_lower_access simplify_before_lower_access timeline unrolling_limit
    use_llvm verbose verbose_kernel_launches vk_api_version
    """.split()
)


def _setting(name: str, given: Any, default: int | None = None) -> Any:
    """An option that `TI_<NAME>` sets, as an integer, if the call does not."""
    variable = f"TI_{name.upper()}"
    text = os.environ.get(variable, "").strip()
    if given is not None or not text:
        return default if given is None else given
    try:
        return int(text)
    except ValueError:
        raise _core.InvalidArgument(f"{variable} is {text!r} but must be an integer") from None


def _default_type(name: str, given: object, allowed: tuple[_dtypes.DataType, ...]) -> _core.Type:
    if given is None:
        bits = _setting(name, None, 32)
        if bits not in (32, 64):
            raise _core.InvalidArgument(f"TI_{name.upper()} is {bits} but must be 32 or 64")
        given = allowed[bits == 64]
    for dtype in allowed:
        if given is dtype:
            return dtype._core
    raise _core.InvalidArgument(f"{name} is {given!r} but must be {' or '.join(f'ti.{each}' for each in allowed)}")


def _switch(name: str, given: object, default: bool | None) -> bool | None:
    """An option that `PULLBACK_<NAME>` sets if the call does not."""
    if given is not None:
        return bool(given)
    variable = f"PULLBACK_{name.upper()}"
    text = os.environ.get(variable, "").strip()
    if text not in ("", "0", "1"):
        raise _core.InvalidArgument(f"{variable} is {text!r} but must be 0 or 1")
    return text == "1" if text else default


def _integer(name: str, value: Any) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"{name} is {value!r} but must be an integer") from None


# Tests replace this to choose the back end, the lanes and how eagerly threads are used.
new_options = _core.Options


def _use_cache(options: _core.Options, path: Any, max_bytes: Any) -> None:
    path = path or os.environ.get("TI_OFFLINE_CACHE_FILE_PATH")
    if path and not isinstance(path, str | bytes | os.PathLike):
        raise TypeError(f"offline_cache_file_path is {path!r} but must be a path")
    max_bytes = _setting("offline_cache_max_size_of_files", max_bytes)
    if max_bytes is not None and not 0 <= _integer("offline_cache_max_size_of_files", max_bytes) < 2**63:
        raise _core.InvalidArgument(f"offline_cache_max_size_of_files is {max_bytes} but must be a number of bytes")
    # A folder of its own, so that it can share the path with Taichi.
    options.use_cache(os.path.join(os.path.abspath(os.fsencode(path)), b"pullback") if path else b"", max_bytes)


def init(
    arch: object = None,
    default_fp: object = None,
    default_ip: object = None,
    *,
    enable_fallback: bool = True,
    debug: bool | None = None,
    check_out_of_bound: bool | None = None,
    random_seed: int | None = None,
    cpu_max_num_threads: int | None = None,
    kernel_profiler: bool | None = None,
    offline_cache: bool | None = None,
    offline_cache_file_path: str | os.PathLike[str] | None = None,
    offline_cache_max_size_of_files: int | None = None,
    deterministic: bool = False,
    retain_grad: bool | None = None,
    infer_grad: bool | None = None,
    **tuning: Any,
) -> None:
    """Starts afresh: earlier fields are gone, and kernels compile again at their next call.

    arch: `ti.cpu`, `ti.cuda` or `ti.gpu`, or a list in order of preference.
    enable_fallback: use the CPU, and say why, if no GPU can be used. Otherwise that is an error, as it also is with
        TI_ENABLE_FALLBACK=0.
    check_out_of_bound: by default, an index outside its field or vector raises `TaichiAssertionError`. With True, so
        does one that only leaves its axis. With False, such a load gives zero and such a store is dropped.
    debug: check each axis, unless `check_out_of_bound` is False. Also check `assert`, races and NaN in gradients.
    kernel_profiler: time each launch, for `ti.profiler`.
    offline_cache: keep compiled kernels on disk, which is the default. The next two options say where and how much.
    deterministic: the same bits on every run and at every thread count.
    retain_grad: whether computed state keeps its gradient; see `ti.ad.Tape`. The default is True, unless
        PULLBACK_RETAIN_GRAD is 0.
    infer_grad: for float fields and ndarrays whose `needs_grad` is left out. True lets gradients flow through them,
        and False stops gradients there. The default is PULLBACK_INFER_GRAD, and otherwise an error if it matters.

    As in Taichi, `TI_ARCH` overrides `arch`, and variables such as `TI_DEBUG` stand in for options that are not given.
    """
    for key in sorted(tuning.keys() - IGNORED_OPTIONS):
        raise KeyError(f"ti.init has no option {key!r}")
    _logging.set_logging_level(tuning.get("log_level") or os.environ.get("TI_LOG_LEVEL") or _logging.INFO)
    choices = _devices.choices_for(arch)
    enable_fallback = bool(enable_fallback and _setting("enable_fallback", None, 1))
    options = new_options()
    options.debug = bool(_setting("debug", debug))
    check_out_of_bound = _setting("check_out_of_bound", check_out_of_bound)
    options.check_indices = None if check_out_of_bound is None else bool(check_out_of_bound)
    options.deterministic = bool(deterministic)
    random_seed = _integer("random_seed", _setting("random_seed", random_seed, 0))
    options.random_seed = random_seed % 2**64
    threads = _setting("cpu_max_num_threads", cpu_max_num_threads)
    if threads is not None:
        if not 1 <= _integer("cpu_max_num_threads", threads) <= _core.MAX_THREADS:
            raise _core.InvalidArgument(f"cpu_max_num_threads is {threads} but must be from 1 to {_core.MAX_THREADS}")
        options.threads = threads
    in_force = {
        "check_out_of_bound": options.debug if options.check_indices is None else options.check_indices,
        "random_seed": random_seed,
        "cpu_max_num_threads": options.threads or _core.thread_count(),
        "kernel_profiler": bool(_setting("kernel_profiler", kernel_profiler)),
        "offline_cache": bool(_setting("offline_cache", offline_cache, 1)),
    }
    if in_force["offline_cache"]:
        _use_cache(options, offline_cache_file_path, offline_cache_max_size_of_files)
    timings = _timings.Timings(options) if in_force["kernel_profiler"] else None
    _state.replace_context(
        _state.Context(
            _devices.open_runtime(choices, options, enable_fallback),
            _default_type("default_fp", default_fp, (_dtypes.f32, _dtypes.f64, _dtypes.f16)),
            _default_type("default_ip", default_ip, (_dtypes.i32, _dtypes.i64)),
            bool(_switch("retain_grad", retain_grad, True)),
            _switch("infer_grad", infer_grad, None),
            options.debug,
            tuning | in_force,
            timings,
        )
    )


def reset() -> None:
    """Frees all fields and compiled kernels. Call `ti.init` before using Pullback again."""
    _state.replace_context(None)


def sync() -> None:
    """Waits for the launches so far, shows what they print and raises their errors. On the CPU they have finished."""
    if (context := _state.context_if_any()) is not None:
        context.runtime.wait()
