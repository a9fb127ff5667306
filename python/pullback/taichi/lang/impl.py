"""What `ti.init` has set up."""

import types as _types
import typing as _typing

from pullback.taichi import _devices, _setup
from pullback.taichi._base import _errors, _state
from pullback.taichi._values import _dtypes


def current_cfg() -> _types.SimpleNamespace:
    """A copy of the options in force."""
    context = _state.context()
    in_force = {
        "arch": _devices.Arch.cuda if context.runtime.uses_cuda else _devices.Arch.cpu,
        "debug": context.debug,
        "default_fp": _dtypes.resolve(float),
        "default_ip": _dtypes.resolve(int),
    }
    return _types.SimpleNamespace(**(context.config | in_force))


class _Runtime:
    default_fp = property(lambda _: _dtypes.resolve(float))
    default_ip = property(lambda _: _dtypes.resolve(int))
    # Taichi has a second object behind the first.
    prog = property(lambda self: self)
    config = staticmethod(current_cfg)
    sync = synchronize = staticmethod(_setup.sync)

    def get_total_compilation_time(self) -> float:
        """In seconds."""
        return _state.context().compile_seconds

    def __getattr__(self, name: str) -> _typing.NoReturn:
        raise _errors.missing_attribute("ti.lang.impl.get_runtime()", name)


def get_runtime() -> _Runtime:
    return _Runtime()


def inside_kernel() -> bool:
    return _state.current.build is not None


def __getattr__(name: str) -> _typing.NoReturn:
    raise _errors.missing_attribute("ti.lang.impl", name, globals())
