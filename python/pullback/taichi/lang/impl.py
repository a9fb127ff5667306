"""What `ti.init` has set up."""

import types as _types
import typing as _typing

from pullback._core import thread_count as _thread_count
from pullback.taichi import _devices, _inner_modules, _setup
from pullback.taichi._base import _errors, _state
from pullback.taichi._values import _dtypes

# What programs read of the options that only tune Taichi. The others are off.
_TUNING = {"default_cpu_block_dim": 32, "default_gpu_block_dim": 128, "max_block_dim": 1024, "device_memory_GB": 1.0}


def _config(arch: _devices.Arch, **in_force: _typing.Any) -> _types.SimpleNamespace:
    defaults = {"default_fp": float, "default_ip": int, "default_up": _dtypes.Default.unsigned}
    types = {name: _dtypes.resolve(dtype) for name, dtype in defaults.items()}
    return _types.SimpleNamespace(
        **dict.fromkeys(_setup.IGNORED_OPTIONS, False) | _TUNING | in_force | types, arch=arch
    )


def current_cfg() -> _types.SimpleNamespace:
    """A copy of the options in force."""
    context = _state.context()
    arch = _devices.Arch.cuda if context.runtime.uses_cuda else _devices.Arch.cpu
    return _config(arch, **context.config, debug=context.debug)


def default_cfg() -> _types.SimpleNamespace:
    """The same, or before `ti.init` what it would choose."""
    if _state.context_if_any() is not None:
        return current_cfg()
    off = dict.fromkeys(("debug", "check_out_of_bound", "kernel_profiler"), False)
    return _config(_devices.Arch.cpu, **off, random_seed=0, cpu_max_num_threads=_thread_count(), offline_cache=True)


class _Runtime:
    default_fp = property(lambda _: _dtypes.resolve(float))
    default_ip = property(lambda _: _dtypes.resolve(int))
    default_up = property(lambda _: _dtypes.resolve(_dtypes.Default.unsigned))
    inside_kernel = property(lambda _: inside_kernel())
    # Taichi has a second object behind the first, from `ti.init` on.
    prog = property(lambda self: None if _state.context_if_any() is None else self)
    config = staticmethod(current_cfg)
    sync = synchronize = staticmethod(_setup.sync)

    def materialize(self) -> None:
        """Does nothing, since a field has its memory once it is placed."""

    def get_total_compilation_time(self) -> float:
        """In seconds."""
        return _state.context().compile_seconds

    def __getattr__(self, name: str) -> _typing.NoReturn:
        raise _errors.missing_attribute("ti.lang.impl.get_runtime()", name)


def get_runtime() -> _Runtime:
    return _Runtime()


def inside_kernel() -> bool:
    return _state.current.build is not None


def __getattr__(name: str) -> _typing.Any:
    return _inner_modules.find(__name__, name)
